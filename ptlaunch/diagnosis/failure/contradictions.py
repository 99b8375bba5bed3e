"""Findings about a command that does not run as it was decided to. Each names the one option that would cure it."""

import re

from ptlaunch.model import exits
from ptlaunch.model.finding import Finding, Outcome
from ptlaunch.model.frames import Raised
from ptlaunch.model.job import Failure
from ptlaunch.model.plan import LIGHTNING, Assignment, Decision
from ptlaunch.model.ranks import InitCall, RankView

OWN_PROCESSES = "processes of its own"
_PER_NODE_HINT = "add --per-node, so that the command runs once on each node"
_PER_WORKER_HINT = "add --per-worker, so that the command runs once for each rank"
_LACKS_A_RANK = re.compile(
    r"KeyError: '(?:RANK|LOCAL_RANK|WORLD_SIZE)'|ValueError: .*environment variable (?:RANK|WORLD_SIZE) expected.*"
)


def nested_launcher(launcher: str, has_a_task_per_worker: bool) -> Failure:
    message = f"the command runs once per worker, but every worker starts ranks with {launcher}"
    hint = "start one task per node, or let the command run `python train.py`"
    return _refusal(Finding("nested-launcher", message, hint if has_a_task_per_worker else _PER_NODE_HINT))


def is_lone(call: InitCall, assignment: Assignment, planned: int) -> bool:
    """True if this call makes the job's world of no more than one rank on each node, where more were planned."""
    size = call.world_size or 1
    return call.port == assignment.store_port and size <= assignment.nnodes and size < planned


def lone_rank(command: RankView, decision: Decision, planned: int) -> Failure:
    message = f"the command on {command.host} joins the job's world alone, where {planned} ranks were planned"
    return _ran_once(message, command, decision)


def of_exception(raised: Raised, command: RankView, decision: Decision) -> Failure | None:
    if decision.runs_per_node:
        if not _LACKS_A_RANK.fullmatch(raised.summary):
            return None
        return _ran_once(f"the command on {command.host} needs a rank: it raised {raised.summary}", command, decision)
    innermost = raised.frames[0] if raised.frames else None
    if innermost and innermost.function == "validate_settings" and innermost.file.endswith("/torchelastic.py"):
        message = f"the command runs once per worker, but {LIGHTNING} is set to start another number of ranks"
        return _refusal(command.blame(Finding("nested-launcher", message, _PER_NODE_HINT, (raised.summary,))))
    return None


def _ran_once(message: str, command: RankView, decision: Decision) -> Failure:
    evidence = (f"it ran once per node, because its text shows that {decision.reason}; but it has started none",)
    finding = Finding("lone-rank", message, _PER_WORKER_HINT, evidence, node_rank=command.node_rank, host=command.host)
    return _refusal(finding)


def _refusal(finding: Finding) -> Failure:
    return Failure(Outcome(exits.CONFIG, finding), "cause")
