"""Follows one attempt's steps over all nodes, and warns if it has not resumed or its weights are ruined."""

from collections.abc import Sequence
from dataclasses import replace

from ptlaunch.diagnosis.training import merging, resuming
from ptlaunch.diagnosis.training.numerics import NumericsRules, Place
from ptlaunch.model.finding import Finding
from ptlaunch.model.job import AttemptRecord
from ptlaunch.model.training import STEPS_UNTIL_NUMBERED, Training
from ptlaunch.rollcall.lead.roster import MemberRecord


class TrainingWatch:
    def __init__(self, members: Sequence[MemberRecord], blank: AttemptRecord) -> None:
        """`blank` has the attempt's number and its start."""
        self._of_nodes: dict[MemberRecord, Training | None] = dict.fromkeys(members)
        self._unnumbered = set(members)
        self._blank = blank
        self._has_judged_its_start = False
        self._numerics = NumericsRules()
        self._steps_before = 0

    def heard(self, member: MemberRecord, now: float) -> None:
        report = member.report
        if report.training:
            self._of_nodes[member] = report.training
            self._steps_before = report.training.steps_before or self._steps_before
            if report.training.steps >= STEPS_UNTIL_NUMBERED:
                self._unnumbered.discard(member)
        if report.numerics:
            self._numerics.take(Place(member.assignment, member.host), report.numerics, now)

    @property
    def training(self) -> Training | None:
        return merging.merged(self._of_nodes.values())

    def warnings(self, earlier: Sequence[AttemptRecord], now: float, is_over: bool) -> list[Finding]:
        """Those that are new."""
        found = self._numerics.due(now, self._steps_before, is_over)
        if earlier and not self._has_judged_its_start and (is_over or not self._unnumbered):
            self._has_judged_its_start = True
            found += filter(None, [resuming.not_resumed([*earlier, replace(self._blank, training=self.training)])])
        return found
