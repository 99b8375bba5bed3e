"""Which launchers ran together. A job's name is not enough, since a job may be run again, or twice at once."""

import bisect
from collections import defaultdict
from collections.abc import Iterable

from ptlaunch.explain.history.records import Assignment, Launcher

_NEIGHBOURS = 8
_WRONG_CLOCK = 24 * 3600.0
"""How far off a clock may be, if there is other evidence that its launcher belongs to a run."""
_USUAL_DRIFT = 120.0


def grouped(launchers: Iterable[Launcher]) -> list[list[Launcher]]:
    by_job: dict[str | None, list[Launcher]] = defaultdict(list)
    without_a_clock: dict[object, list[Launcher]] = defaultdict(list)
    for launcher in launchers:
        if launcher.has_clock:
            by_job[launcher.job].append(launcher)
        else:  # the lead's measure of the first attempt is in every node's report
            without_a_clock[launcher.attempts[0] if launcher.attempts else launcher.outcome].append(launcher)
    runs = [run.launchers for job in by_job.values() for run in _runs_of_a_job(job)]
    return [*runs, *without_a_clock.values()]


class _Run:
    def __init__(self, first: Launcher) -> None:
        self.launchers: list[Launcher] = []
        self.moment = _moment(first)
        self._start, self._end = first.started_at, first.last_heard
        self._places: set[object] = set()
        self._taken: set[object] = set()
        self._starts: dict[int, float] = {}
        self._sizes: dict[int, int | None] = {}
        self._lacks_its_start = not first.has_start
        self.add(first)

    def add(self, launcher: Launcher) -> None:
        self.launchers.append(launcher)
        self._start = min(self._start, launcher.started_at)
        self._end = max(self._end, launcher.last_heard)
        self._places.add(_place(launcher))
        if launcher.first_assignment:
            self._taken.add(_chair(launcher, launcher.first_assignment))
        for assignment in filter(None, (launcher.first_assignment, launcher.last_assignment)):
            self._starts.setdefault(assignment.attempt, launcher.on_leads_clock(assignment.time))
            self._sizes.setdefault(assignment.attempt, assignment.nnodes)
        for attempt in launcher.attempts if len(self.launchers) == 1 else ():
            self._sizes.setdefault(attempt.number, attempt.nnodes)
            if attempt.started_at is not None:
                self._starts.setdefault(attempt.number, attempt.started_at)
                self._start = min(self._start, attempt.started_at)

    def distance(self, launcher: Launcher) -> float | None:
        """In seconds. None if the launcher cannot have been part of this run."""
        assignment, moment = launcher.first_assignment, _moment(launcher)
        if assignment and _chair(launcher, assignment) in self._taken:
            return None
        outside = max(0.0, self._start - moment, moment - self._end)
        if outside > self._allowance(launcher):
            return None
        if assignment and assignment.attempt in self._starts:
            return abs(moment - self._starts[assignment.attempt])
        return outside

    def _allowance(self, launcher: Launcher) -> float:
        assignment = launcher.first_assignment
        is_known_here = _place(launcher) in self._places
        if is_known_here and (self._lacks_its_start or not launcher.has_start):  # two parts of one log
            return _WRONG_CLOCK
        if assignment and launcher.ahead is not None:
            return 0.0
        if assignment:
            fits_an_attempt = (
                assignment.attempt in self._starts and self._sizes[assignment.attempt] == assignment.nnodes
            )
            return _WRONG_CLOCK if fits_an_attempt else _USUAL_DRIFT
        return 0.0 if is_known_here else _USUAL_DRIFT


def _runs_of_a_job(launchers: list[Launcher]) -> list[_Run]:
    """Those whose times are surest come first, and lay out the runs that the others then join."""
    runs: list[_Run] = []
    for launcher in sorted(launchers, key=lambda one: (one.ahead is None, one.first_assignment is None, _moment(one))):
        place = bisect.bisect(runs, _moment(launcher), key=lambda run: run.moment)
        near = runs[max(0, place - _NEIGHBOURS) : place + _NEIGHBOURS]
        distances = {run: distance for run in near if (distance := run.distance(launcher)) is not None}
        if distances:
            min(distances, key=distances.__getitem__).add(launcher)
        else:
            runs.insert(place, _Run(launcher))
    return runs


def _moment(launcher: Launcher) -> float:
    """One at which its run surely went on. Its start is none, since a restarted pod may overlap the last run's end."""
    if launcher.first_assignment:
        return launcher.on_leads_clock(launcher.first_assignment.time)
    return (launcher.started_at + launcher.last_heard) / 2


def _place(launcher: Launcher) -> object:
    return launcher.host if launcher.node_rank is None else launcher.node_rank


def _chair(launcher: Launcher, assignment: Assignment) -> object:
    """No two launchers of one run have the same."""
    return (assignment.attempt, launcher.host if assignment.node_rank is None else assignment.node_rank)
