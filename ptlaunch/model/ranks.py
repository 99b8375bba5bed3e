"""What is known about workers, nodes and attempts while a job runs."""

from dataclasses import dataclass, field, replace
from typing import Literal

from ptlaunch.model.finding import Finding, Outcome
from ptlaunch.model.phrases import printable

Phase = Literal["starting", "init_process_group", "running", "collective", "finished", "failed"]
WAITING_PHASES = ("init_process_group", "collective")


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str

    @property
    def is_users(self) -> bool:
        return not any(part in self.file for part in ("-packages/", "/lib/python", "<frozen", "/ptlaunch/supervisor/"))

    def __str__(self) -> str:
        return f"{self.file.rpartition('/')[2]}:{self.line} in {self.function}"


def users_frame(frames: tuple[Frame, ...]) -> Frame | None:
    """The innermost frame of the user's own code, else the innermost of all. `frames` has the innermost first."""
    return next((frame for frame in frames if frame.is_users), frames[0] if frames else None)


@dataclass(frozen=True)
class Thread:
    name: str
    frames: tuple[Frame, ...]


@dataclass(frozen=True)
class InitCall:
    """The effective arguments of `init_process_group`."""

    rank: int | None = None
    world_size: int | None = None
    addr: str | None = None
    """None for a file or a store of the script's own."""
    port: int | None = None
    agent_store: bool = True
    """Whether torch takes the address for a store that torchrun already hosts."""
    in_child: bool = False
    resolves: bool = True


@dataclass(frozen=True)
class Group:
    """A rank's progress in one process group."""

    name: str
    started: int
    pending: bool = False
    members: tuple[int, ...] | None = None
    """None for a group of the whole world, and for one too large to list."""


@dataclass(frozen=True)
class Raised:
    type: str
    message: str
    frames: tuple[Frame, ...] = ()
    chain: tuple[str, ...] = ()
    """The exceptions that led to this one."""

    @property
    def text(self) -> str:
        return f"{self.type}: {self.message}"

    @property
    def lines(self) -> list[str]:
        return self.message.strip().split("\\n")  # the codec has escaped the line breaks

    @property
    def summary(self) -> str:
        first = self.lines[0]
        return printable(self.type.rpartition(".")[2] + (f": {first}" if first else ""), 400)


@dataclass(frozen=True)
class ExitCall:
    """A script's call of `sys.exit` with a failing code."""

    code: int
    frames: tuple[Frame, ...] = ()
    handling: Raised | None = None
    """The exception that it had caught."""


@dataclass(frozen=True)
class Sample:
    """What the probe sees inside a worker at one moment."""

    phase: Phase = "starting"
    operation: str | None = None
    where: Frame | None = None
    in_loader: bool = False
    modules: int = 0
    activity: int = 0
    """Grows with the communication that the groups' counts miss: MPI has none, and NCCL's leave out send and recv."""
    inits: tuple[InitCall, ...] = ()
    groups: tuple[Group, ...] = ()
    threads: tuple[Thread, ...] = ()
    handling: Raised | None = None
    """The exception whose `except` or `finally` block it is in."""


@dataclass(frozen=True)
class Update:
    """A probe's answer, or with `exiting` its last words."""

    sample: Sample
    stack: tuple[Frame, ...]
    exiting: bool = False
    raised: Raised | None = None
    exit_call: ExitCall | None = None
    tearing_down: bool = False
    """It says only that the exit handlers have run."""


@dataclass(frozen=True)
class RankView:
    rank: int
    node_rank: int
    host: str
    pid: int
    world_size: int
    phase: Phase
    phase_seconds: float = 0.0
    store_addr: str = ""
    store_port: int = 0
    sample: Sample = field(default_factory=Sample)
    """For a rank that has ended, its last."""
    condition: str | None = None
    """Why it cannot run, or cannot answer."""
    cpu_percent: float | None = None
    memory_bytes: int | None = None
    gpu_percent: int | None = None
    gpu_memory_bytes: int | None = None

    @property
    def label(self) -> str:
        return f"rank {self.rank} (node {self.node_rank}, {self.host})"

    def blame(self, finding: Finding) -> Finding:
        return replace(finding, rank=self.rank, node_rank=self.node_rank, host=self.host)

    @property
    def odd_inits(self) -> tuple[InitCall, ...]:
        """Calls in progress that do not use the values that torchrun gave."""
        given = InitCall(self.rank, self.world_size, self.store_addr, self.store_port)
        return tuple(call for call in self.sample.inits if call != given)


@dataclass(frozen=True)
class NodeView:
    node_rank: int | None
    host: str | None
    state: str


@dataclass(frozen=True)
class SharedStack:
    ranks: tuple[int, ...]
    thread: Thread


@dataclass(frozen=True)
class JobView:
    state: str
    attempt: int
    nodes: tuple[NodeView, ...] = ()
    ranks: tuple[RankView, ...] = ()
    findings: tuple[Finding, ...] = ()
    stacks: tuple[SharedStack, ...] = ()


Weight = Literal["cause", "maybe", "symptom"]
"""`maybe` is an ending that tells nothing of its reason, such as a plain exit code."""


@dataclass(frozen=True)
class Failure:
    outcome: Outcome
    weight: Weight


@dataclass(frozen=True)
class AttemptRecord:
    attempt: int
    nnodes: int
    members: tuple[str, ...]
    duration: float
    ended: Literal["succeeded", "failed", "terminated", "node-lost", "node-left", "node-joined"]
    cause: Finding | None = None
