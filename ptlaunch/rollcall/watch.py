"""Notices that an attempt has stopped moving. Heartbeats only raise the suspicion; a fresh survey must confirm it."""

import math
from collections.abc import Callable, Sequence

from ptlaunch.model import exits, phrases
from ptlaunch.model.finding import Finding, Outcome
from ptlaunch.model.ranks import RankView
from ptlaunch.model.settings import Settings
from ptlaunch.rollcall.messages import Notice
from ptlaunch.rollcall.outbox import Judge, Outbox
from ptlaunch.rollcall.roster import Member
from ptlaunch.rollcall.surveys import Done, merge_stacks

_BETWEEN_SURVEYS = 1.0
_MOST_STACKS = 4
_MOST_FRAMES = 8


class Watch:
    def __init__(
        self,
        members: Sequence[Member],
        settings: Settings,
        judge: Judge,
        outbox: Outbox,
        survey: Callable[[bool, Done], None],
        now: float,
    ) -> None:
        self._members, self._settings, self._judge, self._outbox, self._survey = (
            members,
            settings,
            judge,
            outbox,
            survey,
        )
        self._now = self._moved = self._next_survey = now
        self._stalled_since = 0.0
        self.stall: Finding | None = None
        self.mismatch: Finding | None = None
        self.hang: Outcome | None = None

    def heard(self, member: Member, now: float) -> None:
        self._moved = max(self._moved, now - member.report.still)

    def tick(self, now: float) -> None:
        self._now = now
        # Transit time makes the same movement look a little later in each report.
        if self.stall and self._moved > self._stalled_since + self._settings.patience / 2:
            text = f"progress has resumed after {phrases.seconds(self._moved - self._stalled_since)}"
            self._outbox.tell(self._members, Notice(text=text))
            self.stall = None
        if self.mismatch and not any(member.report.odd_init for member in self._members):
            self.mismatch = None  # a name that lagged has resolved, say
        if now < self._next_survey or not any(member.report.waiting for member in self._members):
            return
        hung = self._overdue(self._settings.hang_timeout)
        odd = not (self.mismatch or self.stall) and any(member.report.odd_init for member in self._members)
        if hung or odd or (not self.stall and self._overdue(self._settings.stall_report)):
            self._next_survey = math.inf
            self._survey(hung, self._judge_survey)

    def _overdue(self, limit: float | None) -> bool:
        return limit is not None and self._now - self._moved >= limit

    def _judge_survey(self, ranks: list[RankView], silent: set[Member]) -> None:
        self._next_survey = self._now + _BETWEEN_SURVEYS
        if not self.mismatch and (mismatch := self._judge.mismatch(ranks)):
            self.mismatch = mismatch.as_warning()
            self._outbox.tell(self._members, Notice(self.mismatch))
        if not self._overdue(self._settings.patience):
            return
        finding = self.mismatch or self._judge.stall(ranks, self._now - self._moved)
        if finding is None:
            return
        if silent:
            finding = finding.adding(f"no answer from {phrases.listing(sorted(member.label for member in silent))}")
        if self._overdue(self._settings.hang_timeout):
            limit = f"--hang-timeout ({phrases.seconds(self._settings.hang_timeout or 0)}) ended the attempt"
            self.hang = Outcome(exits.HANG, finding.as_error().adding(f"{limit}; the stacks are above"))
            for line in _stack_lines(ranks):
                self._outbox.tell(self._members, Notice(text=line))
        elif not self.stall:
            self.stall, self._stalled_since = finding.as_warning(), self._moved
            if not self.mismatch:
                self._outbox.tell(self._members, Notice(self.stall))


def _stack_lines(ranks: Sequence[RankView]) -> list[str]:
    lines = []
    for stack in [stack for stack in merge_stacks(ranks) if stack.thread.name == "MainThread"][:_MOST_STACKS]:
        lines.append(f"stack of {phrases.numbered('rank', stack.ranks)}, innermost first:")
        frames = [frame for at, frame in enumerate(stack.thread.frames) if at < 2 or frame.is_users]
        lines += (f"    {frame.file}:{frame.line} in {frame.function}" for frame in frames[:_MOST_FRAMES])
    return lines
