"""Calls that only Linux offers: adopting orphans, dying with a parent, marking processes. Elsewhere they do nothing."""

import contextlib
import ctypes
import os
import resource
import signal
import sys

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_RLIMIT_LOCKS = 10
_FIRST_MARK = 2**30
_prctl = getattr(ctypes.CDLL(None), "prctl", None) if sys.platform == "linux" else None


def adopt_orphans() -> bool:
    return _prctl is not None and _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0


def die_with(parent: int) -> None:
    """Has the kernel kill this process when the thread of `parent` that forked it ends."""
    if _prctl is not None:
        _prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
        if os.getppid() != parent:
            os._exit(1)


def mark_as_job_of(launcher: int) -> None:
    """Marks this process and all its descendants, even those that leave its session and clear their environment.

    The mark is the soft limit on file locks, which every child inherits and which Linux has not enforced since 2.4.
    """
    if _prctl is not None:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(_RLIMIT_LOCKS, (_FIRST_MARK + launcher, resource.getrlimit(_RLIMIT_LOCKS)[1]))


def is_job_of(launcher: int, pid: int) -> bool:
    if _prctl is not None:
        with contextlib.suppress(OSError):
            return resource.prlimit(pid, _RLIMIT_LOCKS)[0] == _FIRST_MARK + launcher
    return False
