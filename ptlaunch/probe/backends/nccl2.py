"""`ProcessGroupNCCL2`, which "nccl" means from torch 2.15, and its lazy form.

A hook records each operation before the backend gets it, and no dump makes a CUDA call.
"""

from __future__ import annotations

import os
import sys
from typing import Any

from .base import Backend, Recorder


def _has_no_watchdog() -> bool:
    """Then nothing marks an operation as ended, unless the script waits for it."""
    value = os.environ.get("TORCH_NCCL_BLOCKING_WAIT") or os.environ.get("NCCL_BLOCKING_WAIT", "")
    return value.lower() in ("1", "y", "yes", "t", "true")


class _Recorder(Recorder):
    numbers_apart = True  # it counts a group's gloo half too, and nothing in a graph's capture

    def __init__(self, backend: str) -> None:
        super().__init__("_dump_fr_trace_json", backend=backend)
        self._names: dict[int, str | None] = {}
        """Of the groups, by the recorder's numbers for them. Only an entry has both."""

    def counts(self) -> dict[str | None, int]:
        """The collectives and transfers that each group has queued, by its name."""
        last_queued = self.last_queued()
        if last_queued.keys() - self._names.keys():
            named = {entry["pg_id"]: entry["process_group"][0] for entry in self.entries()}
            self._names = {number: self._names.get(number) or named.get(number) for number in last_queued}
        return {self._names[number]: last_queued[number] + 1 for number in sorted(last_queued)}

    def entries_in_a_stall(self, backends: list[Backend]) -> list[dict[str, Any]]:
        """A group that was destroyed leaves its entries, and a later group may have its name."""
        entries = [] if _has_no_watchdog() else self.entries()
        names = {backend.name for backend in backends}
        latest = {entry["process_group"][0]: entry["pg_id"] for entry in entries}
        in_use = {number for name, number in latest.items() if name in names}
        return [entry for entry in entries if entry["pg_id"] in in_use]


class Nccl2(Backend):
    recorder: _Recorder = _Recorder("nccl2")

    def facts(self, last_queued: dict[int, int]) -> dict[str, Any]:
        world = sys.modules["torch.distributed.distributed_c10d"]._world
        is_recorded = self.group in getattr(world, "pg_flight_recorder_hooks", ()) and not _has_no_watchdog()
        last = (self.count() or 0) if is_recorded else -1
        return {"nccl": True, "timeout": self.timeout(), "recorded": is_recorded, "last_recorded": last}


class LazyNccl2(Nccl2):
    recorder = _Recorder("nccl-lazy")

    def count(self) -> int | None:
        """It has no count of its own, so with the recorder off there is none."""
        counts = self.recorder.counts()
        return counts.get(self.name, 0) if counts else None
