"""What the probe can read of each of torch's backends. A module for each has a subclass of `base.Backend`."""

from __future__ import annotations

import contextlib
from typing import Any

from .base import Backend, Recorder
from .gloo import Gloo
from .nccl import Nccl
from .nccl2 import LazyNccl2, Nccl2
from .unknown import Unknown

_BY_CLASS = {
    "ProcessGroupGloo": Gloo,
    "ProcessGroupNCCL": Nccl,
    "ProcessGroupNCCL2": Nccl2,
    "ProcessGroupNCCLLazy": LazyNccl2,
    "ProcessGroupMPI": Backend,
    "FakeProcessGroup": Backend,
}


def of(group: Any, name: str) -> Backend:
    """The backend of a process group. Of one that has a backend for each device, it is the accelerator's."""
    instance = group
    with contextlib.suppress(Exception):
        device = max(group._device_types, key=lambda device: device.type != "cpu")
        instance = group._get_backend(device)
        instance = getattr(instance, "wrapped_pg", instance)  # as with TORCH_DISTRIBUTED_DEBUG=DETAIL
    return _BY_CLASS.get(type(instance).__name__, Unknown)(group, name, instance)


def recorders(in_use: list[Backend]) -> list[Recorder]:
    """Their flight recorders, each once. gloo's is always there, since any group may have a gloo half."""
    found = [backend.recorder for backend in in_use if backend.recorder]
    return list(dict.fromkeys([*found, Gloo.recorder]))
