"""Keeps the processes above a rank from acting while that rank saves, and then gives them their signal.

Signalled at once, a shell would run its clean-up under a script that is still saving, and a launcher would kill the
other ranks when the first has ended. Never signalled, a shell would go on to its next line as if training had finished.
"""

import contextlib
import os
import signal
import stat
from collections.abc import Collection, Iterable, Mapping
from typing import BinaryIO

from ptlaunch.supervisor.children import send_signal

_OUTPUTS = (1, 2)


class Hold:
    def __init__(self, writers: Iterable[int]) -> None:
        """`writers` are the ranks, and the processes between them and the command."""
        self._outputs = {_pipe_at(f"/proc/{pid}/fd/{number}") for pid in writers for number in _OUTPUTS} - {None}
        self._pipes: list[BinaryIO] = []
        self.held: set[int] = set()

    def add(self, pids: Iterable[int]) -> None:
        """Stops each process, unless it reads a rank's output, as `$(python train.py)` does.

        Stopping that one would block the rank. It is held by keeping its pipe open, so that it waits for more.
        """
        for pid in set(pids) - self.held:
            self.held.add(pid)
            if pipes := _open_for_writing(pid, self._outputs):
                self._pipes += pipes
            else:
                send_signal(pid, signal.SIGSTOP)

    def release(self, signals: Mapping[int, int]) -> None:
        """Sends each process its signal, in this order, and only then lets any of them go on."""
        for pid, number in signals.items():
            send_signal(pid, number)
        for pid in signals:
            send_signal(pid, signal.SIGCONT)
        while self._pipes:
            self._pipes.pop().close()


def _pipe_at(path: str) -> int | None:
    """The inode of the pipe that a descriptor in /proc leads to, if it leads to one."""
    with contextlib.suppress(OSError):
        if (target := os.readlink(path)).startswith("pipe:["):
            return int(target[6:-1])
    return None


def _open_for_writing(reader: int, inodes: Collection[int | None]) -> list[BinaryIO]:
    """A new writing end of each of these pipes that the process has open for reading."""
    opened: list[BinaryIO] = []
    with contextlib.suppress(OSError):
        for number in os.listdir(f"/proc/{reader}/fd"):
            path = f"/proc/{reader}/fd/{number}"
            with contextlib.suppress(OSError):
                if _pipe_at(path) in inodes and os.lstat(path).st_mode & stat.S_IRUSR:
                    opened.append(open(os.open(path, os.O_WRONLY | os.O_NONBLOCK), "wb"))  # noqa: SIM115
    return opened
