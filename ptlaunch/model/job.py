"""What is known about a whole job: its nodes, its attempts, and how they ended."""

from dataclasses import dataclass
from typing import Literal

from ptlaunch.model.finding import Finding, Outcome
from ptlaunch.model.frames import Thread
from ptlaunch.model.ranks import RankView
from ptlaunch.model.training import Training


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
    lingered: float = 0.0
    """Seconds from its exception until it was recorded."""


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
