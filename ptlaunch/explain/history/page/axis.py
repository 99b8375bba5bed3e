"""The timeline's axis: where a moment lies, and which moments get a label."""

import math
import time
from dataclasses import dataclass

from ptlaunch.explain.history import words

_MINUTE, _HOUR, _DAY = 60, 3600, 86400
_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, _HOUR, 2 * _HOUR, 3 * _HOUR, 6 * _HOUR, 12 * _HOUR)
_MOST_TICKS = 7
_MARGIN = 0.03
"""A label nearer to an end would stick out."""


@dataclass(frozen=True)
class Axis:
    start: float
    end: float
    has_clock: bool

    @property
    def seconds(self) -> float:
        return max(self.end - self.start, 0.001)

    def place(self, moment: float) -> float:
        """From 0 to 1."""
        return min(1.0, max(0.0, (moment - self.start) / self.seconds))

    def ticks(self) -> list[tuple[float, str]]:
        least = self.seconds / _MOST_TICKS
        step = next((step for step in _STEPS if step >= least), math.ceil(least / _DAY) * _DAY)
        moments = range(math.ceil(self.start / step) * step, math.floor(self.end) + 1, step)
        inside = [moment for moment in moments if _MARGIN <= self.place(moment) <= 1 - _MARGIN]
        return [(self.place(moment), self._label(moment, step)) for moment in inside]

    def _label(self, moment: int, step: int) -> str:
        if not self.has_clock:
            return f"{moment} s" if step < _MINUTE else words.length(moment)
        if step >= _HOUR and moment % _DAY == 0:
            return time.strftime("%b %d", time.gmtime(moment))
        return time.strftime("%H:%M:%S" if step < _MINUTE else "%H:%M", time.gmtime(moment))
