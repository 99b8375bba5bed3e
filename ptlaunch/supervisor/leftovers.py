"""Finds the job's processes among this one's descendants."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Collection

import psutil

from ptlaunch.model.plan import RUN_DIR_VARIABLE

_STEPS = ((0, 0.2), (signal.SIGTERM, 1.0), (signal.SIGKILL, 2.0))
"""A `tee` at the end of a wrapper's pipe needs a moment to write its last lines."""


def _find(sessions: Collection[int], run_dir: str, spare: Collection[int]) -> list[psutil.Process]:
    """Not every descendant is the job's: a shell that became ptlaunch through `exec` may have had children."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error, OSError):
            if process.pid in spare or process.status() == psutil.STATUS_ZOMBIE:
                continue
            if os.getsid(process.pid) in sessions or process.environ().get(RUN_DIR_VARIABLE) == run_dir:
                found.append(process)
    return found


async def sweep(sessions: Collection[int], run_dir: str, spare: Collection[int]) -> list[str]:
    """Gives those that did not end by themselves."""
    loop, ended = asyncio.get_running_loop(), {}
    for number, patience in _STEPS:
        deadline = loop.time() + patience
        left = _find(sessions, run_dir, spare)
        for process in left:
            with contextlib.suppress(psutil.Error):
                if number:
                    ended[process.pid] = f"{process.name()} ({process.pid})"
                process.send_signal(number)
        while left and loop.time() < deadline:
            await asyncio.sleep(0.01)
            left = _find(sessions, run_dir, spare)
        if not left:
            break
    return list(ended.values())


def reads_logs(pid: int) -> bool:
    """Whether torchrun is still copying the workers' log files to the console, as it does for --tee."""
    with contextlib.suppress(psutil.Error):
        return any(f.path.endswith(".log") and getattr(f, "mode", "r") == "r" for f in psutil.Process(pid).open_files())
    return False
