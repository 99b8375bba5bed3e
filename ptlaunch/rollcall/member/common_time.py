"""Moments that are the same on every node, though no node's clock is trusted."""

import math
import random
from collections import deque
from dataclasses import dataclass

from ptlaunch.model.pace import SLOTS_IN_A_WINDOW

_REMEMBERED = 4


@dataclass(frozen=True)
class _Estimate:
    """A bound on the lead's clock minus this node's: at least `offset`, and at most `error` more."""

    offset: float
    error: float


class CommonTime:
    """Measures the lead's monotonic clock against this node's, by round trips.

    A question may wait at the lead, but its answer comes at once, so the quickest answer is believed.
    """

    def __init__(self, window: float) -> None:
        self.window = window
        self._estimates: deque[_Estimate] = deque(maxlen=_REMEMBERED)
        self._best = _Estimate(0.0, math.inf)

    @property
    def error(self) -> float:
        return self._best.error

    def measured(self, sent_at: float, leads_time: float, received_at: float) -> None:
        new = _Estimate(leads_time - received_at, received_at - sent_at)
        has_jumped = new.offset + new.error < self._best.offset or new.offset > self._best.offset + self._best.error
        if has_jumped:  # one of the two was frozen, or they have drifted
            self._estimates.clear()
        self._estimates.append(new)
        least = max(estimate.offset for estimate in self._estimates)
        most = min(estimate.offset + estimate.error for estimate in self._estimates)
        self._best = _Estimate(least, max(0.0, most - least))

    def slot_after(self, now: float) -> int:
        return math.floor((now + self._best.offset) / self.window * SLOTS_IN_A_WINDOW) + 1

    def moment_of(self, slot: int) -> float:
        """When to sample in a slot, by this node's clock.

        It is random, so that it cannot keep time with a job's steps.
        """
        return (slot + random.Random(slot).random()) * self.window / SLOTS_IN_A_WINDOW - self._best.offset
