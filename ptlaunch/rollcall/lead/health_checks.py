"""Has each node check itself before an attempt and after a failure, and draws the conclusions for the job."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from ptlaunch.diagnosis.hardware import fabric
from ptlaunch.model import exits, phrases
from ptlaunch.model.finding import Finding, Outcome
from ptlaunch.model.hardware import HealthResult
from ptlaunch.model.job import AttemptRecord
from ptlaunch.rollcall.lead.attempt import Attempt
from ptlaunch.rollcall.lead.outbox import Outbox
from ptlaunch.rollcall.lead.roster import MemberRecord
from ptlaunch.rollcall.messages import CheckHealth, HealthChecked

_FRESH = 10.0
"""For this many seconds an answer also serves the next round, so that a restart costs one check and not two."""
_MOST_NAMED = 3
_MOST_GPUS = 32
_NOTHING = HealthResult()


@dataclass
class _Question:
    order: CheckHealth
    link: int | None = None
    """The connection over which the order was last sent."""
    answer: HealthResult | None = None
    answered_at: float = 0.0


class HealthChecks:
    def __init__(self, outbox: Outbox, lead_instance: str) -> None:
        self._outbox = outbox
        self._ids = (f"{lead_instance}-{number}" for number in itertools.count())
        self._questions: dict[MemberRecord, _Question] = {}
        self._round_began: float | None = None

    def forget(self) -> None:
        """Drops all answers, when an attempt begins."""
        self._questions = {}
        self.end_round()

    def end_round(self) -> None:
        self._round_began = None

    def awaited(self, members: Sequence[MemberRecord], now: float, after_a_failure: bool = False) -> list[MemberRecord]:
        """Orders a health check of each member that needs one. Returns those that have not answered yet."""
        if self._round_began is None:
            self._round_began = now
            self._questions = {x: asked for x, asked in self._questions.items() if _still_counts(asked, now)}
        awaited = []
        for member in members:
            if not member.join.has_health_checks or member.lost:
                continue
            if member not in self._questions:
                self._questions[member] = _Question(CheckHealth(next(self._ids), after_a_failure))
            question = self._questions[member]
            if question.answer is None:
                awaited.append(member)
                if question.link != member.link:
                    question.link = member.link
                    self._outbox.tell([member], question.order)
        return awaited

    def record(self, member: MemberRecord, checked: HealthChecked, now: float) -> None:
        question = self._questions.get(member)
        if question and question.order.id == checked.id:
            question.answer = checked.result
            question.answered_at = now

    def of(self, member: MemberRecord) -> HealthResult:
        question = self._questions.get(member)
        return question.answer if question and question.answer else _NOTHING

    def fault_of(self, member: MemberRecord) -> Outcome | None:
        """The fault, if any, that makes a member unfit for another attempt."""
        found = self.of(member)
        return None if found.may_stay else _placed(found.fault, member)

    def faulty_in(self, attempt: Attempt) -> dict[MemberRecord, Outcome]:
        """The attempt's faulty nodes, going by their workers' errors and their health checks."""
        met = {member: fault for member, fault in attempt.node_faults().items() if not self.of(member).may_stay}
        return met | {member: fault for member in attempt.members if (fault := self.fault_of(member))}

    def gpus_of(self, faulty: Iterable[MemberRecord]) -> tuple[str, ...]:
        return tuple(uuid for member in faulty for uuid in self.of(member).faulty_gpus)[:_MOST_GPUS]

    def unlike_ports(self, members: Sequence[MemberRecord]) -> list[Finding]:
        nodes = [(member.host, self.of(member).ports) for member in members if member.join.has_health_checks]
        return list(itertools.islice(fabric.among_peers(nodes), _MOST_NAMED))

    def revise(self, outcome: Outcome, attempt: Attempt) -> Outcome:
        """A failed attempt's verdict, given what the nodes have found."""
        members = attempt.members
        if not (cause := outcome.cause):
            return outcome
        suspects = sorted(members, key=lambda member: member.assignment != cause.node_rank)
        if faults := [fault for member in suspects if (fault := _placed(self.of(member).fault, member))]:
            return _of_faults(faults, cause)
        links = [replace(link, node_rank=x.assignment) for x in suspects if (link := self.of(x).broken_link)]
        if cause.code == "fabric-fault":
            return outcome.adding(*_peers_named_in(cause, members), *(link.message for link in links[:_MOST_NAMED]))
        if links and not attempt.is_explained_by(outcome):
            return Outcome(exits.FAULTY_NODE, links[0].adding(f"then {cause.message}"))
        return outcome.adding(
            *(text for x in members if x.assignment == cause.node_rank for text in self.of(x).remarks)
        )


def _still_counts(question: _Question, now: float) -> bool:
    return question.answer is None or now - question.answered_at <= _FRESH


def _placed(fault: Outcome | None, member: MemberRecord) -> Outcome | None:
    return replace(fault, cause=replace(fault.cause, node_rank=member.node_rank)) if fault and fault.cause else None


def _of_faults(faults: Sequence[Outcome], failure: Finding) -> Outcome:
    first, *others = faults
    assert first.cause
    evidence = []
    if failure.message not in (first.cause.message, *first.cause.evidence):
        evidence += [f"the attempt had failed: {failure.message}", *failure.evidence[:1]]
    if hosts := [other.cause.host or "" for other in others if other.cause]:
        evidence.append(f"faulty too: {phrases.listing(hosts)}")
    return first.adding(*evidence)


def _peers_named_in(cause: Finding, members: Sequence[MemberRecord]) -> Iterator[str]:
    """Says which node has each address that an error of NCCL's names."""
    words = set(cause.message.split())
    addresses: dict[str, MemberRecord] = {}
    for member in members:
        known = (member.join.addr, member.join.nccl_addr, member.seen_addr)
        addresses |= dict.fromkeys(known, member) | {member.lead_addr: members[0]}
    return (f"{address} is {addresses[address].label}" for address in words & addresses.keys())


def faulty_before(
    members: Sequence[MemberRecord], present: Sequence[MemberRecord], history: Sequence[AttemptRecord]
) -> dict[MemberRecord, Outcome]:
    """The members with a GPU that has failed this job before, as a restarted container may have.

    A UUID that two hosts claim, as virtual GPUs may, identifies neither.
    """
    records = {uuid: record for record in history for uuid in record.faulty_gpus}
    found = {}
    for member in members if records else ():
        for uuid in records.keys() & set(member.join.gpus):
            if not any(uuid in other.join.gpus and other.host != member.host for other in present):
                found[member] = _has_failed_before(member, uuid, records[uuid])
    return found


def _has_failed_before(member: MemberRecord, uuid: str, record: AttemptRecord) -> Outcome:
    message = f"{member.host} has {uuid}, which was found faulty in attempt {record.attempt}"
    hint = "this job will not use that GPU again; take its machine out of service, so that the pod goes to another"
    evidence = (record.cause.message,) if record.cause else ()
    finding = Finding("gpu-fault", message, hint, evidence, node_rank=member.node_rank, host=member.host)
    return Outcome(exits.FAULTY_NODE, finding)
