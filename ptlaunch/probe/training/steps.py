"""Counts one process's steps, and notes when it saves and what it loads."""

from __future__ import annotations

import binascii
import contextlib
import os
import sys
import weakref
from time import monotonic, time
from types import FrameType
from typing import TYPE_CHECKING, Any

from .. import stacks
from .guard import Guard
from .numbering import LAST_STEP_READ, Numbering
from .step_file import StepFile
from .succession import Succession

if TYPE_CHECKING:
    from .numerics import Numerics

_SERIALIZATION = "torch/serialization.py"
_BETWEEN_NOTES_OF_A_SAVE = 0.2


class Steps:
    """Optimizers that each step once make one step together, as do one inside another and a class and its base."""

    def __init__(self, file: StepFile, checks_numerics: bool) -> None:
        self._file = file
        self._checks_numerics = checks_numerics
        self._count = 0
        self._first_at = 0.0
        self._stepping: set[int] = set()
        self._of_this_step: dict[int, weakref.ref[Any]] = {}
        self._numbering = Numbering(file)
        self._succession = Succession(file)
        self._numerics: Numerics | None = None
        self._numerics_guard = Guard()
        self._noted_save = (-1, 0.0)
        self._newest_loaded = 0.0
        self._last_load = 0

    def begin(self, optimizer: Any) -> None:
        if not self._count and stacks.caller(sys._getframe(), "checkpoint/state_dict.py", "_init_optim_state"):
            return  # torch makes an empty step there, only so that the state exists
        if self._count < LAST_STEP_READ:
            self._numbering.before(optimizer)
        self._stepping.add(id(optimizer))
        if self._numerics:
            self._numerics_guard.call(self._numerics.before, optimizer)

    def end(self, optimizer: Any) -> None:
        if id(optimizer) not in self._stepping:
            return
        self._stepping.discard(id(optimizer))
        if id(optimizer) in self._of_this_step or not any(one() for one in self._of_this_step.values()):
            self._of_this_step.clear()
            self._count_one()
        self._of_this_step[id(optimizer)] = weakref.ref(optimizer)
        self._numbering.after(optimizer, self._count)
        self._succession.after_a_step(optimizer, self._count)
        if self._checks_numerics:
            self._numerics_guard.call(self._check_numerics, optimizer)

    def _check_numerics(self, optimizer: Any) -> None:
        if not self._numerics:
            from .numerics import Numerics

            self._numerics = Numerics(self._file, self._numerics_guard)
        self._numerics.after(optimizer, self._count)

    def _count_one(self) -> None:
        now = monotonic()
        self._count += 1
        self._first_at = self._first_at or now
        self._file.count(self._count, self._first_at, now)

    def saves(self, frame: FrameType) -> None:
        """Is called for each storage."""
        step, noted_at = self._noted_save
        if step == self._count and monotonic() < noted_at + _BETWEEN_NOTES_OF_A_SAVE:
            return
        call = stacks.caller(frame, _SERIALIZATION, "save")
        if call and not _is_for_pickle(call):
            self._noted_save = (self._count, monotonic())
            target = call.f_locals.get("f")
            path = target if isinstance(target, (str, os.PathLike)) else getattr(target, "name", "")
            self._file.note(saved_after=self._count, saved_at=time(), saved_to=binascii.crc32(ascii(path).encode()))

    def loads(self, frame: FrameType) -> None:
        """Is called for each storage. A checkpoint to resume from is loaded before the first steps."""
        call = None if self._count >= LAST_STEP_READ else stacks.caller(frame, _SERIALIZATION, "load")
        if not call or _is_for_pickle(call):
            return
        source = call.f_locals.get("f")
        if hash(source) == self._last_load:
            return
        self._last_load = hash(source)
        with contextlib.suppress(AttributeError, OSError, TypeError, ValueError):  # it need not be a file
            written_at = os.stat(source if isinstance(source, (str, os.PathLike)) else source.fileno()).st_mtime  # type: ignore[union-attr]
            self._newest_loaded = max(self._newest_loaded, written_at)
            self._file.note(loaded_from=self._newest_loaded)


def _is_for_pickle(call: FrameType) -> bool:
    """A tensor is pickled through `torch.save`, as when it is sent to another rank."""
    return call.f_back is not None and call.f_back.f_code.co_filename.endswith("torch/storage.py")
