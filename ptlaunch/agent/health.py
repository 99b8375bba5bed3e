"""Answers the lead's questions about this node's health, and keeps the member told of its warnings and its memory."""

import asyncio
import math
from collections.abc import Callable

from ptlaunch.diagnosis.hardware import memory
from ptlaunch.diagnosis.hardware.gpu_faults import FailedAttempt
from ptlaunch.health.checker import HealthChecker
from ptlaunch.host import cgroups
from ptlaunch.model.events import Found
from ptlaunch.model.finding import Finding
from ptlaunch.model.hardware import HealthResult, MemoryUse
from ptlaunch.rollcall.messages import CheckHealth, HealthChecked
from ptlaunch.workers import gpu_of_rank
from ptlaunch.workers.group import WorkerGroup
from ptlaunch.workers.services import Services

_BETWEEN_MEMORY_READINGS = 1.0
_MUCH_FULLER = 0.05
_MOST_WARNINGS = 64
_MOST_REPORTED = 4


class Health:
    def __init__(self, services: Services, on_change: Callable[[tuple[Finding, ...], MemoryUse | None], None]) -> None:
        self._services = services
        self._plan = services.plan
        self._on_change = on_change
        self.checker = HealthChecker(services.plan, services.events, self._warn)
        self._warnings: list[Finding] = []
        self._memory: MemoryUse | None = None
        self._latest: tuple[CheckHealth, asyncio.Task[HealthResult]] | None = None

    async def answer(self, order: CheckHealth, group: WorkerGroup | None) -> HealthChecked:
        """The lead repeats its question on a new connection, and gets the same answer."""
        if not self._latest or self._latest[0] != order:
            self._latest = order, asyncio.create_task(self._check_health(order, group))
        return HealthChecked(order.id, await self._latest[1])

    async def _check_health(self, order: CheckHealth, group: WorkerGroup | None) -> HealthResult:
        with self._services.tasks.side():
            self.checker.watch()
            if order.after_a_failure and group:
                return await self.checker.after_a_failure(self._failed_attempt(group))
            return await self.checker.before_an_attempt()
        return HealthResult()

    def _failed_attempt(self, group: WorkerGroup) -> FailedAttempt:
        """A rank that has stood still since an Xid may be its victim, so the earliest counts."""
        times = [rank.progress.collective_at or -math.inf for rank in group.ranks.all()]
        own_gpus = gpu_of_rank.by_rank(group.ranks.all(), self._plan.host.gpus.devices, self._plan)
        return FailedAttempt(group.failures.all(), own_gpus, min(times, default=-math.inf))

    async def watch_memory(self) -> None:
        meter, warn_at = cgroups.MemoryMeter(), memory.LOW
        while meter.has_a_limit:
            use = self._memory = meter.read()
            if use and use.share >= warn_at:
                warn_at = use.share + _MUCH_FULLER
                self._warn(memory.low(use, self._plan.host.hostname))
            self._tell()
            await asyncio.sleep(_BETWEEN_MEMORY_READINGS)

    def _warn(self, finding: Finding) -> None:
        is_known = finding in self._warnings or finding in self._plan.warnings
        is_too_much = sum(known.code == finding.code for known in self._warnings) >= _MOST_WARNINGS
        if not (is_known or is_too_much):
            self._warnings.append(finding)
            self._services.events.emit(Found(finding))
            self._tell()

    def _tell(self) -> None:
        self._on_change(tuple(self._warnings[-_MOST_REPORTED:]), self._memory)
