"""When a rank may be killed."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from ptlaunch.model import phrases

_STUCK_AFTER = 5.0
_LEAST_SILENCE = 3.0
"""Python's teardown of torch writes nothing, and takes about this long."""
_LONGEST_LINGERING = 600.0
"""Beyond its time to stop. A thread that logs for ever must not keep a failed job's GPUs for ever."""


class Reason(Enum):
    NO_TIME = auto()
    OUT_OF_TIME = auto()
    SILENT = auto()
    LINGERED = auto()
    STUCK = auto()


@dataclass
class Order:
    """To stop."""

    given_at: float
    grace: float
    failed_at: float | None = None
    """When it was learnt that a peer is gone."""


@dataclass(frozen=True)
class RankState:
    signalled_at: float | None = None
    lingers: bool = False
    """Its script has raised, and Python waits for its threads or runs its exit handlers."""
    unwritten: float = 0.0
    """For how many seconds it has been seen to write nothing."""
    stood: float = 0.0
    """For how many seconds it has been seen to stand in a collective, outside its signal handler."""


def decide(ranks: Sequence[RankState], order: Order | None, timeout: float, now: float) -> list[Reason | None]:
    """Why each of a node's living ranks is to be killed now, if it is. `timeout` is --shutdown-timeout."""
    # While any of them gets on, it may yet make the call that the others wait in.
    if order and order.grace and ranks and all(_is_stuck(rank, order, now) for rank in ranks):
        return [Reason.STUCK] * len(ranks)
    return [_reason(rank, order, timeout, now) for rank in ranks]


def _is_stuck(rank: RankState, order: Order, now: float) -> bool:
    if order.failed_at is None or rank.signalled_at is None or rank.lingers:
        return False
    return min(now - max(order.failed_at, rank.signalled_at), rank.stood, rank.unwritten) >= _STUCK_AFTER


def _reason(rank: RankState, order: Order | None, timeout: float, now: float) -> Reason | None:
    if order and not order.grace:
        return Reason.NO_TIME
    if rank.lingers and rank.unwritten >= max(timeout, _LEAST_SILENCE):
        return Reason.SILENT
    if not order:
        return None
    deadline = max(order.given_at, rank.signalled_at or order.given_at) + order.grace
    if rank.lingers and order.failed_at is not None:
        return Reason.LINGERED if now >= deadline + _LONGEST_LINGERING else None
    return Reason.OUT_OF_TIME if now >= deadline else None


def explain(reason: Reason, order: Order | None, timeout: float) -> str:
    """Words that follow "since"."""
    limit = phrases.seconds(order.grace if order and reason is Reason.OUT_OF_TIME else timeout)
    return {
        Reason.NO_TIME: "this node had no more time to give it",
        Reason.OUT_OF_TIME: f"it had not ended within {limit}",
        Reason.SILENT: f"it had raised, and then written nothing for {limit}",
        Reason.LINGERED: f"it had raised, and still not ended {phrases.seconds(_LONGEST_LINGERING)} after its time",
        Reason.STUCK: f"it had stood in a collective for {phrases.seconds(_STUCK_AFTER)} after a peer's failure",
    }[reason]
