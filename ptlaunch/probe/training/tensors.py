"""Reads from torch's objects without a wait for the GPU, and without keeping any of them alive."""

from __future__ import annotations

import gc
import sys
from typing import Any


def torch() -> Any:
    return sys.modules["torch"]


def is_plain(value: Any) -> bool:
    """True for a dense tensor of torch's own that has memory. A subclass could run any code, collectives too."""
    if type(value) not in (torch().Tensor, torch().nn.Parameter) or value.layout is not torch().strided:
        return False
    return bool((value.is_cpu or value.is_cuda) and value.numel() and value.untyped_storage().nbytes())


def is_capturing() -> bool:
    """Whatever is queued then becomes part of a CUDA graph, and a question to the GPU would ruin it."""
    cuda = torch().cuda
    return bool(cuda.is_initialized() and cuda.is_current_stream_capturing())


class Copy:
    """A small tensor's values, on their way to the host."""

    def __init__(self, tensor: Any) -> None:
        self._on_the_host = tensor.detach().to("cpu", non_blocking=True)
        self._arrival = torch().cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def values(self) -> list[Any] | None:
        """None until they have arrived."""
        if self._arrival is not None and (is_capturing() or not self._arrival.query()):
            return None
        return list(self._on_the_host.reshape(-1).tolist())


def instances_of(base: type) -> list[Any]:
    """Nothing of torch's lists them, so this walks the heap once, which takes some tens of milliseconds."""
    kinds = [base]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    return [found for found in gc.get_referrers(*kinds) if type(found) in kinds]
