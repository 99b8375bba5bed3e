"""Signals for a rank whose command is a shell script around Python. A shell does not pass them on."""

import contextlib
import os
import signal
from collections.abc import Sequence

import psutil

from ptlaunch.supervisor.children import send_signal

_SHELLS = ("sh", "bash", "dash", "ash", "zsh", "ksh")


def _is_shell(process: psutil.Process) -> bool:
    return os.path.basename(process.exe()) in _SHELLS


def pythons_under(pid: int) -> list[int]:
    """The interpreters that a shell is waiting for."""
    found = []
    with contextlib.suppress(psutil.Error):
        if _is_shell(process := psutil.Process(pid)):
            for child in process.children():
                is_python = os.path.basename(child.exe()).startswith("python")
                found += [child.pid] if is_python else pythons_under(child.pid)
    return found


def runs_python(pid: int) -> bool:
    """True if this process or one of its descendants is an interpreter."""
    with contextlib.suppress(psutil.Error):
        family = [process := psutil.Process(pid), *process.children(recursive=True)]
        return any(os.path.basename(member.exe()).startswith("python") for member in family)
    return False


def shells_above(pids: Sequence[int], worker: int) -> list[int]:
    """The shells between these processes and the worker, the worker included, innermost first."""
    found = []
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            parents = psutil.Process(pid).parents()
            if worker in (line := [parent.pid for parent in parents]):
                found += [parent.pid for parent in parents[: line.index(worker) + 1] if _is_shell(parent)]
    return list(dict.fromkeys(found))


class Hold:
    """Keeps the shells stopped while the script answers a signal, and gives it to them when the script has ended.

    Signalled at once, a shell would run its clean-up under a script that is still saving, or pass the signal on a
    second time. Never signalled, it would go on to its next line as if the training had finished.
    """

    def __init__(self, scripts: Sequence[int], worker: int, number: int) -> None:
        self._scripts = scripts
        self._number = number
        self._shells = shells_above(scripts, worker)
        for shell in self._shells:
            send_signal(shell, signal.SIGSTOP)

    def release_if_done(self) -> None:
        if self._shells and all(map(_has_ended, self._scripts)):
            shells, self._shells = self._shells, []
            for number in (self._number, signal.SIGCONT):
                for shell in shells:
                    send_signal(shell, number)


def _has_ended(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.Error:
        return True
