"""What the rules of this package ask of the machine. Unit tests give them one with no processes."""

import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass

from ptlaunch.host import cgroups, processes
from ptlaunch.model.host import MemoryState


def _ancestors_in_the_job(pid: int) -> list[int]:
    return list(itertools.takewhile(os.getpid().__ne__, processes.ancestors_of(pid)))


@dataclass(frozen=True)
class Machine:
    clock: Callable[[], float]
    ancestors_of: Callable[[int], list[int]] = _ancestors_in_the_job
    """The processes between this one and the launcher, the nearest first."""
    is_python: Callable[[int], bool] = processes.is_python
    end_of: Callable[[int], processes.End | None] = processes.end_of
    memory_state: Callable[[], MemoryState] = cgroups.memory_state
