"""What is sampled of ranks that move: windows as a routine, and profiles on demand."""

from dataclasses import dataclass
from typing import Literal

from ptlaunch.model.frames import Frame, users_frame
from ptlaunch.model.hardware import MemoryUse

Activity = Literal["working", "waiting", "loading"]
"""With NCCL, `waiting` is for the GPU, and so for its own kernels as well as for other ranks."""
LONGEST_PROFILE = 600.0
SLOTS_IN_A_WINDOW = 30
SAMPLES_OF_A_PACE = 3 * SLOTS_IN_A_WINDOW
WINDOWS_IN_A_REPORT = 6
"""--slow-report is this many windows long."""


@dataclass(frozen=True)
class StackSample:
    """One sample of a main thread. It never leaves its node."""

    time: float
    counts: tuple[int, ...] = ()
    """Operations queued in each group."""
    stack: tuple[Frame, ...] = ()
    activity: Activity = "working"
    transfers: bool = False
    """It sends to single ranks or receives from them, as a stage of a pipeline does."""
    is_asleep: bool = False


@dataclass(frozen=True)
class RankWindow:
    rank: int
    rate: float | None
    waiting: float
    loading: float
    nccl: bool = False
    memory_bytes: int | None = None
    groups: tuple[str, ...] = ()
    """Keys of those in which it has moved. The next two follow their order, since records would cost the lead more."""
    mean_counts: tuple[float, ...] = ()
    """Of queued operations, over moments that are the same on every node."""
    operations: tuple[int, ...] = ()


@dataclass(frozen=True)
class NodeWindow:
    attempt: int
    number: int
    """It began at this many windows on the lead's clock."""
    ranks: tuple[RankWindow, ...]
    error: float = 0.0
    """By how many seconds its moments may be off."""
    memory_use: MemoryUse | None = None


@dataclass(frozen=True)
class Tally:
    """How often one stack was seen."""

    frames: tuple[int, ...]
    """Indexes into `Profiles.frames`, innermost first."""
    activity: Activity
    samples: int
    ordinary: int
    """Those that were not in one of a few long steps, such as a checkpoint makes."""


@dataclass(frozen=True)
class Profile:
    rank: int
    node_rank: int
    host: str
    stacks: tuple[Tally, ...] = ()
    loader_stacks: tuple[Tally, ...] = ()
    """Of its DataLoader's workers, while they were not idle."""
    steps: int = 0
    """At least this many began."""
    ordinary_rate: float | None = None
    transfers: bool = False
    gpu_percent: int | None = None
    starved: float = 0.0
    """The share of the time that its main thread waited for a core."""
    jitter: float = 0.0
    """The standard error of its share of waiting that comes from uneven steps, beyond that of sampling."""

    @property
    def label(self) -> str:
        return f"rank {self.rank} (node {self.node_rank}, {self.host})"


@dataclass(frozen=True)
class HeldGpu:
    label: str
    clock_reasons: int


@dataclass(frozen=True)
class Throttling:
    """What held a node back while it was profiled."""

    host: str
    cpu_throttled: float = 0.0
    """The share of the scheduler's periods in which its cgroup ran out of quota."""
    cpu_quota: float | None = None
    gpus: tuple[HeldGpu, ...] = ()


@dataclass(frozen=True)
class Profiles:
    seconds: float = 0.0
    frames: tuple[Frame, ...] = ()
    ranks: tuple[Profile, ...] = ()
    throttling: tuple[Throttling, ...] = ()
    silent: tuple[str, ...] = ()
    """Hosts that gave none."""

    def stack(self, tally: Tally) -> tuple[Frame, ...]:
        return tuple(self.frames[index] for index in tally.frames if 0 <= index < len(self.frames))

    def line(self, tally: Tally) -> Frame | None:
        return users_frame(self.stack(tally))

    def of(self, rank: int) -> Profile | None:
        return next((profile for profile in self.ranks if profile.rank == rank), None)
