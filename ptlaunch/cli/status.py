"""`ptlaunch status` and `ptlaunch stacks`."""

import os
import re
import shutil
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import click

from ptlaunch.agent import control
from ptlaunch.cli import sampling
from ptlaunch.model import exits, phrases
from ptlaunch.model.claims import Claim
from ptlaunch.model.finding import bad_setting
from ptlaunch.model.job import JobView
from ptlaunch.report import documents, tables
from ptlaunch.report.console import Console
from ptlaunch.supervisor import rundir

_BETWEEN_DRAWINGS = 2.0
_CLEAR_SCREEN = "\x1b[H\x1b[2J"
_JSON = click.Option(["--json", "as_json"], is_flag=True, help="Print JSON.")
_PID = click.Option(["--pid"], type=int, help="The launcher to ask, where this host runs several jobs.")
_CHECK = click.Option(
    ["--check"],
    is_flag=True,
    help="For a liveness probe: print one line, and exit 1 if the launcher does not answer or the job is stalled.",
)
_RANK = click.Option(["--rank", "ranks"], multiple=True, metavar="N,...", help="Show only these ranks, such as 0,4-7.")
_WATCH = click.Option(["--watch"], is_flag=True, help="Draw it again every 2 s, until the launcher ends.")
_STATUS = click.Command(
    "status", params=[_JSON, _PID, _CHECK, _WATCH], help="Shows the nodes and ranks of the job that runs here."
)
_STACKS = click.Command(
    "stacks",
    params=[_JSON, _PID, _RANK, *sampling.OPTIONS],
    help="Shows the stacks of all ranks, merged where they are alike.",
)


def main(args: Sequence[str], console: Console, stacks: bool = False) -> int:
    command = _STACKS if stacks else _STATUS
    params = command.make_context(f"ptlaunch {command.name}", list(args), help_option_names=["-h", "--help"]).params
    if params.get("watch") and params["check"]:
        raise click.UsageError("--watch and --check exclude each other")
    seconds = sampling.duration(params) if stacks else None
    params["ranks"] = {rank for text in params.get("ranks", ()) for rank in Claim(text, "--rank").parse(_ranks)}
    if seconds and params["ranks"]:
        raise click.UsageError("--rank picks stacks, and a profile is of all ranks")
    found = {run_dir: launcher for run_dir in rundir.existing(os.environ) if (launcher := control.identify(run_dir))}
    chosen = {run_dir: launcher for run_dir, launcher in found.items() if params["pid"] in (None, launcher.pid)}
    if len({launcher.job for launcher in chosen.values()}) != 1:
        return _none_chosen(list(found.values()), console)
    run_dir, launcher = next(iter(chosen.items()))
    if seconds:
        return sampling.run(run_dir, launcher, seconds, params, console)
    if params.get("watch"):
        return _watch(run_dir, launcher, params["as_json"], console)
    return _show(run_dir, launcher, params, stacks, console)


def _ranks(text: str) -> list[int]:
    if not re.fullmatch(r"[0-9]{1,6}(-[0-9]{1,6})?(,[0-9]{1,6}(-[0-9]{1,6})?){0,99}", text := text.replace(" ", "")):
        raise ValueError("ranks such as 3, or 0,4-7")
    spans = [sorted(map(int, part.split("-"))) for part in text.split(",")]
    return [rank for span in spans for rank in range(span[0], span[-1] + 1)]


def _only(job: JobView, ranks: set[int]) -> JobView:
    views = tuple(view for view in job.ranks if view.rank in ranks)
    if not views:
        seen = phrases.numbered("rank", (view.rank for view in job.ranks)) if job.ranks else "no rank yet"
        raise bad_setting(f"--rank names none of the job's ranks; it has {seen}", "give one of those", exits.USAGE)
    stacks = (replace(stack, ranks=tuple(rank for rank in stack.ranks if rank in ranks)) for stack in job.stacks)
    return replace(job, ranks=views, stacks=tuple(stack for stack in stacks if stack.ranks))


def _none_chosen(launchers: Sequence[control.Launcher], console: Console) -> int:
    if not launchers:
        console.say("no job of this user is running here; for one that plain torchrun started, try `ptlaunch doctor`")
        return exits.FAILED
    console.say("choose one of the jobs on this host with --pid:")
    rows = [("PID", "COMMAND"), *((launcher.pid, launcher.description) for launcher in launchers)]
    print("\n".join(tables.table(rows)), file=sys.stderr)
    return exits.USAGE


def _show(run_dir: str, launcher: control.Launcher, params: dict[str, Any], stacks: bool, console: Console) -> int:
    request: control.Request = "stacks" if stacks else "status"
    if params.get("check") and not params["as_json"]:
        request = "check"
    job = control.ask(run_dir, request)
    if job is None:
        console.say(launcher.silence)
        return exits.FAILED
    if params["ranks"]:
        job = _only(job, params["ranks"])
    if params["as_json"]:
        sys.stdout.write(documents.status(job, stacks))
    elif params.get("check"):
        print(job.state + (f": {job.findings[-1].message}" if job.state == "stalled" else ""))
    else:
        print("\n".join(tables.stacks(job) if stacks else tables.status(job)))
    return exits.FAILED if params.get("check") and job.state == "stalled" else exits.OK


def _watch(run_dir: str, launcher: control.Launcher, as_json: bool, console: Console) -> int:
    while (job := control.ask(run_dir, "status")) or control.identify(run_dir):
        if not as_json:
            _draw(job, launcher)
        elif job:
            sys.stdout.write(documents.status(job, with_stacks=False))
        sys.stdout.flush()
        time.sleep(_BETWEEN_DRAWINGS)
    console.say(f"the launcher (process {launcher.pid}) has ended")
    return exits.OK


def _draw(job: JobView | None, launcher: control.Launcher) -> None:
    lines = "\n".join(tables.status(job)).splitlines() if job else [launcher.silence]
    lines[0] += time.strftime("  (%H:%M:%S)")
    if not sys.stdout.isatty() or os.environ.get("TERM") == "dumb":
        print(*lines, "", sep="\n")
        return
    rows = shutil.get_terminal_size().lines - 1
    if len(lines) > rows:  # or the top would scroll away
        lines[rows - 1 :] = [f"and {len(lines) - rows + 1} more lines, which a taller window shows"]
    print(_CLEAR_SCREEN + "\n".join(lines))
