"""Checks this node before each attempt and after each failure, and listens for Xids in between."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

from ptlaunch.diagnosis.hardware import fabric, gpu_faults, gpu_health
from ptlaunch.diagnosis.hardware.gpu_faults import FailedAttempt
from ptlaunch.diagnosis.hardware.gpu_health import Kind, Sign
from ptlaunch.health import at_the_start
from ptlaunch.health.site_checks import SiteCheck
from ptlaunch.health.xids import XidWatcher
from ptlaunch.host import gpus
from ptlaunch.model import exits
from ptlaunch.model.events import Awaited, Events, Wait
from ptlaunch.model.finding import Finding, Outcome
from ptlaunch.model.hardware import HealthResult, Port, Xid
from ptlaunch.model.host import DriverTrouble, Gpus
from ptlaunch.model.plan import Plan
from ptlaunch.report.narrator import Narrator
from ptlaunch.supervisor.nonblocking import in_thread, within

T = TypeVar("T")
_FRESH = 2.0
"""The plan's own survey serves for this long."""
_TICK = 0.5
_SLOWEST_SYSFS = 5.0
_SURE_TROUBLES = (DriverTrouble.BROKEN, DriverTrouble.ABSENT)


class HealthChecker:
    def __init__(self, plan: Plan, events: Events, warn: Callable[[Finding], None]) -> None:
        settings, self._host = plan.settings, plan.host.hostname
        self._plan = plan
        self._warn = warn
        self._clock = asyncio.get_running_loop().time
        self._narrator = Narrator(events, self._clock)
        self._checks = [
            SiteCheck(command, settings.health_check_timeout, plan.environment, self._host)
            for command in settings.health_check
        ]
        self._gpus = plan.host.gpus
        """As they were last seen."""
        self._fresh_until = self._clock() + _FRESH
        self._ports: tuple[Port, ...] = ()
        self._watcher = XidWatcher(self._xid_came)
        self._xids: dict[Xid, float] = {}
        """Since the last health check, and when each last came."""
        self._rereading: asyncio.Task[None] | None = None
        self._turn = asyncio.Lock()
        self._faulty: HealthResult | None = None
        """A node stays faulty, even if the lead that asked is lost before it can act."""

    @property
    def has_work(self) -> bool:
        return bool(self._checks or self._plan.host.gpus.visible or self._plan.host.foreign_accelerator)

    def watch(self) -> None:
        if self._plan.host.gpus.visible and self._plan.settings.gpu_checks != "off":
            self._watcher.start()

    def close(self) -> None:
        self._watcher.close()
        for check in self._checks:
            check.close()

    async def before_an_attempt(self) -> HealthResult:
        return await self._check_health(None)

    async def after_a_failure(self, failed_attempt: FailedAttempt) -> HealthResult:
        return await self._check_health(failed_attempt)

    async def _check_health(self, failed_attempt: FailedAttempt | None) -> HealthResult:
        async with self._turn:
            if self._faulty:
                return self._faulty
            found = await self._check_gpus(failed_attempt)
            if (not found.fault or found.may_stay) and (failed := await self._run_checks()):
                found = HealthResult(Outcome(exits.FAULTY_NODE, failed))
            if found.fault and not found.may_stay:
                self._faulty = found
            earlier, self._ports = self._ports, await self._read_ports()
            self._narrator.follow(None)
        broken_link = fabric.broken_link(earlier, self._ports, self._host) if failed_attempt else None
        return replace(found, broken_link=broken_link, ports=self._ports)

    # The GPUs

    async def _check_gpus(self, failed_attempt: FailedAttempt | None) -> HealthResult:
        checks = self._plan.settings.gpu_checks
        if not self._plan.host.gpus.visible or checks == "off":
            return HealthResult(may_stay=checks != "enforce")
        has_failed, before = failed_attempt is not None, self._gpus
        is_fresh = not has_failed and self._clock() < self._fresh_until
        now = before if is_fresh else await narrated(self._narrator, Wait(Awaited.GPU_DRIVER), self._survey)
        signs = list(self._take_xids(failed_attempt))
        if not now.error:
            self._gpus = now = gpu_health.with_known_uuids(now, before)
            signs += gpu_health.standing(now, at_the_start.has_several_ranks(self._plan))
            signs += gpu_health.since(before, now, has_failed)
        if checks == "warn":
            signs = gpu_health.as_warnings(signs)
        for sign in signs:
            if sign.kind is Kind.WARNING:
                self._warn(gpu_health.warning(sign, self._host))
        if checks == "warn":
            if now.error and now.trouble in _SURE_TROUBLES:
                self._warn(gpu_faults.broken_driver(now.error, self._host).as_warning())
            return HealthResult(may_stay=True)
        found = gpu_faults.of_gpus(signs, failed_attempt or FailedAttempt(), self._host)
        if now.error and now.trouble in _SURE_TROUBLES and (not found.fault or found.may_stay):
            return HealthResult(Outcome(exits.FAULTY_NODE, gpu_faults.broken_driver(now.error, self._host)))
        return found

    def _survey(self) -> Gpus:
        mask = self._plan.environment.get("CUDA_VISIBLE_DEVICES")
        return gpus.count(mask, self._plan.settings.gpu_timeout, lambda _: None)

    def _take_xids(self, failed_attempt: FailedAttempt | None) -> Iterator[Sign]:
        xids, self._xids = self._xids, {}
        for xid, came_at in xids.items():
            if sign := self._sign_of(
                xid, has_failed=failed_attempt is not None and failed_attempt.may_follow_from(came_at)
            ):
                yield sign

    def _sign_of(self, xid: Xid, has_failed: bool) -> Sign | None:
        """None for a GPU of another job's."""
        gpu = next((gpu for gpu in self._plan.host.gpus.own if gpu.is_hit_by(xid)), None)
        return gpu_health.of_xid(xid.number, gpu, has_failed) if gpu else None

    def _xid_came(self, xid: Xid) -> None:
        """An attempt that still trains is only warned."""
        self._xids[xid] = self._clock()
        sign = self._sign_of(xid, has_failed=False)
        if sign and sign.kind is not Kind.SCRIPTS:
            self._warn_while_training(sign)
        is_rereading = self._rereading is not None and not self._rereading.done()
        if xid.number in gpu_health.XIDS_THAT_MAY_CHANGE_THE_RECOVERY_ACTION and not is_rereading:
            self._rereading = asyncio.create_task(self._warn_of_recovery_actions())

    async def _warn_of_recovery_actions(self) -> None:
        for sign in gpu_health.standing(await in_thread(self._survey), needs_every_gpu=False):
            if sign.gpu.recovery_action:
                self._warn_while_training(sign)

    def _warn_while_training(self, sign: Sign) -> None:
        if self._plan.settings.gpu_checks == "warn":
            (sign,) = gpu_health.as_warnings([sign])
        self._warn(gpu_health.warning(sign, self._host))

    # The rest

    async def _run_checks(self) -> Finding | None:
        for check in self._checks:
            if failure := await narrated(self._narrator, Wait(Awaited.HEALTH_CHECK, check.label), check.run):
                return failure
        return None

    async def _read_ports(self) -> tuple[Port, ...]:
        """Reading a counter asks the adapter's firmware, which may not answer."""
        with contextlib.suppress(asyncio.TimeoutError):
            return (await within(in_thread(at_the_start.fabric_in_use, self._plan), _SLOWEST_SYSFS)).ports
        return self._ports


async def narrated(narrator: Narrator, wait: Wait, call: Callable[[], T]) -> T:
    result = in_thread(call)
    narrator.follow(wait)
    while not (await asyncio.wait([result], timeout=_TICK))[0]:
        narrator.tick()
    return result.result()
