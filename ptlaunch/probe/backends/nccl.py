"""`ProcessGroupNCCL`, which "nccl" means up to torch 2.14. Its recorder numbers each group by the backend's `uid`."""

from __future__ import annotations

from typing import Any

from .base import Backend, Recorder


def _uid(backend: Backend) -> int:
    return int(getattr(backend.instance, "uid", -1))


class _Recorder(Recorder):
    def entries_in_a_stall(self, backends: list[Backend]) -> list[dict[str, Any]]:
        """Queries a CUDA event for each unfinished entry, and holds the GIL for up to 0.1 s."""
        queued = self.last_queued().values()
        # With TORCH_NCCL_BLOCKING_WAIT no watchdog retires an entry, and its events may have been freed.
        if not queued or min(queued) < 0 or not self.entries(only_active=True):
            return []
        uids = set(map(_uid, backends))
        return [entry for entry in self.entries() if entry["pg_id"] in uids]

    def queued_a_transfer(self, backends: list[Backend]) -> bool:
        """Transfers have numbers of their own, and the recorder keeps the last number of either kind."""
        before = [backend.count() or 0 for backend in backends]
        last_queued = self.last_queued()
        for backend, count in zip(backends, before):  # noqa: B905 (the probe runs on Python 3.8)
            number = last_queued.get(_uid(backend), -1)
            if number > 0 and not count - 2 <= number <= (backend.count() or 0):  # it is counted before it is recorded
                return True
        return False


class Nccl(Backend):
    recorder = _Recorder("_dump_nccl_trace_json")

    def facts(self, last_queued: dict[int, int]) -> dict[str, Any]:
        last = last_queued.get(_uid(self), -1)
        return {"nccl": True, "timeout": self.timeout(), "recorded": last >= 0, "last_recorded": last}
