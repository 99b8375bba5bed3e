"""The JSON documents of the contract."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ptlaunch.model.finding import Finding, Outcome
from ptlaunch.model.job import AttemptRecord, JobView
from ptlaunch.model.phrases import moment
from ptlaunch.model.plan import Decision, Plan
from ptlaunch.model.ranks import RankView
from ptlaunch.model.timeline import Span
from ptlaunch.model.training import Ledger
from ptlaunch.report.shown_findings import Shown

SCHEMA = 1
# A record's other fields are internal, and may change freely.
_OF_A_FINDING = ("code", "message", "hint", "evidence", "severity", "rank", "node_rank", "host", "cost")
_OF_AN_ATTEMPT = ("attempt", "nnodes", "members", "duration", "ended", "faulty_gpus")
_OF_A_NODE = ("node_rank", "host", "state")
_OF_A_RANK = (
    *("rank", "node_rank", "host", "pid", "world_size", "phase", "phase_seconds", "condition"),
    *("cpu_percent", "memory_bytes", "gpu_percent", "gpu_memory_bytes"),
)
_OF_A_LOSS = ("code", "host", "times", "seconds")
_OF_A_FRAME = ("file", "line", "function")


def dumps(**content: Any) -> str:
    return json.dumps({"schema": SCHEMA, **content}, indent=2) + "\n"


def _published(record: object, keys: Sequence[str]) -> dict[str, Any]:
    return {key: getattr(record, key) for key in keys}


def finding(found: Finding) -> dict[str, Any]:
    values = _published(found, _OF_A_FINDING) | {"began_at": moment(found.began_at) if found.began_at else None}
    return {key: value for key, value in values.items() if value is not None}


def findings(found: Sequence[Finding]) -> list[dict[str, Any]]:
    return [finding(one) for one in found]


def plan_values(plan: Plan) -> tuple[dict[str, Any], dict[str, str]]:
    """Each resolved value, and where it came from."""
    topology = plan.topology
    resolved = {
        "platform": topology.claims.platform,
        "nnodes_min": topology.nnodes_min,
        "nnodes_max": topology.nnodes_max,
        "node_rank": topology.node_rank,
        "nproc_per_node": plan.nproc,
        **({"local_rank": topology.task.local_rank} if topology.task else {}),
        "master_addr": topology.master_addr,
        "master_port": topology.master_port,
        "rdzv_backend": topology.rdzv_backend,
    }
    return resolved, {**topology.sources, "nproc_per_node": plan.nproc_source}


def decision(decided: Decision) -> dict[str, Any]:
    return {"runs": decided.runs, "rule": int(decided.rule), "rule_reason": decided.reason}


def plan(planned: Plan, command: Sequence[str], found: Sequence[Finding]) -> str:
    resolved, sources = plan_values(planned)
    resolved |= decision(planned.decision)
    return dumps(**resolved, sources=sources, command=command, notes=planned.notes, findings=findings(found))


def attempt(record: AttemptRecord) -> dict[str, Any]:
    began = record.started_at
    training = record.training if record.training and record.training.steps else None
    return _published(record, _OF_AN_ATTEMPT) | {
        "cause": finding(record.cause) if record.cause else None,
        "started_at": None if began is None else moment(began),
        "ended_at": None if began is None else moment(began + record.duration),
        "steps": training and training.steps,
        "first_step": training and training.steps_before,
    }


def ledger(books: Ledger) -> dict[str, Any]:
    return {
        "seconds_by_use": {use.value: round(seconds, 3) for use, seconds in books.seconds.items()},
        "losses": [_published(loss, _OF_A_LOSS) for loss in books.losses],
    }


def outcome(ended: Outcome | None) -> dict[str, Any]:
    return {"exit_code": ended and ended.exit_code, "cause": finding(ended.cause) if ended and ended.cause else None}


def report(
    ended: Outcome | None,
    found: Sequence[Shown],
    attempts: Sequence[AttemptRecord],
    spans: Sequence[Span],
    about: Mapping[str, Any],
) -> str:
    return dumps(
        **outcome(ended),
        **about,
        findings=[finding(one.finding) for one in found],
        finding_times=[moment(one.first_at) for one in found],
        finding_end_times=[None if one.ended_at is None else moment(one.ended_at) for one in found],
        attempts=list(map(attempt, attempts)),
        stages=[
            {"stage": span.stage.value, "started_at": moment(span.started_at), "duration": round(span.seconds, 3)}
            for span in spans
        ],
    )


def _rank(view: RankView) -> dict[str, Any]:
    sample = view.sample
    return _published(view, _OF_A_RANK) | {
        "rate": view.pace and view.pace.rate,
        "shares": view.pace and view.pace.shares,
        "steps": view.steps and view.steps.number,
        "steps_in_attempt": view.steps and view.steps.in_attempt,
        "step_seconds": view.steps and view.steps.seconds,
        "save_age_seconds": view.steps and view.steps.save_age,
        "operation": sample.operation,
        "where": sample.where and _published(sample.where, _OF_A_FRAME),
        "progress": {group.name: group.started for group in sample.groups},
    }


def status(job: JobView, with_stacks: bool) -> str:
    stacks = [
        {"ranks": s.ranks, "thread": s.thread.name, "frames": [_published(f, _OF_A_FRAME) for f in s.thread.frames]}
        for s in job.stacks
    ]
    return dumps(
        state=job.state,
        attempt=job.attempt,
        restarts_left=job.restarts_left,
        attempts=list(map(attempt, job.past)),
        nodes=[_published(node, _OF_A_NODE) for node in job.nodes],
        ranks=list(map(_rank, job.ranks)),
        findings=findings(job.findings),
        **({"stacks": stacks} if with_stacks else {}),
    )
