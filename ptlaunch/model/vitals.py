"""A node's state at one moment, for its metrics."""

from dataclasses import dataclass
from typing import Literal

from ptlaunch.model.ranks import Pace
from ptlaunch.model.training import RankSteps

NodeState = Literal["forming", "spare", "running", "stalled", "stopping"]


@dataclass(frozen=True)
class Vitals:
    state: NodeState = "forming"
    nnodes: int = 0
    """In the attempt that this node is part of."""
    attempts: int = 0
    """That the job has begun."""
    restarts: int = 0
    restarts_left: int = 0
    still: float | None = None
    """Seconds since any of its ranks moved; None if none runs, or there is no probe to tell."""
    paces: tuple[tuple[int, Pace], ...] = ()
    """By rank."""
    steps: tuple[tuple[int, RankSteps], ...] = ()
