"""What a job's time was used for, and what each cause of a restart has cost."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ptlaunch.diagnosis.training import resuming
from ptlaunch.diagnosis.training.resuming import Stretch
from ptlaunch.model.finding import STALLS
from ptlaunch.model.ranks import AttemptRecord
from ptlaunch.model.training import Ledger, Loss, Spent, Use

_MOST_LOSSES = 20


@dataclass
class _Kept:
    """Steps that nothing has undone so far."""

    start: int
    end: int
    seconds: float

    def cut_at(self, step: int) -> float:
        """Gives up the steps after this one, and returns their seconds."""
        step = min(max(step, self.start), self.end)
        lost = self.seconds * (self.end - step) / (self.end - self.start) if step < self.end else 0.0
        self.end = step
        self.seconds -= lost
        return lost


class _Books:
    def __init__(self, attempts: Sequence[AttemptRecord]) -> None:
        self.seconds = dict.fromkeys(Use, 0.0)
        self.lost_by: dict[int | None, float] = defaultdict(float)
        """By the number of the attempt whose end it is owed to, if any."""
        self.doubtful = 0.0
        stretches = list(resuming.stretches(attempts))
        self._has_steps = bool(stretches)
        self._has_trained = self._has_steps or any(one.training and one.training.spent.preparing for one in attempts)
        """Without either, nothing shows when an attempt had started."""
        self._enter_steps(stretches)
        for earlier, record, later in zip([None, *attempts], attempts, [*attempts[1:], None], strict=False):
            self._enter(earlier, record, later)

    def _enter_steps(self, stretches: Sequence[Stretch]) -> None:
        kept: list[_Kept] = []
        saved_step = None
        for earlier, stretch in itertools.pairwise([None, *stretches]):
            assert stretch
            if earlier and stretch.is_placed:
                self._lose(Use.REDONE, _undo(kept, stretch.start), earlier.record)
            elif earlier:  # it has resumed from a save, if its optimizer was restored
                self.doubtful += _undo(kept, saved_step if stretch.training.had_state else None)
            kept.append(_Kept(stretch.start, stretch.end, stretch.training.spent.stepping))
            saved_step = saved_step if stretch.saved_step is None else stretch.saved_step
        self.seconds[Use.USEFUL] += sum(one.seconds for one in kept)
        self.seconds[Use.UNKNOWN] += self.doubtful

    def _enter(self, earlier: AttemptRecord | None, record: AttemptRecord, later: AttemptRecord | None) -> None:
        spent = record.training.spent if record.training else Spent()
        until_a_step = (spent.importing if self._has_trained else 0.0) + (spent.preparing if self._has_steps else 0.0)
        if earlier:
            self._lose(Use.RECOVERING, until_a_step, earlier)
            self._lose(Use.COMPILING, spent.first_compiling, earlier)
        else:
            self.seconds[Use.RECOVERING if record.attempt else Use.STARTING] += until_a_step
            self.seconds[Use.COMPILING] += spent.first_compiling
        self.seconds[Use.USEFUL] += spent.evaluating
        self.seconds[Use.COMPILING] += spent.compiling
        self.seconds[Use.SAVING] += spent.saving
        self.seconds[Use.UNKNOWN] += spent.unknown + spent.importing + spent.preparing - until_a_step
        is_the_causes = record.cause is not None and record.cause.code in (*STALLS, "node-lost")
        self._lose(Use.STALLED, spent.stalled, record if is_the_causes else None)
        length = max(record.duration, spent.total)
        unseen = length - spent.total
        if not later:
            self.seconds[Use.UNKNOWN] += spent.ending + unseen
            return
        if not record.training:
            self.seconds[Use.UNKNOWN] += unseen
        if not (self._has_steps and record.training):
            self.doubtful += length
        between = max(0.0, (later.started_at or 0.0) - (record.started_at or 0.0) - length)
        self._lose(Use.RECOVERING, spent.ending + between + (unseen if record.training else 0.0), record)

    def _lose(self, use: Use, seconds: float, owed_to: AttemptRecord | None) -> None:
        self.seconds[use] += seconds
        self.lost_by[owed_to.attempt if owed_to else None] += seconds


def _undo(kept: list[_Kept], step: int | None) -> float:
    """The seconds of the steps after this one, or of all. They are no longer kept."""
    lost = 0.0
    while kept and (step is None or kept[-1].start >= step):
        lost += kept.pop().seconds
    return lost + (kept[-1].cut_at(step) if kept and step is not None else 0.0)


def of(attempts: Sequence[AttemptRecord], waited: float, lived: float, goes_on: bool) -> Ledger:
    """This node `waited` for the first attempt, and has `lived` so many seconds. `goes_on`: it awaits another."""
    books = _Books(attempts)
    books.seconds[Use.WAITING] = waited if attempts else lived
    books.seconds[Use.RECOVERING if goes_on else Use.UNKNOWN] += max(0.0, lived - sum(books.seconds.values()))
    is_whole = bool(attempts) and attempts[0].attempt == 0 and not books.doubtful
    return Ledger(books.seconds, _losses(attempts, books.lost_by), sum(books.lost_by.values()), is_whole)


def _losses(attempts: Sequence[AttemptRecord], lost_by: dict[int | None, float]) -> tuple[Loss, ...]:
    """The dearest first."""
    by_cause: dict[tuple[str, str | None], list[float]] = defaultdict(list)
    for record in attempts:
        if record.ended != "succeeded":
            cause = (record.cause.code, record.cause.host) if record.cause else (record.ended, None)
            by_cause[cause].append(lost_by[record.attempt])
    losses = (Loss(code, host, len(each), round(sum(each), 3)) for (code, host), each in by_cause.items())
    return tuple(sorted(losses, key=lambda loss: -loss.seconds)[:_MOST_LOSSES])
