"""Finds the job's processes among this one's descendants."""

import contextlib
import os
from collections.abc import Collection

import psutil

from ptlaunch.model.plan import RUN_DIR_VARIABLE
from ptlaunch.supervisor import kernel


class Leftovers:
    """The processes that an attempt has left running.

    Not every descendant is one: PID 1 inherits all orphans, and a shell may have left children of its own.
    """

    def __init__(
        self, sessions: Collection[int], run_dir: str, spared: Collection[int], spared_session: int | None
    ) -> None:
        self._spared_session = spared_session
        self._sessions = sessions
        self._run_dir = run_dir
        self._spared = spared

    def find(self) -> list[psutil.Process]:
        found = []
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error, OSError):
                if process.pid not in self._spared and not _has_ended(process) and self._is_the_jobs(process):
                    found.append(process)
        return found

    def is_detached(self, process: psutil.Process) -> bool:
        """True if it has left the sessions of the ranks."""
        with contextlib.suppress(OSError):
            return os.getsid(process.pid) not in self._sessions
        return False

    def _is_the_jobs(self, process: psutil.Process) -> bool:
        session = os.getsid(process.pid)
        if session == self._spared_session:
            return False
        if session in self._sessions or kernel.is_job_of(os.getpid(), process.pid):
            return True
        if process.status() == psutil.STATUS_DISK_SLEEP:  # reading its environment could block as well
            return False
        return process.environ().get(RUN_DIR_VARIABLE) == self._run_dir


def _has_ended(process: psutil.Process) -> bool:
    """True once it holds nothing. A zombie with threads left still has its memory and its GPU."""
    return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1


def send(process: psutil.Process, number: int) -> None:
    with contextlib.suppress(psutil.Error):
        process.send_signal(number)


def describe(process: psutil.Process) -> str:
    with contextlib.suppress(psutil.Error, OSError), process.oneshot():
        return f"{process.name()} ({process.pid})"
    return f"process {process.pid}"
