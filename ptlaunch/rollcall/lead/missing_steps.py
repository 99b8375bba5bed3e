"""Tells when a job whose steps were regular has made none for long, with nothing to explain that."""

from ptlaunch.diagnosis.training import merging
from ptlaunch.model import phrases
from ptlaunch.model.training import Training
from ptlaunch.rollcall.lead.roster import MemberRecord

SHORTEST = 11.0
_STEPS = 9
"""Both leave time for the survey, so that the warning comes within 15 s or ten steps."""
LEAST_IDLE = 3.0
"""Seconds for which no rank may have worked, if none waits for another."""


class MissingSteps:
    def __init__(self, now: float, is_on: bool) -> None:
        self._is_on = is_on
        self._explained_at = now
        self._latest = Training()
        self._of_nodes: dict[MemberRecord, Training] = {}

    def heard(self, member: MemberRecord, now: float) -> None:
        training = member.report.training
        if training:
            self._explained_at = max(self._explained_at, now - training.unexplained)
        if training and training.steps:
            self._latest = self._of_nodes[member] = training

    @property
    def made(self) -> int:
        """By all nodes together."""
        return sum(training.steps for training in self._of_nodes.values())

    @property
    def explained_at(self) -> float | None:
        """When the job last made a step, or had a reason not to. None if it has made none."""
        return self._explained_at if self._of_nodes else None

    @property
    def limit(self) -> float:
        return max(SHORTEST, _STEPS * (self._latest.step_seconds or 0.0))

    def are_overdue(self, now: float) -> bool:
        return self._is_on and self._latest.is_regular and now - self._explained_at >= self.limit

    @property
    def evidence(self) -> list[str]:
        job = merging.merged(self._of_nodes.values())
        if not (job and job.step_seconds):
            return []
        return [f"the last step was {job.number}, and steps took {phrases.step_time(job.step_seconds)}"]
