"""What processes have used so far, as the kernel counts it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class ThreadUsage:
    cpu: float
    wakeups: int
    role: Literal["main", "probe", "other"] = "other"
    is_receiving: bool = False
    """It is blocked on a socket with no time limit, so that only data wakes it."""
    alarm: float | None = None
    """When it will wake, on the monotonic clock, if it is in `time.sleep`."""


@dataclass(frozen=True)
class Usage:
    """Of a rank and all its children, at one moment."""

    time: float
    cpu: float
    """Seconds, those of ended threads and children included. The kernel counts these in steps of 10 ms."""
    threads: Mapping[int, ThreadUsage]
    file_bytes: int
    """Those of the probes are left out."""
    socket_bytes: Mapping[int, int]
    """By the socket's inode. Those to torch's store are left out, since torch polls it for ever."""

    @property
    def alarms(self) -> frozenset[float]:
        return frozenset(thread.alarm for thread in self.threads.values() if thread.alarm is not None)
