"""`ptlaunch run`, the default command."""

import os
import signal
import socket
from collections.abc import Sequence

import click

from ptlaunch.cli import parsing, planning
from ptlaunch.model import exits
from ptlaunch.model.finding import Finding, LaunchError, Outcome, terminated
from ptlaunch.model.plan import RUN_DIR_VARIABLE, Plan
from ptlaunch.model.ranks import AttemptRecord
from ptlaunch.model.settings import Settings
from ptlaunch.plan import settings as merging
from ptlaunch.report import documents, files, tables
from ptlaunch.report.console import Console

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
  ptlaunch explain   a finding's page, or the cause found in logs

Each option can also be set as PTLAUNCH_<OPTION> or PET_<OPTION>, and spelt with underscores.
"""


def main(args: Sequence[str], console: Console) -> int:
    options, argv, _ = parsing.parse(parsing.job_command("run", _SUMMARY), args, "ptlaunch")
    if not argv:
        raise click.UsageError("there is no command to run; try `ptlaunch -- python train.py`")
    return launch(options, argv, console)


def launch(options: dict[str, str], argv: list[str], console: Console) -> int:
    _stop_on_signals()
    settings: Settings | None = None
    attempts: tuple[AttemptRecord, ...] = ()
    try:
        options, argv, python = parsing.absorb(options, argv)
        settings = merging.merge(options, os.environ)
        _refuse_nesting()
        outcome, attempts = _run(planning.make_plan(settings, argv, os.environ, console, python), console)
    except LaunchError as error:
        outcome = error.outcome
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    _conclude(outcome, attempts, settings or merging.destinations(options, os.environ), console)
    return outcome.exit_code


def _stop_on_signals() -> None:
    """Until the loop takes over. PID 1 gets no signal for which it has no handler."""

    def stop(number: int, _frame: object) -> None:
        raise LaunchError.of(terminated(number, socket.gethostname(), None))

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, stop)
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)


def _refuse_nesting() -> None:
    inside_worker = os.path.isdir(os.environ.get(RUN_DIR_VARIABLE, "")) and "LOCAL_RANK" in os.environ
    if inside_worker and os.environ.get("WORLD_SIZE", "1") != "1":
        message = f"ptlaunch was started by rank {os.environ.get('RANK')} of another ptlaunch"
        raise LaunchError(
            Finding("nested-launcher", message, "remove one of the two, or give the outer one --per-node")
        )


def _run(plan: Plan, console: Console) -> tuple[Outcome, tuple[AttemptRecord, ...]]:
    for line in tables.summary(plan):
        console.say(line)
    for warning in plan.warnings:
        console.show(warning)
    if plan.fault:
        if plan.own_rendezvous or plan.topology.nnodes_max == 1:
            return plan.fault, ()
        console.say(f"telling the other nodes, then exiting: {plan.fault.cause and plan.fault.cause.message}")

    import asyncio

    from ptlaunch.agent import loop

    if not plan.settings.exec:
        return asyncio.run(loop.run(plan, console))
    argv, env = asyncio.run(loop.prepare_exec(plan, console))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execvpe(argv[0], argv, env)
    except OSError as error:
        finding = Finding("command-not-found", f"{argv[0]} could not be started: {error.strerror}", "check its #! line")
        return Outcome(exits.NOT_EXECUTABLE, finding), ()


def _conclude(outcome: Outcome, attempts: Sequence[AttemptRecord], settings: Settings, console: Console) -> None:
    if settings.report:
        findings = [*console.findings, *filter(None, [outcome.cause])]
        files.write_report(settings.report, documents.report(outcome, findings, attempts), console.say)
    if outcome.cause:
        sagemaker = "TRAINING_JOB_NAME" in os.environ or os.path.isdir("/opt/ml/input/config")
        files.tell_scheduler(outcome.cause, settings.termination_log, sagemaker)
        console.show(outcome.cause)
