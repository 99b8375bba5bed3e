"""Keeps a check's cost to a share of the job's time."""

from __future__ import annotations

from collections.abc import Iterable
from time import monotonic
from typing import Any

OF_THE_SMALL_PARAMETER = 0.003
OF_ALL_PARAMETERS = 0.0007
OF_REPLICAS = 0.0007
_HEAD_START = 15.0
"""A check may spend its share of so many seconds before they have passed."""
_GPU_BYTES_A_SECOND = 3e11
"""Less than any GPU for training reads."""


def on_the_gpu(read: Iterable[Any]) -> float:
    """The seconds that reading these tensors takes there, which the host cannot measure."""
    return float(sum(tensor.nbytes for tensor in read if tensor.is_cuda) / _GPU_BYTES_A_SECOND)


class Budget:
    def __init__(self, share: float) -> None:
        self._share = share
        self._paid_off_at = monotonic() - _HEAD_START

    def allows(self) -> bool:
        return monotonic() >= self._paid_off_at

    def spend(self, seconds: float) -> None:
        """Of its thread's time, so that a busy machine does not make the checks rare."""
        self._paid_off_at = max(self._paid_off_at, monotonic() - _HEAD_START) + seconds / self._share
