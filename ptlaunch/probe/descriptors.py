"""The probe's descriptors, in a process whose script may close them and open files of its own in their place.

Each is moved far above the numbers that a script is given, and is identified before every use. They are opened only
from the script's own thread: between two calls of another thread, the script could close and reuse a new number.
"""

from __future__ import annotations

import contextlib
import faulthandler
import fcntl
import json
import os
import resource
import signal
import socket
import weakref
from typing import Any

STACK_SIGNAL = signal.SIGRTMAX - 2 if hasattr(signal, "SIGRTMAX") else None
"""Makes faulthandler write all stacks to the stack file, which works even while the GIL is held."""
_HIGH_NUMBER = 1024
_ROOM = 8
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
_MOST_DUMP_BYTES = 2**18


class Descriptor:
    def __init__(self, opened: int) -> None:
        """Takes over a descriptor that was just opened."""
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        lowest = _HIGH_NUMBER if limit < 0 else min(_HIGH_NUMBER, limit - _ROOM)
        try:
            self.number: int = fcntl.fcntl(opened, fcntl.F_DUPFD_CLOEXEC, lowest)
        finally:
            os.close(opened)
        self.identity = self._identify()

    def _identify(self) -> tuple[int, int]:
        status = os.fstat(self.number)
        return status.st_dev, status.st_ino

    def is_ours(self) -> bool:
        try:
            return self._identify() == self.identity
        except OSError:
            return False

    def checked(self) -> int:
        if not self.is_ours():
            raise OSError("the script has closed the probe's descriptor")
        return self.number

    def close(self) -> None:
        with contextlib.suppress(OSError):
            os.close(self.checked())


class _BorrowedSocket(socket.socket):
    def __del__(self) -> None:
        """Leaves the number open, since by now it may be the script's."""


class Connection:
    """The connection to the launcher."""

    def __init__(self, path: str) -> None:
        with socket.socket(socket.AF_UNIX) as fresh:
            fresh.setblocking(False)  # a frozen launcher, whose queue is full, must not hold up the script
            fresh.connect(path)
            self.descriptor = Descriptor(fresh.detach())
        self._socket = _BorrowedSocket(fileno=self.descriptor.number)
        self._socket.setblocking(True)

    def receive(self) -> bytes:
        self.descriptor.checked()
        return self._socket.recv(1)

    def send(self, message: dict[str, Any], wait: bool = True) -> None:
        """The script's own thread sends with `wait` off."""
        data = json.dumps(message).encode() + b"\n"
        self.descriptor.checked()
        self._socket.sendall(data, _NO_SIGPIPE if wait else _NO_SIGPIPE | socket.MSG_DONTWAIT)


class Address:
    """Where the launcher listens, and which of its workers this process belongs to."""

    def __init__(self, run_dir: str, slot: int) -> None:
        self.run_dir = run_dir
        self._slot = slot

    def connect(self, **hello: Any) -> Connection:
        connection = Connection(os.path.join(self.run_dir, "probe"))
        connection.send({"slot": self._slot, "own_pid": os.getpid(), **hello}, wait=False)
        return connection

    def wait_for_leave(self, step: dict[str, Any]) -> None:
        """Tells the launcher what this process is about to do. It hangs up once that may go ahead."""
        with contextlib.suppress(OSError):
            connection = self.connect(step=step)
            try:
                connection.receive()
            finally:
                connection.descriptor.close()


class _Loan:
    """A file for faulthandler, which keeps it alive until the script gives faulthandler another."""

    def __init__(self, number: int) -> None:
        self._number = number

    def fileno(self) -> int:
        return self._number


class StackFile:
    """Where faulthandler writes the stacks: after a crash, and on STACK_SIGNAL."""

    def __init__(self, path: str, for_crashes: bool) -> None:
        self.descriptor = Descriptor(os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600))
        self._for_crashes: weakref.ref[_Loan] | None = None
        self._for_signal: weakref.ref[_Loan] | None = None
        if not for_crashes:
            os.unlink(path)
        elif not faulthandler.is_enabled():
            faulthandler.enable(loan := _Loan(self.descriptor.number))
            self._for_crashes = weakref.ref(loan)
        if STACK_SIGNAL and signal.getsignal(STACK_SIGNAL) == signal.SIG_DFL:
            faulthandler.register(STACK_SIGNAL, loan := _Loan(self.descriptor.number))
            self._for_signal = weakref.ref(loan)

    def takes_signal(self) -> bool:
        """False once the script has a handler of its own for it."""
        if not (STACK_SIGNAL and self._for_signal and self._for_signal()):
            return False
        return signal.getsignal(STACK_SIGNAL) == signal.SIG_DFL

    def dump(self) -> str:
        """All stacks, in faulthandler's words."""
        os.ftruncate(self.descriptor.checked(), 0)
        faulthandler.dump_traceback(self.descriptor.checked())
        return os.pread(self.descriptor.checked(), _MOST_DUMP_BYTES, 0).decode(errors="replace")

    def close(self) -> None:
        """Undoes only what is still the probe's own doing."""
        if self._for_crashes and self._for_crashes():
            faulthandler.disable()
        if STACK_SIGNAL and self.takes_signal():
            faulthandler.unregister(STACK_SIGNAL)
        self.descriptor.close()
