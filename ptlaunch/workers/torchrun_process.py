"""torchrun's process for one attempt."""

import asyncio
import contextlib
import signal
from collections.abc import Callable

from ptlaunch.host import processes
from ptlaunch.model.events import Awaited, Found, Wait
from ptlaunch.model.plan import Assignment
from ptlaunch.net import dial, interfaces
from ptlaunch.report.narrator import Narrator
from ptlaunch.supervisor import STAND_IN
from ptlaunch.supervisor.children import Launch, send_signal
from ptlaunch.supervisor.nonblocking import in_thread, within
from ptlaunch.workers.services import Services

_STORE_WAIT = 10.0
_DEATH = 2.0


class TorchrunProcess:
    def __init__(
        self,
        services: Services,
        assignment: Assignment,
        on_exit: Callable[[int], None],
        on_no_start: Callable[[OSError], None],
    ) -> None:
        self._services = services
        self._plan = services.plan
        self._assignment = assignment
        self._on_exit = on_exit
        self._on_no_start = on_no_start
        self._clock = services.machine.clock
        self.pid = 0
        self._ended = asyncio.Event()
        self._starting: asyncio.Task[None] | None = None
        self._preparing = services.tasks.start_vital(self._prepare())

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set()

    async def _prepare(self) -> None:
        services, plan, assignment = self._services, self._plan, self._assignment
        repairs: dict[str, str] = {}
        with services.tasks.side():
            repairs = await interfaces.repairs(plan, assignment, services.events)
        if await services.spawner.prepared() and plan.launching.has_roll_call and not assignment.hosts_store:
            await self._wait_for_store()
        await services.folder.mend(needs_room=True)
        env = plan.launching.environment(plan, assignment) | repairs | services.folder.variables
        argv = plan.launching.command_line(plan, assignment, STAND_IN, services.folder.logs)
        # In a task of its own, since a process that is half started cannot be cancelled.
        self._starting = services.tasks.start_vital(self._start(Launch(argv, env, helper=True)))

    async def _wait_for_store(self) -> None:
        """Waits until node 0's store listens, since torch's client backs off for half a second if it is early."""
        assignment, pause = self._assignment, 0.005
        deadline = self._clock() + _STORE_WAIT
        while (
            self._clock() < deadline and await dial.check_port(assignment.store_addr, assignment.store_port) != "open"
        ):
            pause = min(pause * 1.3, 0.05 + assignment.nnodes / 2000)
            await asyncio.sleep(pause)

    async def _start(self, launch: Launch) -> None:
        try:
            is_the_stand_in = self._plan.launching.script_starts_ranks
            self.pid = await self._services.spawner.start_torchrun(launch, self._exited, is_the_stand_in)
        except OSError as error:
            self._on_no_start(error)

    def _exited(self, status: int) -> None:
        self._ended.set()
        self._on_exit(status)

    async def let_logs_drain(self) -> None:
        """Waits until torchrun has copied the workers' log files to the console, as it does with --tee."""
        reader = self._services.log_reader
        narrator = Narrator(self._services.events, self._clock)
        narrator.follow(Wait(Awaited.LOG_READER))
        positions: dict[str, int] = {}
        moved_at = self._clock()
        while self.pid and not self.has_ended:
            await asyncio.sleep(0.02)
            earlier, positions = positions, await self._log_positions(otherwise=positions)
            if not positions:
                return
            if positions != earlier:
                moved_at = self._clock()
            if reader.has_stalled_since(moved_at):
                self._services.events.emit(Found(reader.unread(list(positions))))
                return
            narrator.tick()

    async def _log_positions(self, otherwise: dict[str, int]) -> dict[str, int]:
        try:
            return await within(in_thread(processes.log_positions, self.pid), _DEATH)
        except asyncio.TimeoutError:  # the logs lie on a hung mount
            return otherwise

    async def kill(self) -> None:
        """Kills torchrun. With no workers it has nothing to save, and on any gentler signal it prints a traceback."""
        self._preparing.cancel()
        if self._starting:
            await asyncio.wait([self._starting])
        if self.pid and not self.has_ended:
            send_signal(self.pid, signal.SIGKILL)
            with contextlib.suppress(asyncio.TimeoutError):
                await within(self._ended.wait(), _DEATH)
