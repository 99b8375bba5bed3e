"""Runs a command of the launcher's own, such as the NVML query. It blocks, so the loop calls it in a thread."""

import contextlib
import functools
import os
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ptlaunch import bundled
from ptlaunch.supervisor import kernel, reaper

_STEP = 0.5
"""The time limit is counted in steps, so that a freeze costs only one."""


@dataclass(frozen=True)
class Result:
    status: int
    """An exit code, or minus the signal."""
    output: str
    errors: str


def of_own_file(path: str, *arguments: str) -> list[str]:
    """The command that runs one of ptlaunch's files, with neither its folder nor the current one on `sys.path`."""
    tidy = "import sys; sys.path[:] = filter(None, sys.path)"
    run_it = "import runpy; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    return [*bundled.own_python(), "-c", f"{tidy}; {run_it}", path, *arguments]


def run(argv: Sequence[str], timeout: float, on_wait: Callable[[float], None] | None = None) -> Result | None:
    """Runs a command to its end. Returns None after the time-out, and raises OSError if it cannot start.

    `on_wait` is called with the seconds waited so far.
    """
    started_at = time.monotonic()
    child = subprocess.Popen(
        argv,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        errors="replace",
        preexec_fn=functools.partial(kernel.die_with, os.getpid()),
    )
    waited = 0.0
    while waited < timeout:
        if waited and on_wait:
            on_wait(waited)
        step = min(_STEP, timeout - waited)
        with contextlib.suppress(subprocess.TimeoutExpired):
            output, errors = child.communicate(timeout=step)
            reaped = reaper.status_of(child.pid, started_at)  # Popen takes a child that it cannot find for a success
            return Result(child.returncode if reaped is None else reaped, output, errors)
        waited += step
    child.kill()
    child.returncode = -signal.SIGKILL  # one that is stuck in a driver must not be waited for
    return None
