"""Where each attempt took up the job's steps, and `not-resumed`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ptlaunch.model import phrases
from ptlaunch.model.finding import Finding
from ptlaunch.model.job import AttemptRecord
from ptlaunch.model.training import Training

_CLOCKS_APART = 2.0
"""A file system's and a node's."""
_HINT = (
    "it may overwrite that checkpoint, so copy it now; then have the script load it whenever it exists,"
    " with its optimizer's state, and keep it where every attempt can read it"
)


@dataclass(frozen=True)
class Stretch:
    """The steps of one attempt."""

    record: AttemptRecord
    training: Training
    start: int
    is_placed: bool = True
    """If not, `start` is only the end of the one before."""
    is_from_a_save: bool = False
    """It has loaded a file that this job wrote."""

    @property
    def end(self) -> int:
        return self.start + self.training.steps

    @property
    def saved_step(self) -> int | None:
        save = self.training.save
        return self.start + save.steps if save and save.steps else None


def stretches(attempts: Sequence[AttemptRecord]) -> Iterator[Stretch]:
    """Of the attempts that made steps."""
    stepping = [(record, record.training) for record in attempts if record.training and record.training.steps]
    if not stepping:
        return
    has_one_numbering = not any(training.changed_optimizer for _, training in stepping)
    (record, training), *later = stepping
    first_stepped_at = (record.started_at or 0.0) + training.spent.importing + training.spent.preparing
    last, saver = Stretch(record, training, training.steps_before or 0), None
    yield last
    for record, training in later:
        saver = saver if last.saved_step is None else last
        is_from_a_save = (training.loaded_from or 0.0) >= first_stepped_at - _CLOCKS_APART / 4
        # An optimizer that begins at 0 says nothing if the script has loaded its weights without it.
        if has_one_numbering and (training.steps_before or not is_from_a_save):
            start = training.steps_before
        else:
            start = saver.saved_step if saver and is_from_a_save and _has_loaded(training, saver) else None
        last = Stretch(record, training, last.end if start is None else start, start is not None, is_from_a_save)
        yield last


def by_attempt(attempts: Sequence[AttemptRecord]) -> dict[int, Stretch]:
    return {stretch.record.attempt: stretch for stretch in stretches(attempts)}


def _has_loaded(training: Training, saver: Stretch) -> bool:
    """True if the file that it loaded was written during that attempt's last save."""
    save, written_at = saver.training.save, training.loaded_from or 0.0
    return save is not None and save.at - _CLOCKS_APART / 4 <= written_at <= save.until + _CLOCKS_APART


def not_resumed(attempts: Sequence[AttemptRecord]) -> Finding | None:
    """About the last of them, which need not have ended."""
    if not (attempts[-1].training and attempts[-1].training.steps):
        return None
    *earlier, last = stretches(attempts)
    if not last.is_placed or last.is_from_a_save:
        return None
    saver = next((one for one in reversed(earlier) if one.saved_step is not None), None)
    if not saver or not saver.is_placed or last.start > saver.start:
        return None
    message = (
        f"attempt {last.record.attempt} began at step {last.start},"
        f" though attempt {saver.record.attempt} had saved after step {saver.saved_step}"
    )
    lost = phrases.counted(saver.end - last.start, "step")
    evidence = f"{lost} will be done again, going by the state of the optimizer, or of its scheduler"
    return Finding("not-resumed", message, _HINT, (evidence,), "warning")
