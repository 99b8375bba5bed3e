"""What this node will run, and why."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Literal

from ptlaunch.model import phrases
from ptlaunch.model.claims import Claim, Claims, Task
from ptlaunch.model.finding import Finding, Outcome
from ptlaunch.model.host import HostFacts
from ptlaunch.model.settings import Settings

RUN_DIR_VARIABLE = "_PTLAUNCH_RUN_DIR"
"""Names the launcher's private folder. It also marks every process that belongs to the job."""
SHIM_VARIABLE = "_PTLAUNCH_AS_SHIM"
"""Set by the image's stand-in for the torchrun command."""
ENTRYPOINT_VARIABLE = "_PTLAUNCH_AS_ENTRYPOINT"
"""Set by the image's ENTRYPOINT, through which everything that a container runs must pass."""

PortState = Literal["open", "refused", "silent"]
"""What a try at another node's port meets."""
OWN_BACKENDS = ("static", "c10d")
"""Those whose work the roll call can take over."""
SPAWN = "mp.spawn"
LIGHTNING = "Lightning"
"""Beside those of `probe/launchers.py`, the names of what starts ranks."""
DNS_HOLD_OFF = 3.0
"""CoreDNS remembers a miss for 30 s, for every pod, and the name of a pod that started with this one needs a second."""


@dataclass(frozen=True)
class Topology:
    nnodes_min: int
    nnodes_max: int
    node_rank: int | None
    """None when ranks are handed out as nodes arrive."""
    master_addr: str
    master_port: int
    """0 stands for a free port."""
    rdzv_backend: str
    task: Task | None
    job: Claim | None
    sources: Mapping[str, str]
    claims: Claims
    marks: tuple[Claim, ...] = ()
    """Beside `job`, what tells this job from others."""
    other_port: int | None = None
    """Where the nodes meet if another job holds the master port."""

    @property
    def resizable(self) -> bool:
        return self.nnodes_min < self.nnodes_max

    @property
    def size(self) -> str:
        return f"{self.nnodes_min} to {self.nnodes_max}" if self.resizable else str(self.nnodes_max)

    @property
    def fingerprint(self) -> str:
        """Of `job` and `marks`. It can be shown to a stranger."""
        identity = [claim.text for claim in (self.job, *self.marks) if claim]
        return f"{zlib.crc32(repr(identity).encode()):08x}"

    @property
    def external(self) -> bool:
        """The nodes meet through etcd or a plug-in, so the master is none of them."""
        return self.rdzv_backend not in OWN_BACKENDS

    def host_of(self, node_rank: int) -> str | None:
        if len(self.claims.hosts) == self.nnodes_max:
            return self.claims.hosts[node_rank]
        if self.claims.host_pattern and node_rank > 0:
            prefix, offset = self.claims.host_pattern
            return f"{prefix}{node_rank + offset}"
        return None


@dataclass(frozen=True)
class Command:
    """The user's command, ready to execute."""

    argv: tuple[str, ...]
    target: int | None = None
    """For Python, the index in `argv` of the script, module or `-c` text. The script's own arguments follow it."""
    kind: Literal["script", "module", "code", "program"] = "program"


@dataclass(frozen=True)
class Scan:
    """What the command, and the scripts that it names, contain as code."""

    launcher: str | None = None
    """What starts ranks, on any branch of a script that is not written to be a worker."""
    has_lightning: bool = False
    lightning_ranks: int | None = None
    """The world size that its Lightning Trainer insists on, if the text gives it in numbers."""
    is_only_tools: bool = False
    """It has nothing but programs such as `sleep` and `jupyter`."""
    shows_rank: bool = False
    """Its text shows that it will ask for its rank."""
    blind_spot: str | None = None
    """Why neither the scan nor the probe might see it ask, in words that follow "since"."""
    has_python: bool = False
    needs_rank: bool = False
    """It would fail without RANK and WORLD_SIZE."""
    may_read_rank: bool = False
    """What starts its ranks may take the node's place from RANK and WORLD_SIZE."""
    gives_the_size: bool = False
    """It tells a launcher the number of nodes itself."""
    python: str | None = None
    """The name by which it takes an interpreter from the PATH that it is given."""
    words: tuple[str, ...] = ()
    """Of every command in it."""
    checksum: int = 0
    """Of the first script that it names."""


class Rule(IntEnum):
    """The lines of the manual's rule for how often a command runs. The first that fits applies."""

    AS_TOLD = 1
    STARTS_RANKS = 2
    ONLY_TOOLS = 3
    UNTIL_IT_ASKS = 4
    ANYTHING_ELSE = 5


@dataclass(frozen=True)
class Decision:
    rule: Rule
    reason: str
    runs_per_node: bool = False
    is_an_order: bool = False
    """The user has said how, so nothing that the command does can contradict it."""
    is_for_want_of_knowledge: bool = False
    """It might have run once, if the probe could have watched it."""

    @property
    def runs(self) -> str:
        if self.rule is Rule.ONLY_TOOLS:
            return "as it is"
        if self.rule is Rule.UNTIL_IT_ASKS:
            return "once, until it asks for its rank"
        return "once per node" if self.runs_per_node else "once per worker"


@dataclass(frozen=True)
class Plan:
    settings: Settings
    topology: Topology
    host: HostFacts
    command: Command
    nproc: int
    """A word is left for torchrun to count."""
    nproc_source: str
    environment: Mapping[str, str]
    """For torchrun, and through it the workers."""
    notes: tuple[str, ...]
    """What ptlaunch changed on the user's behalf."""
    warnings: tuple[Finding, ...]
    fault: Outcome | None
    """This node failed its own checks."""
    launching: "Launching"
    decision: Decision
    scan: Scan = Scan()
    inherited: Mapping[str, str] = field(default_factory=dict)
    """The rank's and torchrun's variables that ptlaunch was given, and has left out of `environment`."""
    is_torchrun: bool = False
    """The command was torchrun's, and ptlaunch has taken its options over."""
    is_meant_to_train: bool = True
    """False for a command behind the ENTRYPOINT that may be a server, or anything else that rightly stands idle."""
    lends_master_port: bool = False
    """While an attempt runs, the master port is its store's, and the roll call is on the lead's second port."""

    @property
    def name(self) -> str:
        """That of the script, module or program. A word that may be no file's name is cut before any secret in it."""
        word = self.command.argv[0 if self.command.kind == "code" else self.command.target or 0]
        may_be_no_file = self.fault is not None or self.command.kind == "module"
        return (phrases.program(word) if may_be_no_file else word).rpartition("/")[2]


@dataclass(frozen=True)
class Assignment:
    """This node's place in one attempt."""

    attempt: int
    node_rank: int | None
    nnodes: int
    store_addr: str
    store_port: int
    run_id: str
    max_restarts: int = 0
    own_addr: str | None = None
    """Where the other nodes reach this one; None if the job is all on one machine."""
    task: Task | None = None
    hosts_store: bool = False

    def with_own_task(self, own: Task | None) -> "Assignment":
        """The scheduler's word wins over the lead's count of launchers by host name."""
        if not (own and self.task):
            return replace(self, task=own or self.task)
        known = {name: value for name, value in vars(own).items() if value is not None}
        return replace(self, task=replace(self.task, **known))


class Launching(ABC):
    """A way of launching. `plan/launching.py` has the three."""

    has_roll_call: bool
    """The lead brings the nodes together. Otherwise each node waits for the master, and then leads itself alone."""
    torchrun_supervises: bool
    """It decides on restarts and on the end, so it must see how each worker ends, and may stop them."""
    script_starts_ranks: bool
    """So there is no torchrun, the script opens the store's port, and a launcher inside it is no mistake."""

    @abstractmethod
    def planned_store_port(self, plan: Plan) -> int: ...

    @abstractmethod
    def command_line(
        self, plan: Plan, assignment: Assignment, stand_in: Sequence[str], log_dir: str | None
    ) -> list[str]:
        """What starts an attempt. `stand_in` goes in front of each worker's command."""

    @abstractmethod
    def environment(self, plan: Plan, assignment: Assignment) -> dict[str, str]:
        """For that command."""

    @abstractmethod
    def worker_variables(self, plan: Plan, assignment: Assignment) -> dict[str, str]:
        """What torchrun cannot know."""
