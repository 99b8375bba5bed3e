"""Waits for the reader of the console to take the last lines of workers that have ended, as long as it keeps reading.

A restart does not wait for that, but the launcher's exit does.
"""

import asyncio
import contextlib
import math
import signal
from collections.abc import Sequence

from ptlaunch.model import phrases
from ptlaunch.model.events import Awaited, Events, Found, Wait
from ptlaunch.model.finding import Finding
from ptlaunch.model.plan import Plan
from ptlaunch.report.narrator import Narrator
from ptlaunch.supervisor.children import send_signal
from ptlaunch.supervisor.nonblocking import within
from ptlaunch.supervisor.standin_socket import StandIn
from ptlaunch.supervisor.tasks import Tasks

_LEAST_PATIENCE = 10.0
_A_MOMENT = 0.5


class LogReader:
    def __init__(self, plan: Plan, events: Events, tasks: Tasks) -> None:
        self._host = plan.host.hostname
        self._events = events
        self._tasks = tasks
        self._patience = max(plan.settings.shutdown_timeout, _LEAST_PATIENCE)
        self._clock = asyncio.get_running_loop().time
        self._deadline = math.inf
        self._waits: dict[asyncio.Task[None], Sequence[StandIn]] = {}

    @property
    def writers(self) -> list[int]:
        """The stand-ins that are left from attempts that are over."""
        return [one.pid for stand_ins in self._waits.values() for one in stand_ins if not one.has_gone.is_set()]

    def limit_wait(self, seconds: float) -> None:
        self._deadline = min(self._deadline, self._clock() + seconds)

    def has_stalled_since(self, moved_at: float) -> bool:
        return self._clock() >= min(moved_at + self._patience, self._deadline)

    async def release(self, stand_ins: Sequence[StandIn]) -> None:
        """Tells the stand-ins to exit. Returns once they have, or after a moment; they may go on writing."""
        for stand_in in stand_ins:
            stand_in.release(0)
        wait = self._tasks.start_side(self._outwait(stand_ins))
        self._waits[wait] = stand_ins
        wait.add_done_callback(self._waits.pop)
        await asyncio.wait([wait], timeout=_A_MOMENT)

    async def finish(self) -> None:
        narrator = Narrator(self._events, self._clock)
        narrator.follow(Wait(Awaited.LOG_READER))
        while self._waits and (await asyncio.wait(self._waits, timeout=_A_MOMENT))[1]:
            narrator.tick()

    async def _outwait(self, stand_ins: Sequence[StandIn]) -> None:
        began = self._clock()
        while writing := [stand_in for stand_in in stand_ins if not stand_in.has_gone.is_set()]:
            moved_at = max(began, *(stand_in.wrote_at for stand_in in stand_ins))
            if self._clock() - began >= _A_MOMENT and self.has_stalled_since(moved_at):
                self._events.emit(Found(self.unread(), once=True))
                for stand_in in writing:
                    send_signal(stand_in.pid, signal.SIGKILL)
                return
            with contextlib.suppress(asyncio.TimeoutError):
                await within(writing[0].has_gone.wait(), _A_MOMENT)

    def unread(self, kept_in: Sequence[str] = ()) -> Finding:
        message = f"the workers' last lines on {self._host} were not copied to the console, whose reader has stalled"
        hint = "a longer --shutdown-timeout waits longer for the reader"
        if not kept_in:
            return Finding("log-unread", message, hint, severity="warning", host=self._host)
        evidence = (f"they are in {phrases.listing(kept_in)}",)
        return Finding("log-unread", message, f"read them in those files; {hint}", evidence, "warning", host=self._host)
