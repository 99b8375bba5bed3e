"""gloo. Its count includes transfers. Its recorder has them only from torch 2.16, where a hook does the recording."""

from __future__ import annotations

import json
import sys
from typing import Any

from .base import Backend, Recorder


def _is_recorded_by_a_hook() -> bool:
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    return "gloo" not in getattr(c10d, "_FR_SELF_RECORDING_BACKENDS", ["gloo"])


class _Recorder(Recorder):
    is_of_a_gpu = False

    def is_busy(self) -> bool:
        """True if a collective has not ended."""
        statuses = json.loads(self.dump()).get("pg_status", {}).values()
        counts = [(int(s["last_enqueued_collective"]), int(s["last_completed_collective"])) for s in statuses]
        if not _is_recorded_by_a_hook():
            return any(queued > max(completed, 0) for queued, completed in counts)
        # The hook's numbers include transfers, which may stay open or end out of turn.
        may_be_busy = any(queued != completed for queued, completed in counts)
        return may_be_busy and any(not (entry["is_p2p"] or entry["retired"]) for entry in self.entries(True))

    def entries_in_a_stall(self, backends: list[Backend]) -> list[dict[str, Any]]:
        return self.entries() if self.is_busy() else []

    def queued_a_transfer(self, backends: list[Backend]) -> bool:
        if _is_recorded_by_a_hook():
            return super().queued_a_transfer(backends)
        recorded = sum(max(0, number) for number in self.last_queued().values())
        return 0 < recorded < sum(backend.count() or 0 for backend in backends)


class Gloo(Backend):
    recorder: _Recorder = _Recorder("_dump_fr_trace_json")

    def facts(self, last_queued: dict[int, int]) -> dict[str, Any]:
        return {"recorded": bool(last_queued)}
