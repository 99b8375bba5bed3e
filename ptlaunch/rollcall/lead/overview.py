"""The job as `ptlaunch status` and `ptlaunch stacks` show it."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ptlaunch.model.finding import Finding
from ptlaunch.model.job import JobView, NodeView
from ptlaunch.model.plan import Topology
from ptlaunch.model.ranks import RankView
from ptlaunch.model.settings import Settings
from ptlaunch.rollcall.lead.attempt import Attempt
from ptlaunch.rollcall.lead.roster import MemberRecord, absent_ranks
from ptlaunch.rollcall.lead.surveys import merge_stacks
from ptlaunch.rollcall.messages import JobHistory, brief

_MOST_PAST = 50


def _node(member: MemberRecord, state: str, silent: set[MemberRecord]) -> NodeView:
    return NodeView(member.node_rank, member.host, "no answer" if member in silent and not member.lost else state)


def _in_order(nodes: Iterable[NodeView]) -> tuple[NodeView, ...]:
    return tuple(sorted(nodes, key=lambda node: (node.node_rank is None, node.node_rank)))


def running(attempt: Attempt, present: Sequence[MemberRecord], silent: set[MemberRecord]) -> JobView:
    nodes = [_node(member, attempt.state_of(member), silent) for member in attempt.members]
    nodes += (_node(member, "spare", silent) for member in present if member not in attempt.starts)
    stuck = attempt.watch.stuck
    state = "stopping" if attempt.stop else "stalled" if stuck else "running"
    finding = stuck or attempt.watch.stall or attempt.watch.no_progress
    return JobView(state, attempt.number, _in_order(nodes), findings=(finding,) if finding else ())


def forming(
    number: int, present: Sequence[MemberRecord], silent: set[MemberRecord], topology: Topology, reason: Finding | None
) -> JobView:
    nodes = [_node(member, "waiting", silent) for member in present]
    if topology.node_rank is not None:
        nodes += (NodeView(rank, topology.host_of(rank), "missing") for rank in absent_ranks(present, topology))
    return JobView("forming", number, _in_order(nodes), findings=(reason.as_warning(),) if reason else ())


def with_ranks(job: JobView, ranks: Sequence[RankView]) -> JobView:
    bare = tuple(replace(view, sample=replace(view.sample, threads=())) for view in ranks)
    return replace(job, ranks=bare, stacks=merge_stacks(ranks))


def with_past(job: JobView, job_history: JobHistory, settings: Settings) -> JobView:
    past = tuple(map(brief, job_history.attempts[-_MOST_PAST:]))
    counted = job_history.restarts_counted(settings.restart_window, time.time())
    return replace(job, restarts_left=max(0, settings.max_restarts - counted), past=past)
