"""Tells work from idle polling, and a held GIL from a busy one, by what threads used between two moments."""

from collections.abc import Mapping
from dataclasses import replace

from ptlaunch.model.usage import ThreadUsage, Usage

_CPU_PER_POLL = 0.0006
"""A thread that wakes, looks at a flag or a file and sleeps again uses a third of this. A training step uses more."""
_MOST_POLLING = 0.07
"""A thread's share of a core beyond which it works, however often it sleeps."""
_LEAST_WORK = 0.01
_LEAST_WORK_OF_A_MAIN_THREAD = 0.0005
"""Shares of a core, beyond polling. Other threads get more leeway, for heartbeats and progress bars."""
_CPU_RESOLUTION = 0.05
_LEAST_BYTES_PER_SECOND = 512
"""Less is a heartbeat, or a line in the log now and then."""
_LEAST_MESSAGES = 2
_SOON = 15.0
_UNTIL_WORK_SHOWS = 2.0
"""Seconds from the end of a sleep. A reading at that very moment shows neither the sleep nor any work."""
_ASKS_FOR_THE_GIL = 10
_BUSY_WITH_THE_GIL = 0.2
_NEW_THREAD = ThreadUsage(0.0, 0)


def worked(before: Usage, after: Usage, any_byte_counts: bool = False) -> bool:
    """`any_byte_counts` is for a rank that could be training unseen, and so must be wholly quiet to count as idle."""
    if after.cpu < before.cpu - _CPU_RESOLUTION or after.file_bytes < before.file_bytes:
        return True  # a process has left, and taken its counts along
    elapsed = after.time - before.time
    threads = _used_between(before.threads, after.threads).values()
    cpu_of_ended = after.cpu - before.cpu - sum(used.cpu for used in threads)
    least_bytes = 1 if any_byte_counts else _LEAST_BYTES_PER_SECOND * elapsed
    return (
        any(_thread_worked(used, elapsed) for used in threads)
        or cpu_of_ended > max(_LEAST_WORK * elapsed, _CPU_RESOLUTION)
        or _bytes_moved(before, after) >= least_bytes
    )


def _thread_worked(used: ThreadUsage, elapsed: float) -> bool:
    if used.role == "probe":
        return False
    if used.is_receiving and used.wakeups >= _LEAST_MESSAGES:  # only TCP's bytes are counted
        return True
    polling = min(used.wakeups * _CPU_PER_POLL, _MOST_POLLING * elapsed)
    return used.cpu - polling > elapsed * (_LEAST_WORK_OF_A_MAIN_THREAD if used.role == "main" else _LEAST_WORK)


def _bytes_moved(before: Usage, after: Usage) -> int:
    on_sockets = sum(total - before.socket_bytes.get(inode, 0) for inode, total in after.socket_bytes.items())
    return after.file_bytes - before.file_bytes + on_sockets


def gil_is_held(
    before: Mapping[int, ThreadUsage], after: Mapping[int, ThreadUsage], probe: int, elapsed: float
) -> bool:
    """For a probe that does not answer: whether one call into C holds the GIL, so that no frame can change.

    A thread that waits for the GIL wakes every few milliseconds to ask again. If the probe's does not, the machine is
    starved or nobody is being asked. If the threads that wait also compute, the GIL is changing hands.
    """
    used = _used_between(before, after)
    waiting = {thread for thread, usage in used.items() if usage.wakeups >= _ASKS_FOR_THE_GIL}
    return probe in waiting and sum(used[thread].cpu for thread in waiting) < _BUSY_WITH_THE_GIL * elapsed


def _used_between(before: Mapping[int, ThreadUsage], after: Mapping[int, ThreadUsage]) -> dict[int, ThreadUsage]:
    used = {}
    for thread, later in after.items():
        earlier = before.get(thread, _NEW_THREAD)
        used[thread] = replace(later, cpu=later.cpu - earlier.cpu, wakeups=later.wakeups - earlier.wakeups)
    return used


class Rest:
    """For how long one rank has not worked, from readings of its usage."""

    def __init__(self) -> None:
        self._last: Usage | None = None
        self._idle_since = self._gpu_idle_since = 0.0
        self._knows_gpu = False
        self.has_worked = False
        """Between the last two readings."""
        self._alarms: frozenset[float] = frozenset()
        """Of the sleeps that have lasted for all of this rest."""

    def forget(self) -> None:
        self._last = None

    def take(self, usage: Usage, any_byte_counts: bool, longest_gap: float) -> None:
        """After a longer gap the node was frozen, and its rates mean nothing."""
        last, self._last = self._last, usage
        is_fresh = last is None or usage.time - last.time > longest_gap
        self.has_worked = last is not None and not is_fresh and worked(last, usage, any_byte_counts)
        if is_fresh or self.has_worked:
            self._idle_since = self._gpu_idle_since = usage.time
            self._alarms = usage.alarms
        elif last and last.time == self._idle_since and not last.alarms:  # it may have been about to sleep
            self._alarms = usage.alarms
        just_rung = {alarm for alarm in self._alarms if 0 <= usage.time - alarm < _UNTIL_WORK_SHOWS}
        self._alarms &= usage.alarms | just_rung

    def take_gpu(self, busy: bool | None) -> None:
        """A driver that has answered before, and now does not, may have a busy GPU."""
        self._knows_gpu |= busy is not None
        if self._knows_gpu and busy is not False and self._last:
            self._gpu_idle_since = self._last.time

    @property
    def idle(self) -> float:
        return self._last.time - self._idle_since if self._last else 0.0

    @property
    def wakes_soon(self) -> bool:
        """It rests in one `time.sleep`, which is about to end or just has. A loop of them is polling."""
        return self._last is not None and any(alarm <= self._last.time + _SOON for alarm in self._alarms)

    @property
    def gpu_idle(self) -> float | None:
        return self._last.time - self._gpu_idle_since if self._last and self._knows_gpu else None
