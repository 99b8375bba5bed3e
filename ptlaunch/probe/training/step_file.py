"""A file in memory, in which a worker keeps its count of steps.

The launcher reads it when it likes: while the GIL is held, and after the worker has been killed. A head of fixed size
changes with each step. Notes in JSON follow it, and change seldom.
"""

from __future__ import annotations

import binascii
import json
import os
import struct
import sys
from typing import Any

from ..descriptors import Descriptor

HEAD = struct.Struct("<qddII")
"""The steps, when the first and the last ended by the monotonic clock, and the notes' length and CRC."""
_READ_AND_WRITE, _SHARED = 3, 1


class StepFile:
    def __init__(self) -> None:
        self.descriptor = Descriptor(os.memfd_create("ptlaunch-steps"))
        self._steps = (0, 0.0, 0.0)
        self._notes: dict[str, Any] = {}
        self._seal = (0, 0)
        self._head: Any = None

    def count(self, steps: int, first_at: float, last_at: float) -> None:
        self._steps = (steps, first_at, last_at)
        self._write_head()

    def note(self, **notes: Any) -> None:
        """Sets fields of `model.training.Notes`."""
        self._notes.update(notes)
        data = json.dumps(self._notes).encode()
        os.pwrite(self.descriptor.checked(), data, HEAD.size)
        self._seal = (len(data), binascii.crc32(data))
        self._write_head()

    def _write_head(self) -> None:
        if self._head is None:
            self._head = _mapped_head(self.descriptor.checked())
        self._head.raw = HEAD.pack(*self._steps, *self._seal)


def _mapped_head(descriptor: int) -> Any:
    """So that a step makes no system call. Python's `mmap` would keep a descriptor among the script's own numbers."""
    ctypes = sys.modules["ctypes"]  # torch has imported it
    os.pwrite(descriptor, bytes(HEAD.size), 0)
    mmap = ctypes.PyDLL(None).mmap
    mmap.restype = ctypes.c_ssize_t
    address = mmap(None, ctypes.c_size_t(HEAD.size), _READ_AND_WRITE, _SHARED, descriptor, ctypes.c_long(0))
    if address == -1:
        raise OSError("the step file cannot be mapped")
    return (ctypes.c_char * HEAD.size).from_address(address)
