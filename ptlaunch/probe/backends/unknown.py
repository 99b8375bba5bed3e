"""Any other backend, such as Intel's XCCL. It is taken to queue its operations, like NCCL with its recorder off."""

from __future__ import annotations

from typing import Any

from .base import Backend


class Unknown(Backend):
    def facts(self, last_queued: dict[int, int]) -> dict[str, Any]:
        return {"nccl": True, "timeout": self.timeout(), "unknown_backend": type(self.instance).__name__}
