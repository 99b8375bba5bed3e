"""What happens on a node, as records. The console is their first reader, and `report/wording.py` has their words."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

from ptlaunch.model.finding import Finding, side_work_failed
from ptlaunch.model.job import AttemptRecord
from ptlaunch.model.plan import Assignment
from ptlaunch.model.timeline import Stage


class Awaited(Enum):
    MASTER = auto()
    OBSTACLE = auto()
    """Something that a finding describes."""
    FORMING = auto()
    """A step that the lead describes."""
    GPU_DRIVER = auto()
    HEALTH_CHECK = auto()
    TORCHRUN = auto()
    RANKS_TO_END = auto()
    COMMAND_TO_END = auto()
    OTHERS_TO_FINISH = auto()
    OTHERS_TO_STOP = auto()
    OTHERS_TO_LAUNCH = auto()
    LEFTOVERS = auto()
    CLEAN_UP = auto()
    LOG_READER = auto()
    NEXT_ATTEMPT = auto()
    VERDICT_HEARD = auto()


@dataclass(frozen=True)
class Wait:
    what: Awaited
    subject: str = ""
    """The master's address, the lead's description, a command, or the nodes in question."""
    ranks: tuple[int, ...] = ()
    finding: Finding | None = None
    certain: bool = field(default=False, compare=False)
    """It will not pass within moments, as most waits do."""

    @classmethod
    def because_of(cls, finding: Finding, certain: bool = False) -> "Wait":
        return cls(Awaited.OBSTACLE, finding=finding, certain=certain)


@dataclass(frozen=True)
class Found:
    finding: Finding
    once: bool = False
    """It is no news if it has been found before."""


@dataclass(frozen=True)
class Waiting:
    wait: Wait


@dataclass(frozen=True)
class StillWaiting:
    wait: Wait
    seconds: float


@dataclass(frozen=True)
class LeadRemarked:
    text: str


@dataclass(frozen=True)
class TroubleEnded:
    code: str
    """Of the finding that told of it."""
    text: str
    rank: int | None = None
    """None ends every finding of that code."""

    def is_of(self, finding: Finding) -> bool:
        return finding.code == self.code and self.rank in (None, finding.rank)


@dataclass(frozen=True)
class StageEntered:
    stage: Stage


@dataclass(frozen=True)
class AttemptStarted:
    assignment: Assignment
    is_routine: bool
    """The plan has already said all that there is to say of it."""


@dataclass(frozen=True)
class StopOrdered:
    why: str
    has_a_verdict: bool = False
    """Which says why, so the log repeats that only if the stop takes long."""


@dataclass(frozen=True)
class AttemptEnded:
    record: AttemptRecord
    goes_on: bool
    next_step: str
    """The lead's description of what comes next."""


@dataclass(frozen=True)
class OtherWorkersStart:
    because: str


@dataclass(frozen=True)
class RanOnce:
    """The first worker has finished without asking for its rank."""


@dataclass(frozen=True)
class HostsOwnStore:
    port: int


@dataclass(frozen=True)
class BackendUnknown:
    name: str


@dataclass(frozen=True)
class CommandKilled:
    """After the ranks that it started had ended."""

    why: str


@dataclass(frozen=True)
class SignalReceived:
    number: int
    grace: float


@dataclass(frozen=True)
class SignalNotPassed:
    number: int
    ranks: tuple[int, ...]


@dataclass(frozen=True)
class LeadLost:
    host: str


@dataclass(frozen=True)
class AwaitingNewLead:
    pass


@dataclass(frozen=True)
class LeftBehind:
    """The lead has ended this node's attempt while it was out of reach."""


@dataclass(frozen=True)
class RankKilled:
    rank: int
    why: str


@dataclass(frozen=True)
class RankLingers:
    rank: int
    exception: str
    timeout: float


@dataclass(frozen=True)
class LeftoversEnded:
    processes: tuple[str, ...]


@dataclass(frozen=True)
class VariableSet:
    name: str
    value: str
    because: str


@dataclass(frozen=True)
class PortMoved:
    held: int
    taken: int


@dataclass(frozen=True)
class StartingCold:
    because: str


@dataclass(frozen=True)
class TemplateDropped:
    because: str


@dataclass(frozen=True)
class Preloaded:
    """By `--preload auto`."""

    packages: tuple[str, ...]
    reasons_to_leave_out: tuple[str, ...]


Event = (
    Found
    | Waiting
    | StillWaiting
    | LeadRemarked
    | TroubleEnded
    | StageEntered
    | AttemptStarted
    | StopOrdered
    | AttemptEnded
    | OtherWorkersStart
    | RanOnce
    | HostsOwnStore
    | BackendUnknown
    | CommandKilled
    | RankLingers
    | SignalReceived
    | SignalNotPassed
    | LeadLost
    | AwaitingNewLead
    | LeftBehind
    | RankKilled
    | LeftoversEnded
    | VariableSet
    | PortMoved
    | StartingCold
    | TemplateDropped
    | Preloaded
)


@dataclass(frozen=True)
class Stamped:
    time: float
    """Seconds since the epoch."""
    event: Event


class Events:
    """Hands each event to its readers. One that fails cannot disturb whatever made the event."""

    def __init__(self, host: str, *readers: Callable[[Stamped], None]) -> None:
        self._host = host
        self._readers = readers

    def emit(self, event: Event) -> None:
        stamped = Stamped(time.time(), event)
        for read in self._readers:
            try:
                read(stamped)
            except Exception as error:
                if not isinstance(event, Found):
                    self.emit(Found(side_work_failed(error, self._host), once=True))
