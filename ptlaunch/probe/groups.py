"""A rank's progress in its process groups. All of this is private to torch, so any part may be missing."""

from __future__ import annotations

import contextlib
import json
import sys
from typing import Any

_MOST_GROUPS = 64
_MOST_MEMBERS = 128


def _c10d() -> Any:
    return sys.modules.get("torch.distributed.distributed_c10d")


def initialised() -> bool:
    return getattr(getattr(_c10d(), "_world", None), "default_pg", None) is not None


def progress() -> list[dict[str, Any]]:
    groups = []
    with contextlib.suppress(Exception):
        world = _c10d()._world
        for group, name in list(world.pg_names.items())[:_MOST_GROUPS]:
            ranks = world.pg_group_ranks.get(group, ())
            listed = group is not world.default_pg and len(ranks) <= _MOST_MEMBERS
            groups.append({"name": str(name), "started": _started(group), "members": list(ranks) if listed else None})
    return groups


def _started(group: Any) -> int:
    try:
        return int(group._get_sequence_number_for_group())
    except Exception:
        return 0


class Recorder:
    """Asks torch's flight recorder which collectives have started and not ended."""

    def __init__(self) -> None:
        self.available = False
        self.nccl_changes = 0
        self._nccl: list[dict[str, str]] = []
        self._asked: object = None
        self._pending: dict[str, str | None] = {}

    def pending(self, groups: list[dict[str, Any]]) -> dict[str, str | None]:
        """Each waiting group's name, with the operation if it is known."""
        gloo, nccl = self._summary("_dump_fr_trace_json"), self._summary("_dump_nccl_trace_json")
        self.available = bool(gloo or nccl)
        self.nccl_changes, self._nccl = self.nccl_changes + (nccl != self._nccl), nccl
        if (gloo, nccl, groups) != self._asked:  # the full dump takes up to 0.1 s
            self._asked, self._pending = (gloo, nccl, [dict(group) for group in groups]), {}
            # NCCL's entries are left alone: dumping them queries CUDA events from this thread.
            for started in _unfinished(nccl):
                self._pending[next((g["name"] for g in groups if g["started"] == started), groups[0]["name"])] = None
            if _unfinished(gloo):
                for entry in reversed(self._dump("_dump_fr_trace_json", True).get("entries", ())):
                    if entry.get("retired") is False:
                        self._pending[entry["process_group"][0]] = entry["profiling_name"].rpartition(":")[2]
        return self._pending

    def _summary(self, function: str) -> list[dict[str, str]]:
        return list(self._dump(function, False).get("pg_status", {}).values())

    @staticmethod
    def _dump(function: str, entries: bool) -> dict[str, Any]:
        try:
            return dict(json.loads(getattr(sys.modules["torch._C._distributed_c10d"], function)(entries, False)))
        except Exception:
            return {}


def _unfinished(statuses: list[dict[str, str]]) -> list[int]:
    counts = [(int(s.get("last_enqueued_collective", 0)), int(s.get("last_completed_collective", 0))) for s in statuses]
    return [started for started, completed in counts if started > max(completed, 0)]
