"""Wires the member to the world: sockets, signals, workers and the clock go in, and its orders are carried out."""

import asyncio
import contextlib
import os
import platform
from collections.abc import Iterator

from ptlaunch import __version__
from ptlaunch.agent import clock
from ptlaunch.agent.health import Health
from ptlaunch.agent.lead_connection import LeadConnection
from ptlaunch.agent.monitor import Monitor
from ptlaunch.agent.pacing import Pacing
from ptlaunch.agent.status import Status
from ptlaunch.model.finding import Finding, Outcome
from ptlaunch.model.hardware import MemoryUse
from ptlaunch.model.plan import Plan
from ptlaunch.net import dial, interfaces
from ptlaunch.net import master as masters
from ptlaunch.report.journal import Journal
from ptlaunch.report.narrator import Narrator
from ptlaunch.rollcall import echo
from ptlaunch.rollcall import messages as m
from ptlaunch.rollcall.lead import commands
from ptlaunch.rollcall.member import orders as o
from ptlaunch.rollcall.member.member import Member
from ptlaunch.rollcall.member.states import State
from ptlaunch.supervisor.standin_socket import StandIn
from ptlaunch.workers.group import WorkerGroup
from ptlaunch.workers.services import Services
from ptlaunch.workers.watching import inspection, profiler

_LOG_WAIT_AT_THE_END = 1.0


class Node:
    def __init__(self, services: Services, journal: Journal, second_port: int) -> None:
        self._services = services
        self._tasks = services.tasks
        plan, loop = services.plan, asyncio.get_running_loop()
        self._clock = loop.time
        master = masters.locate(plan)
        self.health = Health(services, self._health_changed)
        self.identity = _identity(plan, second_port, self.health.checker.has_work)
        self.member = Member(self.identity, plan.topology, plan.settings, master.no_answer, loop.time())
        self.connection = LeadConnection(services, master, self.member, self.feed)
        self.status = Status(plan, self.member, lambda: self.group, self.connection.send)
        self.monitor = Monitor(plan, services.events, journal, self.member, lambda: self.group)
        self.narrator = Narrator(services.events, loop.time)
        self.group: WorkerGroup | None = None
        self.outcome: asyncio.Future[Outcome] = loop.create_future()
        self._pacing: Pacing | None = None
        self._clearing: asyncio.Task[None] | None = None
        self._is_carrying_out = False
        self._is_abandoned = False

    # Inputs

    @contextlib.contextmanager
    def feed(self) -> Iterator[tuple[Member, float]]:
        """Every input reaches the member through here. An order may bring the next input, whose orders then queue."""
        with self._tasks.vital():
            yield self.member, self._clock()
            if self._is_carrying_out or self._is_abandoned:
                return
            self._is_carrying_out = True
            try:
                while self.member.orders:
                    self._carry_out(self.member.orders.popleft())
            finally:
                self._is_carrying_out = False
        with self._tasks.side():
            self.monitor.follow()

    def tick(self) -> None:
        if self.group:
            self.group.tick()
        with self.feed() as (member, now):
            member.tick(now)
        if self.connection.server:
            self.connection.server.keep_time()
            clock.nap_when_idle(self.connection.server.batch_delay)
        self.narrator.tick()
        with self._tasks.side():
            self.monitor.tick()

    def told_to_stop(self, number: int) -> None:
        with self.feed() as (member, now):
            member.signalled(number, now)
        has_ended = self.member.state is State.ENDED
        patience = _LOG_WAIT_AT_THE_END if has_ended else self._services.plan.settings.shutdown_timeout
        self._services.log_reader.limit_wait(patience)
        if self.group:
            self.group.clean_up.limit_wait(patience)

    def pass_on(self, number: int) -> None:
        if self.group:
            self.group.pass_on(number)

    def stand_in_arrived(self, stand_in: StandIn) -> None:
        with self._tasks.vital():
            if self.group:
                self.group.arrived(stand_in)
            else:
                stand_in.dismiss()

    def cannot_take_stand_ins(self, error: OSError, has_lost_one: bool) -> None:
        if self.group:
            self.group.cannot_take_stand_ins(error, has_lost_one)

    def _workers_changed(self) -> None:
        with self.feed() as (member, now):
            if self.group:
                member.workers_changed(self.group.status(), now)

    def _health_changed(self, warnings: tuple[Finding, ...], memory_use: MemoryUse | None) -> None:
        with self.feed() as (member, now):
            member.health_changed(warnings, memory_use, now)

    async def follow_imports(self) -> None:
        with self.feed() as (member, now):
            member.importing(True, now)
        try:
            await self._services.spawner.prepared()
        finally:
            with self.feed() as (member, now):
                member.importing(False, now)

    def abandon_member(self, outcome: Outcome) -> None:
        """After an internal error, nothing that it orders is carried out."""
        self._is_abandoned = True
        self.outcome.set_result(outcome)

    # Orders

    def _carry_out(self, order: o.Order) -> None:
        match order:
            case o.StartWorkers(assignment):
                self.group = WorkerGroup(self._services, assignment, self._workers_changed)
                self._start_pacing(self.group)
            case o.StopWorkers(number, grace, after_a_failure) if self.group:
                self.group.stop(number, grace, after_a_failure)
            case o.ClearWorkers():
                self.clear_workers()
            case o.TellLead(message):
                self.connection.send(message)
            case o.Redial():
                self.connection.redial()
            case o.CheckLeadsPort(port):
                self._tasks.start_side(self._check_port(port))
            case o.Emit(event):
                self._services.events.emit(event)
            case o.Narrate(wait):
                self.narrator.follow(wait)
            case o.Finish(outcome) if not self.outcome.done():
                self.outcome.set_result(outcome)
            case _ if isinstance(order, o.SideWork):
                self._do_side_work(order)

    def _do_side_work(self, order: o.SideWork) -> None:
        match order:
            case m.CheckPath():
                self._tasks.start_side(self._check(order))
            case m.CheckHealth():
                self._tasks.start_side(self._check_health(order))
            case m.Survey():
                self._tasks.start_side(self._answer(order))
            case m.View() | m.ProfileView():
                self.status.lead_answered(order)
            case m.PaceNews() if self._pacing:
                self._pacing.lead_answered(order)
            case m.TakeProfile():
                self._tasks.start_side(self._profile(order))

    def _start_pacing(self, group: WorkerGroup) -> None:
        settings = self._services.plan.settings
        if settings.pace_window and not settings.no_probe:
            with self._tasks.side():
                self._pacing = Pacing(group, settings.pace_window, self.connection.send)
                self._tasks.start_side(self._pacing.run())

    async def _profile(self, order: m.TakeProfile) -> None:
        self.connection.send(m.Profiled(order.id, await profiler.profile(self.group, order, self._services.plan)))

    def clear_workers(self) -> "asyncio.Task[None] | None":
        if self.group and not self._clearing:
            self._clearing = self._tasks.start_vital(self._clear(self.group))
        return self._clearing

    async def _clear(self, group: WorkerGroup) -> None:
        if self._pacing:
            self._pacing.stop()
            self._pacing = None
        await group.clear(job_is_over=self.member.state is State.ENDED)
        self.group = None
        self._clearing = None
        with self.feed() as (member, now):
            member.workers_cleared(now)

    async def _check_port(self, port: int) -> None:
        result = await dial.check_port(self.connection.lead_addr, port)
        with self.feed() as (member, now):
            member.port_checked(result, now)

    async def _check(self, check: m.CheckPath) -> None:
        self.connection.send(await echo.check(check))

    async def _check_health(self, order: m.CheckHealth) -> None:
        self.connection.send(await self.health.answer(order, self.group))

    async def _answer(self, survey: m.Survey) -> None:
        ranks = await inspection.views(self.group, survey.detail, self._services.plan, survey.in_stall)
        if self.group:
            self.group.watch_training()
        self._workers_changed()
        with self.feed() as (member, now):
            member.report(now)
        self.connection.send(m.Answer(survey.id, ranks))


def _identity(plan: Plan, second_port: int, has_health_checks: bool) -> m.Join:
    topology, host = plan.topology, plan.host
    return m.Join(
        instance=os.urandom(12).hex(),
        host=host.hostname,
        node_rank=topology.node_rank,
        nnodes_min=topology.nnodes_min,
        nnodes_max=topology.nnodes_max,
        size_source=topology.sources["nnodes_max"],
        rank_source=topology.sources["node_rank"],
        second_port=second_port,
        job=topology.job,
        is_task=topology.task is not None,
        versions=m.Versions(
            python=platform.python_version(),
            torch=host.torch.version if host.torch else "",
            driver=host.gpus.driver or "",
            gpus=host.gpus.visible,
            ptlaunch=__version__,
        ),
        fault=plan.fault,
        job_history=m.JobHistory(run_id=topology.job.text if topology.job else os.urandom(8).hex()),
        timeouts=m.Timeouts.of(plan.settings),
        marks=topology.marks,
        command=commands.describe(plan),
        has_health_checks=has_health_checks,
        survives_eviction=plan.settings.survive_eviction,
        gpus=tuple(dict.fromkeys(gpu.uuid for gpu in host.gpus.own if gpu.uuid)),
        nccl_addr=interfaces.nccl_address(plan) if topology.nnodes_max > 1 else "",
        nccl_is_pinned=bool(plan.environment.get("NCCL_SOCKET_IFNAME")),
    )
