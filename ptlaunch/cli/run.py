"""`ptlaunch run`, the default command."""

import importlib
import os
import signal
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import click

from ptlaunch.agent.signals import Signals
from ptlaunch.cli import parsing, planning
from ptlaunch.cli.ending import FOR_EVENTS, POLL, Result, conclude, flush_log
from ptlaunch.diagnosis.failure import spawning
from ptlaunch.diagnosis.training import ledger
from ptlaunch.host import ancestors
from ptlaunch.model import exits
from ptlaunch.model.events import Events, Found
from ptlaunch.model.finding import Finding, LaunchError, Outcome, terminated
from ptlaunch.model.plan import ENTRYPOINT_VARIABLE, RUN_DIR_VARIABLE, Plan
from ptlaunch.model.settings import Settings
from ptlaunch.plan import settings as merging
from ptlaunch.report import tables
from ptlaunch.report.console import Console
from ptlaunch.report.journal import Journal
from ptlaunch.rollcall import restarts
from ptlaunch.supervisor.threads import has_finished, start_thread

T = TypeVar("T")
_SUMMARY = """Runs COMMAND as this node's workers, with the ranks that the scheduler gave it.

\b
  ptlaunch -- python train.py --epochs 3
  ptlaunch --nproc-per-node 2 train.py

\b
Other commands, each with its own --help:
  ptlaunch plan      what would run, and where each value came from
  ptlaunch doctor    check this node, or with --job the whole job
  ptlaunch status    the nodes and ranks of the running job
  ptlaunch stacks    their stacks
  ptlaunch explain   a finding or an exit code, or the cause found in logs

Each option can also be set as PTLAUNCH_<OPTION> or PET_<OPTION>, and spelt with underscores.
"""


def main(args: Sequence[str], console: Console) -> int:
    options, argv, _ = parsing.parse(parsing.job_command("run", _SUMMARY), args, "ptlaunch")
    if not argv:
        raise click.UsageError("there is no command to run; try `ptlaunch -- python train.py`")
    return launch(options, argv, console)


def launch(options: dict[str, str], argv: list[str], console: Console) -> int:
    signals, journal = Signals(), Journal(console, ledger.of)
    with console.stream.never_blocking():
        result = _launch(options, argv, console, journal, signals)
        if result.settings.exit_codes == "torchrun" and result.outcome.exit_code and not result.leaves_job_running:
            result = replace(result, outcome=replace(result.outcome, exit_code=exits.FAILED))
        conclude(result, console, journal, signals)
    signals.set_all(signal.SIG_IGN)  # Python puts the defaults back as it exits
    return result.outcome.exit_code


def _launch(options: dict[str, str], argv: list[str], console: Console, journal: Journal, signals: Signals) -> Result:
    settings = None
    try:
        if not options and _unless_stopped(lambda: planning.is_only_tools(argv, os.environ, console), signals):
            console.say(f"{os.path.basename(argv[0])} is not training, so it runs as it is")
            return Result(_replace_this_process(argv, os.environ, Settings(), console, signals), (), Settings())
        options, argv, absorbed = parsing.absorb(options, argv)
        settings = merging.merge(options, os.environ)
        signals.stop_on(settings.signals_to_handle)
        plan = _unless_stopped(lambda: _plan(settings, argv, console, absorbed), signals)
        return _run(plan, console, journal, signals)
    except planning.NoPlaceInAJob as error:
        console.say(error.remark)
        assert settings
        outcome = _replace_this_process(planning.as_executed(argv, settings), os.environ, settings, console, signals)
    except LaunchError as error:
        outcome = error.outcome
    except (click.UsageError, click.exceptions.Exit):
        raise
    except Exception as error:
        outcome = spawning.unforeseen(error, socket.gethostname())
    return Result(outcome, (), settings or merging.destinations(options, os.environ))


def _unless_stopped(work: Callable[[], T], signals: Signals) -> T:
    """In a thread, since it may wait for the GPU driver or for a mount."""
    planned = start_thread(work)
    while signals.stop is None:
        if has_finished(planned, POLL):
            return planned.result()
    raise LaunchError.of(terminated(signals.stop, socket.gethostname(), None))


def _plan(settings: Settings, argv: list[str], console: Console, absorbed: parsing.Absorbed) -> Plan:
    inside_worker = os.path.isdir(os.environ.get(RUN_DIR_VARIABLE, "")) and "LOCAL_RANK" in os.environ
    if inside_worker and os.environ.get("WORLD_SIZE", "1") != "1":
        message = f"ptlaunch was started by rank {os.environ.get('RANK')} of another ptlaunch"
        hint = "remove one of the two, or give the outer one --per-node"
        raise LaunchError(Finding("nested-launcher", message, hint))
    plan = planning.make_plan(settings, argv, os.environ, console, absorbed)
    if warning := ancestors.shell_as_pid_1(plan.host.hostname):
        return replace(plan, warnings=(*plan.warnings, warning))
    return plan


def _run(plan: Plan, console: Console, journal: Journal, signals: Signals) -> Result:
    for line in tables.summary(plan):
        console.say(line)
    if plan.topology.nnodes_max == 1:
        console.only_host = plan.host.hostname
    journal.describe(plan)
    journal.open(plan.settings)
    events = Events(plan.host.hostname, console.read, journal.read)
    for warning in plan.warnings:
        events.emit(Found(warning))
    if plan.fault and plan.fault.cause:
        if not plan.launching.has_roll_call or plan.topology.nnodes_max == 1:
            return Result(plan.fault, (), plan.settings)
        console.say(f"telling the other nodes, then exiting: {plan.fault.cause.message}")

    _import_asyncio_without_tls()
    from ptlaunch.agent import clock, run

    if plan.settings.exec:
        return Result(_become_torchrun(plan, events, console, journal, signals), (), plan.settings)
    outcome, attempts = clock.run(run.run(plan, events, journal, signals))
    if outcome.exit_code == exits.NOT_FORMED:
        outcome = outcome.adding(*(found.message for found in plan.warnings if found.code == "loopback-master"))
    return Result(outcome, attempts, plan.settings, _leaves_job_running(plan, outcome))


def _import_asyncio_without_tls() -> None:
    """It would load OpenSSL, which takes a tenth of the launcher's memory, for nothing that is used here."""
    if "ssl" not in sys.modules:
        sys.modules["ssl"] = None  # type: ignore[assignment]
        importlib.import_module("asyncio")
        del sys.modules["ssl"]


def _leaves_job_running(plan: Plan, outcome: Outcome) -> bool:
    """An elastic job goes on without a node that is deleted, faulty or one too many."""
    if restarts.is_an_eviction(outcome, plan.settings):
        return True
    if not (plan.topology.resizable and outcome.cause and outcome.exit_code >= exits.of_signal(0)):
        return False
    return plan.fault is not None or outcome.is_a_node_fault or outcome.cause.code in ("terminated", "size-mismatch")


def _become_torchrun(plan: Plan, events: Events, console: Console, journal: Journal, signals: Signals) -> Outcome:
    """Returns only if it cannot."""
    from ptlaunch.agent import clock, exec_mode

    argv, env = clock.run(exec_mode.prepare(plan, events, signals))
    journal.flushed(FOR_EVENTS)
    return _replace_this_process(argv, env, plan.settings, console, signals)


def _replace_this_process(
    argv: Sequence[str], env: Mapping[str, str], settings: Settings, console: Console, signals: Signals
) -> Outcome:
    """Returns only if it cannot."""
    if settings.metrics_port:
        console.say(f"nothing serves {settings.given['metrics_port']}, since ptlaunch does not stay")
    flush_log(console, settings, signals)
    signals.set_all(signal.SIG_DFL)
    if signals.stop is not None:
        return terminated(signals.stop, socket.gethostname(), None)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execvpe(argv[0], list(argv), {name: env[name] for name in env if name != ENTRYPOINT_VARIABLE})
    except OSError as error:
        return spawning.failure(error, argv[0], socket.gethostname()).outcome
