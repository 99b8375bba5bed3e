"""Brings the nodes of one run onto the lead's clock. All start an attempt at one moment, and each has timed it."""

from collections.abc import Sequence

from ptlaunch.explain.history.records import Launcher

NOTICEABLE = 2.0


def align(launchers: Sequence[Launcher]) -> None:
    """For those that saw no attempt end, and so never heard the lead's time: they were killed, or still run."""
    assigned = [launcher for launcher in launchers if launcher.first_assignment]
    if any(launcher.attempts[0].is_of_one_node_among_many for launcher in assigned if launcher.attempts):
        return
    starts = {
        attempt.number: attempt.started_at
        for launcher in assigned
        for attempt in launcher.attempts
        if attempt.started_at is not None
    }
    peers: dict[int, Launcher] = {}
    for launcher in sorted(assigned, key=lambda one: (one.ahead is None, one.node_rank != 0)):
        assert launcher.first_assignment and launcher.last_assignment
        assignment = launcher.first_assignment
        peer = peers.setdefault(assignment.attempt, launcher)
        if launcher.ahead is None and assignment.attempt in starts:
            launcher.ahead = assignment.time - starts[assignment.attempt]
            if _was_only_late(launcher, peer):
                launcher.ahead = None
        for known in (assignment, launcher.last_assignment):
            starts.setdefault(known.attempt, launcher.on_leads_clock(known.time))


def _was_only_late(launcher: Launcher, peer: Launcher) -> bool:
    """Without the roll call each node starts when it can, but they still begin to train together."""
    own, others = launcher.track.first_trained_at, peer.track.first_trained_at
    if peer is launcher or own is None or others is None:
        return False
    together = peer.on_leads_clock(others)
    return abs(own - together) < abs(launcher.on_leads_clock(own) - together)
