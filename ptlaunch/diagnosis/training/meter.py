"""Follows one node through one attempt: its steps, its saves, and what each second was used for."""

import statistics
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ptlaunch.diagnosis.training.pauses import Doing, Pause
from ptlaunch.diagnosis.training.step_times import StepTimes, made_by_all
from ptlaunch.model.pace import StackSample
from ptlaunch.model.training import Save, Spent, Training

_REMEMBERED = 31
_WORTH_A_REASON = 0.5


@dataclass(frozen=True)
class Sight:
    """One rank, at one moment."""

    rank: int
    times: StepTimes
    sample: StackSample | None = None
    has_worked: bool = False
    """Since it last moved, in any thread or child."""
    is_in_an_evaluation: bool = False
    """By the source of the lines that it is at."""


@dataclass(frozen=True)
class Moment:
    now: float
    """By the monotonic clock."""
    wall: float
    ranks: Sequence[Sight]
    trains: bool = True
    is_ending: bool = False
    """A rank has failed, or all were told to stop."""
    stalled_for: float | None = None
    """Set while a stall is reported."""


class Meter:
    def __init__(self, now: float) -> None:
        self._began = self._now = self._stepped_at = self._excused_at = now
        self._trains_from: float | None = None
        self._pause = Pause()
        self._spent: dict[str, float] = defaultdict(float)
        self._lengths: deque[float] = deque(maxlen=_REMEMBERED)
        """Of steps with no save beside them."""
        self._stepping: set[StepTimes] = set()
        self._steps_of_earlier_processes = 0
        self._stalled_before_any_step = 0.0
        self._is_stalled = False
        self._saved_at: dict[int, float | None] = {}
        self._known = Training()

    @property
    def awaits_a_step(self) -> bool:
        """For longer than usual."""
        return self._now - self._stepped_at > (self._known.step_seconds or 0.0)

    @property
    def lacks_a_step(self) -> bool:
        """For so long that it is worth reading the script to see why."""
        usual = self._known.step_seconds
        return usual is not None and self._now - self._stepped_at > usual + _WORTH_A_REASON

    def take(self, moment: Moment) -> None:
        seconds, self._now = moment.now - self._now, moment.now
        if moment.trains and self._trains_from is None:
            self._trains_from = moment.now
        self._follow_the_pause(moment, seconds)
        first = max(moment.ranks, key=lambda one: (one.times.count.steps, -one.times.count.last_at), default=None)
        stepping = {one.times for one in moment.ranks if one.times.count.steps}
        if stepping and self._stepping and not stepping & self._stepping:
            self._begin_again()
        self._stepping = stepping or self._stepping
        savers = self._take_saves(moment)
        self._pause.savers |= {rank for rank, steps in savers.items() if not first or steps < first.times.count.steps}
        if first and stepping:
            self._take_steps(first.times, moment)
        self._pause.savers |= {rank for rank, steps in savers.items() if first and steps >= first.times.count.steps}
        self._take_notes(moment)

    def _follow_the_pause(self, moment: Moment, seconds: float) -> None:
        samples = {one.rank: one.sample for one in moment.ranks if one.sample}
        delegates = any(one.has_worked and one.sample and _sleeps_by_itself(one.sample) for one in moment.ranks)
        self._pause.has_work_aside |= delegates
        self._pause.evaluators = {one.rank for one in moment.ranks if one.is_in_an_evaluation}
        if self._pause.add(seconds, samples, moment.is_ending) or delegates:
            self._excused_at = moment.now
        is_stalled = moment.stalled_for is not None and moment.stalled_for >= 1.0
        if is_stalled and not moment.is_ending:
            # The word that a stall is over comes after its first step, so it counts for the pause in which it began.
            self._pause.was_reported |= not self._is_stalled
            if not self._known.steps:
                self._stalled_before_any_step += seconds if self._is_stalled else moment.stalled_for or 0.0
        self._is_stalled = is_stalled

    def _begin_again(self) -> None:
        """Other processes now make the steps. If the earlier ones failed, what they did may be done again."""
        self._steps_of_earlier_processes = self._known.steps
        self._known = replace(self._known, steps_before=None)
        if self._pause.seconds[Doing.ENDING]:
            self._spent["unknown"] += self._spent.pop("stepping", 0.0)
            self._pause.seconds = defaultdict(float, {Doing.ENDING: self._now - self._stepped_at})

    def _take_saves(self, moment: Moment) -> dict[int, int]:
        """The ranks that have saved since the last moment, each with its steps before that."""
        savers, save = {}, self._known.save
        if save and save.steps >= self._known.steps:
            save = replace(save, until=moment.wall)
        for one in moment.ranks:
            count, saved_at = one.times.count, one.times.count.notes.saved_at
            if saved_at and saved_at != self._saved_at.get(one.rank):
                self._saved_at[one.rank] = saved_at
                savers[one.rank] = count.notes.saved_after or 0
                steps = self._steps_of_earlier_processes + savers[one.rank]
                began_at = save.at if save and save.steps == steps else saved_at
                save = Save(steps, began_at, moment.wall, count.notes.saved_to)
        self._known = replace(self._known, save=save)
        return savers

    def _take_steps(self, times: StepTimes, moment: Moment) -> None:
        count, known = times.count, self._known
        total = self._steps_of_earlier_processes + count.steps
        if total <= known.steps:
            return
        steps = total - known.steps
        if not known.steps:
            self._spent.update(self._before_any_step(count.first_at))
            self._pause, self._stepped_at, steps = Pause(), count.first_at, steps - 1
        if steps:
            length = max(0.0, count.last_at - self._stepped_at)
            for name, seconds in self._pause.divide(length, self._usual, steps).items():
                self._spent[name] += seconds
            if not self._pause.savers:
                self._lengths.append(length / steps)
            self._pause, self._stepped_at = Pause(), count.last_at
        self._known = replace(known, steps=total, step_seconds=times.usual, is_regular=times.is_regular)

    def _take_notes(self, moment: Moment) -> None:
        notes, known = [one.times.count.notes for one in moment.ranks], self._known
        numbers = [one.steps_before for one in notes if one.steps_before is not None]
        loaded = [one for one in (known.loaded_from, *(one.loaded_from for one in notes)) if one is not None]
        self._known = replace(
            known,
            steps_before=max(numbers) if numbers and not self._steps_of_earlier_processes else known.steps_before,
            had_state=known.had_state or any(one.had_state for one in notes),
            changed_optimizer=bool(self._steps_of_earlier_processes) or any(one.changed_optimizer for one in notes),
            loaded_from=max(loaded, default=None),
        )

    @property
    def _usual(self) -> float | None:
        return statistics.median_low(self._lengths) if self._lengths else None

    def _before_any_step(self, until: float) -> dict[str, float]:
        left, shares = until - self._began, {}
        claims = {
            "first_compiling": self._pause.seconds[Doing.COMPILING],
            "ending": self._pause.seconds[Doing.ENDING],
            "stalled": self._stalled_before_any_step,
            "importing": (self._trains_from or until) - self._began,
        }
        for name, seconds in claims.items():
            shares[name] = max(0.0, min(seconds, left))
            left -= shares[name]
        return shares | {"preparing": max(0.0, left)}

    @property
    def training(self) -> Training:
        spent = defaultdict(float, self._spent)
        if not self._known.steps:
            spent.update(self._before_any_step(self._now))
        else:
            for name, seconds in self._pause.divide(max(0.0, self._now - self._stepped_at), self._usual, 0).items():
                spent[name] += seconds
            first_step = min(self._usual or 0.0, spent["preparing"])
            spent["preparing"] -= first_step
            spent["stepping"] += first_step
        unexplained = round(self._now - max(self._stepped_at, self._excused_at), 2)
        rounded = Spent(**{name: round(seconds, 3) for name, seconds in spent.items()})
        steps = self._steps_of_earlier_processes + made_by_all([times.count.steps for times in self._stepping])
        return replace(self._known, steps=steps, unexplained=unexplained, spent=rounded)


def _sleeps_by_itself(sample: StackSample) -> bool:
    return sample.is_asleep and sample.activity != "waiting"
