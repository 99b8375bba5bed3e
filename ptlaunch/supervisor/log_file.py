"""Reads back the end of a worker's standard error where that is a file, which the worker writes to directly.

It runs in the stand-in, and so imports almost nothing.
"""

import os


class LogFile:
    def __init__(self, descriptor: int, most_bytes: int) -> None:
        self._descriptor = descriptor
        self._most_bytes = most_bytes
        self._start = os.fstat(descriptor).st_size

    def tail(self, end: int) -> bytes:
        """What has been written since the worker started, up to `end` if that is not 0. Empty if it cannot be read."""
        try:
            with open(f"/proc/self/fd/{self._descriptor}", "rb", buffering=0) as file:
                end = end or os.fstat(file.fileno()).st_size
                start = max(self._start if self._start <= end else 0, end - self._most_bytes)
                return os.pread(file.fileno(), end - start, start)
        except OSError:
            return b""
