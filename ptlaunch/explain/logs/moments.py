"""Where a line stands in its log: by number, by the clock, and by how far the job had come."""

import re
from dataclasses import dataclass

_GLOG_TIME = re.compile(r"[IWEF](\d\d?)(\d\d) (\d\d):(\d\d):(\d\d)\.\d")
_ISO_TIME = re.compile(r"\d{4}-(\d\d)-(\d\d)[T_ ](\d\d):(\d\d):(\d\d)")
_STEP = re.compile(
    r"\b(?:global_step|steps?|iter|iteration|epoch|batch|update)\b[\"':=\[( #]{1,12}\d|loss[\"':= ]{1,4}-?\d"
)
_RECOVERY = re.compile(r"\b(?:retrying|falling back|continuing|recovered)\b")
_BAR = re.compile(r"\| {0,6}(\d{1,12})/\d{1,12} \[")
_FINISH = re.compile(
    r"\b(?:training|job|run|fine-?tuning) (?:is |has |was )?(?:finished|completed?|done|succeeded)\b"
    r"|\b(?:finished|completed|done|end|end of) training|(?:finished|completed) successfully|successfully finished"
    r"|train_runtime|`trainer.fit` stopped|^(?:all )?(?:done|finished)[.!]?$"
)
_OF_TRAINING = re.compile(r"train|tuning")
_NOT_THE_SCRIPTS = re.compile(r"\s\s|frame #|wandb:|#\d|.{0,200}?(?:NCCL INFO|\[c10d\])")
STEPS_OF_A_RUN = 3
"""Fewer can be what other ranks print while the job is being ended."""


@dataclass(frozen=True, slots=True)
class Moment:
    line: int
    steps: int
    """How many signs of progress came before."""
    remarks: int
    """How many other lines of the script's came before."""
    time: int | None = None


def time_in(text: str) -> int | None:
    """Seconds into a year whose months all have 31 days: torch's lines have no year, and only order and gaps matter."""
    stamp = _GLOG_TIME.search(text) or _ISO_TIME.search(text)
    if not stamp:
        return None
    month, day, hour, minute, second = map(int, stamp.groups())
    return (((month * 31 + day) * 24 + hour) * 60 + minute) * 60 + second


def is_a_step(text: str) -> bool:
    return bool(_STEP.search(text.lower()))


class Progress:
    """Counts the lines that show a job going on."""

    def __init__(self) -> None:
        self.steps = 0
        self.remarks = 0
        self.finish: Moment | None = None
        """Alone it proves little, since batch scripts echo such words whatever became of the job."""
        self.training_finish: Moment | None = None
        """A finish that names the training, unlike the `Done!` of a download."""
        self._recovered_at = 0
        self.last_remark = ""
        self._bar = ""

    def take(self, number: int, text: str) -> None:
        if _NOT_THE_SCRIPTS.match(text) and not _STEP.match(text.lstrip()):
            return
        lower = text.lower()
        if "%|" in text and (bar := _BAR.search(text)):
            self._take_bar(bar[1])
            return
        self.remarks += 1
        is_step = bool(_STEP.search(lower))
        if _RECOVERY.search(lower):
            self._recovered_at = number
            is_step = True
        if is_step and text != self.last_remark:
            self.steps += 1
        if finish := _FINISH.search(lower):
            self.finish = self.now(number)
            if _OF_TRAINING.search(finish[0]):
                self.training_finish = self.finish
        self.last_remark = text

    def _take_bar(self, count: str) -> None:
        """A dying process draws its bar once more, so only a bar that moves is progress."""
        if self._bar and count != self._bar:
            self.steps += 1
        self._bar = count

    def has_recovered_since(self, at: Moment) -> bool:
        return self._recovered_at > at.line

    def has_finished_since(self, at: Moment) -> bool:
        return self.finish is not None and self.finish.line > at.line

    def had_finished_by(self, at: Moment) -> bool:
        """Whether the job was only shutting down by then."""
        finishes = [self.training_finish]
        if self.finish and self.finish.steps:
            finishes.append(self.finish)
        return any(finish and finish.line < at.line and at.steps - finish.steps < STEPS_OF_A_RUN for finish in finishes)

    def now(self, number: int) -> Moment:
        return Moment(number, self.steps, self.remarks)

    def mark(self, number: int, time: int | None) -> Moment:
        self._bar = ""
        return Moment(number, self.steps, self.remarks, time)
