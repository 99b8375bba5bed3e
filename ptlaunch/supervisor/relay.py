"""Copies a worker's standard error to the pipe or socket that it would have gone to, in whole lines, and keeps its end.

It runs in the stand-in, so output flows whatever the launcher does. Like the stand-in it imports almost nothing.
"""

import _thread
import fcntl
import os
import select
import time

TAIL_BYTES = 2**18
"""Room for a traceback and several C++ stacks, behind the assertion that caused them."""
_READ_BYTES = 2**16
_MOST_PENDING = 2**21
_LONGEST_LINE = 2**20
_LINE_WAIT = 0.5
"""How long to wait for the rest of a line. A prompt or a progress bar shows after this long."""


class Relay:
    """Copies from a pipe to `destination` in a thread. A stalled reader holds up the worker, as it would anyway."""

    def __init__(self, destination: int) -> None:
        self._destination = destination
        self._source, self.inlet = os.pipe()
        os.set_blocking(self._source, False)
        self._bell, self._bell_pull = os.pipe()
        self._lock = _thread.allocate_lock()
        self._tail = bytearray()
        self._pending = bytearray()
        self._held_since = 0.0
        self._is_hurried = False
        self._is_writing = False
        self.has_ended = False
        """Nothing more will be read."""
        self.written = 0
        _thread.start_new_thread(self._pump, ())

    @property
    def is_flushed(self) -> bool:
        with self._lock:
            return not (self._pending or self._is_writing)

    def tail(self) -> bytes:
        """The end of what the worker has written, including what is still in the pipe."""
        self._catch_up()
        with self._lock:
            return bytes(self._tail)

    def end(self) -> None:
        """Takes what has been written so far, and no more."""
        self._catch_up()
        self.has_ended = True

    def _catch_up(self) -> None:
        with self._lock:
            while len(self._pending) < _MOST_PENDING and self._read():
                pass
            self._is_hurried = True
        os.write(self._bell_pull, b".")

    def _pump(self) -> None:
        while not (self.has_ended and self.is_flushed):
            self._wait_for_work()
            with self._lock:
                self._read()
                ready = self._take_ready()
                self._is_writing = bool(ready)
            if ready:
                self._deliver(ready)
                self._is_writing = False

    def _wait_for_work(self) -> None:
        patience = max(0.0, self._held_since + _LINE_WAIT - time.monotonic()) if self._pending else None
        if self._bell in select.select([self._source, self._bell], [], [], patience)[0]:
            os.read(self._bell, _READ_BYTES)

    def _read(self) -> bool:
        """Reads once from the worker. Returns False if there was nothing."""
        if self.has_ended:
            return False
        try:
            data = os.read(self._source, _READ_BYTES)
        except BlockingIOError:
            return False
        if not self._pending:
            self._held_since = time.monotonic()
        self._pending += data
        self._tail += data
        del self._tail[:-TAIL_BYTES]
        self.has_ended = not data
        return bool(data)

    def _take_ready(self) -> bytes:
        now = time.monotonic()
        size = self._pending.rfind(b"\n") + 1
        is_overdue = not size and (now >= self._held_since + _LINE_WAIT or len(self._pending) >= _LONGEST_LINE)
        if is_overdue or self._is_hurried or self.has_ended:
            size = len(self._pending)
        ready = bytes(self._pending[:size])
        del self._pending[:size]
        self._is_hurried = False
        if size:
            self._held_since = now
        return ready

    def _deliver(self, data: bytes) -> None:
        try:
            self._write_in_turn(data)
        except ConnectionError:
            self._pass_on_the_broken_pipe()
        except OSError:  # a full log must not end the job
            pass
        with self._lock:
            self._held_since = time.monotonic()  # a stalled reader must not use up the time of a half-read line

    def _write_in_turn(self, data: bytes) -> None:
        """Writes whole lines under a lock that all relays share, since a pipe keeps only short writes whole."""
        self._set_turn(fcntl.LOCK_EX)
        try:
            start = 0
            while start < len(data):
                limit = start + select.PIPE_BUF
                stop = data.rfind(b"\n", start, limit) + 1 or limit
                self._write(data[start:stop])
                start = stop
        finally:
            self._set_turn(fcntl.LOCK_UN)

    def _set_turn(self, operation: int) -> None:
        try:  # noqa: SIM105
            fcntl.lockf(self._destination, operation)
        except OSError:  # only Linux locks a pipe
            pass

    def _write(self, data: bytes) -> None:
        while data:
            try:
                count = os.write(self._destination, data)
            except BlockingIOError:
                select.select([], [self._destination], [])
            else:
                data = data[count:]
                self.written += count

    def _pass_on_the_broken_pipe(self) -> None:
        """Closes the worker's pipe too, so that `ptlaunch ... 2>&1 | head` ends as the script alone would."""
        with self._lock:
            self.has_ended = True
            self._pending.clear()
            os.close(self._source)
