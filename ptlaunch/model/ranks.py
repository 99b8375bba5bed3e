"""What is known about one rank while a job runs."""

from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Literal

from ptlaunch.model.finding import Finding
from ptlaunch.model.frames import Frame, Raised, Thread
from ptlaunch.model.training import RankSteps

Phase = Literal["starting", "init_process_group", "running", "collective", "finished", "failed"]
WAITING_PHASES = ("init_process_group", "collective")
SAMPLING_LAG = 2.0
"""By how many seconds a wait can be longer than the samples show."""
Doing = Literal["other", "call", "gpu-wait", "busy-in-c", "sleep", "backward", "destroy", "exit", "debugger", "unknown"]
"""What a main thread is at, where that matters to a stall.

A `call` is into torch.distributed, and can block. A `gpu-wait` is a call that is known to wait for the GPU, such as
`item`. Any other call can do so too, and then spins or polls, so that it is `busy-in-c`. It is `unknown` for a rank of
which there is only a flight recorder's dump.
"""
Task = Literal["compiling", "building an extension", "saving", "awaiting a child", "at a prompt"]
"""What a main thread does, in the user's terms."""


class Condition(str, Enum):
    """Why a rank cannot run, or cannot answer. The values are those of the wire and of `status --json`."""

    STOPPED = "stopped (SIGSTOP)"
    DEBUGGED = "stopped by a debugger"
    IN_THE_KERNEL = "in uninterruptible sleep (a disk, a network file system or a driver)"
    EXITING = "exiting"
    HOLDS_THE_GIL = "holding the GIL"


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
    has_a_store: bool = field(default=False, compare=False)
    """It has reached its store, or was given one. It is the same call as before that."""
    in_child: bool = False
    resolves: bool = True


@dataclass(frozen=True)
class Group:
    """A rank's progress in one process group."""

    name: str
    started: int
    """Operations that it has queued, ended or not. NCCL counts only collectives, and none that a graph replays.

    It is negative if a dump does not show it.
    """
    members: tuple[int, ...] | None = None
    """None for a group of the whole world, and for one too large to list."""
    size: int | None = None
    first: int | None = None
    """Its first member. Groups that were split from one parent can share a name."""
    position: int | None = None
    """This rank's number within it."""
    nccl: bool = False
    """Its backend is NCCL, or is taken to queue its operations on a device as NCCL does."""
    timeout: float | None = None
    """After which NCCL's watchdog ends a rank whose operation has not ended."""
    recorded: bool = False
    """Whether the flight recorder follows it."""
    last_recorded: int = 0
    """The number of the operation that NCCL's recorder saw last."""
    unknown_backend: str | None = None
    """The name of its backend's class, if the probe does not know it."""


@dataclass(frozen=True)
class Operation:
    """A collective or transfer that a rank has queued, and that has not ended."""

    group: str
    name: str
    number: int
    nccl: bool = False
    elements: int = 0
    dtype: str = ""
    sends_to: tuple[int, ...] = ()
    receives_from: tuple[int, ...] = ()
    """Peers, by their position in the group."""
    needs_every_member: bool = False
    """No member can finish it before all have begun it, as in an all-reduce, and unlike a gather."""
    has_started: bool = False
    """Its GPU has begun it. Only TORCH_NCCL_ENABLE_TIMING shows that."""
    may_lack_older: bool = False
    """The recorder may have overwritten older ones that have not ended either."""
    may_be_in_a_batch: bool = False
    """It is a transfer, and the recorder does not say whether those that follow it were queued with it."""

    @property
    def is_transfer(self) -> bool:
        return bool(self.sends_to or self.receives_from)


@dataclass(frozen=True)
class Sample:
    """What the probe sees inside a worker at one moment."""

    phase: Phase = "starting"
    operation: str | None = None
    where: Frame | None = None
    in_loader: bool = False
    inits: tuple[InitCall, ...] = ()
    groups: tuple[Group, ...] = ()
    threads: tuple[Thread, ...] = ()
    handling: Raised | None = None
    """The exception whose `except` or `finally` block it is in."""
    unfinished: tuple[Operation, ...] = ()
    """The oldest first. They are read only in a stall."""
    doing: Doing = "other"
    peer: int | None = None
    """The rank that its blocking send or recv names."""
    held_up_by: Thread | None = None
    """The loader's worker that it waits for, or the thread that keeps it from exiting."""
    busy_with: Task | None = None
    checkpoint_thread: str | None = None
    """The name of a thread that makes collectives for `async_save`."""
    trains: bool = False
    replays_graphs: bool = False

    @property
    def uses_nccl(self) -> bool:
        return any(group.nccl for group in self.groups)

    @property
    def hides_operations(self) -> bool:
        """Whether NCCL may run operations that are neither counted nor recorded."""
        is_recorded = any(group.nccl and group.recorded for group in self.groups)
        return self.uses_nccl and (self.replays_graphs or not is_recorded)


@dataclass(frozen=True)
class Stillness:
    """For how many seconds a rank has been seen not to do each thing."""

    unmoved: float = 0.0
    """No operation was queued, and none ended."""
    same_place: float = 0.0
    """Its main thread has stood in one call."""
    idle: float = 0.0
    """Neither it nor its children worked on the CPU or on I/O."""
    gpu_idle: float | None = None
    """None if the driver does not say."""
    wakes_soon: bool = False
    """It is idle in one `time.sleep`, which is about to end."""
    unanswered: bool = False
    """It runs, but its probe does not answer, so its sample is old."""
    long_waits: int = 0
    """How often it has stood still for half of NCCL's time-out."""
    waited_long: bool = False
    """The last of those is so recent that the watchdog may yet end it."""


@dataclass(frozen=True)
class Pace:
    """How a rank has lately spent its time. The shares are of its main thread's."""

    rate: float | None = None
    """Collectives a second; None if it counts none."""
    waiting: float = 0.0
    """For other ranks."""
    loading: float = 0.0
    asleep: float = 0.0
    """Outside both. It is counted only once the rank stands still."""

    @property
    def shares(self) -> dict[str, float]:
        working = round(max(0.0, 1 - self.waiting - self.loading - self.asleep), 3)
        return {"working": working, "waiting": self.waiting, "loading": self.loading}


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
    condition: Condition | None = None
    """Why it cannot run, or cannot answer."""
    cpu_percent: float | None = None
    memory_bytes: int | None = None
    gpu_percent: int | None = None
    gpu_memory_bytes: int | None = None
    stillness: Stillness = field(default_factory=Stillness)
    stands_for_its_node: bool = False
    """It is a command that has started no ranks yet, and `rank` is its node's."""
    pace: Pace | None = None
    steps: RankSteps | None = None
    has_an_unknown_end: bool = False
    """Its wrapper has ended well, but its script may not have."""
    log_file: str | None = None
    """Where its standard error goes, if that is a file other than the launcher's log."""

    @property
    def log(self) -> str:
        return f"{self.log_file} on {self.host}" if self.log_file else f"the log of {self.host}"

    @property
    def label(self) -> str:
        return f"rank {self.rank}" if self.is_from_a_dump else f"rank {self.rank} (node {self.node_rank}, {self.host})"

    @property
    def is_from_a_dump(self) -> bool:
        """Its node and its host are then unknown."""
        return self.sample.doing == "unknown"

    @property
    def has_run_to_its_end(self) -> bool:
        return (self.phase == "finished" and not self.has_an_unknown_end) or self.sample.doing == "exit"

    def blame(self, finding: Finding) -> Finding:
        if self.is_from_a_dump:
            return replace(finding, rank=self.rank)
        return replace(finding, rank=self.rank, node_rank=self.node_rank, host=self.host)

    @property
    def odd_inits(self) -> tuple[InitCall, ...]:
        """Calls in progress that do not use the values that torchrun gave."""
        given = InitCall(self.rank, self.world_size, self.store_addr, self.store_port)
        return tuple(call for call in self.sample.inits if call != given)
