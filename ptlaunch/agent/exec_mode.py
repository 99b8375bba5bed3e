"""--exec: waits for the master, and works out the torchrun that is to replace this process."""

import asyncio
import contextlib

from ptlaunch.agent import own_rendezvous
from ptlaunch.agent.signals import Signals
from ptlaunch.health.checker import HealthChecker
from ptlaunch.model.events import Events, Found
from ptlaunch.model.finding import LaunchError, terminated
from ptlaunch.model.plan import Plan
from ptlaunch.net import interfaces
from ptlaunch.net import master as masters
from ptlaunch.report.narrator import Narrator
from ptlaunch.rollcall import join_timeout

_POLL = 0.1


async def prepare(plan: Plan, events: Events, signals: Signals) -> tuple[list[str], dict[str, str]]:
    """The command and its environment."""
    await _check_health(plan, events, signals)
    clock, master, timeout = asyncio.get_running_loop().time, masters.locate(plan), plan.settings.join_timeout
    narrator = Narrator(events, clock)
    deadline = clock() + max(timeout, join_timeout.SHORTEST_JOIN)
    finding_assignment = asyncio.create_task(own_rendezvous.find_assignment(plan, master, narrator.follow))
    while not finding_assignment.done():
        _raise_if_stopped(plan, signals)
        if clock() >= deadline:
            obstacle = narrator.wait.finding if narrator.wait else None
            raise LaunchError.of(join_timeout.timed_out(obstacle or master.no_answer(), timeout))
        narrator.tick()
        await asyncio.wait([finding_assignment], timeout=_POLL)
    assignment = finding_assignment.result()
    repairs = await interfaces.repairs(plan, assignment, events)
    return plan.launching.command_line(plan, assignment, (), None), plan.launching.environment(
        plan, assignment
    ) | repairs


async def _check_health(plan: Plan, events: Events, signals: Signals) -> None:
    """Once only, since nothing of ptlaunch's stays."""
    checker = HealthChecker(plan, events, lambda finding: events.emit(Found(finding, once=True)))
    with contextlib.closing(checker):
        checking = asyncio.create_task(checker.before_an_attempt())
        while not (await asyncio.wait([checking], timeout=_POLL))[0]:
            _raise_if_stopped(plan, signals)
    if fault := checking.result().fault:
        raise LaunchError.of(fault)


def _raise_if_stopped(plan: Plan, signals: Signals) -> None:
    if signals.stop is not None:
        raise LaunchError.of(terminated(signals.stop, plan.host.hostname, plan.topology.node_rank))
