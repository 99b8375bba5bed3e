"""Plans and running jobs as text."""

import shlex
import time
from collections import defaultdict
from collections.abc import Sequence

from ptlaunch import __version__
from ptlaunch.model import phrases
from ptlaunch.model.frames import LOADER_WORKER
from ptlaunch.model.job import AttemptRecord, JobView, SharedStack
from ptlaunch.model.plan import Decision, Plan
from ptlaunch.model.ranks import Pace, RankView
from ptlaunch.model.training import RankSteps
from ptlaunch.report import documents, oddness
from ptlaunch.report.console import render

_MOST_ROWS = 32
_MOST_STACKS = 24
_MOST_PAST = 10
_LONGEST_CAUSE = 140
_RANK_HEADER = [
    "RANK",
    "NODE",
    "PID",
    "PHASE",
    "FOR",
    "STEPS",
    "STEP",
    "SAVED",
    "COLLECTIVES",
    "RATE",
    "WORK",
    "WAIT",
    "LOAD",
    "CPU",
    "MEMORY",
    "GPU",
    "AT",
]


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    cells = [["-" if cell is None else phrases.printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def summary(plan: Plan) -> list[str]:
    """The two or three lines with which a run begins."""
    topology, host = plan.topology, plan.host
    if topology.nnodes_max == 1:
        place = "one node"
    else:
        master = phrases.endpoint(topology.master_addr, topology.master_port)
        size, unit = topology.size, "task" if topology.task else "node"
        place = f"one of {size} nodes" if topology.node_rank is None else f"{unit} {topology.node_rank} of {size}"
        place += f", master {master}"
    workers = (
        "once per node"
        if plan.launching.script_starts_ranks
        else f"{plan.nproc} {phrases.plural('worker', plan.nproc)} ({plan.nproc_source})"
    )
    torch = f", torch {host.torch.version}" if host.torch else ""
    first = f"{topology.claims.platform}: {place}; {workers} on {host.hostname}{torch}, ptlaunch {__version__}"
    return [first, "; ".join(plan.notes)] if plan.notes else [first]


def decision(decided: Decision) -> str:
    return f"the command runs {decided.runs}, by line {decided.rule:d} of the rule: {decided.reason}"


def plan(planned: Plan, command: Sequence[str]) -> list[str]:
    resolved, sources = documents.plan_values(planned)
    lines = table([(key, value, sources.get(key, "")) for key, value in resolved.items()])
    lines += ["", decision(planned.decision), "", shlex.join(command)]
    if planned.topology.nnodes_max > 1 and planned.launching.has_roll_call:
        lines.append(
            "(each attempt gets its size and rank, the lead's IP address and a fresh store port from the roll call)"
        )
    return lines + [f"ptlaunch: {note}" for note in planned.notes]


def _phase(view: RankView) -> str:
    if view.sample.doing == "debugger":
        return "in a debugger"
    operation = view.sample.operation if view.phase == "collective" else None
    return (f"in {operation}" if operation else view.phase) + (f", {view.condition.value}" if view.condition else "")


def _pace_cells(pace: Pace | None) -> tuple[str | None, ...]:
    if not pace:
        return (None,) * 4
    rate = None if pace.rate is None else f"{phrases.rate(pace.rate)}/s"
    return rate, *(f"{share:.0%}" for share in pace.shares.values())


def _step_cells(steps: RankSteps | None) -> tuple[object, ...]:
    if not steps:
        return (None,) * 3
    saved = None if steps.save_age is None else f"{phrases.length(steps.save_age)} ago"
    return steps.number, steps.seconds and phrases.step_time(steps.seconds), saved


def _ranks_table(views: Sequence[RankView]) -> list[str]:
    """A job with no optimizer goes without the columns about steps."""
    rows = [_RANK_HEADER, *map(_row, views)]
    unused = () if any(view.steps for view in views) else ("STEPS", "STEP", "SAVED")
    return table([[cell for head, cell in zip(_RANK_HEADER, row, strict=True) if head not in unused] for row in rows])


def _row(view: RankView) -> tuple[object, ...]:
    gpu = None if view.gpu_memory_bytes is None else f"{view.gpu_percent or 0}% {phrases.size(view.gpu_memory_bytes)}"
    return (
        *(view.rank, view.node_rank, view.pid, _phase(view), f"{view.phase_seconds:.0f} s"),
        *_step_cells(view.steps),
        sum(group.started for group in view.sample.groups) if view.sample.groups else None,
        *_pace_cells(view.pace),
        None if view.cpu_percent is None else f"{view.cpu_percent:.0f}%",
        phrases.size(view.memory_bytes) if view.memory_bytes else None,
        *(gpu, view.sample.where),
    )


def _headline(job: JobView) -> str:
    left = "" if job.restarts_left is None else f", {phrases.counted(job.restarts_left, 'restart')} left"
    return f"job {job.state}, attempt {job.attempt}{left}"


def _past(attempts: Sequence[AttemptRecord]) -> list[str]:
    if not attempts:
        return []
    rows: list[Sequence[object]] = [("ATTEMPT", "STARTED", "LASTED", "NODES", "ENDED", "CAUSE")]
    for record in attempts[-_MOST_PAST:]:
        started = record.started_at and time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(record.started_at))
        cause = record.cause and phrases.printable(f"{record.cause.code}: {record.cause.message}", _LONGEST_CAUSE)
        rows.append((record.attempt, started, phrases.length(record.duration), record.nnodes, record.ended, cause))
    unshown = attempts[-_MOST_PAST:][0].attempt
    earlier = [f"({phrases.counted(unshown, 'earlier attempt')} not shown)"] if unshown else []
    return [*table(rows), *earlier, ""]


def _folded(job: JobView) -> tuple[list[str], list[RankView]]:
    """A line for each crowd of ranks; and the odd ranks, with one of each crowd to compare them with."""
    alike: dict[str, list[RankView]] = defaultdict(list)
    for view in job.ranks:
        alike[_phase(view)].append(view)
    crowds = sorted(alike.items(), key=lambda item: len(item[1]))
    summary = [f"{phase}: {phrases.numbered('rank', (view.rank for view in views))}" for phase, views in crowds]
    blamed = {finding.rank for finding in job.findings}
    odd = [view for view in job.ranks if view.rank in blamed]
    if usual := oddness.usual_pace(job.ranks):
        rate, working, waiting, loading = _pace_cells(usual)
        summary.append(f"the median rank: {rate or 'no rate'}, {working} working, {waiting} waiting, {loading} loading")
        odd += oddness.odd_ranks(job.ranks, usual)[: _MOST_ROWS // 2]
    odd += (view for _, views in crowds for view in (views if len(views) <= phrases.MOST_NAMED else views[:1]))
    return summary, list({view.rank: view for view in odd}.values())[:_MOST_ROWS]


def status(job: JobView) -> list[str]:
    lines = [_headline(job), "", *_past(job.past)]
    if len(job.nodes) <= _MOST_ROWS:
        lines += table([("NODE", "HOST", "STATE"), *((n.node_rank, n.host, n.state) for n in job.nodes)])
    else:
        for state in dict.fromkeys(node.state for node in job.nodes):
            nodes = [node for node in job.nodes if node.state == state]
            numbers = [node.node_rank for node in nodes if node.node_rank is not None]
            names = [node.host for node in nodes if node.host] if len(nodes) <= phrases.MOST_NAMED else []
            lines.append(
                f"{state}: {phrases.numbered('node', numbers) if numbers else len(nodes)} {' '.join(names)}".rstrip()
            )
    shown = list(job.ranks)
    if len(shown) > _MOST_ROWS:
        summary, shown = _folded(job)
        lines += ["", *summary]
    if shown:
        lines += ["", *_ranks_table(shown)]
    if len(shown) < len(job.ranks):
        lines.append(f"and {phrases.counted(len(job.ranks) - len(shown), 'more rank')}, which --json has")
    return lines + [f"\n{render(finding)}" for finding in job.findings]


def _stack(stack: SharedStack) -> list[str]:
    frames = stack.thread.frames
    name = LOADER_WORKER if stack.thread.name == LOADER_WORKER else f"thread {stack.thread.name}"
    lines = [f"{phrases.numbered('rank', stack.ranks)}, {name}"]
    own = [frame for frame in frames if frame.is_users]
    lines += (f"  {frame.file}:{frame.line} in {frame.function}" for frame in own)
    called = frames[: frames.index(own[0])] if own else frames
    if called:
        lines.append("  inside libraries:")
        lines += (f"    {frame.file.rpartition('-packages/')[2]}:{frame.line} in {frame.function}" for frame in called)
    return [*lines, ""]


def stacks(job: JobView) -> list[str]:
    lines = [f"job {job.state}, attempt {job.attempt}; innermost frames first", ""]
    for stack in job.stacks[:_MOST_STACKS]:
        lines += _stack(stack)
    if len(job.stacks) > _MOST_STACKS:
        lines.append(f"and {len(job.stacks) - _MOST_STACKS} more stacks, which --json has")
    shown = {rank for stack in job.stacks for rank in stack.ranks}
    unseen: dict[str, list[int]] = defaultdict(list)
    for view in job.ranks:
        if view.rank not in shown:
            unseen[_phase(view)].append(view.rank)
    lines += (f"no stack of {phrases.numbered('rank', ranks)}: {why}" for why, ranks in unseen.items())
    if silent := [node.host or "?" for node in job.nodes if node.state == "no answer"]:
        lines.append(f"no answer from {phrases.listing(silent)}")
    return lines + [render(finding) for finding in job.findings]
