"""--check-numerics. It queues small reductions behind a step, and reads their results once they are there."""

from __future__ import annotations

from typing import Any

from . import tensors
from .finiteness import Finiteness
from .guard import Guard
from .replicas import Replica
from .step_file import StepFile


class Numerics:
    def __init__(self, file: StepFile, guard: Guard) -> None:
        self._file = file
        parallel = tensors.torch().nn.parallel
        models = tensors.instances_of(parallel.DistributedDataParallel)
        self._replicas = sorted(map(Replica, models), key=lambda replica: replica.key)
        self._finiteness = Finiteness(file, guard, models)

    def before(self, optimizer: Any) -> None:
        """Replicas are compared here, since some optimizers make them equal only after their inner step."""
        for replica in self._replicas:
            if replica.before_a_step(optimizer):
                self._file.note(replicas=[one.described() for one in self._replicas if one.marks])

    def after(self, optimizer: Any, step: int) -> None:
        self._finiteness.after_a_step(optimizer, step)
