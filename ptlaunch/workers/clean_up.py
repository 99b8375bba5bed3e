"""Leaves no process of an attempt behind, and names those that cannot be killed."""

import asyncio
import contextlib
import math
import signal
from collections.abc import Callable, Collection, Sequence

import psutil

from ptlaunch.diagnosis.failure import spawning
from ptlaunch.model import phrases
from ptlaunch.model.events import Awaited, Found, LeftoversEnded, Wait
from ptlaunch.model.finding import Finding
from ptlaunch.model.plan import Assignment
from ptlaunch.plan import torchrun
from ptlaunch.report.narrator import Narrator
from ptlaunch.supervisor import leftovers
from ptlaunch.supervisor.children import send_signal
from ptlaunch.supervisor.nonblocking import in_thread, within
from ptlaunch.workers.ranks_here import RanksHere
from ptlaunch.workers.services import Services
from ptlaunch.workers.torchrun_process import TorchrunProcess
from ptlaunch.workers.worker import UNKILLABLE_AFTER, Worker

_FIRST_POLL = 0.01
_LAST_POLL = 0.5
_A_MOMENT = 0.2
"""The time for a `tee` at the end of a wrapper's pipe to write its last lines."""
_LEAST_GRACE = 1.0
_SLOWEST_DISK = 5.0


class CleanUp:
    def __init__(
        self,
        services: Services,
        assignment: Assignment,
        workers: Sequence[Worker],
        ranks: RanksHere,
        torchrun_process: TorchrunProcess,
        on_change: Callable[[], None],
    ) -> None:
        self._services = services
        self._assignment = assignment
        self._workers = workers
        self._ranks = ranks
        self._torchrun = torchrun_process
        self._deadline = math.inf
        self._on_change = on_change
        self._clock = services.machine.clock
        self.unkillable: Finding | None = None
        self.has_done_all_it_can = asyncio.Event()

    def tick(self) -> None:
        if stuck := [worker for worker in self._workers if worker.is_unkillable]:
            self._name([f"rank {worker.rank} (process {worker.pid})" for worker in stuck], stuck[0].rank)

    def limit_wait(self, seconds: float) -> None:
        """Shortens the wait for leftovers, on a node that has been told to stop. They then get SIGTERM at once."""
        self._deadline = min(self._deadline, self._clock() + seconds)

    async def run(self, job_is_over: bool) -> None:
        """Ends all that is left after the workers.

        The stand-ins go last, since leftovers may still write through them.
        """
        plan = self._services.plan
        try:
            if not (torchrun.writes_logs(plan) or plan.launching.script_starts_ranks):
                await self._torchrun.kill()
            left = self._leftovers()
            was_any_signalled = await self._sweep(left, job_is_over)
            await self._services.log_reader.release([worker.stand_in for worker in self._workers])
            await self._end_torchrun()
            await self._outwait(left, was_any_signalled)
            with contextlib.suppress(asyncio.TimeoutError):
                await within(in_thread(self._services.log_folders.gather), _SLOWEST_DISK)
            self._services.probes.forget_all()
            await self._services.folder.clear()
        finally:
            self.has_done_all_it_can.set()

    async def _sweep(self, left: leftovers.Leftovers, job_is_over: bool) -> bool:
        """Waits for the leftovers, and signals those whose time is up. Returns whether any had to be signalled."""
        timeout, began = self._services.plan.settings.shutdown_timeout, self._clock()
        narrator = Narrator(self._services.events, self._clock)
        signalled_at: dict[psutil.Process, float] = {}
        ended: list[str] = []
        pause = _FIRST_POLL
        while found := left.find():
            now = self._clock()
            for process in (process for process in found if process not in signalled_at):
                if now >= began + (timeout if job_is_over and self._may_finish(left, process) else _A_MOMENT):
                    signalled_at[process] = now
                    ended += [] if process.pid in self._ranks.loaders else [leftovers.describe(process)]
                    leftovers.send(process, signal.SIGTERM)
                    leftovers.send(process, signal.SIGCONT)
            deadline = min(began + timeout, self._deadline)
            if now >= deadline + 2 * _LEAST_GRACE or self._have_had_their_time(found, signalled_at, deadline):
                break
            narrator.follow(Wait(Awaited.LEFTOVERS, phrases.listing([leftovers.describe(one) for one in found])))
            await asyncio.sleep(pause)
            pause = min(2 * pause, _A_MOMENT / 4 if now < began + _LEAST_GRACE else _A_MOMENT)
        if ended:
            self._services.events.emit(LeftoversEnded(tuple(ended)))
        return bool(signalled_at or found)

    def _may_finish(self, left: leftovers.Leftovers, process: psutil.Process) -> bool:
        """True for what torchrun would leave running, such as an upload. It gets no signal until its time is up."""
        if self._deadline < math.inf or process.pid in self._ranks.loaders:
            return False
        return left.is_detached(process) or all(w.status == 0 and not w.signalled for w in self._workers)

    def _have_had_their_time(
        self, found: Collection[psutil.Process], signalled_at: dict[psutil.Process, float], deadline: float
    ) -> bool:
        now = self._clock()
        return now >= deadline and all(now >= signalled_at.get(process, now) + _LEAST_GRACE for process in found)

    async def _end_torchrun(self) -> None:
        if torchrun.writes_logs(self._services.plan):
            with self._services.tasks.side():
                await self._torchrun.let_logs_drain()
        if self._torchrun.pid not in self._services.log_reader.writers:  # with no torchrun, that is the stand-in
            await self._torchrun.kill()

    def _leftovers(self) -> leftovers.Leftovers:
        spawner = self._services.spawner
        sessions = [worker.pid for worker in self._workers if worker.pid]
        if not spawner.children.adopts_orphans:  # so they are no longer descendants
            for session in sessions:
                send_signal(session, signal.SIGKILL, group=True)
        sessions += (rank.pid for rank in self._ranks.adopted)
        spared = [self._torchrun.pid, *(worker.stand_in.pid for worker in self._workers)]
        spared += (*self._services.log_reader.writers, *self._ranks.first_copy.stand_ins)
        of_the_template = spawner.template.pid if spawner.template else None
        return leftovers.Leftovers(sessions, self._services.folder.path, spared, of_the_template)

    async def _outwait(self, left: leftovers.Leftovers, was_any_signalled: bool) -> None:
        narrator = Narrator(self._services.events, self._clock)
        narrator.follow(Wait(Awaited.CLEAN_UP))
        began, pause = self._clock(), _FIRST_POLL
        survivors = left.find() if was_any_signalled else []
        while survivors or any(worker.alive for worker in self._workers):
            for process in survivors:
                leftovers.send(process, signal.SIGKILL)
            if self.unkillable or self._clock() - began >= UNKILLABLE_AFTER:
                self._name([leftovers.describe(process) for process in survivors] or ["a worker that is starting"])
                self.has_done_all_it_can.set()
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LAST_POLL)
            narrator.tick()
            survivors = left.find()

    def _name(self, survivors: Sequence[str], rank: int | None = None) -> None:
        if not self.unkillable:
            host = self._services.plan.host.hostname
            self.unkillable = spawning.unkillable(survivors, rank, self._assignment.node_rank, host)
            self._services.events.emit(Found(self.unkillable))
            self._on_change()
