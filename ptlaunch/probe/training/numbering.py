"""Finds how many steps the job had made before this process began, from its optimizers or else their schedulers."""

from __future__ import annotations

import sys
import weakref
from typing import Any

from . import tensors
from .step_file import StepFile

LAST_STEP_READ = 3
"""A script may make a step to warm up, and load its checkpoint only then. The model has this number too."""
_MOST_OPTIMIZERS = 4


class Numbering:
    """The highest number counts, since an optimizer may have joined late, as a discriminator does."""

    def __init__(self, file: StepFile) -> None:
        self._file = file
        self._readers: list[_Reader] = []
        self._awaits_the_gpu = False

    def before(self, optimizer: Any) -> None:
        if len(self._readers) < _MOST_OPTIMIZERS and not any(one.is_of(optimizer) for one in self._readers):
            self._readers.append(_Reader(optimizer))

    def after(self, optimizer: Any, count: int) -> None:
        if count > LAST_STEP_READ and not self._awaits_the_gpu:
            return
        for reader in self._readers:
            if count <= LAST_STEP_READ and reader.is_of(optimizer):
                reader.read(optimizer, count)
            reader.collect()
        self._awaits_the_gpu = any(reader.on_its_way for reader in self._readers)
        known = [reader.steps_before for reader in self._readers if reader.steps_before is not None]
        self._file.note(steps_before=max(known, default=None), had_state=any(one.had_state for one in self._readers))


class _Reader:
    """Of one optimizer, and its schedulers."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = weakref.ref(optimizer)
        self.had_state = bool(optimizer.state)
        self._schedulers: list[weakref.ref[Any]] = []
        self._epochs: list[list[Any]] = []
        """Each scheduler's `last_epoch`, at each step."""
        self._by_optimizer: int | None = None
        self._by_scheduler: int | None = None
        self.on_its_way: tuple[tensors.Copy, int] | None = None

    def is_of(self, optimizer: Any) -> bool:
        return self._optimizer() is optimizer

    @property
    def steps_before(self) -> int | None:
        known = [steps for steps in (self._by_optimizer, self._by_scheduler) if steps is not None]
        return next(filter(None, known), 0) if known else None

    def read(self, optimizer: Any, count: int) -> None:
        self._read_optimizer(optimizer, count)
        self._read_schedulers(optimizer, count)

    def collect(self) -> None:
        if self.on_its_way and (values := self.on_its_way[0].values()):
            self._by_optimizer = max(0, int(values[0]) - self.on_its_way[1])
            self.on_its_way = None

    def _read_optimizer(self, optimizer: Any, count: int) -> None:
        state: dict[str, Any] = next(iter(optimizer.state.values()), {})
        number = state.get("step", optimizer.param_groups[0].get("step"))
        if isinstance(number, (int, float)):
            self._by_optimizer = max(0, int(number) - count)
        elif tensors.is_plain(number) and number.is_cpu and number.numel() == 1:
            self._by_optimizer = max(0, int(number.item()) - count)
        elif not self.had_state and any(value is not None for value in state.values()):  # such as SGD's momentum
            self._by_optimizer = 0
        elif tensors.is_plain(number) and not (self.on_its_way or tensors.is_capturing()):
            self.on_its_way = (tensors.Copy(number), count)

    def _read_schedulers(self, optimizer: Any, count: int) -> None:
        """A scheduler counts only if it has moved by the same amount in each step. Many move once in an epoch."""
        if not self._epochs and "initial_lr" in optimizer.param_groups[0]:  # which a scheduler sets
            found = tensors.instances_of(sys.modules["torch.optim.lr_scheduler"].LRScheduler)
            self._schedulers = [weakref.ref(one) for one in found if vars(one).get("optimizer") is optimizer]
        self._epochs.append([getattr(scheduler(), "last_epoch", None) for scheduler in self._schedulers])
        for epochs in zip(*self._epochs) if len(self._epochs) == LAST_STEP_READ else ():  # noqa: B905 (Python 3.8)
            first, second, third = epochs
            if all(type(epoch) is int for epoch in epochs) and second - first == third - second > 0:
                steps = third // (third - second) - (count - 1)
                self._by_scheduler = max(steps, self._by_scheduler or 0)
