"""What --join-timeout means for the lead and for a member."""

from collections.abc import Sequence

from ptlaunch.model import exits, phrases
from ptlaunch.model.finding import NODE_FAULTS, Finding, Outcome
from ptlaunch.model.job import AttemptRecord
from ptlaunch.model.settings import Settings

SHORTEST_JOIN = 1.0
"""However short --join-timeout is, the master gets one try."""
_LONGEST_TELLING = 10.0


def time_to_tell(settings: Settings) -> float:
    """How long a node that failed its own checks stays up to tell the others."""
    return min(_LONGEST_TELLING, settings.join_timeout)


def timed_out(reason: Finding | None, timeout: float, history: Sequence[AttemptRecord] = ()) -> Outcome:
    reason = reason or Finding("missing-nodes", "the nodes were not ready in time", "raise --join-timeout")
    if history and (cause := history[-1].cause) and cause.code in NODE_FAULTS:
        reason = reason.adding(f"the last attempt ended because {cause.message}")
    limit = f"the job did not form within {phrases.seconds(timeout)} (--join-timeout)"
    return Outcome(exits.NOT_FORMED, reason.as_error().adding(limit))
