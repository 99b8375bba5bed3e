"""Takes checksums of the weights that DDP should keep equal, for the lead to compare.

No rank asks another when to do so. Each takes them at the multiples of a power of two that suits its own speed, so
that the ranks' steps coincide at the largest of those.
"""

from __future__ import annotations

import binascii
import weakref
from collections import deque
from time import monotonic, thread_time
from typing import Any

from . import budget, tensors

_SHORTEST_PERIOD = 1.5
_LONGEST_PERIOD = 20.0
_MOST_MARKS = 6
"""With the shortest period, they span more than the time between two heartbeats."""
_MOST_SUMS = 240
"""With more parameters, neighbours share one."""
_CHEAP = 0.002
"""Seconds. Such checksums are also taken at steps 1, 2, 4 and so on, for the sake of short jobs."""
_HOOKS_THAT_AVERAGE = ("default_hooks", "powerSGD_hook", "quantization_hooks")


class Replica:
    """One DDP model."""

    def __init__(self, model: Any) -> None:
        self._model = weakref.ref(model)
        ranks = tensors.torch().distributed.get_process_group_ranks(model.process_group)
        self._size = len(ranks)
        named = _replicated(model)
        self._names = [name for name, _ in named]
        self._ids = {id(weight) for _, weight in named}
        self.key = f"{binascii.crc32(repr((ranks, [(name, weight.shape) for name, weight in named])).encode()):x}"
        """The same on all ranks of its group."""
        self.marks: deque[dict[str, Any]] = deque(maxlen=_MOST_MARKS)
        self._is_comparable = self._size > 1 and bool(named)
        self._optimizer: weakref.ref[Any] | None = None
        self._steps = 0
        self._began = monotonic()
        self._stride = 1
        self._cost = 0.0
        self._on_its_way: tuple[int, list[tensors.Copy], list[int]] | None = None

    def before_a_step(self, optimizer: Any) -> bool:
        """True if there is a new mark."""
        model = self._model()
        if not (self._is_comparable and model is not None and self._is_its_optimizer(optimizer)):
            return False
        if not model.require_forward_param_sync:  # its last forward pass was under no_sync, as in local SGD
            self._is_comparable = False
            return False
        self._steps += 1
        is_early = self._steps & (self._steps - 1) == 0 and self._cost < _CHEAP
        if (is_early or self._steps % self._stride == 0) and not (self._on_its_way or tensors.is_capturing()):
            self._take_sums(model)
        return self._collect()

    def described(self) -> dict[str, Any]:
        """As `model.numerics.Replica`."""
        sharing = self._sharing
        names = [name if sharing == 1 else f"{name} or one of the next {sharing - 1}" for name in self._names]
        return {"key": self.key, "size": self._size, "names": names[::sharing], "marks": list(self.marks)}

    @property
    def _sharing(self) -> int:
        return -(-len(self._names) // _MOST_SUMS)

    def _is_its_optimizer(self, optimizer: Any) -> bool:
        if self._optimizer is None or self._optimizer() is None:
            if not any(id(weight) in self._ids for group in optimizer.param_groups for weight in group["params"]):
                return False
            self._optimizer = weakref.ref(optimizer)
        return self._optimizer() is optimizer

    def _take_sums(self, model: Any) -> None:
        began, named = thread_time(), _replicated(model)
        if not _keeps_weights_equal(model) or [name for name, _ in named] != self._names:
            self._is_comparable = False
            return
        by_kind: dict[object, list[int]] = {}
        for index, (_, weight) in enumerate(named):
            by_kind.setdefault((weight.device, weight.element_size()), []).append(index)
        sums = [tensors.torch().stack([_sum_of_bits(named[index][1]) for index in same]) for same in by_kind.values()]
        order = [index for same in by_kind.values() for index in same]
        self._on_its_way = (self._steps, list(map(tensors.Copy, sums)), order)
        self._cost = thread_time() - began + budget.on_the_gpu(weight for _, weight in named)
        period = min(max(_SHORTEST_PERIOD, self._cost / budget.OF_REPLICAS), _LONGEST_PERIOD)
        steps_in_it = period * self._steps / (monotonic() - self._began)
        self._stride = 1 << int(steps_in_it).bit_length()

    def _collect(self) -> bool:
        if not self._on_its_way:
            return False
        step, copies, order = self._on_its_way
        parts = [copy.values() for copy in copies]
        if None in parts:
            return False
        self._on_its_way = None
        sums = [value for _, value in sorted(zip(order, (value for part in parts for value in part or ())))]  # noqa: B905
        shared = (sums[first : first + self._sharing] for first in range(0, len(sums), self._sharing))
        text = "".join(f"{binascii.crc_hqx(repr(some).encode(), 0):04x}" for some in shared)
        self.marks.append({"step": step, "sums": text})
        return True


def _replicated(model: Any) -> list[tuple[str, Any]]:
    ignored = model.parameters_to_ignore
    return [
        (name, weight)
        for name, weight in model.module.named_parameters()
        if weight.requires_grad and name not in ignored and tensors.is_plain(weight) and weight.element_size() <= 8
    ]


def _keeps_weights_equal(model: Any) -> bool:
    """Not so with uneven inputs, with steps inside the backward pass, or with a hook that may do anything."""
    if model._join_config.enable or getattr(model, "_comm_hooks", None) is None:
        return False
    if any(hasattr(weight, "_in_backward_optimizers") for weight in model.module.parameters()):
        return False
    return all(getattr(hook, "__module__", "").endswith(_HOOKS_THAT_AVERAGE) for hook, _ in model._comm_hooks)


def _sum_of_bits(weight: Any) -> Any:
    """A sum of whole numbers is exact in any order, so it is the same on any device."""
    torch = tensors.torch()
    whole = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[weight.element_size()]
    return weight.detach().view(whole).sum(dtype=whole)
