"""What the rules of this package ask of the machine. Unit tests give them one with no processes."""

import contextlib
import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass

from ptlaunch.host import cgroups, processes
from ptlaunch.model.host import MemoryState


def _ancestors_in_the_job(pid: int) -> list[int]:
    return list(itertools.takewhile(os.getpid().__ne__, processes.ancestors_of(pid)))


def _own_log_file(descriptor: str) -> str | None:
    """The file behind a link in /proc, unless the launcher's log is that same file. It touches no mount."""
    with contextlib.suppress(OSError):
        path = os.readlink(descriptor)
        is_a_file = path.startswith("/") and not (path.startswith("/dev/") and not path.startswith("/dev/shm/"))
        if is_a_file and path not in (os.readlink("/proc/self/fd/1"), os.readlink("/proc/self/fd/2")):
            return path
    return None


@dataclass(frozen=True)
class Machine:
    clock: Callable[[], float]
    ancestors_of: Callable[[int], list[int]] = _ancestors_in_the_job
    """The processes between this one and the launcher, the nearest first."""
    is_python: Callable[[int], bool] = processes.is_python
    end_of: Callable[[int], processes.End | None] = processes.end_of
    log_file: Callable[[str], str | None] = _own_log_file
    memory_state: Callable[[], MemoryState] = cgroups.memory_state
