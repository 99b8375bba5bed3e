"""The nodes of one run. A node is a host, with each launcher that ran there in turn."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ptlaunch.explain.history import track
from ptlaunch.explain.history.records import Attempt, Launcher
from ptlaunch.explain.history.track import Piece
from ptlaunch.model.timeline import Stage


@dataclass(eq=False)
class Node:
    """Its times are by the lead's clock."""

    host: str
    rank: int | None = None
    pieces: list[Piece] = field(default_factory=list)
    totals: dict[Stage, float] = field(default_factory=lambda: dict.fromkeys(Stage, 0.0))
    lives: list[tuple[float, float]] = field(default_factory=list)
    """From each launcher's start to its end. Empty for a node that is known only as a member of attempts."""
    exits: list[tuple[float, int | None]] = field(default_factory=list)
    """When each launcher ended, and its exit code. None if it vanished."""
    attempts: list[Attempt] = field(default_factory=list)
    """Only for a node without lives."""


def of_run(launchers: Sequence[Launcher], attempts: Sequence[Attempt], end: float, is_over: bool) -> list[Node]:
    by_number = {attempt.number: attempt for attempt in attempts}
    latest = max(by_number, default=0)
    nodes = []
    for series in _series([launcher for launcher in launchers if launcher.has_clock]):
        node = Node(series[0].host or "unknown host", series[-1].node_rank)
        for launcher, successor in zip(series, [*series[1:], None], strict=True):
            until = _last_alive(launcher, successor, by_number, end)
            _add_life(node, launcher, until)
            if launcher.outcome:
                node.exits.append((until, launcher.outcome.exit_code))
            elif _has_vanished(launcher, successor, latest, is_over):
                node.exits.append((until, None))
        nodes.append(node)
    nodes.sort(key=lambda node: (node.rank is None, node.rank, node.lives[0]))
    return [*nodes, *_other_members(attempts, {node.host for node in nodes})]


def _series(launchers: Sequence[Launcher]) -> list[list[Launcher]]:
    """Launchers that share a host at one time are nodes of their own."""
    by_host: dict[str | None, list[list[Launcher]]] = defaultdict(list)
    for launcher in sorted(launchers, key=lambda one: one.started_at):
        free = [series for series in by_host[launcher.host] if _may_follow(launcher, series[-1])]
        if free:
            min(free, key=lambda series: series[-1].node_rank != launcher.node_rank).append(launcher)
        else:
            by_host[launcher.host].append([launcher])
    return [series for on_a_host in by_host.values() for series in on_a_host]


def _may_follow(launcher: Launcher, earlier: Launcher) -> bool:
    if launcher.node_rank is not None and launcher.node_rank == earlier.node_rank:
        return True
    if launcher.first_assignment and earlier.last_assignment:
        return (
            launcher.first_assignment.attempt > earlier.last_assignment.attempt
            and launcher.started_at >= earlier.last_heard
        )
    return earlier.outcome is not None and launcher.started_at >= earlier.last_heard


def _last_alive(launcher: Launcher, successor: Launcher | None, attempts: Mapping[int, Attempt], end: float) -> float:
    """A node that trains writes nothing, so one without an end is taken to have lasted as long as its attempt."""
    if launcher.outcome or launcher.is_from_a_report or not launcher.last_assignment:
        return launcher.last_heard
    attempt = attempts.get(launcher.last_assignment.attempt)
    limits = [end]
    if attempt and attempt.ended_at is not None:
        limits.append(attempt.ended_at)
    if successor:
        limits.append(successor.on_leads_clock(successor.track.known_from))
    return max(launcher.last_heard, min(limits))


def _has_vanished(launcher: Launcher, successor: Launcher | None, latest_attempt: int, is_over: bool) -> bool:
    if launcher.is_from_a_report:  # it may just be an earlier copy
        return False
    if successor:
        return successor.has_start
    return is_over or (launcher.last_assignment is not None and launcher.last_assignment.attempt < latest_attempt)


def _add_life(node: Node, launcher: Launcher, until: float) -> None:
    ahead = launcher.ahead or 0.0
    own_end = launcher.track.now + (until - launcher.last_heard)
    pieces = [piece.moved(-ahead) for piece in launcher.track.pieces(own_end)]
    node.pieces += pieces
    if node.lives and not launcher.has_start:  # the next part of one log
        node.lives[-1] = (node.lives[-1][0], until)
    else:
        node.lives.append((launcher.started_at, until))
    stated = launcher.stated_totals if launcher.has_start else None
    for stage, seconds in (stated or track.totals(pieces)).items():
        node.totals[stage] += seconds


def _other_members(attempts: Sequence[Attempt], known: set[str]) -> list[Node]:
    """Those with the same attempts share one list of them, since there may be thousands of both."""
    places: dict[tuple[str, ...], int] = defaultdict(int)
    for place, attempt in enumerate(attempts):
        places[attempt.members] |= 1 << place
    bits_of: dict[str, int] = defaultdict(int)
    for members, bits in places.items():
        for host in members:
            if host not in known:
                bits_of[host] |= bits
    lists = {bits: [one for place, one in enumerate(attempts) if bits >> place & 1] for bits in set(bits_of.values())}
    return [Node(host, attempts=lists[bits]) for host, bits in bits_of.items()]
