"""Who is present, who may join, and who is missing."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from ptlaunch.diagnosis.hardware import memory
from ptlaunch.model import phrases, values
from ptlaunch.model.finding import Finding, Outcome, node_lost
from ptlaunch.model.job import AttemptRecord
from ptlaunch.model.plan import Topology
from ptlaunch.model.settings import spelling
from ptlaunch.rollcall.messages import Join, Report, Waiting

SHORT_ATTEMPT = 60.0
_FREE_DEPARTURES = 2
_VERSIONS = {"torch": "torch", "python": "Python", "driver": "GPU driver", "gpus": "GPU count", "ptlaunch": "ptlaunch"}


@dataclass(eq=False)
class MemberRecord:
    """What the lead knows of one member."""

    join: Join
    link: int | None
    arrived: float
    lead_addr: str = ""
    """The address at which it reached the lead."""
    seen_addr: str = ""
    """The address that its connection came from."""
    heard: float = 0.0
    report: Report = field(default_factory=Report)
    assignment: int | None = None
    benched_until: float = 0.0
    bench_reason: Finding | None = None
    lost: str | None = None
    port_checked_at: float = -math.inf
    port_open_at: float = -math.inf
    """When a port check last showed that its launcher exists."""
    told: Waiting | None = None
    is_faulty: bool = False

    @property
    def host(self) -> str:
        return self.join.host

    @property
    def node_rank(self) -> int | None:
        return self.assignment if self.join.node_rank is None else self.join.node_rank

    @property
    def label(self) -> str:
        return self.host if self.node_rank is None else f"node {self.node_rank} ({self.host})"

    def loss(self) -> Outcome:
        return memory.when_last_heard(node_lost(self.host, self.assignment, self.lost or ""), self.report.memory_use)

    def address(self, public: str) -> str:
        """The address at which others reach it. One that came through loopback shares the lead's `public` address."""
        return public if not self.join.addr or values.is_loopback(self.join.addr) else self.join.addr


def public_address(members: Sequence[MemberRecord]) -> str:
    """The lead's address as the others reached it, so that it never has to look up its own name."""
    reached = [member.lead_addr for member in members if member.lead_addr]
    return next((address for address in reached if not values.is_loopback(address)), "127.0.0.1")


def _size(join: Join) -> str:
    size = f"{join.nnodes_min}:{join.nnodes_max}" if join.nnodes_min < join.nnodes_max else str(join.nnodes_max)
    source = f"{join.size_source}, elastic" if join.node_rank is None else join.size_source
    return f"{size} (from {source})"


def objection(join: Join, lead: Join) -> Finding | None:
    """Why a node does not belong in the lead's job."""
    of_the_lead = {claim.source: claim.text for claim in (lead.job, *lead.marks) if claim}
    for own in filter(None, (join.job, *join.marks)):
        if (other := of_the_lead.get(own.source, own.text)) != own.text:
            kind = "step" if own.source == "SLURM_STEP_ID" else "job"
            return Finding(
                "wrong-job",
                f"{join.host} belongs to {kind} {own.text}, but reached {lead.host}, the lead of {kind} {other}",
                f"correct the master's address and port on {join.host}; if they are one job, give all one --rdzv-id",
                (f"the job's name comes from {own.source}",),
                host=join.host,
            )
    are_elastic = join.node_rank is None and lead.node_rank is None
    shape, wanted = ((j.nnodes_min, j.nnodes_max, j.node_rank is None) for j in (join, lead))
    if not are_elastic and (shape != wanted or not 0 <= (join.node_rank or 0) < lead.nnodes_max):
        return _disagreement(join, lead, "give every node the same size and rendezvous backend")
    return None


def unlike_range(join: Join, lead: Join) -> Finding | None:
    """Warns if a node has another range of sizes, as a pod does that was made after the job was rescaled."""
    if (join.nnodes_min, join.nnodes_max) == (lead.nnodes_min, lead.nnodes_max):
        return None
    return _disagreement(join, lead, "the lead's range holds until its own pod is made again").as_warning()


def _disagreement(join: Join, lead: Join, hint: str) -> Finding:
    return Finding(
        "size-mismatch",
        f"{join.host} and the lead, {lead.host}, disagree on the number of nodes",
        hint,
        (f"{join.host} says {_size(join)}", f"{lead.host} says {_size(lead)}"),
        node_rank=join.node_rank,
        host=join.host,
    )


def one_too_many(join: Join, lead: Join, present: int) -> Finding | None:
    if present >= 2 * lead.nnodes_max + 64:
        message = f"{join.host} is one too many: {present} nodes have joined a job of {_size(lead)}"
        return Finding("size-mismatch", message, "start fewer nodes, or raise the job's size", host=join.host)
    return None


def duplicate(holder: MemberRecord, newcomer: MemberRecord) -> Finding:
    rank = holder.join.node_rank
    return Finding(
        "duplicate-rank",
        f"{holder.host} and {newcomer.host} both claim to be node {rank}",
        "give each node a rank of its own",
        (
            f"{holder.host} came first, and has its rank from {holder.join.rank_source}",
            f"{newcomer.host} has its rank from {newcomer.join.rank_source}",
        ),
        node_rank=rank,
        host=newcomer.host,
    )


def absent_ranks(members: Sequence[MemberRecord], topology: Topology) -> list[int]:
    present = {member.join.node_rank for member in members}
    return [rank for rank in range(topology.nnodes_max) if rank not in present]


def missing(members: Sequence[MemberRecord], topology: Topology, evidence: Sequence[str]) -> Finding:
    hint = "see whether they are scheduled and running, and read their logs: a node that cannot reach the lead says why"
    if topology.node_rank is None:
        present = phrases.listing([member.host for member in members[: phrases.MOST_NAMED]], len(members))
        message = f"waiting for {topology.nnodes_min - len(members)} more of at least {topology.nnodes_min} nodes"
        return Finding("missing-nodes", message, hint, (f"present: {present or 'none'}", *evidence))
    absent = absent_ranks(members, topology)
    hosts = [(rank, topology.host_of(rank)) for rank in itertools.islice(absent, phrases.MOST_NAMED)]
    if len(absent) > len(hosts):
        named = phrases.numbered("node", absent)
    else:
        named = ", ".join(f"node {rank} ({host})" if host else f"node {rank}" for rank, host in hosts)
    message = f"waiting for {len(absent)} of {topology.nnodes_max}: {named}"
    return Finding("missing-nodes", message, hint, tuple(evidence), node_rank=absent[0], host=hosts[0][1])


def version_skew(members: Sequence[MemberRecord]) -> Finding | None:
    evidence = []
    odd_nodes: list[MemberRecord] = []
    for name, label in _VERSIONS.items():
        found = {member: getattr(member.join.versions, name) for member in members}
        usual, n_usual = Counter(found.values()).most_common(1)[0]
        if odd := [member for member in members if found[member] != usual]:
            named = [f"{_version(found[member])} on {member.label}" for member in odd[: phrases.MOST_NAMED]]
            others = phrases.counted(n_usual, "other")
            evidence.append(f"{label}: {phrases.listing(named, len(odd))}; {_version(usual)} on {others}")
            odd_nodes += odd
    if not odd_nodes:
        return None
    first = odd_nodes[0]
    hint = "if this is not meant, run one image on like machines"
    message = f"{first.label} differs from the other nodes"
    return Finding(
        "version-skew", message, hint, tuple(evidence), "warning", node_rank=first.node_rank, host=first.host
    )


def _version(value: str | int) -> str:
    return "none" if value == "" else str(value)


def eviction_skew(members: Sequence[MemberRecord]) -> Finding | None:
    """Warns if only some nodes have --survive-eviction, which would otherwise show at the first eviction."""
    without = [member.label for member in members if not member.join.survives_eviction]
    if len(without) in (0, len(members)):
        return None
    message = "only some nodes have --survive-eviction, so an eviction may end the job"
    evidence = (f"without it: {phrases.listing(without)}",)
    return Finding("bad-setting", message, "give it to every node", evidence, "warning")


def not_distributed(members: Sequence[MemberRecord]) -> Finding | None:
    """Warns if the ranks of a successful attempt were not one world. Every node must be sure of that."""
    reports = [member.report.joined for member in members]
    if None in reports:
        return None
    largest = max(joined.largest for joined in reports if joined)
    if any(joined and joined.ran_once for joined in reports):
        message = "the command ended well, but trained in one process on each node, where more ranks were planned"
        evidence = "it ran once per node, since its text has a launcher, but it began none"
        hint = "add --per-worker to use every GPU, or --per-node if this is meant"
    elif largest:
        message = "the ranks ended well, but were not one job: they trained in separate worlds"
        evidence = f"the largest world that a rank joined had {phrases.counted(largest, 'rank')}"
        hint = "let the script take its rank, size and address from the environment, or run it on one node"
    else:
        message = "the ranks ended well, but were not one job: each ran alone"
        evidence = "no rank called init_process_group"
        hint = "if they should train together, call it; on CPUs, Accelerate needs cpu=True and Trainer use_cpu=True"
    return Finding("not-distributed", message, hint, (evidence,), "warning")


def unlike_timeouts(join: Join, lead: Join) -> Finding | None:
    if not (join.timeouts and lead.timeouts) or join.timeouts == lead.timeouts:
        return None
    evidence = []
    for name, value in vars(join.timeouts).items():
        if value != (leads := getattr(lead.timeouts, name)):
            evidence.append(
                f"{spelling(name)} is {_duration(value)} on {join.host}, and {_duration(leads)} on the lead"
            )
    message = f"{join.host} and the lead, {lead.host}, have different time-outs"
    hint = "give every node the same; otherwise one may give up on the job while the others still wait"
    return Finding("bad-setting", message, hint, tuple(evidence), "warning", node_rank=join.node_rank, host=join.host)


def _duration(seconds: float | None) -> str:
    return "off" if seconds is None else f"{seconds:g} s"


def probation(host: str, history: Sequence[AttemptRecord], first_delay: float) -> tuple[float, Finding] | None:
    """How long a node that keeps dropping out must stay up to rejoin. One in a crash loop never does."""
    recent = itertools.takewhile(lambda record: record.duration < SHORT_ATTEMPT, reversed(history))
    departures = sum(
        r.ended in ("node-lost", "node-left") and r.cause is not None and r.cause.host == host for r in recent
    )
    if departures <= _FREE_DEPARTURES or not first_delay:
        return None
    delay = first_delay * 2.0 ** min(departures - _FREE_DEPARTURES - 1, 20)
    message = (
        f"{host} has dropped out of {departures} short attempts, and must stay up for {phrases.seconds(delay)} to"
        " rejoin"
    )
    return delay, Finding("node-lost", message, f"find out why {host} keeps ending", severity="warning", host=host)


def is_successor(newcomer: MemberRecord, holder: MemberRecord, lead: MemberRecord) -> bool:
    """True if the newcomer is a new pod with the holder's name, which has started before the holder has ended."""
    held_at = newcomer.lead_addr if holder is lead else holder.seen_addr
    return newcomer.host == holder.host and newcomer.seen_addr != held_at
