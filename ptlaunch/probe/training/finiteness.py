"""Looks for the first NaN or infinity in an optimizer's gradients and weights.

A loss that is not finite spoils nearly every gradient, so one small parameter is checked in every step that can afford
it, and all of them as often as that can be afforded. Under DDP that parameter's gradient is also seen before the
all-reduce, which tells the rank where it began.
"""

from __future__ import annotations

import math
import sys
import weakref
from collections import deque
from time import thread_time
from typing import Any

from . import budget, tensors
from .guard import Guard
from .step_file import StepFile

_SMALL = 2**14
"""Elements."""
_MOST_ON_THEIR_WAY = 64
_MOST_BACKWARD_PASSES = 256


class _Check:
    """Whether some tensors are finite at one step."""

    def __init__(self, step: int, clean_at: int, all_clean_at: int, subjects: list[tuple[str, str, Any]]) -> None:
        """Each subject is what it is, its parameter's name, and the tensor."""
        self.step = step
        self.clean_at = clean_at
        """The step of the check before it."""
        self.all_clean_at = all_clean_at
        """The step of the last check of all parameters."""
        self._labels = [(what, name) for what, name, _ in subjects]
        self.has_own_gradients = ("own", "") in self._labels
        self._spoilt: list[int] = []
        on_gpus: dict[object, list[int]] = {}
        for index, (_, _, tensor) in enumerate(subjects):
            if tensor.is_cuda:
                on_gpus.setdefault((tensor.device, tensor.dtype), []).append(index)
            elif not (math.isfinite(tensor.detach().sum().item()) or tensor.isfinite().all()):  # a sum can overflow
                self._spoilt.append(index)
        self._copies = [(alike, _magnitudes([subjects[index][2] for index in alike])) for alike in on_gpus.values()]

    def spoilt(self) -> list[tuple[str, str]] | None:
        """None until the results are there."""
        spoilt = list(self._spoilt)
        for indexes, copy in self._copies:
            if (values := copy.values()) is None:
                return None
            spoilt += (indexes[place] for place, value in enumerate(values) if not math.isfinite(value))
        return [self._labels[index] for index in sorted(spoilt)]


def _magnitudes(alike: list[Any]) -> tensors.Copy:
    """The largest in each tensor, by a few kernels for all of them."""
    torch = tensors.torch()
    with torch.no_grad():
        return tensors.Copy(torch.stack(torch._foreach_norm(alike, math.inf)))


class _Watch:
    """What is kept of one optimizer."""

    def __init__(self, place: tuple[int, int] | None) -> None:
        self.place = place
        """The small parameter's group, and its index there."""
        self.quick_at = self.whole_at = 0


class Finiteness:
    def __init__(self, file: StepFile, guard: Guard, models: list[Any]) -> None:
        self._file = file
        self._names = {id(weight): name for model in models for name, weight in model.module.named_parameters()}
        self._watches: weakref.WeakKeyDictionary[Any, _Watch] = weakref.WeakKeyDictionary()
        self._quick, self._whole = budget.Budget(budget.OF_THE_SMALL_PARAMETER), budget.Budget(budget.OF_ALL_PARAMETERS)
        self._on_their_way: deque[_Check] = deque()
        self._hook = tensors.torch().utils.hooks.unserializable_hook(guard.hook(self._take_own_gradient))
        self._hooked: Any = None
        """The hook's handle. It is there only for the steps that can afford it."""
        self._own_gradients: list[Any] = []
        """The sums of this rank's own gradients since the last step."""
        self._is_done = False

    def after_a_step(self, optimizer: Any, step: int) -> None:
        if self._is_done or not (self._hooked or self._on_their_way or self._quick.allows() or self._whole.allows()):
            return
        if tensors.is_capturing():
            return
        began = thread_time()
        if optimizer not in self._watches:
            self._watches[optimizer] = self._watch(optimizer)
        if self._hooked or self._quick.allows():
            self._check_the_small_one(optimizer, step)
        self._collect()
        self._hook_the_next_step(optimizer)
        self._quick.spend(thread_time() - began)
        if self._whole.allows() and not self._is_done:
            self._check_all(optimizer, step)

    def _hook_the_next_step(self, optimizer: Any) -> None:
        is_wanted = self._quick.allows() and not self._is_done
        weight = _at(optimizer, self._watches[optimizer].place)
        if self._hooked and not is_wanted:
            self._hooked.remove()
            self._hooked = None
        elif is_wanted and not self._hooked and id(weight) in self._names and not _compiles_autograd():
            self._hooked = weight.register_hook(self._hook) if tensors.is_plain(weight) else None

    def _watch(self, optimizer: Any) -> _Watch:
        sizes = {
            (group, index): max(_SMALL, weight.numel())
            for group, settings in enumerate(optimizer.param_groups)
            for index, weight in enumerate(settings["params"])
            if weight.requires_grad and _readable(weight) is not None
        }
        return _Watch(min(sizes, key=sizes.__getitem__, default=None))

    def _take_own_gradient(self, gradient: Any) -> None:
        began, taken = thread_time(), self._own_gradients
        if tensors.is_plain(gradient) and not tensors.is_capturing():
            del taken[: -_MOST_BACKWARD_PASSES + 1]
            taken.append(gradient.detach().sum())
            self._quick.spend(thread_time() - began)

    def _check_the_small_one(self, optimizer: Any, step: int) -> None:
        watch = self._watches[optimizer]
        weight = _at(optimizer, watch.place)
        if weight is None:
            return
        subjects = self._subjects(optimizer, [weight])
        subjects += [("own", "", gradient) for gradient in self._own_gradients]
        self._own_gradients = []
        self._queue(_Check(step, watch.quick_at, watch.whole_at, subjects))
        self._quick.spend(budget.on_the_gpu(tensor for _, _, tensor in subjects))
        watch.quick_at = step

    def _check_all(self, optimizer: Any, step: int) -> None:
        began, watch = thread_time(), self._watches[optimizer]
        subjects = self._subjects(optimizer, [weight for group in optimizer.param_groups for weight in group["params"]])
        self._queue(_Check(step, watch.whole_at, watch.whole_at, subjects))
        self._collect()
        self._whole.spend(thread_time() - began + budget.on_the_gpu(tensor for _, _, tensor in subjects))
        watch.whole_at = step

    def _subjects(self, optimizer: Any, weights: list[Any]) -> list[tuple[str, str, Any]]:
        """A GradScaler hands a fused optimizer its overflows, for it to skip. So there only the weights count."""
        kinds = ["weights"] if getattr(optimizer, "found_inf", None) is not None else ["gradients", "weights"]
        subjects = [
            (what, self._names.get(id(weight), ""), _readable(weight if what == "weights" else weight.grad))
            for what in kinds
            for weight in weights
            if weight.requires_grad and weight.is_leaf
        ]
        return [subject for subject in subjects if subject[2] is not None]

    def _queue(self, check: _Check) -> None:
        if len(self._on_their_way) < _MOST_ON_THEIR_WAY:
            self._on_their_way.append(check)

    def _collect(self) -> None:
        while self._on_their_way and (spoilt := self._on_their_way[0].spoilt()) is not None:
            check = self._on_their_way.popleft()
            if found := [label for label in spoilt if label[0] != "own"]:
                self._tell(check, found[0], is_own=len(found) < len(spoilt))
                return

    def _tell(self, check: _Check, label: tuple[str, str], is_own: bool) -> None:
        self._is_done = True
        self._on_their_way.clear()
        before_the_sum = is_own if check.has_own_gradients else None
        when = {"step": check.step, "clean_at": check.clean_at, "all_clean_at": check.all_clean_at}
        self._file.note(non_finite={**when, "what": label[0], "parameter": label[1], "in_own_gradient": before_the_sum})


def _at(optimizer: Any, place: tuple[int, int] | None) -> Any:
    try:
        return optimizer.param_groups[place[0]]["params"][place[1]] if place else None
    except IndexError:  # the script has changed its groups
        return None


def _readable(tensor: Any) -> Any:
    """This rank's part of a tensor, or None if that is not plain numbers."""
    own = getattr(tensor, "_local_tensor", tensor)
    return own if tensors.is_plain(own) and own.is_floating_point() and own.element_size() > 1 else None


def _compiles_autograd() -> bool:
    """There a new hook would make a new graph."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return bool(counters.get("compiled_autograd"))
