"""The member's states, and the moves between them."""

from enum import Enum, auto


class State(Enum):
    JOINING = auto()
    """No workers. It waits for the job to form, up to --join-timeout."""
    SPARE = auto()
    """No workers, and the job runs without it."""
    RUNNING = auto()
    """Its workers start, run, or have finished."""
    STOPPING = auto()
    """The lead has ordered its workers to stop."""
    LEAVING = auto()
    """A signal has stopped its workers. The lead's verdict is to follow."""
    CUT_OFF = auto()
    """The lead is lost. Its workers stop, and it will wait for the next lead."""
    GIVING_UP = auto()
    """The lead is lost. Its workers stop, and it will exit."""
    CLEARING = auto()
    """The attempt is over, and what is left of it is being killed."""
    SIGNING_OFF = auto()
    """A signal came with no workers to stop. It stays only while the lead relays that."""
    ENDED = auto()


class Trigger(Enum):
    MADE_SPARE = auto()
    NO_LONGER_SPARE = auto()
    START = auto()
    STOP = auto()
    SIGNAL = auto()
    LEAD_LOST = auto()
    NO_RESTART = auto()
    """The lead is lost, and the job does not go on."""
    WORKERS_STOPPED = auto()
    ATTEMPT_OVER = auto()
    CLEARED = auto()


TRANSITIONS: dict[State, dict[Trigger, State]] = {
    State.JOINING: {
        Trigger.MADE_SPARE: State.SPARE,
        Trigger.START: State.RUNNING,
        Trigger.SIGNAL: State.SIGNING_OFF,
    },
    State.SPARE: {
        Trigger.NO_LONGER_SPARE: State.JOINING,
        Trigger.START: State.RUNNING,
        Trigger.SIGNAL: State.ENDED,
    },
    State.RUNNING: {
        Trigger.STOP: State.STOPPING,
        Trigger.SIGNAL: State.LEAVING,
        Trigger.LEAD_LOST: State.CUT_OFF,
        Trigger.NO_RESTART: State.GIVING_UP,
        Trigger.ATTEMPT_OVER: State.CLEARING,
    },
    State.STOPPING: {
        Trigger.SIGNAL: State.LEAVING,
        Trigger.LEAD_LOST: State.CUT_OFF,
        Trigger.NO_RESTART: State.GIVING_UP,
        Trigger.ATTEMPT_OVER: State.CLEARING,
    },
    State.LEAVING: {
        Trigger.LEAD_LOST: State.GIVING_UP,
        Trigger.NO_RESTART: State.GIVING_UP,
        Trigger.ATTEMPT_OVER: State.SIGNING_OFF,
    },
    State.CUT_OFF: {
        Trigger.SIGNAL: State.GIVING_UP,
        Trigger.NO_RESTART: State.GIVING_UP,
        Trigger.WORKERS_STOPPED: State.CLEARING,
    },
    State.GIVING_UP: {
        Trigger.WORKERS_STOPPED: State.ENDED,
    },
    State.CLEARING: {
        Trigger.CLEARED: State.JOINING,
        Trigger.SIGNAL: State.SIGNING_OFF,
    },
    State.SIGNING_OFF: {},
    State.ENDED: {},
}
"""A trigger that a state does not list changes nothing. From any state, `Member.finish` leads to ENDED."""
