"""Measures whether ranks that have stopped moving still work: on the CPU, on I/O or on a GPU."""

import asyncio
import math
from collections.abc import Sequence

from ptlaunch.host import gpus, usage
from ptlaunch.model.plan import Plan
from ptlaunch.supervisor.nonblocking import in_thread
from ptlaunch.supervisor.tasks import Tasks
from ptlaunch.workers.rank import Rank

_SHORTEST_PERIOD = 1.0
_LONGEST_PERIOD = 10.0
_LATE = 5.0


class WorkMeter:
    def __init__(self, plan: Plan, tasks: Tasks) -> None:
        self._plan = plan
        self._tasks = tasks
        self._clock = asyncio.get_running_loop().time
        self._period = max(_SHORTEST_PERIOD, min(plan.settings.patience / 6, _LONGEST_PERIOD))
        self._measured_at = -math.inf
        self._measuring: asyncio.Task[None] | None = None

    def tick(self, workers: Sequence[Rank]) -> None:
        if self._plan.settings.patience < math.inf:
            self._start(workers, unless_within=self._period)

    async def refresh(self, workers: Sequence[Rank]) -> None:
        """Measures again now, so that a job is never ended on an old measurement."""
        self._start(workers, unless_within=_SHORTEST_PERIOD)
        if self._measuring:
            await asyncio.wait([self._measuring])

    def _start(self, workers: Sequence[Rank], unless_within: float) -> None:
        now = self._clock()
        if now - self._measured_at < unless_within or (self._measuring and not self._measuring.done()):
            return
        alive = [worker for worker in workers if worker.alive and worker.pid]
        still = [worker for worker in alive if now - worker.moved_at >= max(_SHORTEST_PERIOD, self._period / 2)]
        if still:
            self._measured_at = now
            self._measuring = self._tasks.start_side(self._measure(still, alive))

    async def _measure(self, still: Sequence[Rank], alive: Sequence[Rank]) -> None:
        probe_threads = {thread for worker in still for thread in worker.probe_threads}
        store_port = still[0].view().store_port
        found = await in_thread(usage.of_ranks, [worker.pid for worker in still], probe_threads, store_port)
        for worker in still:
            if worker.pid in found:
                worker.rest.take(found[worker.pid], worker.sample.hides_operations, self._period + _LATE)
                worker.measured_at = (worker.measured_at[1], self._clock())
            else:
                worker.rest.forget()
        # Asking the driver takes a process, and its answer matters only if nothing else works.
        if self._plan.host.gpus.visible and all(worker.rest.idle for worker in alive):
            busy = await self._any_gpu_is_busy()
            for worker in still:
                worker.rest.take_gpu(busy)

    async def _any_gpu_is_busy(self) -> bool | None:
        """Whether any GPU of the node is busy. Inside a container the driver cannot say which process uses which."""
        found = await in_thread(gpus.usage, self._plan.environment.get("CUDA_VISIBLE_DEVICES"))
        loads = [device.percent for device in found.own]
        if any(loads):
            return True
        return None if not loads or None in loads else False
