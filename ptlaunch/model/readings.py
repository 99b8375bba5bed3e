"""What a probe tells its launcher. None of it leaves the node as it is."""

from dataclasses import dataclass

from ptlaunch.model.frames import Frame, Raised, Thread
from ptlaunch.model.ranks import Group, InitCall, Operation


@dataclass(frozen=True)
class OpenFile:
    name: str
    """In the run folder. A file in memory has none."""
    number: int
    inode: int


@dataclass(frozen=True)
class Given:
    """The variables with which a process started."""

    rank: int | None = None
    local_rank: int | None = None
    world_size: int | None = None
    master_addr: str = ""
    master_port: int | None = None
    gpu_mask: str | None = None


@dataclass(frozen=True)
class Step:
    """What a process is about to do. It waits until the launcher hangs up."""

    asks_for_its_rank: bool = False
    launcher: str | None = None
    """It is this launcher, or one of its ranks."""
    joining: InitCall | None = None
    spawn_index: int | None = None
    """Its number among the processes of one `mp.spawn`."""


@dataclass(frozen=True)
class Hello:
    slot: int
    own_pid: int
    """As the process knows itself. In a PID namespace of its own, that is some other process's id here."""
    step: Step | None = None
    """If there is one, the connection is for nothing else."""
    is_child: bool = False
    """It was started by the process that speaks for the worker."""
    launcher: str | None = None
    """It is one itself."""
    of_torchrun: bool = False
    """A torchrun inside the command has started it."""
    is_fork: bool = False
    is_loader: bool = False
    given: Given = Given()
    stack_file: OpenFile | None = None
    step_file: OpenFile | None = None


@dataclass(frozen=True)
class World:
    """A process's place in its default group. Of one that is over, little or nothing is known."""

    rank: int | None = None
    size: int | None = None

    def is_news_after(self, rank: int | None) -> bool:
        """After a world in which the process had this rank. One that is over is news only if its rank is another."""
        return self.size is not None or self.rank not in (None, rank)


@dataclass(frozen=True)
class Look:
    """What the probe adds when it is asked for more than its counters. Stacks have the innermost frame first."""

    stack: tuple[Frame, ...] = ()
    instruction: int = 0
    """Within the innermost frame."""
    has_run: bool = False
    """The main thread has run some Python since the last look."""
    threads: tuple[Thread, ...] = ()
    dump: tuple[str, ...] = ()
    """faulthandler's lines, in place of the stacks, from an interpreter whose frames cannot be read."""
    init: InitCall | None = None
    peer: int | None = None
    callee: str | None = None
    may_read_a_prompt: bool = False
    """The main thread is in `input`, or in another read of standard input."""
    handling: Raised | None = None
    outside_handler: bool = False
    """The main thread is sure not to be in the handler of SIGTERM. Only a close look tells."""
    groups: tuple[Group, ...] = ()
    gloo_is_busy: bool = False
    unfinished: tuple[Operation, ...] | None = None
    """None unless it looked closely."""
    has_begun: bool = False
    """It has had a process group, or has built an optimizer."""
    captured_a_graph: bool = False
    world: World | None = None


@dataclass(frozen=True)
class RawStackSample:
    counts: tuple[int | None, ...] = ()
    stack: tuple[str, ...] = ()
    """Each frame as `LINE FUNCTION in FILE`. It is empty where frames cannot be read safely."""
    callee: str | None = None
    queued_a_transfer: bool = False


@dataclass(frozen=True)
class Reading:
    counts: tuple[int | None, ...] = ()
    """Operations started in each group; None where the backend does not count them."""
    recorder: int | None = None
    """A digest of the flight recorder's summary. It is read only when the counts have not changed."""
    modules: int = 0
    has_torch: bool = False
    main_cpu: float | None = None
    takes_signal: bool = False
    look: Look | None = None
    stack_sample: RawStackSample | None = None
    only_stacks: bool = False
    """It has no counters: none were asked for, the script is exiting, or the probe failed to read them."""


@dataclass(frozen=True)
class ChildEnd:
    own_pid: int
    status: int


@dataclass(frozen=True)
class LogEnd:
    """The size that a log file had when the script ended."""

    inode: int
    size: int


@dataclass(frozen=True)
class Update:
    """One line from a probe: its thread's greeting, an answer, or the script's last words."""

    thread: int | None = None
    """The id of the probe's thread, in the process's own PID namespace."""
    takes_signal: bool = False
    reading: Reading | None = None
    joining: InitCall | None = None
    """The process is about to connect to a store, or has just joined a world without one."""
    own_store: int | None = None
    """The port at which the probe lets it host a store, in place of torchrun."""
    exiting: bool = False
    raised: Raised | None = None
    children: tuple[ChildEnd, ...] = ()
    """The failed ranks that its exception reports."""
    log_end: LogEnd | None = None
