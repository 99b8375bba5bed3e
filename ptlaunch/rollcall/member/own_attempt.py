"""What a member knows of its latest attempt. It is kept until the next, since a lead may ask about it."""

import math
from dataclasses import dataclass

from ptlaunch.diagnosis.training import merging
from ptlaunch.model.events import Awaited, Wait
from ptlaunch.model.finding import Outcome
from ptlaunch.model.plan import Assignment
from ptlaunch.model.training import Training
from ptlaunch.rollcall.member.orders import WorkersStatus
from ptlaunch.rollcall.messages import Start, Stop


@dataclass
class OwnAttempt:
    start: Start
    began: float
    workers: WorkersStatus
    stop: Stop | None = None
    has_succeeded: bool = False
    """The lead has said that the attempt succeeded."""
    ending_alone: Outcome | None = None
    """How the attempt ended, by this node's own judgement. Set once the lead is lost."""
    verdict: Outcome | None = None
    """A verdict that came after the lead was lost, and is kept until the workers have ended."""
    next_port_check: float = math.inf
    leads_training: Training | None = None

    @property
    def training(self) -> Training | None:
        """As far as this node knows of it without the lead."""
        return merging.merged([self.workers.report.training, self.leads_training])

    @property
    def assignment(self) -> Assignment:
        return self.start.assignment

    @property
    def verdict_so_far(self) -> Outcome | None:
        return self.verdict or (self.stop.outcome if self.stop else None)

    def awaited(self, is_stopping: bool) -> Wait | None:
        workers = self.workers
        why = f"; they were stopped because {self.stop.why}" if self.stop and self.stop.why else ""
        if workers.report.state == "done":
            return Wait(Awaited.OTHERS_TO_FINISH)
        if workers.report.state == "stopped" or (workers.have_started and not workers.alive):
            return Wait(Awaited.OTHERS_TO_STOP, why) if self.assignment.nnodes > 1 else None
        if not workers.have_started:
            return Wait(Awaited.TORCHRUN)
        what = Awaited.COMMAND_TO_END if workers.is_command_alone else Awaited.RANKS_TO_END
        return Wait(what, why, ranks=workers.alive) if is_stopping else None
