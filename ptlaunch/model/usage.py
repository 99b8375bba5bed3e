"""What processes have used so far, as the kernel counts it."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class ThreadUsage:
    cpu: float
    wakeups: int


@dataclass(frozen=True)
class Usage:
    """Of a rank and all its children, at one moment. The probes' own threads are left out."""

    time: float
    cpu: float
    """Seconds, those of ended threads and children included."""
    threads: Mapping[int, ThreadUsage]
    file_bytes: int
    socket_bytes: Mapping[int, int]
    """By the socket's inode. Those to torch's store are left out, since torch polls it for ever."""
    uses_store: bool = False
    alarms: frozenset[float] = frozenset()
    """When each thread that is in `time.sleep` will wake, on the clock of `time`."""
