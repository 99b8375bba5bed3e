"""Sorts events by the launcher that wrote them, and adds each to its record."""

from collections.abc import Callable
from dataclasses import replace

from ptlaunch.explain.history.fields import Fields
from ptlaunch.explain.history.records import Assignment, Launcher
from ptlaunch.explain.history.track import Track
from ptlaunch.model.events import TroubleEnded
from ptlaunch.model.timeline import Stage

_MOST_ON_A_HOST = 64


class EventSorter:
    """Events carry no process id, so a launcher is known by its job, its host and its node rank."""

    def __init__(self, on_new: Callable[[Launcher], None]) -> None:
        self._on_new = on_new
        self._unended: dict[tuple[str | None, str | None], list[Launcher]] = {}

    def take(self, event: Fields) -> None:
        name, time = event.needed("event", event.text("event")), event.needed("time", event.time("time"))
        launcher = self._writer(event, name, time)
        launcher.track.advance(time)
        _apply(event, name, launcher)
        if launcher.outcome:
            self.forget(launcher)

    def forget(self, launcher: Launcher) -> None:
        key = (launcher.job, launcher.host)
        others = [other for other in self._unended.pop(key, []) if other is not launcher]
        if others:
            self._unended[key] = others

    def _writer(self, event: Fields, name: str, time: float) -> Launcher:
        job, host, node_rank = event.name("job"), event.name("host"), event.integer("node")
        unended = self._unended.get((job, host), [])
        if name != "started" and (known := _likeliest(unended, name, node_rank, time)):
            known.node_rank = node_rank
            return known
        launcher = Launcher(job, host, node_rank, Track(time), has_start=name == "started")
        beside = [other for other in unended if node_rank is None or other.node_rank != node_rank]
        self._unended[job, host] = [launcher, *beside[:_MOST_ON_A_HOST]]
        self._on_new(launcher)
        return launcher


def _likeliest(newest_first: list[Launcher], name: str, node_rank: int | None, time: float) -> Launcher | None:
    """In an elastic job a launcher has no rank at first, and each attempt may give it another."""
    # Rotated files may be given in any order, so an event from before a launcher's first is not its own.
    possible = [launcher for launcher in newest_first if launcher.has_start or time >= launcher.track.started_at]
    same = [launcher for launcher in possible if launcher.node_rank == node_rank]
    if name == "attempt-started":
        unranked = [launcher for launcher in possible if launcher.node_rank is None and not launcher.first_assignment]
        return next(iter(unranked or same or possible), None)
    return next(iter(same), None)


def _apply(event: Fields, name: str, launcher: Launcher) -> None:
    """Other events only show that the launcher was alive."""
    now = launcher.track.now
    match name:
        case "started":
            launcher.track.enter(Stage.WAITING, now)
            launcher.platform = event.name("platform")
            launcher.versions = event.versions()
        case "stage":
            launcher.track.enter(event.stage("stage"), now)
        case "attempt-started":
            number = event.needed("attempt", event.integer("attempt"))
            launcher.take_assignment(Assignment(number, launcher.node_rank, event.integer("nnodes"), now))
        case "attempt-ended":
            _end_attempt(event, launcher)
        case "finding":
            launcher.sightings.add(event.needed("finding", event.part("finding")).finding(), now)
        case "finding-ended":
            code = event.needed("code", event.text("code", 60))
            launcher.sightings.end(TroubleEnded(code, event.text("message") or "", event.integer("rank")), now)
        case "lead-lost":
            words = (event.text("message") or "").removeprefix("stopping the workers: ")
            launcher.lost_its_lead = (event.integer("attempt") or 0, now, words)
        case "dropped":
            launcher.events_dropped += event.integer("events") or 0
        case "ended":
            _end(event, launcher)


def _end_attempt(event: Fields, launcher: Launcher) -> None:
    attempt, assignment = event.attempt(), launcher.last_assignment
    if assignment and assignment.attempt == attempt.number:
        if attempt.nnodes != assignment.nnodes:  # without the roll call, the record counts only this node
            attempt = replace(attempt, nnodes=assignment.nnodes)
        if attempt.started_at is None:  # the lead is of the first release
            attempt = replace(attempt, started_at=assignment.time)
        elif launcher.ahead is None or abs(assignment.time - attempt.started_at) < abs(launcher.ahead):
            launcher.ahead = assignment.time - attempt.started_at  # the least, since a busy node hears of a start late
    launcher.attempts.append(attempt)
    if attempt.cause:
        launcher.sightings.add(attempt.cause.as_warning(), launcher.track.now)
    launcher.sightings.attempt_ended()


def _end(event: Fields, launcher: Launcher) -> None:
    outcome = event.needed("exit_code", event.outcome())
    launcher.stated_totals, launcher.uses, launcher.losses = event.totals(), event.uses(), event.losses()
    launcher.outcome = outcome
    if outcome.cause:
        launcher.sightings.add_verdict(outcome.cause, launcher.track.now)
