"""What a member wants done, and what it is told of its workers. `agent/node.py` carries the orders out."""

from dataclasses import dataclass

from ptlaunch.model.events import Event, Wait
from ptlaunch.model.finding import Outcome
from ptlaunch.model.plan import Assignment
from ptlaunch.rollcall.messages import AboutPace, CheckHealth, CheckPath, FromMember, Report, Survey, View


@dataclass(frozen=True)
class WorkersStatus:
    report: Report
    have_started: bool = False
    alive: tuple[int, ...] = ()
    """The ranks that are still running."""
    is_command_alone: bool = False
    """The command runs once per node, and the ranks that it started have all ended."""


@dataclass(frozen=True)
class StartWorkers:
    assignment: Assignment


@dataclass(frozen=True)
class StopWorkers:
    """Stop the workers. Only the first such order sends a signal; a later one can bring the SIGKILL forward."""

    signal: int
    grace: float
    after_a_failure: bool = False


@dataclass(frozen=True)
class ClearWorkers:
    """Kill all that is left of the attempt, then call `Member.workers_cleared`."""


@dataclass(frozen=True)
class TellLead:
    message: FromMember


@dataclass(frozen=True)
class Redial:
    pass


@dataclass(frozen=True)
class CheckLeadsPort:
    """Try this port of the lead's, then call `Member.port_checked`."""

    port: int


@dataclass(frozen=True)
class Emit:
    event: Event


@dataclass(frozen=True)
class Narrate:
    wait: Wait | None


@dataclass(frozen=True)
class Finish:
    outcome: Outcome


SideWork = CheckPath | CheckHealth | Survey | View | AboutPace
"""Messages that change no state, and are passed on as they came."""
Order = (
    StartWorkers | StopWorkers | ClearWorkers | TellLead | Redial | CheckLeadsPort | Emit | Narrate | Finish | SideWork
)
