"""What a job's time was used for, and what each cause of a restart has cost."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ptlaunch.diagnosis.training import resuming
from ptlaunch.diagnosis.training.resuming import Stretch
from ptlaunch.model.finding import STALLS
from ptlaunch.model.job import AttemptRecord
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
        self.may_have_lost_more = False
        stretches = list(resuming.stretches(attempts))
        self._has_steps = bool(stretches)
        self._has_trained = self._has_steps or any(one.training and one.training.spent.preparing for one in attempts)
        """Without either, nothing shows when an attempt had started."""
        built_on, dead_ends = _split_off_dead_ends(stretches)
        for stretch in dead_ends:
            self._lose(Use.REDONE, stretch.training.spent.stepping, stretch.record)
        self._enter_steps(built_on)
        for earlier, record in zip([None, *attempts], attempts, strict=False):
            self._enter_start(record, earlier)
            self._enter_pauses(record)
        for record, later in itertools.pairwise(attempts):
            self._enter_restart(record, later)
        if attempts:
            self.seconds[Use.UNKNOWN] += _spent(attempts[-1]).ending + _unseen(attempts[-1])

    def _enter_steps(self, stretches: Sequence[Stretch]) -> None:
        kept: list[_Kept] = []
        saved_step = None
        for earlier, stretch in itertools.pairwise([None, *stretches]):
            assert stretch
            if earlier and stretch.is_placed:
                self._lose(Use.REDONE, _undo(kept, stretch.start), earlier.record)
            elif earlier:  # it has resumed from a save, if its optimizer was restored
                in_doubt = _undo(kept, saved_step if stretch.training.had_state else None)
                self.seconds[Use.UNKNOWN] += in_doubt
                self.may_have_lost_more |= in_doubt > 0
            kept.append(_Kept(stretch.start, stretch.end, stretch.training.spent.stepping))
            saved_step = saved_step if stretch.saved_step is None else stretch.saved_step
        self.seconds[Use.USEFUL] += sum(one.seconds for one in kept)

    def _enter_start(self, record: AttemptRecord, earlier: AttemptRecord | None) -> None:
        spent = _spent(record)
        until_a_step = (spent.importing if self._has_trained else 0.0) + (spent.preparing if self._has_steps else 0.0)
        self.seconds[Use.UNKNOWN] += spent.importing + spent.preparing - until_a_step
        if earlier:
            self._lose(Use.RECOVERING, until_a_step, earlier)
            self._lose(Use.COMPILING, spent.first_compiling, earlier)
        else:
            self.seconds[Use.RECOVERING if record.attempt else Use.STARTING] += until_a_step
            self.seconds[Use.COMPILING] += spent.first_compiling

    def _enter_pauses(self, record: AttemptRecord) -> None:
        spent = _spent(record)
        self.seconds[Use.USEFUL] += spent.evaluating
        self.seconds[Use.COMPILING] += spent.compiling
        self.seconds[Use.SAVING] += spent.saving
        self.seconds[Use.UNKNOWN] += spent.unknown
        ended_in_a_stall = record.cause is not None and record.cause.code in (*STALLS, "node-lost")
        self._lose(Use.STALLED, spent.stalled, record if ended_in_a_stall else None)

    def _enter_restart(self, record: AttemptRecord, later: AttemptRecord) -> None:
        """From the end of one attempt's training to the start of the next."""
        length = max(record.duration, _spent(record).total)
        between = max(0.0, (later.started_at or 0.0) - (record.started_at or 0.0) - length)
        self._lose(Use.RECOVERING, _spent(record).ending + between, record)
        if record.training:
            self._lose(Use.RECOVERING, _unseen(record), record)
        else:
            self.seconds[Use.UNKNOWN] += _unseen(record)
        self.may_have_lost_more |= length > 0 and not (self._has_steps and record.training)

    def _lose(self, use: Use, seconds: float, owed_to: AttemptRecord | None) -> None:
        self.seconds[use] += seconds
        self.lost_by[owed_to.attempt if owed_to else None] += seconds


def _split_off_dead_ends(stretches: Sequence[Stretch]) -> tuple[list[Stretch], list[Stretch]]:
    """The others, in their order, and the dead ends. Those have lost all their own steps, and undone no others."""
    earlier = list(stretches)
    built_on: list[Stretch] = []
    dead_ends: list[Stretch] = []
    while earlier:
        stretch = earlier.pop()
        if built_on and _is_a_dead_end(stretch, earlier, later=built_on[-1]):
            dead_ends.append(stretch)
        else:
            built_on.append(stretch)
    return built_on[::-1], dead_ends


def _is_a_dead_end(stretch: Stretch, earlier: Sequence[Stretch], later: Stretch) -> bool:
    """True if the later attempt began beyond its end, at a step that an earlier one had made."""
    is_passed_over = later.is_placed and stretch.is_placed and stretch.end < later.start
    return is_passed_over and any(one.start < later.start <= one.end for one in earlier)


def _spent(record: AttemptRecord) -> Spent:
    return record.training.spent if record.training else Spent()


def _unseen(record: AttemptRecord) -> float:
    """The seconds of an attempt that no node has accounted for."""
    return max(0.0, record.duration - _spent(record).total)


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
    is_whole = bool(attempts) and attempts[0].attempt == 0 and not books.may_have_lost_more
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
