"""Finds the Python under a shell wrapper, and the shells above it. A shell does not pass signals on."""

import contextlib
import os
from collections.abc import Sequence

import psutil

_SHELLS = ("sh", "bash", "dash", "ash", "zsh", "ksh")
_UNREADABLE = (psutil.Error, OSError)
"""A launcher that has run out of descriptors cannot read /proc, and must still signal its workers."""


def _is_shell(process: psutil.Process) -> bool:
    return os.path.basename(process.exe()) in _SHELLS


def pythons_under(pid: int) -> list[int]:
    """The interpreters that a shell is waiting for."""
    found = []
    with contextlib.suppress(*_UNREADABLE):
        if _is_shell(process := psutil.Process(pid)):
            for child in process.children():
                is_python = os.path.basename(child.exe()).startswith("python")
                found += [child.pid] if is_python else pythons_under(child.pid)
    return found


def runs_python(pid: int) -> bool:
    """True if this process or one of its descendants is an interpreter."""
    with contextlib.suppress(*_UNREADABLE):
        family = [process := psutil.Process(pid), *process.children(recursive=True)]
        return any(os.path.basename(member.exe()).startswith("python") for member in family)
    return False


def shells_above(pids: Sequence[int], worker: int) -> list[int]:
    """The shells between these processes and the worker, the worker included, innermost first."""
    found = []
    for pid in pids:
        with contextlib.suppress(*_UNREADABLE):
            parents = psutil.Process(pid).parents()
            if worker in (ids := [parent.pid for parent in parents]):
                found += [parent.pid for parent in parents[: ids.index(worker) + 1] if _is_shell(parent)]
    return list(dict.fromkeys(found))


def has_ended(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.Error:
        return True
    except OSError:
        return False
