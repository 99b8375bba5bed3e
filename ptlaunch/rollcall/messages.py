"""What members and the lead say to each other. Nothing that goes to every member grows with the job's size."""

import operator
from dataclasses import dataclass, field, fields, replace
from typing import Literal

from ptlaunch.model.claims import Claim
from ptlaunch.model.finding import Finding, Outcome
from ptlaunch.model.hardware import HealthResult, MemoryUse
from ptlaunch.model.job import AttemptRecord, Ending, Failure, JobView, Joined
from ptlaunch.model.numerics import Numerics
from ptlaunch.model.pace import NodeWindow, Profiles
from ptlaunch.model.plan import Assignment
from ptlaunch.model.ranks import RankView
from ptlaunch.model.settings import Settings
from ptlaunch.model.training import STEPS_UNTIL_NUMBERED, Training

MOST_ATTEMPTS = 200
MOST_MEMBERS = 32
Detail = Literal["phase", "usage", "stacks"]


def brief(record: AttemptRecord) -> AttemptRecord:
    return replace(record, members=record.members[:MOST_MEMBERS])


@dataclass(frozen=True)
class JobHistory:
    """The job's attempts so far. Every member holds a copy, so that a new lead can learn them."""

    run_id: str = ""
    restarts: int = 0
    attempts: tuple[AttemptRecord, ...] = ()
    lead: str = ""
    """The instance of the lead that this copy came from."""

    @property
    def next_attempt(self) -> int:
        return self.attempts[-1].attempt + 1 if self.attempts else 0

    def restarts_counted(self, window: float | None, now: float) -> int:
        """Those that count against --max-restarts. `now` is in seconds since the epoch."""
        if window is None:
            return self.restarts
        ends = ((record.started_at or now) + record.duration for record in self.attempts if record.cost_a_restart)
        return sum(now - end < window for end in ends)

    def after(self, record: AttemptRecord, restarts: int) -> "JobHistory":
        if self.attempts and self.attempts[-1].members == record.members:  # one copy serves a month of restarts
            record = replace(record, members=self.attempts[-1].members)
        return replace(self, restarts=restarts, attempts=(*self.attempts, record))

    def following(self, past: "JobHistory") -> "JobHistory":
        """This lead's attempts, renumbered to come after those of the lead that it replaced."""
        later = (replace(record, attempt=record.attempt + past.next_attempt) for record in self.attempts)
        return JobHistory(past.run_id, past.restarts + self.restarts, (*past.attempts, *later), self.lead)

    def completed_by(self, own: "JobHistory") -> "JobHistory":
        """Adds the earlier attempts from this node's `own` copy, since a lead sends only the latest."""
        if not self.attempts or own.run_id != self.run_id:
            return self
        earlier = tuple(record for record in own.attempts if record.attempt < self.attempts[0].attempt)
        return replace(self, attempts=(*earlier, *self.attempts))

    def brief(self) -> "JobHistory":
        return replace(self, attempts=tuple(map(brief, self.attempts[-MOST_ATTEMPTS:])))


@dataclass(frozen=True)
class Report:
    """A member's whole state, so that sending it again repairs any loss. It is also the heartbeat."""

    attempt: int | None = None
    state: Literal["idle", "running", "done", "stopped"] = "idle"
    failures: tuple[Failure, ...] = ()
    signal: int | None = None
    """This node was told to stop."""
    still: float = 0.0
    """Seconds since any of its ranks moved."""
    since_collective: float | None = None
    waiting: bool = False
    odd_init: bool = False
    long_waits: int = 0
    """How often its ranks have stood still for half of NCCL's time-out."""
    unsaved: tuple[Finding, ...] = ()
    """The node's ranks that were killed, or that raised or crashed after they were told to stop."""
    unkillable: Finding | None = None
    """A process of its last attempt outlasts SIGKILL, so it cannot start another."""
    nested_launcher: Failure | None = None
    """Each of its workers has begun a launcher of its own. That fails the attempt if it holds for every node."""
    joined: Joined | None = None
    """Set once the node has finished, if it is sure that its ranks were not in a world of the whole job."""
    exiting: bool = False
    """This is its last report, and it needs nothing more from the lead."""
    warnings: tuple[Finding, ...] = ()
    """The node's latest warnings about its own health, which it has already printed."""
    memory_use: MemoryUse | None = None
    is_importing: bool = False
    """The node is still importing torch, so a running job would have to wait for it."""
    hidden_failures: tuple[Failure, ...] = ()
    """Failures of ranks whose wrapper exited with 0. They count only if the attempt is stopped for another reason."""
    training: Training | None = None
    numerics: Numerics | None = None

    @property
    def milestones(self) -> object:
        """What is news among figures that change all the time."""
        training, ranks = self.training or Training(), self.numerics.ranks if self.numerics else ()
        is_numbered = training.steps >= STEPS_UNTIL_NUMBERED
        return is_numbered, training.is_regular, training.save is None, [rank.non_finite for rank in ranks]

    def differs_from(self, other: "Report") -> bool:
        """True if more than the timers differ, so that the report should be sent before the next heartbeat."""
        return bool(_news_in(self) != _news_in(other))


_news_in = operator.attrgetter(
    "state",
    "failures",
    "hidden_failures",
    "signal",
    "odd_init",
    "long_waits",
    "unsaved",
    "unkillable",
    "nested_launcher",
    "warnings",
    "is_importing",
    "milestones",
)
"""The fields of a report that the lead must hear of at once."""


@dataclass(frozen=True)
class Versions:
    python: str = ""
    torch: str = ""
    driver: str = ""
    gpus: int = 0
    ptlaunch: str = ""


@dataclass(frozen=True)
class Timeouts:
    """The settings, by their names, that should be the same on every node."""

    join_timeout: float
    node_timeout: float
    shutdown_timeout: float
    stall_report: float | None
    hang_timeout: float | None

    @classmethod
    def of(cls, settings: Settings) -> "Timeouts":
        return cls(**{known.name: getattr(settings, known.name) for known in fields(cls)})


@dataclass(frozen=True)
class Word:
    """A part of a node's command, as digests, since arguments can hold secrets."""

    name: str
    """The name of the option that this word belongs to, or of the script."""
    plain: str
    placeless: str
    """The digest after this node's rank, its name and the master's address are taken out."""


@dataclass(frozen=True)
class Join:
    instance: str
    """Random for each launcher process. It tells a reconnection from a replacement."""
    host: str
    node_rank: int | None
    nnodes_min: int
    nnodes_max: int
    size_source: str = "default"
    rank_source: str = "default"
    addr: str = ""
    second_port: int = 0
    job: Claim | None = None
    is_task: bool = False
    versions: Versions = field(default_factory=Versions)
    fault: Outcome | None = None
    job_history: JobHistory = field(default_factory=JobHistory)
    last_assignment: int | None = None
    gave_up: int | None = None
    """The attempt whose workers it stopped because it took the lead for lost."""
    report: Report = field(default_factory=Report)
    timeouts: Timeouts | None = None
    marks: tuple[Claim, ...] = ()
    command: tuple[Word, ...] = ()
    has_health_checks: bool = False
    """It has GPUs or health checks, and can be sent `CheckHealth`."""
    gpus: tuple[str, ...] = ()
    """By UUID."""
    nccl_addr: str = ""
    """The address of the interface that NCCL will pick."""
    nccl_is_pinned: bool = False
    """NCCL_SOCKET_IFNAME chose that interface, and so `addr` is on it too."""
    survives_eviction: bool = False


@dataclass(frozen=True)
class CheckHealth:
    id: str
    after_a_failure: bool = False


@dataclass(frozen=True)
class HealthChecked:
    id: str
    result: HealthResult


@dataclass(frozen=True)
class PathChecked:
    target: str
    problem: Literal["", "unreachable", "mtu"] = ""
    detail: str = ""


@dataclass(frozen=True)
class Ask:
    """For `ptlaunch status` or `ptlaunch stacks`, typed on the asking node."""

    id: int
    stacks: bool
    only_state: bool = False
    """A liveness probe needs no ranks, and so no survey."""


@dataclass(frozen=True)
class Answer:
    id: int
    ranks: tuple[RankView, ...]


@dataclass(frozen=True)
class Welcome:
    host: str
    second_port: int
    attempt: int | None
    """The running attempt, if this member is in it."""
    job_history: JobHistory
    heartbeat: float
    """How often the lead expects a report."""
    job_is_over: bool = False
    """The next message is the verdict."""


@dataclass(frozen=True)
class Beat:
    urgent: bool = False
    """Report at once."""
    memory_use: MemoryUse | None = None
    """The memory use of the lead's node."""
    is_stalled: bool = False
    training: Training | None = None
    """As the lead's own node has seen it. That node usually saves, and a member may have to record the attempt."""


@dataclass(frozen=True)
class Waiting:
    reason: Finding | None = None
    text: str = ""
    certain: bool = False
    spare: bool = False
    awaits_health_checks: bool = False
    """All nodes have come, and run their health checks. Those have limits of their own, not --join-timeout."""


@dataclass(frozen=True)
class Notice:
    finding: Finding | None = None
    text: str = ""
    ends: str = ""
    """The code of the finding whose trouble is over, as `text` says."""
    ends_rank: int | None = None
    """The rank that it named, if there can be several of that code at once."""


@dataclass(frozen=True)
class CheckPath:
    target: str
    addr: str
    port: int
    timeout: float


@dataclass(frozen=True)
class Start:
    assignment: Assignment
    members: tuple[str, ...] = ()
    lead_answers: bool = True
    """The lead's second port can be reached, so a failure to reach it later means that the lead is gone."""
    started_at: float | None = None
    """Seconds since the epoch."""

    def record(
        self, hosts: tuple[str, ...], duration: float, ended: Ending, outcome: Outcome, training: Training | None
    ) -> AttemptRecord:
        number, size = self.assignment.attempt, self.assignment.nnodes
        return AttemptRecord(number, size, hosts, duration, ended, outcome.cause, (), self.started_at, training)


@dataclass(frozen=True)
class Stop:
    attempt: int
    grace: float
    """From SIGTERM to SIGKILL."""
    why: str
    outcome: Outcome | None = None
    """The verdict so far, for a member that then loses the lead."""
    after_a_failure: bool = False
    """A rank or a node is gone, so a collective that needs it will never end."""


@dataclass(frozen=True)
class Ended:
    record: AttemptRecord
    restarts: int
    goes_on: bool
    """Another attempt follows. If none does, the next message is the verdict."""
    next_step: str = ""
    """What happens next, in words."""


@dataclass(frozen=True)
class Verdict:
    """The member is to exit: the job is over, or the member is refused."""

    outcome: Outcome


@dataclass(frozen=True)
class Survey:
    id: int
    detail: Detail
    in_stall: bool = False
    """The job seems stuck or has failed, which is worth a closer look than `status` takes."""


@dataclass(frozen=True)
class View:
    id: int
    job: JobView


@dataclass(frozen=True)
class Paced:
    window: NodeWindow


@dataclass(frozen=True)
class AskTime:
    sent_at: float
    """On the member's own clock."""


@dataclass(frozen=True)
class PaceNews:
    """The answer to `AskTime`."""

    sent_at: float
    time: float
    """On the lead's clock."""
    window: float
    """The length of a sampling window, in seconds."""
    own_gpu_share: float = 0.0


@dataclass(frozen=True)
class AskProfile:
    """For `ptlaunch stacks --sample`, typed on the asking node."""

    id: int
    seconds: float


@dataclass(frozen=True)
class TakeProfile:
    id: int
    seconds: float
    ranks: tuple[int, ...] | None
    """The ranks that the lead suspects, or None for all, when a person asks."""
    most_bytes: int


@dataclass(frozen=True)
class Profiled:
    """A member's answer to `TakeProfile`."""

    id: int
    profiles: Profiles


@dataclass(frozen=True)
class ProfileView:
    """The lead's answer to `AskProfile`."""

    id: int
    profiles: Profiles | None
    """None if too many are being taken."""


AboutPace = PaceNews | TakeProfile | ProfileView
FromMember = Join | Report | PathChecked | HealthChecked | Ask | Answer | Paced | AskTime | AskProfile | Profiled
FromLead = (
    Welcome | Beat | Waiting | Notice | CheckPath | CheckHealth | Start | Stop | Ended | Verdict | Survey | View
) | AboutPace
