"""The one rule for whether a job goes on after an attempt. The lead applies it, and so does a member that lost it."""

from enum import Enum, auto

from ptlaunch.model import exits
from ptlaunch.model.finding import Outcome
from ptlaunch.model.job import AttemptRecord, Ending
from ptlaunch.model.settings import Settings
from ptlaunch.rollcall.messages import JobHistory

_CHANGES_OF_SIZE = ("node-lost", "node-joined")
_FAULTS = ("failed", "node-lost")


class NextStep(Enum):
    END = auto()
    RESTART = auto()
    """Another attempt, which uses up one of --max-restarts."""
    FORM_AGAIN = auto()
    """Another attempt, which uses up no restart."""


def decide(ended: Ending, outcome: Outcome, *, resizable: bool, restarts_left: int, has_leavers: bool) -> NextStep:
    """What follows an attempt. `has_leavers` means that some node was sent a signal to stop."""
    if ended == "node-left" or (resizable and ended in _CHANGES_OF_SIZE):
        return NextStep.FORM_AGAIN
    if ended not in _FAULTS or has_leavers or outcome.is_incurable:
        return NextStep.END
    return NextStep.RESTART if restarts_left > 0 else NextStep.END


def counted(job_history: JobHistory, record: AttemptRecord, settings: Settings) -> int:
    """The restarts that count against the budget when this attempt ends."""
    return job_history.restarts_counted(settings.restart_window, (record.started_at or 0.0) + record.duration)


def ending_without_lead(outcome: Outcome, resizable: bool, settings: Settings) -> Ending:
    """How an attempt ended whose lead was lost. `outcome` is that loss, or what the lead was stopping it for."""
    code = outcome.cause.code if outcome.cause else None
    if resizable or code == "node-lost":
        return "node-lost"
    if is_an_eviction(outcome, settings):
        return "node-left"
    return "terminated" if code == "terminated" else "failed"


def is_an_eviction(outcome: Outcome, settings: Settings) -> bool:
    was_told_to_stop = outcome.cause is not None and outcome.cause.code == "terminated"
    return was_told_to_stop and settings.is_an_eviction(outcome.exit_code - exits.of_signal(0))
