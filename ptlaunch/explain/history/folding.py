"""Folds the nodes of a large job into a few rows: those that are alike share one, and the odd ones keep their own."""

import bisect
import operator
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ptlaunch.explain.history.account import Account
from ptlaunch.explain.history.costs import Costs
from ptlaunch.explain.history.nodes import Node

_UNFOLDED = 12
_MOST_BLAMED = 8
_MOST_GROUPS = 10
_SAMPLES = 200
_TOLERANCES = (6, 12, 24, 48)
"""The samples in which two nodes may differ and be alike. Each is tried until the groups are few enough."""
_ENOUGH_GROUPS = 6
_OVERLAP = 0.75


@dataclass(frozen=True)
class Row:
    nodes: Sequence[Node]
    is_alike: bool = True
    """False for the row of all that found no room."""

    @property
    def typical(self) -> Node:
        by_start = sorted(self.nodes, key=lambda node: node.lives[:1])
        return by_start[len(by_start) // 2]


def rows(account: Account, costs: Costs) -> list[Row]:
    """Of a large job, the node that cost the most comes first."""
    if len(account.nodes) <= _UNFOLDED:
        return [Row([node]) for node in account.nodes]
    blamed = _blamed(account, costs)
    groups = _groups([node for node in account.nodes if node not in blamed], account)
    groups.sort(key=len, reverse=True)
    odd = {group[0] for group in groups[:_MOST_GROUPS] if len(group) == 1}
    shown = [Row([node]) for node in blamed]
    shown += [Row(group) for group in groups[:_MOST_GROUPS] if len(group) > 1]
    shown += [Row([node]) for node in account.nodes if node in odd]
    rest = [node for group in groups[_MOST_GROUPS:] for node in group]
    return [*shown, Row(rest, is_alike=len(rest) == 1)] if rest else shown


def _blamed(account: Account, costs: Costs) -> list[Node]:
    """Those that cost the most, then those that ended the most attempts, then those that a finding singles out."""
    causes = [attempt.cause for attempt in account.attempts] + [account.outcome and account.outcome.cause]
    endings = Counter(cause.host for cause in causes if cause)
    hosts_by_code: dict[str, set[str | None]] = defaultdict(set)
    for sighting in account.sightings:
        hosts_by_code[sighting.finding.code].add(sighting.finding.host)
    mentions = Counter(host for hosts in hosts_by_code.values() if len(hosts) <= _MOST_BLAMED for host in hosts)
    sharing = Counter(node.host for node in account.nodes)
    named = [node for node in account.nodes if costs.by_host[node.host] or endings[node.host] or mentions[node.host]]
    named = [node for node in named if sharing[node.host] <= _MOST_BLAMED]
    named.sort(key=lambda node: (costs.by_host[node.host], endings[node.host], mentions[node.host]), reverse=True)
    return named[:_MOST_BLAMED]


def _groups(nodes: Sequence[Node], account: Account) -> list[list[Node]]:
    samples = {node: _samples(node, account.start, account.end) for node in nodes}
    kinds: dict[object, list[Node]] = defaultdict(list)
    for node in nodes:
        kinds[_kind(node)].append(node)
    groups: list[list[Node]] = []
    for tolerance in _TOLERANCES:
        groups = [group for kind in kinds.values() for group in _alike(kind, samples, tolerance)]
        if len(groups) - len(kinds) < _ENOUGH_GROUPS:
            break
    return groups


def _kind(node: Node) -> object:
    """Nodes that differ in this are never alike."""
    return (len(node.lives), tuple(code for _, code in node.exits), None if node.lives else id(node.attempts))


def _alike(nodes: Sequence[Node], samples: dict[Node, str], tolerance: int) -> list[list[Node]]:
    groups: list[list[Node]] = []
    for node in nodes:
        for group in groups[: 2 * _MOST_GROUPS]:
            differences = sum(map(operator.ne, samples[node], samples[group[0]]))
            if differences <= tolerance and _lived_together(node, group[0]):
                group.append(node)
                break
        else:
            groups.append([node])
    return groups


def _lived_together(node: Node, other: Node) -> bool:
    """Two short lives differ in few samples, wherever they lie. Nodes of one kind have equally many."""
    return all(
        min(end, others_end) - max(start, others_start) >= _OVERLAP * max(end - start, others_end - others_start)
        for (start, end), (others_start, others_end) in zip(node.lives, other.lives, strict=True)
    )


def _samples(node: Node, start: float, end: float) -> str:
    """The initial of its stage at even steps of the run."""
    if not node.pieces:
        return " " * _SAMPLES
    starts = [piece.start for piece in node.pieces]
    initials = [piece.main_stage.value[0] for piece in node.pieces]
    letters = []
    for step in range(_SAMPLES):
        time = start + (end - start) * (step + 0.5) / _SAMPLES
        index = bisect.bisect(starts, time) - 1
        letters.append(initials[index] if index >= 0 and time <= node.pieces[index].end else " ")
    return "".join(letters)
