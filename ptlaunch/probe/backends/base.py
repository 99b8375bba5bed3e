"""The interface to a backend and to its flight recorder. All of it is private to torch, so any call may raise."""

from __future__ import annotations

import json
import sys
from typing import Any


class Recorder:
    """One of torch's flight recorders. Each kind of backend has its own, for all of its groups."""

    is_of_a_gpu = True
    """Its entries are read only in a stall."""
    numbers_apart = False
    """Its numbers for a group's collectives need not be the group's own count."""

    def __init__(self, function: str, **arguments: str) -> None:
        self._function = function
        self._arguments = arguments

    def dump(self, entries: bool = False, only_active: bool = False) -> bytes:
        """Without entries it takes microseconds, takes no lock, and makes no CUDA call."""
        try:
            function = getattr(sys.modules["torch._C._distributed_c10d"], self._function)
            return bytes(function(entries, only_active, **self._arguments))
        except Exception:
            return b"{}"

    def last_queued(self) -> dict[int, int]:
        """What each group has queued last, by the recorder's own number for the group. Empty while it is off."""
        return self._statuses("last_enqueued_collective")

    def last_completed(self) -> dict[int, int]:
        return self._statuses("last_completed_collective")

    def _statuses(self, key: str) -> dict[int, int]:
        statuses = json.loads(self.dump()).get("pg_status", {})
        return {int(number): int(status[key]) for number, status in statuses.items()}

    def entries(self, only_active: bool = False) -> list[dict[str, Any]]:
        return list(json.loads(self.dump(True, only_active)).get("entries", []))

    def entries_in_a_stall(self, backends: list[Backend]) -> list[dict[str, Any]]:
        """The entries of these groups, if they are worth reading and safe to read."""
        raise NotImplementedError

    def queued_a_transfer(self, backends: list[Backend]) -> bool:
        """True if one of these groups has lately queued a send or a recv. It may be wrong now and then."""
        return any(entry["is_p2p"] for entry in self.entries(only_active=True))


class Backend:
    """One process group's. This class itself serves those that have no recorder and block in their calls."""

    recorder: Recorder | None = None

    def __init__(self, group: Any, name: str, instance: Any) -> None:
        self.group = group
        self.name = name
        self.instance = instance

    def count(self) -> int | None:
        """How many operations the group has started; None if the backend does not count."""
        try:
            return int(self.group._get_sequence_number_for_group())
        except Exception:
            return None

    def facts(self, last_queued: dict[int, int]) -> dict[str, Any]:
        """Fields of `model.ranks.Group`. `last_queued` is from its recorder."""
        return {}

    def timeout(self) -> float | None:
        try:
            return float(self.instance.options._timeout.total_seconds())
        except Exception:
            return None
