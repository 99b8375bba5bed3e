"""A report, as the record of the launcher that wrote it."""

from itertools import zip_longest

from ptlaunch.explain.history.fields import Fields
from ptlaunch.explain.history.records import Assignment, Attempt, Launcher
from ptlaunch.explain.history.track import Track
from ptlaunch.model.timeline import Stage


def launcher_of(report: Fields) -> Launcher:
    started_at = report.time("started_at")
    launcher = Launcher(
        job=report.name("job"),
        host=report.name("host"),
        node_rank=report.integer("node"),
        track=Track(started_at or 0.0),
        has_clock=started_at is not None,
        is_from_a_report=True,
        platform=report.name("platform"),
        versions=report.versions(),
        outcome=report.outcome(),
        stated_totals=report.totals(),
        uses=report.uses(),
        losses=report.losses(),
    )
    launcher.attempts.extend(part.attempt() for part in report.parts("attempts"))
    _read_findings(report, launcher)
    if launcher.has_clock:
        _read_stages(report, launcher.track)
        launcher.ahead = _ahead_of_the_lead(report, launcher)
        _find_assignments(launcher)
    return launcher


def _read_findings(report: Fields, launcher: Launcher) -> None:
    found = [part.finding() for part in report.parts("findings")]
    times = report.times("finding_times")[: len(found)]
    ends = report.times("finding_end_times")[: len(found)]
    cause = launcher.outcome.cause if launcher.outcome else None
    for finding, when, ended_at in zip_longest(found, times, ends):
        if finding != cause:
            launcher.sightings.add(finding, when, ended_at)
    if cause:
        launcher.sightings.add_verdict(cause, report.time("ended_at"))


def _read_stages(report: Fields, track: Track) -> None:
    for span in report.parts("stages"):
        start = span.needed("started_at", span.time("started_at"))
        track.enter(span.stage("stage"), start)
        track.advance(start + (span.seconds("duration") or 0.0))
    track.advance(report.time("ended_at") or 0.0)


def _ahead_of_the_lead(report: Fields, launcher: Launcher) -> float | None:
    """Both clocks have timed the first attempt's start, and nearly the last one's end. The smaller gap is believed."""
    starts = (span.time("started_at") for span in report.parts("stages") if span.stage("stage") is Stage.STARTING)
    own_start = next(starts, None)
    if own_start is None or not launcher.attempts:
        return None
    first, last = launcher.attempts[0], launcher.attempts[-1]
    if first.number or first.started_at is None or last.ended_at is None:
        return None
    return min(own_start - first.started_at, launcher.track.now - last.ended_at, key=abs)


def _find_assignments(launcher: Launcher) -> None:
    """A launcher that came late also has the attempts before it, from the lead."""
    ahead = launcher.ahead or 0.0
    for attempt in launcher.attempts:
        if attempt.started_at is None or launcher.host not in attempt.members:
            continue
        if attempt.started_at + (attempt.duration or 0.0) >= launcher.started_at:
            node_rank = _rank_in(attempt, launcher)
            launcher.take_assignment(Assignment(attempt.number, node_rank, attempt.nnodes, attempt.started_at + ahead))


def _rank_in(attempt: Attempt, launcher: Launcher) -> int | None:
    """A report states only the last rank, which in an elastic job may not have been the first."""
    if len(attempt.members) > 1 and attempt.members.count(launcher.host or "") == 1:
        return attempt.members.index(launcher.host)
    return launcher.node_rank
