"""Chooses the members of the next attempt, and gives each its assignment."""

from collections import Counter
from collections.abc import Iterable, Sequence

from ptlaunch.model.claims import Task
from ptlaunch.model.job import AttemptRecord
from ptlaunch.model.plan import Assignment
from ptlaunch.rollcall.lead.roster import SHORT_ATTEMPT, MemberRecord, public_address

SETTLE = 2.0
"""Joins this close together make one change."""
_LONGEST_SETTLE = 10.0
_LONGEST_BACK_OFF = 30.0


def line_up(members: Iterable[MemberRecord], lead: MemberRecord, now: float) -> list[MemberRecord]:
    """The members that are fit to train: the lead, then survivors in their old order, then newcomers as they came."""
    fit = [member for member in members if _is_fit(member, now)]
    return sorted(fit, key=lambda m: (m is not lead, m.node_rank is None, m.node_rank or 0, m.arrived))


def _is_fit(member: MemberRecord, now: float) -> bool:
    report = member.report
    if member.link is None or member.is_faulty or now < member.benched_until:
        return False
    return report.signal is None and not report.exiting and not report.unkillable


def settled(newcomers: Sequence[MemberRecord], now: float, awaits_imports: bool = False) -> bool:
    """True once nodes have stopped arriving. With `awaits_imports`, one that still imports counts as arriving now."""
    times = [now if awaits_imports and member.report.is_importing else member.arrived for member in newcomers]
    return not times or now >= min(max(times) + SETTLE, min(times) + _LONGEST_SETTLE)


def back_off(history: Sequence[AttemptRecord]) -> float:
    """The delay before a restart: none after one quick failure, then 1 s, doubling with each further one."""
    quick = 0
    for record in reversed(history):
        if record.duration >= SHORT_ATTEMPT:
            break
        quick += record.ended == "failed"
    return 0.0 if quick < 2 else min(2.0 ** min(quick - 2, 10), _LONGEST_BACK_OFF)


def assignments(
    members: Sequence[MemberRecord], attempt: int, port: int, run_id: str, max_restarts: int
) -> dict[MemberRecord, Assignment]:
    public = public_address(members)
    spread = len({member.address(public) for member in members}) > 1
    # A scheduler's task that is alone on its machine, or is rank 0, cannot tell by itself that it is one worker.
    tasks = any(member.join.is_task for member in members)
    sizes, placed = Counter(member.host for member in members), Counter[str]()
    machines = {host: index for index, host in enumerate(sizes)}
    result = {}
    for rank, member in enumerate(members):
        host = member.host
        task = Task(placed[host], "the roll call", sizes[host], machines[host], len(sizes)) if tasks else None
        placed[host] += 1
        own = member.address(public) if spread else None
        result[member] = Assignment(
            attempt=attempt,
            node_rank=rank,
            nnodes=len(members),
            store_addr=public,
            store_port=port,
            run_id=run_id,
            max_restarts=max_restarts,
            own_addr=own,
            task=task,
            hosts_store=rank == 0,
        )
    return result
