"""Reaps every child of this process, and remembers how each ended.

As PID 1 the launcher must wait for any child, so it also takes the status of one that another thread has just
started. That thread finds it here. The state is global, as `waitpid(-1)` is.
"""

import contextlib
import os
import threading
import time

_MOST_REMEMBERED = 1024
_lock = threading.Lock()
_reaped: dict[int, tuple[float, int]] = {}
"""When, and with what status. The oldest come first."""


def reap() -> list[tuple[int, int]]:
    """The id and status of each child that has ended. A status of -N means signal N."""
    ended = []
    with _lock, contextlib.suppress(ChildProcessError):
        while (waited := os.waitpid(-1, os.WNOHANG))[0]:
            pid, status = waited[0], os.waitstatus_to_exitcode(waited[1])
            ended.append((pid, status))
            _reaped.pop(pid, None)
            _reaped[pid] = time.monotonic(), status
            if len(_reaped) > _MOST_REMEMBERED:
                del _reaped[next(iter(_reaped))]
    return ended


def status_of(pid: int, started_at: float) -> int | None:
    """A child's status if it was reaped here.

    `started_at`, from `time.monotonic`, rules out an earlier holder of the id.
    """
    with _lock:
        if pid not in _reaped:
            return None
        reaped_at, status = _reaped[pid]
    return status if reaped_at >= started_at else None
