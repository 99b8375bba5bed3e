"""Runs one node from the plan to the outcome: opens its sockets, keeps its time, and closes everything in order."""

import asyncio
import contextlib
import functools
import os
import shlex
import signal
import socket
from collections.abc import Callable
from dataclasses import replace

from ptlaunch.agent import control
from ptlaunch.agent.node import Node
from ptlaunch.agent.signals import Signals
from ptlaunch.diagnosis.failure import spawning
from ptlaunch.host import network
from ptlaunch.model import phrases
from ptlaunch.model.events import Awaited, Events, Wait
from ptlaunch.model.finding import LaunchError, Outcome
from ptlaunch.model.job import AttemptRecord, Failure
from ptlaunch.model.plan import Plan
from ptlaunch.report.journal import Journal
from ptlaunch.rollcall import listener
from ptlaunch.rollcall.member.member import VERDICT_WAIT
from ptlaunch.rollcall.messages import Report
from ptlaunch.supervisor import standin_socket
from ptlaunch.supervisor.run_folder import RunFolder, Serve
from ptlaunch.supervisor.tasks import Tasks
from ptlaunch.workers import probes
from ptlaunch.workers.log_reader import LogReader
from ptlaunch.workers.machine import Machine
from ptlaunch.workers.services import Services
from ptlaunch.workers.spawner import Spawner

_TICK = 0.25
_LAST_CALL = 10.0
"""Beyond --node-timeout, for a member that keeps talking and never confirms."""
_DESCRIPTORS = 4096
"""Enough for the workers' lines, their children's, and a storm of status requests."""


async def run(
    plan: Plan, events: Events, journal: Journal, signals: Signals
) -> tuple[Outcome, tuple[AttemptRecord, ...]]:
    return await _Run(plan, events, journal, signals).run()


class _Run:
    def __init__(self, plan: Plan, events: Events, journal: Journal, signals: Signals) -> None:
        self._plan = plan
        self._signals = signals
        self._loop = asyncio.get_running_loop()
        self._tasks = Tasks(events, plan.host.hostname, self._vital_work_failed)
        self._spawner = Spawner(plan, events)
        self._spawner.children.allow_descriptors(_DESCRIPTORS)
        self._folder = RunFolder(plan.environment, events)
        self._probes = probes.Probes()
        has_peers = plan.launching.has_roll_call and plan.topology.nnodes_max > 1
        self._echo_socket = network.bind(0) if has_peers else None
        self._log_reader = LogReader(plan, events, self._tasks)
        machine = Machine(asyncio.get_running_loop().time)
        services = Services(
            plan, events, self._tasks, self._folder, self._spawner, self._probes, self._log_reader, machine
        )
        self._node = Node(services, journal, self._echo_socket.getsockname()[1] if self._echo_socket else 0)
        self._connecting: asyncio.Task[None] | None = None
        self._has_broken_down = False

    async def run(self) -> tuple[Outcome, tuple[AttemptRecord, ...]]:
        node = self._node
        with self._signals.forwarded_to(lambda number: self._loop.call_soon_threadsafe(self._signalled, number)):
            opening = self._tasks.start_vital(self._open())
            outcome = await node.outcome
            if self._has_broken_down:
                await self._stop_after_breakdown(outcome)
            if self._connecting and not node.connection.server:
                self._connecting.cancel()
            node.health.checker.close()
            await self._clear_workers()
            await self._see_members_off()
            await asyncio.wait([opening])
            node.connection.close()
            await self._log_reader.finish()
            self._spawner.close()
            await self._folder.close()
        return outcome, node.member.job_history.attempts

    # The start

    async def _open(self) -> None:
        node, plan = self._node, self._plan
        sockets: dict[str, Serve] = {
            standin_socket.NAME: self._serve_stand_ins,
            probes.NAME: self._probes.serve,
            control.NAME: lambda sock: control.serve(sock, node.status),
        }
        await self._folder.open(sockets, {control.NAMEPLATE: _nameplate(plan)})
        if node.outcome.done():
            return
        self._spawner.preload(self._folder.variables)
        if self._spawner.template and plan.topology.resizable:
            self._tasks.start_side(node.follow_imports())
        with self._tasks.side():
            node.monitor.serve_metrics()
        if self._echo_socket:
            greet = functools.partial(node.connection.greet_at_second_port, instance=node.identity.instance)
            serve = node.connection.serve_at_second_port
            await listener.listen(self._echo_socket, plan.topology.nnodes_max, greet, serve)
        self._connecting = self._tasks.start_vital(node.connection.run())
        self._tasks.start_vital(self._keep_time())
        self._tasks.start_side(self._folder.keep_whole())
        self._tasks.start_side(node.health.watch_memory())
        node.health.checker.watch()

    async def _serve_stand_ins(self, sock: socket.socket) -> standin_socket.Listener:
        return standin_socket.Listener(sock, self._node.stand_in_arrived, self._node.cannot_take_stand_ins)

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(_TICK)
            with self._tasks.vital():
                self._node.tick()

    def _signalled(self, number: int) -> None:
        if self._signals.stops(number):
            self._node.told_to_stop(number)
        else:
            self._node.pass_on(number)

    # The end

    def _vital_work_failed(self, error: BaseException) -> None:
        if self._node.outcome.done():
            self._tasks.drop(error)
        elif isinstance(error, LaunchError):
            with self._node.feed() as (member, _):
                member.finish(error.outcome)
        else:
            self._has_broken_down = True
            self._tasks.stop_complaining()
            self._node.abandon_member(spawning.unforeseen(error, self._plan.host.hostname))

    async def _stop_after_breakdown(self, outcome: Outcome) -> None:
        """The member cannot be relied on. The workers get their time to save, and the lead is told why."""
        group, grace = self._node.group, self._plan.settings.shutdown_timeout
        if not group:
            return
        report = Report(group.assignment.attempt, "running", (Failure(outcome, "cause"),))
        with contextlib.suppress(Exception):
            self._node.connection.send(report)
        with contextlib.suppress(Exception):
            group.stop(signal.SIGTERM, grace)
        await self._until(lambda: not any(worker.alive for worker in group.workers), grace)
        with contextlib.suppress(Exception):
            self._node.connection.send(replace(report, state="stopped", exiting=True))
        if server := self._node.connection.server:
            job = server.lead.membership
            await self._until(lambda: job.attempt is None, grace + VERDICT_WAIT)

    async def _until(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = self._loop.time() + seconds
        while not condition() and self._loop.time() < deadline:
            await asyncio.sleep(0.02)

    async def _clear_workers(self) -> None:
        """Does not wait for processes that cannot be killed."""
        group = self._node.group
        clearing = self._node.clear_workers()
        if group and clearing:
            giving_up = asyncio.create_task(group.clean_up.has_done_all_it_can.wait())
            await asyncio.wait([clearing, giving_up], return_when=asyncio.FIRST_COMPLETED)

    async def _see_members_off(self) -> None:
        """The lead stays until each member has confirmed the verdict or is lost. A signal cuts that short."""
        server, narrator = self._node.connection.server, self._node.narrator
        if not (server and server.lead.membership.verdict):
            return
        job = server.lead.membership
        deadline = self._loop.time() + self._plan.settings.node_timeout + _LAST_CALL
        while self._loop.time() < deadline and (job.yet_to_hear or job.expects_latecomers(self._loop.time())):
            if self._signals.stop is not None:
                deadline = min(deadline, self._loop.time() + VERDICT_WAIT)
            if awaited := job.yet_to_hear:
                labels = [member.label for member in awaited[: phrases.MOST_NAMED]]
                narrator.follow(Wait(Awaited.VERDICT_HEARD, phrases.listing(labels, len(awaited))))
            await asyncio.sleep(0.01)
        narrator.follow(None)


def _nameplate(plan: Plan) -> bytes:
    topology, command = plan.topology, plan.command
    job = f"process {os.getpid()}"
    if topology.nnodes_max > 1:
        job = phrases.endpoint(topology.master_addr, topology.master_port)
    return control.Launcher(os.getpid(), job, shlex.join(command.argv[command.target or 0 :])[:100]).nameplate()
