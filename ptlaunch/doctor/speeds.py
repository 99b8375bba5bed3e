"""Picks out the nodes that `ptlaunch doctor --job` measured as markedly slower than the rest."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from ptlaunch.model.finding import Finding

_MARKEDLY = 3
_MEASURES = (
    ("compute", "computes", "GFLOP/s", 1e9, "check its CPU limit, its other load and its GPUs' clocks"),
    ("link", "transfers", "MB/s", 1e6, "check its network interface, link speed and packet loss"),
)


def slow_nodes(ranks: Sequence[Mapping[str, Any]]) -> list[Finding]:
    findings = []
    for key, verb, unit, scale, hint in _MEASURES:
        measured = sorted((rank for rank in ranks if rank[key]), key=lambda rank: -rank[key])
        slowest = {rank["node_rank"]: rank for rank in measured}
        typical = statistics.median_high(rank[key] for rank in slowest.values()) if slowest else 0
        for node, rank in slowest.items():
            if rank[key] * _MARKEDLY < typical:
                message = (
                    f"node {node} ({rank['host']}) {verb} at {rank[key] / scale:.1f} {unit}, and the typical node at"
                    f" {typical / scale:.1f}"
                )
                findings.append(Finding("slow-node", message, hint, (), "warning", rank["rank"], node, rank["host"]))
    return findings
