"""Notices that an attempt has stopped moving. Heartbeats only raise the suspicion; a fresh survey must confirm it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from ptlaunch.model import exits, phrases
from ptlaunch.model.finding import Finding, Outcome
from ptlaunch.model.frames import MAIN_THREAD
from ptlaunch.model.ranks import SAMPLING_LAG, RankView
from ptlaunch.model.settings import Settings
from ptlaunch.rollcall.lead import missing_steps
from ptlaunch.rollcall.lead.long_waits import LongWaits
from ptlaunch.rollcall.lead.missing_steps import MissingSteps
from ptlaunch.rollcall.lead.outbox import Judge, Outbox
from ptlaunch.rollcall.lead.roster import MemberRecord
from ptlaunch.rollcall.lead.surveys import Done, merge_stacks
from ptlaunch.rollcall.messages import Notice

_BETWEEN_SURVEYS = 1.0
_LONGEST_BETWEEN_SURVEYS = 10.0
_UNTIL_CONNECTED = 2.0
"""An odd call of `init_process_group` has so many seconds to reach a store that the script has started."""
_UNTIL_IDLE_SHOWS = 2 * missing_steps.LEAST_IDLE
"""When steps become overdue, the latest measure of a rank's work may still hold its last steps."""
_PAUSE_FOR_EACH_RANK = 0.01
"""The least seconds between two surveys, for each rank. That bounds the lead's share of a core."""
_MOST_STACKS = 4
_MOST_FRAMES = 8


class Watch:
    def __init__(
        self,
        members: Sequence[MemberRecord],
        settings: Settings,
        judge: Judge,
        outbox: Outbox,
        survey: Callable[[bool, Done], None],
        now: float,
        wall_clock: Callable[[], float],
    ) -> None:
        self._wall_clock = wall_clock
        self._members = members
        self._settings = settings
        self._judge = judge
        self._outbox = outbox
        self._survey = survey
        self._now = self._moved = self._next_survey = self._inits_were_plain = now
        self._warned_since = 0.0
        self._steps_when_warned = 0
        self._wants_stacks = False
        self._torchs_timeout = math.inf
        self._steps = MissingSteps(
            now, is_on=settings.stall_report is not None and "stall_report" not in settings.given
        )
        self._is_told_early = False
        self.long_waits = LongWaits()
        self.stall: Finding | None = None
        self.no_progress: Finding | None = None
        self.mismatch: Finding | None = None
        self.hang: Outcome | None = None
        self.failed_before_the_hang: set[int] = set()
        """Ranks whose failure the command that started them has kept to itself."""

    @property
    def stuck(self) -> Finding | None:
        """A stall that was told early counts only after --stall-report, since a liveness probe may end the pod."""
        is_early = self._is_told_early and not self._overdue(self._settings.stall_report)
        return self.mismatch or (None if is_early else self.stall)

    def still_since(self, now: float) -> float:
        """When the job last moved, in seconds since the epoch."""
        return self._wall_clock() - (now - self._moved)

    def _dated(self, finding: Finding, ranks: Sequence[RankView]) -> Finding:
        """A job can go on for hours without a collective, so `no-progress` goes by its steps, or else by its work."""
        began = self._moved
        if finding.code == "no-progress":
            idle = min(view.stillness.idle for view in ranks if view.phase not in ("finished", "failed"))
            began = max(began, self._steps.explained_at or self._now - idle)
        return replace(finding, began_at=self._wall_clock() - (self._now - began))

    def heard(self, member: MemberRecord, now: float) -> None:
        self._moved = max(self._moved, now - member.report.still)
        self.long_waits.heard(member)
        self._steps.heard(member, now)

    def tick(self, now: float) -> None:
        self._now = now
        # Transit time makes the same movement look a little later in each report.
        if (self.stall or self.no_progress) and self._moved > self._warned_since + self._patience / 2:
            self._resumed(self._moved - self._warned_since)
        elif self.no_progress and self._steps.made > self._steps_when_warned:
            self._works_again()
        if not any(member.report.odd_init for member in self._members):
            self._inits_were_plain = now
            self.mismatch = None  # a name that lagged has resolved, say
        odd_init = now - self._inits_were_plain >= _UNTIL_CONNECTED
        if self.long_waits.take_turn():
            self._survey(False, self.long_waits.keep)
        if now < self._next_survey:
            return
        hung = self._overdue(self._settings.hang_timeout)
        unexplained = (
            (odd_init and not self.mismatch) or self._overdue(self._settings.stall_report) or self._lacks_steps
        )
        if hung or (unexplained and not self.stall):
            self._next_survey = math.inf
            with_stacks, self._wants_stacks = hung or self._wants_stacks, False
            self._survey(with_stacks, lambda ranks, silent: self._judge_survey(ranks, silent, with_stacks))

    def _overdue(self, limit: float | None) -> bool:
        return limit is not None and self._now - self._moved >= limit

    @property
    def _lacks_steps(self) -> bool:
        """True if the job has stood still for long, by the measure of its own steps."""
        return self._steps.are_overdue(self._now) and self._overdue(self._steps.limit)

    @property
    def _patience(self) -> float:
        """That after which the present trouble was told."""
        return min(self._settings.patience, missing_steps.SHORTEST if self._is_told_early else math.inf)

    def _told(self, finding: Finding, ranks: Sequence[RankView]) -> Finding:
        self._warned_since = self._moved
        self._steps_when_warned = self._steps.made
        self._is_told_early = self._lacks_steps and not self._overdue(self._settings.stall_report)
        return self._dated(finding, ranks).as_warning().adding(*self._steps.evidence)

    def _resumed(self, waited: float) -> None:
        text = f"progress has resumed after {phrases.seconds(waited)}"
        if self.stall and waited >= self._torchs_timeout - SAMPLING_LAG:
            limit = phrases.seconds(self._torchs_timeout)
            text = f"the wait has ended, but it reached torch's time-out ({limit}), so its watchdog may end the job"
        ended = self.stall or self.no_progress
        self._outbox.tell(self._members, Notice(text=text, ends=ended.code if ended else ""))
        self.stall = self.no_progress = None

    def _judge_survey(self, ranks: list[RankView], silent: set[MemberRecord], has_stacks: bool) -> None:
        self._next_survey = self._now + _BETWEEN_SURVEYS
        if not self.mismatch and (mismatch := self._judge.mismatch(ranks)):
            self.mismatch = mismatch.as_warning()
            self._outbox.tell(self._members, Notice(self.mismatch))
        if not (self._overdue(self._settings.patience) or self._lacks_steps):
            return
        may_end = has_stacks and self._overdue(self._settings.hang_timeout)
        if finding := self.mismatch or self._judge.stall(ranks, self._now - self._moved):
            if finding.rank is not None and not (has_stacks or self.stall or self.mismatch):
                self._wants_stacks = True  # they are asked for only now, since they are large
                self._next_survey = self._now
                return
            self._stalled(finding, ranks, silent, may_end)
        else:
            self._nobody_waits(ranks, may_end)

    def _stalled(self, finding: Finding, ranks: list[RankView], silent: set[MemberRecord], may_end: bool) -> None:
        if silent:
            finding = finding.adding(f"no answer from {phrases.listing(sorted(member.label for member in silent))}")
        if may_end:
            self._end(finding, ranks)
        elif not self.stall:
            awaited = [view for view in ranks if view.rank == finding.rank]
            self.stall = self._told(finding, ranks).adding(*_stack_lines(awaited))
            self.no_progress = None
            timeouts = [group.timeout for view in ranks for group in view.sample.groups if group.timeout]
            self._torchs_timeout = min(timeouts, default=math.inf)
            if not self.mismatch:
                self._outbox.tell(self._members, Notice(self.stall))

    def _nobody_waits(self, ranks: list[RankView], may_end: bool) -> None:
        """Handles a job that stands still with no rank in a collective.

        That may last hours, so it is surveyed less often.
        """
        settings = self._settings
        pause = min(settings.patience / 6, _LONGEST_BETWEEN_SURVEYS)
        if self._lacks_steps and not self.no_progress and not self._steps.are_overdue(self._now - _UNTIL_IDLE_SHOWS):
            pause = 0.0
        self._next_survey = self._now + max(_BETWEEN_SURVEYS, pause, len(ranks) * _PAUSE_FOR_EACH_RANK)
        if may_end and (finding := self._judge.no_progress(ranks, settings.hang_timeout or math.inf)):
            self._end(finding, ranks)
            return
        limit = missing_steps.LEAST_IDLE if self._lacks_steps else settings.stall_report or math.inf
        finding = self._judge.no_progress(ranks, limit)
        if finding and not (self.no_progress or self.stall):
            self.no_progress = self._told(finding, ranks)
            self._outbox.tell(self._members, Notice(self.no_progress))
        elif self.no_progress and any(
            _has_worked(view, missing_steps.LEAST_IDLE if self._is_told_early else settings.patience) for view in ranks
        ):
            self._works_again()

    def _works_again(self) -> None:
        text = "progress has resumed: the ranks are working again"
        self._outbox.tell(self._members, Notice(text=text, ends="no-progress"))
        self.no_progress = None

    def _end(self, finding: Finding, ranks: list[RankView]) -> None:
        limit = f"--hang-timeout ({phrases.seconds(self._settings.hang_timeout or 0)}) ended the attempt"
        self.hang = Outcome(exits.HANG, self._dated(finding, ranks).as_error().adding(f"{limit}; the stacks are above"))
        self.failed_before_the_hang = {view.rank for view in ranks if view.phase == "failed"}
        for line in _stack_lines(ranks):
            self._outbox.tell(self._members, Notice(text=line))


def _has_worked(view: RankView, lately: float) -> bool:
    gpu_idle = view.stillness.gpu_idle
    idle = min(view.stillness.idle, math.inf if gpu_idle is None else gpu_idle)
    return view.phase not in ("finished", "failed") and idle < lately


def _stack_lines(ranks: Sequence[RankView]) -> list[str]:
    lines = []
    stacks = merge_stacks(ranks)
    of_main = [stack for stack in stacks if stack.thread.name == MAIN_THREAD]
    others = [s for s in stacks if s.thread.name != MAIN_THREAD and any(frame.is_users for frame in s.thread.frames)]
    for stack in (*of_main[:_MOST_STACKS], *others[:_MOST_STACKS]):
        thread = "" if stack.thread.name == MAIN_THREAD else f" ({stack.thread.name})"
        lines.append(f"stack of {phrases.numbered('rank', stack.ranks)}{thread}, innermost first:")
        frames = [frame for at, frame in enumerate(stack.thread.frames) if at < 2 or frame.is_users]
        lines += (f"    {frame.file}:{frame.line} in {frame.function}" for frame in frames[:_MOST_FRAMES])
    return lines
