"""`ptlaunch doctor`."""

import asyncio
import contextlib
import json
import os
import shutil
import socket
import sys
from collections.abc import Sequence
from dataclasses import replace

import click

from ptlaunch import bundled, platforms
from ptlaunch.agent import control
from ptlaunch.cli import parsing, planning, run
from ptlaunch.doctor import speeds, this_node
from ptlaunch.doctor.check import Check
from ptlaunch.doctor.unmanaged import search
from ptlaunch.doctor.unmanaged.checks import check as check_unmanaged_jobs
from ptlaunch.doctor.unmanaged.jobs import Meeting, UnmanagedProcess
from ptlaunch.model import exits, values
from ptlaunch.model.events import Events
from ptlaunch.model.finding import LaunchError
from ptlaunch.plan import settings as merging
from ptlaunch.plan import topology
from ptlaunch.platforms.environment import Environment
from ptlaunch.report import documents, tables
from ptlaunch.report.console import Console, render
from ptlaunch.supervisor import rundir

_GPU_TIMEOUT = 4.0
_JOB_TIMEOUT = 1.5
_SUMMARY = (
    "Checks this node, and any stuck job on it, even one that plain torchrun or python started. "
    "With --job, as the command of every node, forms the job and measures a real all-reduce."
)
_LISTED = (
    *("nproc_per_node", "nnodes", "node_rank", "master_addr", "master_port", "rdzv_endpoint", "join_timeout"),
    *("health_check", "health_check_timeout", "gpu_timeout"),
)


def main(args: Sequence[str], console: Console) -> int:
    extra = (
        click.Option(["--json", "as_json"], is_flag=True, help="Print JSON."),
        click.Option(["--job"], is_flag=True, help="Check the whole job."),
    )
    command = parsing.job_command("doctor", _SUMMARY, *extra, listed=_LISTED)
    options, argv, others = parsing.parse(command, args, "ptlaunch doctor")
    if others["job"]:
        return _check_job(options, console, others["as_json"])
    checks = asyncio.run(_check_node(parsing.absorb(options, argv)[0], console))
    findings = [finding for check in checks for finding in check.findings]
    findings.sort(key=lambda finding: finding.severity == "error")
    rows = [(min((f.severity for f in check.findings), default="ok"), check.name, check.detail) for check in checks]
    if others["as_json"]:
        listed = [dict(zip(("status", "name", "detail"), row, strict=True)) for row in rows]
        sys.stdout.write(documents.dumps(checks=listed, findings=documents.findings(findings)))
    else:
        print(*tables.table(rows), *(f"\n{render(finding)}" for finding in findings), sep="\n")
    return exits.FAILED if any(finding.severity == "error" for finding in findings) else exits.OK


async def _check_node(options: dict[str, str], console: Console) -> list[Check]:
    """The slow parts run side by side, to end within 5 s."""
    strangers, ours = asyncio.create_task(_unmanaged_jobs()), asyncio.create_task(asyncio.to_thread(_own_jobs))
    try:
        settings = merging.merge(options, os.environ)
        if "gpu_timeout" not in settings.given:
            settings = replace(settings, gpu_timeout=_GPU_TIMEOUT)
        plan = await asyncio.to_thread(planning.make_plan, settings, [sys.executable], os.environ, console)
    except LaunchError as error:
        # A running job may have been given on its command line what the environment lacks.
        jobs = [*await ours, *await strangers]
        return [
            Check("environment", "not usable by itself", (error.finding.as_warning() if jobs else error.finding,)),
            *jobs,
        ]
    checks = [*this_node.of_host(plan), *await asyncio.to_thread(this_node.of_fabric, plan)]
    job_runs_here = bool(await ours or await strangers)
    checks += await this_node.of_health_checks(plan, job_runs_here, Events(plan.host.hostname, console.read))
    is_driver_broken = plan.fault is not None and plan.host.gpus.error is not None
    if not (is_driver_broken or await strangers):  # a foreign job's own master is tried instead
        checks += await this_node.of_network(plan, bool(await ours))
    return [*checks, *await ours, *await strangers]


def _own_jobs() -> list[Check]:
    checks = []
    for run_dir in rundir.existing(os.environ):
        if launcher := control.identify(run_dir):
            job = control.ask(run_dir, "status", timeout=_JOB_TIMEOUT)
            state = job.state if job else "slow to answer; see `ptlaunch status`"
            checks.append(
                Check(f"ptlaunch {launcher.pid}", f"{launcher.description}: {state}", job.findings if job else ())
            )
    return checks


async def _unmanaged_jobs() -> list[Check]:
    found = [(process, meeting) for process in await asyncio.to_thread(search.find) if (meeting := _meeting(process))]
    host = socket.gethostname()
    checks = await check_unmanaged_jobs(found, platforms.detect(Environment(os.environ, host)), host)
    if any(process.kind == "worker" and not process.stack for process, _ in found):
        why = "py-spy needs the SYS_PTRACE capability" if search.py_spy() else "install py-spy to see them"
        checks.append(Check("stacks", f"not read: {why}"))
    return checks


def _meeting(process: UnmanagedProcess) -> Meeting | None:
    """As that process understands it: torchrun reads its options and PET_*, and a worker reads the plain variables."""
    env = process.env
    with contextlib.suppress(LaunchError, click.UsageError, ValueError, KeyError):
        if process.kind == "worker":
            return Meeting(
                env["MASTER_ADDR"], int(env["MASTER_PORT"]), "MASTER_ADDR", int(env["RANK"]), int(env["WORLD_SIZE"])
            )
        argv = list(process.argv)
        options = parsing.absorb({}, argv[1:] if os.path.basename(argv[1]) == "torchrun" else argv)[0]
        settings = merging.merge(options, {name: value for name, value in env.items() if name.startswith("PET_")})
        name = "rdzv_endpoint" if settings.rdzv_endpoint else "master_addr"
        addr, port = settings.rdzv_endpoint or settings.master_addr or ("127.0.0.1", None)
        static, size = settings.rdzv_backend in (None, "static"), (settings.nnodes or (1, 1))[0]
        port = port or ((settings.master_port or topology.STATIC_PORT) if static else topology.C10D_PORT)
        if settings.standalone or (
            size == 1 and values.is_loopback(addr) and not (settings.master_port or settings.rdzv_endpoint)
        ):
            port = 0
        source = settings.given[name].source if name in settings.given else "torchrun's default"
        return Meeting(addr, port, source, (settings.node_rank or 0) if static else None, size)
    return None


def _check_job(options: dict[str, str], console: Console, as_json: bool) -> int:
    folder = rundir.create(os.environ)
    path, result = os.path.join(folder, "result.json"), {}
    command = [*bundled.own_python(), "-m", "ptlaunch.doctor.allreduce"]
    os.environ["ALL_REDUCE_RESULT"] = path  # as an argument, it would make the nodes' commands differ
    with contextlib.suppress(LaunchError):  # the launch says what is wrong
        if merging.merge(options, os.environ).nproc_per_node == "cpu":
            command.append("--cpu")
    try:
        code = run.launch(options, command, console)
        with contextlib.suppress(OSError), open(path) as file:  # a spare node has none
            result = json.load(file)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    if result and not as_json:
        speed = f"latency {result['latency'] * 1e3:.2f} ms, bandwidth {result['bandwidth'] / 1e6:.0f} MB/s"
        print(
            f"all-reduce of {len(result['ranks'])} ranks on {result['backend']}: the sum is right; {speed}", flush=True
        )
    for finding in speeds.slow_nodes(result.get("ranks", ())):
        console.show(finding)
    if as_json:
        sys.stdout.write(
            documents.dumps(exit_code=code, all_reduce=result or None, findings=documents.findings(console.findings))
        )
    return code
