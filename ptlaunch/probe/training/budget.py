"""Keeps a check's cost to a share of the job's time."""

from __future__ import annotations

from collections.abc import Iterable
from time import monotonic
from typing import Any

SHARE = 0.002
"""Of the job's time, for each of the three checks."""
_HEAD_START = 0.05
"""Seconds that a check may spend before it has earned them."""
_GPU_BYTES_A_SECOND = 3e11
"""Less than any GPU for training reads."""


def on_the_gpu(read: Iterable[Any]) -> float:
    """The seconds that reading these tensors takes there, which the host cannot measure."""
    return float(sum(tensor.nbytes for tensor in read if tensor.is_cuda) / _GPU_BYTES_A_SECOND)


class Budget:
    def __init__(self) -> None:
        self._paid_off_at = monotonic() - _HEAD_START / SHARE

    def allows(self) -> bool:
        return monotonic() >= self._paid_off_at

    def spend(self, seconds: float) -> None:
        self._paid_off_at = max(self._paid_off_at, monotonic() - _HEAD_START / SHARE) + seconds / SHARE
