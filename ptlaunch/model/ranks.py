"""What is known about workers, nodes and attempts while a job runs."""

import functools
import os
import re
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Literal

from ptlaunch.model.finding import Finding, Outcome
from ptlaunch.model.phrases import printable
from ptlaunch.model.training import RankSteps, Training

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
_INSTALLED = re.compile(r".*(?:-packages|/lib(?:64)?/python[0-9.]+t?)/")
_GENERATED = re.compile(r"^<|/torchinductor_|/c[a-z2-7]{50,52}\.py$|/\.triton/")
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
class Frame:
    file: str
    line: int
    function: str

    @property
    def is_users(self) -> bool:
        return not any(
            part in self.file
            for part in ("-packages/", "/lib/python", "<frozen", "/ptlaunch/warm/", "/ptlaunch/probe/")
        )

    @property
    def is_generated(self) -> bool:
        """Its code was made at run time, as by torch.compile, torch.fx or dataclasses."""
        return bool(_GENERATED.search(self.file))

    def __str__(self) -> str:
        return f"{_short_path(self.file)}:{self.line} in {self.function}"


def _short_path(file: str) -> str:
    """From its package, else from the working directory, else its name, with the folder's if that alone says little."""
    if installed := _INSTALLED.search(file):
        return file[installed.end() :]
    if not file.startswith("/") or file.startswith(_working_directory()):
        return file.removeprefix(_working_directory()).removeprefix("./")
    parts = file.split("/")
    return "/".join(parts[-2:] if parts[-1].startswith("__") else parts[-1:])


@functools.cache
def _working_directory() -> str:
    try:
        return os.path.join(os.getcwd(), "")
    except OSError:
        return "\0"


def users_frame(frames: tuple[Frame, ...]) -> Frame | None:
    """The innermost frame of the user's own code, else the innermost of all. `frames` has the innermost first."""
    own = [frame for frame in frames if frame.is_users]
    return next((frame for frame in own if not frame.is_generated), next(iter(own or frames), None))


@dataclass(frozen=True)
class Thread:
    name: str
    frames: tuple[Frame, ...]
    daemon: bool = False


MAIN_THREAD = "MainThread"
LOADER_WORKER = "DataLoader worker"
"""The name under which the stack of a loader's process is listed among its rank's threads."""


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
class Inner:
    """An exception that another was raised from, or holds."""

    summary: str
    frames: tuple[Frame, ...] = ()
    later_lines: tuple[str, ...] = ()

    def __str__(self) -> str:
        return self.summary + (f", at {users_frame(self.frames)}" if self.frames else "")


@dataclass(frozen=True)
class Raised:
    type: str
    message: str
    frames: tuple[Frame, ...] = ()
    chain: tuple[str, ...] = ()
    """The exceptions that led to this one."""
    first_line: str = ""
    last_line: str = ""
    """Of the message, whose own line breaks the codec has escaped. `last_line` is empty if it has only one."""
    later_lines: tuple[str, ...] = ()
    """Those after the first, without the middle ones of a long message."""
    origin: Inner | None = None
    """The exception with which its chain began."""
    members: tuple[Inner, ...] = ()
    """The first few, if it is a group."""

    @property
    def text(self) -> str:
        return f"{self.type}: {self.message}"

    @property
    def summary(self) -> str:
        first = self.first_line or self.message
        return printable(self.type.rpartition(".")[2] + (f": {first}" if first else ""), 400)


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
class Joined:
    """What a node says when none of its ranks was in a world of the whole job."""

    largest: int
    """The least size of the largest world that one was in; 0 if none joined any."""
    ran_once: bool = False
    """The command ran once per node, for a launcher that it never began."""


Weight = Literal["cause", "maybe", "symptom"]
"""`maybe` is an ending that tells nothing of its reason, such as a plain exit code."""


@dataclass(frozen=True)
class Failure:
    outcome: Outcome
    weight: Weight
    nccl_reason: str = ""
    """The line of its evidence that has NCCL's last error, which any verdict about it shows."""


Ending = Literal["succeeded", "failed", "terminated", "node-lost", "node-left", "node-joined"]


@dataclass(frozen=True)
class AttemptRecord:
    attempt: int
    nnodes: int
    members: tuple[str, ...]
    duration: float
    ended: Ending
    cause: Finding | None = None
    faulty_gpus: tuple[str, ...] = ()
    """By UUID. The job does not use them again."""
    started_at: float | None = None
    """Seconds since the epoch, by the lead's clock."""
    training: Training | None = None
    cost_a_restart: bool = False


@dataclass(frozen=True)
class JobView:
    state: str
    attempt: int
    nodes: tuple[NodeView, ...] = ()
    ranks: tuple[RankView, ...] = ()
    findings: tuple[Finding, ...] = ()
    stacks: tuple[SharedStack, ...] = ()
    restarts_left: int | None = None
    past: tuple[AttemptRecord, ...] = ()
    """The latest attempts that have ended."""
