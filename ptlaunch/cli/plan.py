"""`ptlaunch plan`."""

import os
import socket
import sys
from collections.abc import Sequence
from dataclasses import replace

import click

from ptlaunch.cli import parsing, planning
from ptlaunch.model.finding import LaunchError
from ptlaunch.plan import decision, torchrun
from ptlaunch.plan import settings as merging
from ptlaunch.report import documents, tables
from ptlaunch.report.console import Console
from ptlaunch.supervisor import STAND_IN

_SUMMARY = (
    "Shows what would run, how often, and where each value came from. Uses no network. "
    "It takes every option of `ptlaunch --help`; these are the ones that change the plan most."
)
_LISTED = (
    *("nproc_per_node", "per_node", "per_worker", "module", "nnodes", "node_rank", "master_addr", "master_port"),
    *("standalone", "rdzv_endpoint", "no_roll_call", "exec"),
)


def main(args: Sequence[str], console: Console) -> int:
    as_json = click.Option(["--json", "as_json"], is_flag=True, help="Print JSON.")
    command = parsing.job_command("plan", _SUMMARY, as_json, listed=_LISTED)
    options, argv, others = parsing.parse(command, args, "ptlaunch plan")
    if argv and not options and planning.is_only_tools(argv, os.environ, console):
        row = documents.decision(decision.ONLY_TOOLS)
        print(documents.dumps(**row, findings=[]) if others["as_json"] else tables.decision(decision.ONLY_TOOLS))
        return 0
    try:
        options, argv, absorbed = parsing.absorb(options, argv)
        settings = merging.merge(options, os.environ)
        plan = planning.make_plan(settings, argv or ["COMMAND"], os.environ, console, absorbed)
    except planning.NoPlaceInAJob as error:
        console.say(error.remark)
        if others["as_json"]:
            sys.stdout.write(documents.dumps(findings=documents.findings([error.finding.as_warning()])))
        return 0
    except LaunchError as error:
        if others["as_json"]:
            sys.stdout.write(documents.dumps(findings=documents.findings([error.finding])))
        raise
    # A plan is often made before the script is in place.
    fault, findings = plan.fault, list(plan.warnings)
    if fault and fault.cause and fault.cause.code == "command-not-found":
        if argv:
            findings.append(fault.cause.as_warning())
        fault = None
    if not plan.topology.master_port:
        plan = replace(plan, topology=replace(plan.topology, master_port=_free_port()))
    stand_in = () if plan.settings.exec else STAND_IN
    line = plan.launching.command_line(plan, torchrun.planned_assignment(plan), stand_in, None)
    if others["as_json"]:
        sys.stdout.write(documents.plan(plan, line, [*findings, fault.cause] if fault and fault.cause else findings))
    else:
        print("\n".join(tables.plan(plan, line)), flush=True)
        for finding in findings:
            console.show(finding)
    if fault:
        raise LaunchError.of(fault)
    return 0


def _free_port() -> int:
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        return int(sock.getsockname()[1])
