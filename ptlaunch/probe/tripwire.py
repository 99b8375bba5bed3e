"""Tells whether the main thread has run any Python since it was last asked.

From outside, one call that waits for the GPU looks just like a loop of short ones: the same line, and a spinning core.
Python's C API lets a thread queue a C function, which the main thread calls before its next bytecode. The one queued
here is libc's `sigemptyset`, which only clears a few bytes of the probe's, and cannot fail.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

_SIGNAL_SET_BYTES = 128


class Tripwire:
    def __init__(self) -> None:
        self._set: Callable[[], int] | None = None
        self._is_set: Any = None

    def has_tripped(self) -> bool:
        """False if it cannot be told. Once tripped, it is set again."""
        if self._set is None:
            with contextlib.suppress(AttributeError, KeyError, OSError):
                self._prepare(sys.modules["ctypes"])  # torch has imported it
        if self._set is None or self._is_set.value:
            return False
        self._is_set.value = 1
        if self._set() != 0:  # Python's queue is full
            self._is_set.value = 0
        return True

    def _prepare(self, ctypes: Any) -> None:
        process = ctypes.PyDLL(None)
        queue, clear, allocate = process.Py_AddPendingCall, process.sigemptyset, process.calloc
        allocate.restype = ctypes.c_void_p
        # Never freed, since the call may come as late as the interpreter's shutdown.
        address = allocate(ctypes.c_size_t(1), ctypes.c_size_t(_SIGNAL_SET_BYTES))
        if address:
            self._is_set = ctypes.c_ubyte.from_address(address)
            self._set = functools.partial(queue, clear, ctypes.c_void_p(address))
