"""One run of a job, put together from what its launchers recorded."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ptlaunch.explain.history import clocks, nodes, runs, track
from ptlaunch.explain.history.nodes import Node
from ptlaunch.explain.history.records import MOST_ATTEMPTS, Attempt, Launcher, Period, Sighting
from ptlaunch.model.finding import NODE_FAULTS, Finding, Outcome
from ptlaunch.model.timeline import Stage

_NEARLY_ALL = 0.95
_OF_A_LEAVER = ("terminated", "node-lost", "internal-error", *NODE_FAULTS)


def accounts(launchers: Iterable[Launcher]) -> list["Account"]:
    """The latest first."""
    found = []
    for run in runs.grouped(launchers):
        clocks.align(run)
        found.append(Account(run))
    return sorted(found, key=lambda account: (account.has_clock, account.end), reverse=True)


@dataclass
class Account:
    """Its times are by the lead's clock. Without one, the attempts are laid end to end from 0."""

    launchers: Sequence[Launcher]

    @property
    def job(self) -> str | None:
        return self.launchers[0].job

    @property
    def has_clock(self) -> bool:
        return self.launchers[0].has_clock

    @cached_property
    def start(self) -> float:
        starts = [attempt.started_at for attempt in self.attempts if attempt.started_at is not None]
        return min([*starts, *(launcher.started_at for launcher in self.launchers)])

    @cached_property
    def end(self) -> float:
        ends = [attempt.ended_at for attempt in self.attempts if attempt.ended_at is not None]
        return max([*ends, *(launcher.last_heard for launcher in self.launchers)])

    @cached_property
    def attempts(self) -> list[Attempt]:
        by_number: dict[int, Attempt] = {}
        for launcher in self.launchers:
            for attempt in launcher.attempts:
                known: Attempt | None = by_number.setdefault(attempt.number, attempt)
                if attempt.cause and not (known and known.cause):  # without the roll call, each node has its own record
                    by_number[attempt.number] = attempt
        for launcher in self.launchers:
            if (assignment := launcher.last_assignment) and assignment.attempt not in by_number:
                by_number[assignment.attempt] = _not_seen_to_end(launcher)
        for launcher in self.launchers:
            if launcher.lost_its_lead and (known := by_number.get(launcher.lost_its_lead[0])) and not known.ending:
                by_number[known.number] = self._without_its_lead(known, launcher)
        attempts = [by_number[number] for number in sorted(by_number)[-MOST_ATTEMPTS:]]
        return attempts if self.has_clock else _end_to_end(attempts)

    def _without_its_lead(self, attempt: Attempt, member: Launcher) -> Attempt:
        assert member.lost_its_lead
        _, when, words = member.lost_its_lead
        leads = (one for one in self.launchers if one.last_assignment and one.last_assignment.node_rank == 0)
        cause = Finding("node-lost", words, "", node_rank=0, host=next((one.host for one in leads), None))
        duration = max(0.0, member.on_leads_clock(when) - (attempt.started_at or 0.0))
        return replace(attempt, duration=duration, ending="node-lost", cause=cause)

    @property
    def attempt_count(self) -> int:
        return max(len(self.attempts), self.attempts[-1].number + 1) if self.attempts else 0

    @cached_property
    def outcome(self) -> Outcome | None:
        """That of most of the nodes that saw the last attempt. One that left on the way does not speak for the job."""
        latest = max(map(_latest_attempt, self.launchers))
        last = [launcher for launcher in self.launchers if _latest_attempt(launcher) == latest]
        ended = sorted((one for one in last if one.outcome), key=lambda one: one.last_heard, reverse=True)
        if not ended or any(_carries_on(launcher, ended[0]) for launcher in last):
            return None
        outcomes = [launcher.outcome for launcher in ended if launcher.outcome]
        [(exit_code, _)] = Counter(outcome.exit_code for outcome in outcomes).most_common(1)
        return next(outcome for outcome in outcomes if outcome.exit_code == exit_code)

    @cached_property
    def nodes(self) -> list[Node]:
        return nodes.of_run(self.launchers, self.attempts, self.end, is_over=self.outcome is not None)

    @property
    def size(self) -> int:
        return max((attempt.nnodes or len(attempt.members) for attempt in self.attempts), default=0)

    @cached_property
    def recorder(self) -> Launcher | None:
        """The launcher whose account of the time is taken for the job's: the fullest, if it covers the run."""
        fullest = max(self.launchers, key=lambda launcher: (_latest_attempt(launcher), sum(launcher.uses.values())))
        began = min((one.started_at for one in self.attempts if one.started_at is not None), default=self.start)
        return fullest if fullest.uses and sum(fullest.uses.values()) >= _NEARLY_ALL * (self.end - began) else None

    @property
    def recorded_nodes(self) -> int:
        return sum(bool(node.lives) for node in self.nodes)

    @cached_property
    def is_partial(self) -> bool:
        """True if the job may have gone on beyond these records: they have no end, or only that of a node that left."""
        if not self.has_clock or self.recorded_nodes >= self.size:
            return False
        cause = self.outcome.cause if self.outcome else None
        is_of_leavers = cause is not None and all(launcher.host == cause.host for launcher in self.launchers)
        return not self.outcome or bool(is_of_leavers and cause and cause.code in _OF_A_LEAVER)

    @cached_property
    def witnesses(self) -> list[Node]:
        """Whose time is taken for the job's: one node that trained and saw it all, or else every node with a record."""
        recorded = [node for node in self.nodes if node.lives]
        least = _NEARLY_ALL * (self.end - self.start)
        for node in recorded:
            has_trained = node.totals[Stage.TRAINING] > 0 or not self.attempts
            if has_trained and any(end - start >= least for start, end in node.lives):
                return [node]
        return recorded

    @cached_property
    def seconds_by_stage(self) -> dict[Stage, float]:
        """Of several witnesses, their shares, spread over the time in which any of them ran."""
        totals = {stage: sum(node.totals[stage] for node in self.witnesses) for stage in Stage}
        lives = [life for node in self.witnesses for life in node.lives]
        lived = sum(end - start for start, end in lives)
        covered = sum(end - start for start, end in track.union(lives))
        scale = covered / lived if lived else 1.0
        return {stage: seconds * scale for stage, seconds in totals.items()}

    @cached_property
    def sightings(self) -> list[Sighting]:
        """Each finding once, in order of time."""
        merged: dict[tuple[str, str], Sighting] = {}
        reporters: dict[tuple[str, str], set[object]] = {}
        for launcher in self.launchers:
            for key, own in launcher.sightings.by_message.items():
                merged[key] = _merged(merged.get(key), own, launcher)
                reporters.setdefault(key, set()).add(launcher.host or launcher)
                merged[key].nodes = len(reporters[key])
        for key, sighting in self._causes().items():
            if key not in merged:
                merged[key] = sighting
            elif sighting.count > max(1, len(merged[key].periods)):  # the attempts have every time that it came
                count = max(sighting.count, merged[key].count)
                merged[key] = replace(merged[key], count=count, periods=sighting.periods)
        return sorted(merged.values(), key=lambda one: one.periods[0].started_at if one.periods else self.end)

    def _causes(self) -> dict[tuple[str, str], Sighting]:
        """A node that came late has heard of earlier attempts, but has not seen their findings."""
        causes: dict[tuple[str, str], Sighting] = {}
        for attempt in self.attempts:
            if cause := attempt.cause:
                sighting = causes.setdefault((cause.code, cause.message), Sighting(cause.as_warning()))
                sighting.count += 1
                if self.has_clock and attempt.ended_at is not None:
                    sighting.periods.append(Period(attempt.ended_at, None, cause.began_at))
        return causes


def _not_seen_to_end(launcher: Launcher) -> Attempt:
    """A launcher that is told to stop writes no end for its attempt, only its own."""
    assignment, outcome = launcher.last_assignment, launcher.outcome
    assert assignment
    attempt = Attempt(assignment.attempt, assignment.nnodes, (), launcher.on_leads_clock(assignment.time), None, None)
    if not outcome:
        return attempt
    ending = "failed" if outcome.exit_code else "succeeded"
    if outcome.cause and outcome.cause.code in ("terminated", "node-lost"):
        ending = outcome.cause.code
    return replace(attempt, duration=launcher.track.now - assignment.time, ending=ending, cause=outcome.cause)


def _end_to_end(attempts: Sequence[Attempt]) -> list[Attempt]:
    laid, now = [], 0.0
    for attempt in attempts:
        laid.append(replace(attempt, started_at=now))
        now += attempt.duration or 0.0
    return laid


def _latest_attempt(launcher: Launcher) -> int:
    started = launcher.last_assignment.attempt if launcher.last_assignment else -1
    return max(started, launcher.attempts[-1].number if launcher.attempts else -1)


def _carries_on(launcher: Launcher, last_to_end: Launcher) -> bool:
    """It has no end, and was heard from well after the last that has."""
    return not launcher.outcome and launcher.last_heard > last_to_end.last_heard + clocks.NOTICEABLE


def _merged(known: Sighting | None, own: Sighting, launcher: Launcher) -> Sighting:
    """The times are those of the node that saw the most, and an error outranks a warning."""
    if known is None or _extent(own) > _extent(known):
        moved = launcher.on_leads_clock
        periods = [Period(moved(x.started_at), x.ended_at and moved(x.ended_at), x.began_at) for x in own.periods]
        best = replace(own, periods=periods)
    else:
        best = known
    for sighting in (known, own):
        if sighting and sighting.finding.severity == "error":
            best.finding = sighting.finding
    return best


def _extent(sighting: Sighting) -> tuple[int, bool]:
    return (sighting.count, any(period.ended_at for period in sighting.periods))
