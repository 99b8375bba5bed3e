"""A file in memory, in which a worker keeps its count of steps.

The launcher reads it when it likes: while the GIL is held, and after the worker has been killed. A head of fixed size
changes with each step. Notes in JSON follow it, and change seldom.
"""

from __future__ import annotations

import binascii
import json
import os
import struct
from typing import Any

from ..descriptors import Descriptor

HEAD = struct.Struct("<qddII")
"""The steps, when the first and the last ended by the monotonic clock, and the notes' length and CRC."""


class StepFile:
    def __init__(self) -> None:
        self.descriptor = Descriptor(os.memfd_create("ptlaunch-steps"))
        self._steps = (0, 0.0, 0.0)
        self._notes: dict[str, Any] = {}
        self._seal = (0, 0)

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
        os.pwrite(self.descriptor.checked(), HEAD.pack(*self._steps, *self._seal), 0)
