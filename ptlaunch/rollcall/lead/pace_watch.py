"""Notices that an attempt is slow: gathers the members' windows, orders profiles, and tells all of the findings."""

from collections.abc import Callable, Sequence

from ptlaunch.diagnosis.slow.rules import ProfileOrder, SlowJobRules
from ptlaunch.diagnosis.slow.suspicions import JobWindow, Over
from ptlaunch.model import phrases
from ptlaunch.model.finding import Finding
from ptlaunch.model.pace import WINDOWS_IN_A_REPORT, NodeWindow, Profiles
from ptlaunch.model.settings import Settings
from ptlaunch.model.training import Training
from ptlaunch.rollcall.lead.outbox import Outbox
from ptlaunch.rollcall.lead.profiling import Profiling
from ptlaunch.rollcall.lead.roster import MemberRecord
from ptlaunch.rollcall.messages import AskTime, Notice, Paced, PaceNews

_LATEST_ARRIVAL = 0.4
"""How long after its end a window's samples are still taken, as a share of a window."""
_MOST_NODES_AT_FULL_RATE = 1000


class PaceWatch:
    def __init__(
        self,
        attempt: int,
        members: Sequence[MemberRecord],
        settings: Settings,
        outbox: Outbox,
        profiling: Profiling,
        training: Callable[[], Training | None] = lambda: None,
    ) -> None:
        assert settings.pace_window
        self._attempt = attempt
        self._members = members
        self._usual_seconds = settings.pace_window
        self._seconds = settings.pace_window
        """The length of a window."""
        self._outbox = outbox
        self._profiling = profiling
        self._training = training
        self._rules = SlowJobRules()
        self._gathering: dict[int, JobWindow] = {}
        self._owners: dict[int, MemberRecord] = {}
        """The member that runs each rank."""
        self._is_profiling = False
        self._is_over = False
        if len(members) > _MOST_NODES_AT_FULL_RATE and "slow_report" not in settings.given:
            self._lengthen_windows()

    def _lengthen_windows(self) -> None:
        """Makes the windows of a large job longer, so that they cost the lead no more than a smaller job's."""
        self._seconds = round(self._seconds * len(self._members) / _MOST_NODES_AT_FULL_RATE)
        if self._seconds > self._usual_seconds:
            within = phrases.seconds(self._seconds * WINDOWS_IN_A_REPORT)
            text = f"with {len(self._members)} nodes, a slow job is reported within {within}; --slow-report sets that"
            self._outbox.tell(self._members, Notice(text=text))

    @property
    def findings(self) -> list[Finding]:
        return self._rules.findings

    def heard(self, member: MemberRecord, message: Paced | AskTime, now: float) -> None:
        if isinstance(message, AskTime):
            self._outbox.tell([member], PaceNews(message.sent_at, now, self._seconds, self._rules.own_gpu_share))
        else:
            self._gather(member, message.window, now)

    def _gather(self, member: MemberRecord, window: NodeWindow, now: float) -> None:
        if window.attempt != self._attempt:
            return
        if not (window.number - 1) * self._seconds < now < self._closing_time(window.number):
            return
        gathered = self._gathering.setdefault(window.number, JobWindow())
        if window.memory_use:
            gathered.memory_uses[member.host] = window.memory_use
        for rank in window.ranks:
            self._owners[rank.rank] = member
            gathered.ranks[rank.rank] = rank
            gathered.hosts[rank.rank] = member.host
            gathered.errors[rank.rank] = window.error

    def _closing_time(self, number: int) -> float:
        return (number + 1 + _LATEST_ARRIVAL) * self._seconds

    def tick(self, now: float) -> None:
        for number in sorted(self._gathering):
            if now >= self._closing_time(number):
                self._close(self._gathering.pop(number), now)

    def end(self) -> None:
        """Stops reporting, when the workers are stopped or some have finished."""
        self._is_over = True

    def _close(self, window: JobWindow, now: float) -> None:
        self._tell(self._rules.take(window))
        if self._is_profiling or not window.has_moved or not (order := self._rules.due()):
            return
        self._is_profiling = True
        owners = list({self._owners[rank] for rank in order.ranks})
        members = self._members if any(one.asks_every_node for one in order.suspicions) else owners
        seconds, ranks = order.windows * self._usual_seconds, tuple(sorted(order.ranks))
        self._profiling.open(members, seconds, ranks, now, lambda found: self._judge(order, found))

    def _judge(self, order: ProfileOrder, found: Profiles) -> None:
        self._is_profiling = False
        if not self._is_over:
            self._tell(self._rules.judge(order, found, self._training()))

    def _tell(self, news: Sequence[Finding | Over]) -> None:
        for one in news:
            if isinstance(one, Over):
                notice = Notice(text=one.text, ends=one.finding.code, ends_rank=one.finding.rank)
            else:
                notice = Notice(one)
            self._outbox.tell(self._members, notice)
