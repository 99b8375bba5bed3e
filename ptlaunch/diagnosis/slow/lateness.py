"""Which ranks have been late for longer than chance explains.

A profile of long steps has only a few, and in those any rank may be the slowest. So each window's lag is added up as
in a CUSUM chart, and weighed against the noise from one window to the next.
"""

import math
import statistics
from collections import defaultdict, deque

from ptlaunch.diagnosis.slow import lags
from ptlaunch.diagnosis.slow.suspicions import JobWindow

_LOG_ODDS = 11.0
_KEPT_BEYOND = 1.5
"""Of what it takes. More would only delay the news that a rank keeps up again."""
_REMEMBERED = 24
_FEW_WINDOWS = 3.0
"""The noise is taken to be larger by this, over the number of windows that it comes from."""


class Lateness:
    def __init__(self) -> None:
        self._last: dict[int, float] = {}
        self._variances: deque[float] = deque(maxlen=_REMEMBERED)
        self._sums: dict[int, float] = {}
        self.beyond_chance: set[int] = set()

    def take(self, window: JobWindow) -> None:
        behind, last = _behind_the_others(window), self._last
        self._last = behind
        changes = [(lag - last[rank]) ** 2 / 2 for rank, lag in behind.items() if rank in last]
        if changes:
            self._variances.append(statistics.fmean(changes))
        if not self._variances:
            self._sums = {rank: max(0.0, lag - lags.LEAST) for rank, lag in behind.items()}
            return
        variance = statistics.fmean(self._variances) * (1 + _FEW_WINDOWS / len(self._variances))
        allowance = max(lags.LEAST, math.sqrt(variance) / 2)
        needed = max(lags.LEAST, _LOG_ODDS * variance / (2 * allowance))
        sums = {rank: self._sums.get(rank, 0.0) + lag - allowance for rank, lag in behind.items()}
        self._sums = {rank: min(total, _KEPT_BEYOND * needed) for rank, total in sums.items() if total > 0}
        self.beyond_chance = {rank for rank, total in self._sums.items() if total >= needed}


def _behind_the_others(window: JobWindow) -> dict[int, float]:
    """In operations, in the group where that is most. It is negative for a rank that is ahead."""
    groups: dict[str, dict[int, float]] = defaultdict(dict)
    for rank, own in window.ranks.items():
        for group, mean in zip(own.groups, own.mean_counts, strict=False):
            groups[group][rank] = mean
    behind: dict[int, float] = {}
    for means in groups.values():
        total, others = sum(means.values()), len(means) - 1
        for rank, mean in means.items() if others else ():
            behind[rank] = max(behind.get(rank, -math.inf), (total - mean) / others - mean)
    return behind
