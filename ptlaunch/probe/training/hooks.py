"""Registers the probe with torch: two hooks for all optimizers, and two for `torch.save` and `torch.load`."""

from __future__ import annotations

import sys
from typing import Any

from .guard import Guard
from .step_file import StepFile
from .steps import Steps

READ_AS_THE_IMPORT_ENDS = ("TORCH_CUDA_SANITIZER", "TORCH_DEVICE_BACKEND_AUTOLOAD")
"""`import torch` looks these up once it has its optimizers, and before anything can have been compiled."""
_BEFORE_ALL_OTHERS = -(2**31) + 1


class Hooks:
    def __init__(self, checks_numerics: bool) -> None:
        self._checks_numerics = checks_numerics
        self._guard = Guard()
        self._is_registered = False
        self._steps: Steps | None = None

    def write_to(self, file: StepFile | None) -> None:
        """Counts afresh, as a fork must."""
        self._steps = Steps(file, self._checks_numerics) if file else None

    def register(self) -> bool:
        """False if torch has not been imported yet."""
        torch: Any = sys.modules.get("torch")
        if self._is_registered or not hasattr(torch, "optim"):
            return self._is_registered
        self._is_registered = True
        optimizers = sys.modules["torch.optim.optimizer"]
        optimizers.register_optimizer_step_pre_hook(self._guard.hook(self._before_a_step))
        optimizers.register_optimizer_step_post_hook(self._guard.hook(self._after_a_step))
        torch.serialization.register_package(_BEFORE_ALL_OTHERS, self._tag, self._restore)
        return True

    def _before_a_step(self, optimizer: Any) -> None:
        if self._steps:
            self._steps.begin(optimizer)

    def _after_a_step(self, optimizer: Any) -> None:
        if self._steps:
            self._steps.end(optimizer)

    # torch asks each entry of its list of devices about each storage. This entry never claims one.

    def _tag(self, _storage: object) -> None:
        if self._steps:
            self._guard.call(self._steps.saves, sys._getframe(1))

    def _restore(self, _storage: object, _location: object) -> None:
        if self._steps:
            self._guard.call(self._steps.loads, sys._getframe(1))
