"""How long a process's steps take, from readings of its count."""

import statistics
from collections import deque
from collections.abc import Sequence

from ptlaunch.model.training import Count

_REMEMBERED = 31
_LEAST_FOR_REGULAR = 5
_MOST_SPREAD = 3.0
"""Between the quickest and the slowest quarter."""
_FURTHEST_AHEAD = 8


def made_by_all(counts: Sequence[int]) -> int:
    """On NCCL a rank queues steps that its peers never let it finish. One that is far behind has other work."""
    most = max(counts, default=0)
    return min((count for count in counts if count and count >= most - _FURTHEST_AHEAD), default=0)


class StepTimes:
    def __init__(self) -> None:
        self.count = Count()
        self._lengths: deque[float] = deque(maxlen=_REMEMBERED)

    def take(self, count: Count) -> None:
        before, self.count = self.count, count
        since, steps = (before.last_at, before.steps) if before.steps else (count.first_at, 1)
        if count.steps > steps:
            self._lengths.append((count.last_at - since) / (count.steps - steps))

    @property
    def usual(self) -> float | None:
        return statistics.median_low(self._lengths) if self._lengths else None

    @property
    def is_regular(self) -> bool:
        if len(self._lengths) < 2 or self.count.steps <= _LEAST_FOR_REGULAR:
            return False
        lengths, quarter = sorted(self._lengths), len(self._lengths) // 4
        return lengths[-1 - quarter] <= _MOST_SPREAD * lengths[quarter]
