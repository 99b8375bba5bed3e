"""Who is in the job: admits nodes, notices their loss, and tells each what it has missed. The lead owns it."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from ptlaunch.model import exits, phrases
from ptlaunch.model.finding import Finding, Outcome
from ptlaunch.model.plan import PortState, Topology
from ptlaunch.model.settings import Settings
from ptlaunch.rollcall import join_timeout
from ptlaunch.rollcall import messages as m
from ptlaunch.rollcall.lead import roster
from ptlaunch.rollcall.lead.attempt import Attempt
from ptlaunch.rollcall.lead.health_news import HealthNews
from ptlaunch.rollcall.lead.outbox import LOCAL, CheckPort, Close, Outbox, Send
from ptlaunch.rollcall.lead.roster import MemberRecord

_CHALLENGE = 1.5
"""How long the holder of a rank has to show that it is alive, when another node claims it."""
_BETWEEN_PORT_CHECKS = 0.5
_MOST_UNLIKE_TIMEOUTS = 4


class Membership:
    def __init__(self, own: m.Join, topology: Topology, settings: Settings, outbox: Outbox, now: float) -> None:
        self._topology = topology
        self._settings = settings
        self._outbox = outbox
        self.attempt: Attempt | None = None
        self.verdict: Outcome | None = None
        self.job_history = replace(own.job_history, lead=own.instance)
        self.warnings: deque[Finding] = deque(maxlen=16)
        """The latest warnings, for `status`."""
        self._told: set[int] = set()
        """The hash of every warning so far."""
        self.refusals: deque[Finding] = deque(maxlen=3)
        self._tell_latecomers_until = 0.0
        self._timeouts_seen: set[m.Timeouts | None] = set()
        self.dialable = not settings.no_network_check
        """The members' second ports are reachable, so a member whose port refuses a connection has gone."""
        self._past: m.JobHistory | None = own.job_history if own.job_history.attempts else None
        self._past_pending = self._has_led = False
        self._members: dict[str, MemberRecord] = {}
        self._links: dict[int, MemberRecord] = {}
        self._ranks: dict[int, MemberRecord] = {}
        self._contenders: dict[int, MemberRecord] = {}
        self._informed: set[int | str] = set()
        self._news = HealthNews()
        self._dismissed: dict[str, Outcome] = {}
        self.own = MemberRecord(own, LOCAL, now)
        self._admit(self.own, now)

    @property
    def present(self) -> list[MemberRecord]:
        return list(self._members.values())

    @property
    def contested(self) -> bool:
        return bool(self._contenders)

    @property
    def yet_to_hear(self) -> list[MemberRecord]:
        """After the verdict: the members that have neither confirmed it nor been lost."""
        return [member for member in self._members.values() if member is not self.own]

    def expects_latecomers(self, now: float) -> bool:
        """True while the lead stays up to tell nodes that have not come yet that a node's checks ended the job."""
        return now < self._tell_latecomers_until and len(self._informed) < self._topology.nnodes_max

    def is_training(self, member: MemberRecord) -> bool:
        return self.attempt is not None and member in self.attempt.starts

    # Events

    def joined(self, link: int, join: m.Join, lead_addr: str, seen_addr: str, now: float) -> None:
        newcomer, known = MemberRecord(join, link, now, lead_addr, seen_addr), self._members.get(join.instance)
        gave_up = self.attempt and join.gave_up == self.attempt.number
        if known and known is not self.own and gave_up and self.is_training(known):
            self._drop(known, "it lost contact with the lead, and stopped its workers")
        if link in self._links or link in self._contenders or known is self.own:
            self._hang_up(link)
        elif known := self._members.get(join.instance):
            if known.link is not None:
                self._hang_up(known.link, forget=False)
            self._recall(join.job_history)
            known.link = link
            self._attach(known, join.report, now)
        elif join.instance in self._dismissed:
            self._refuse(newcomer, self._dismissed[join.instance])
        elif finding := roster.objection(join, self.own.join):
            self._refuse(newcomer, Outcome(exits.CONFIG, finding))
        elif finding := roster.one_too_many(join, self.own.join, len(self._members) + len(self._contenders)):
            self._refuse(newcomer, self._for_a_newcomer(Outcome(exits.CONFIG, finding), exits.NOT_FORMED))
        elif join.node_rank in self._ranks and not self.verdict:
            self._contenders[link] = newcomer
            self._outbox.tell([self._ranks[join.node_rank or 0]], replace(self._beat(), urgent=True))
        else:
            self._admit(newcomer, now)

    def heard(self, link: int, message: m.FromMember, now: float) -> MemberRecord | None:
        """Notes that a connection is alive, and answers a heartbeat. Returns the member on that connection."""
        member = self._links.get(link)
        if isinstance(message, m.Report) and (member or link in self._contenders):
            self._outbox.append(Send((link,), self._beat()))
        if member:
            member.heard = now
        return member

    def _beat(self) -> m.Beat:
        is_stalled = self.attempt is not None and self.attempt.watch.stuck is not None
        own = self.own.report
        training = own.training if self.attempt and own.attempt == self.attempt.number else None
        return m.Beat(memory_use=own.memory_use, is_stalled=is_stalled, training=training)

    def take_report(self, member: MemberRecord, report: m.Report, now: float) -> None:
        if report.state != member.report.state:
            member.told = None  # it does not listen to what the job waits for until its workers are gone
        for finding in self._news.warnings(member.report, report):
            self.warn(finding)
        if member is self.own and self._news.is_urgent(report.memory_use):
            self._outbox.tell(self._members.values(), replace(self._beat(), memory_use=report.memory_use))
        has_first_saved = _has_saved(report) and not _has_saved(member.report)
        member.report = report
        if member is self.own and has_first_saved:
            self._outbox.tell(self._members.values(), self._beat())
        if self.attempt:
            self.attempt.heard(member, now)
        if report.unkillable:
            self.warn(report.unkillable)
        if report.exiting and member is not self.own and not self.is_training(member):
            self._drop(member, "its launcher has exited")

    def closed(self, link: int, forget: bool = True) -> None:
        self._contenders.pop(link, None)
        if member := self._links.pop(link, None):
            member.link = None
            may_return = self.is_training(member) or self.verdict is not None
            if forget and not may_return:
                self._drop(member, "its connection closed")

    def port_checked(self, instance: str, result: PortState, now: float) -> None:
        """Takes the result of a port check.

        A refusal proves the launcher gone; silence does only if workers fail too.
        """
        member = self._members.get(instance)
        if not member:
            return
        is_missed = self.attempt is not None and self.attempt.troubled
        if result == "open":
            member.port_open_at = now
        elif member.link is None and (result == "refused" or is_missed):
            self._drop(member, "its connection closed, and its launcher no longer answers")

    def tick(self, now: float) -> None:
        self._check_pulses(now)
        if not self.verdict:
            self._settle_contests(now)

    # The lead's decisions

    def begin(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self._has_led = True
        self._news.attempt_began()
        for member in self._members.values():
            start = attempt.starts.get(member)
            member.assignment = start.assignment.node_rank if start else None
            member.told = None
            if start:
                self._outbox.tell([member], start)

    def end(self, ended: m.Ended) -> None:
        self.attempt = None
        self.job_history = self.job_history.after(ended.record, ended.restarts)
        others = [member for member in self._members.values() if member is not self.own]
        self._outbox.tell([self.own], ended)
        self._outbox.tell(others, replace(ended, record=m.brief(ended.record)))
        for member in others:
            if member.report.exiting or (member.link is None and ended.goes_on):
                self._drop(member, "its connection closed")
        self._absorb_past()

    def decide(self, outcome: Outcome) -> None:
        self.verdict = outcome
        self._inform([*self._members.values(), *self._contenders.values()], outcome)

    def found_faulty(self, member: MemberRecord, fault: Outcome) -> None:
        """Turns away a faulty node that is in no attempt, or ends the job if it cannot do without it."""
        if not self._can_do_without(member):
            self.decide(fault)
            return
        self.dismiss(member, fault)
        if fault.cause:
            self.warn(fault.cause.adding(f"{member.host} is not used"))

    def dismiss(self, member: MemberRecord, fault: Outcome) -> None:
        """Tells this one member to exit. If it is the lead's own node, the others wait for the next lead."""
        member.is_faulty = True
        self._dismissed[member.join.instance] = fault
        self._outbox.tell([member], m.Verdict(fault))
        if fault.cause:
            self.refusals.append(fault.cause)
        if member is not self.own and not member.lost:
            self._drop(member, "it is faulty")

    def _can_do_without(self, faulty: MemberRecord) -> bool:
        """A job of fixed size waits for a replacement only if it was told to outlive a failure."""
        if self._topology.nnodes_max == 1:
            return False
        others = sum(member is not faulty for member in self._members.values())
        has_a_spare = faulty is not self.own and others >= self._topology.nnodes_max
        has_begun = bool(self.attempt or self.job_history.attempts)
        return self._topology.resizable or has_a_spare or has_begun or self._settings.max_restarts > 0

    def warn(self, finding: Finding) -> None:
        if hash(finding.as_warning()) not in self._told:
            self._told.add(hash(finding.as_warning()))
            self.warnings.append(finding.as_warning())
            self._outbox.tell(self._members.values(), m.Notice(finding.as_warning()))

    def keep_waiting(self, members: Sequence[MemberRecord], picture: m.Waiting) -> None:
        self._outbox.tell([member for member in members if member.told != picture], picture)
        for member in members:
            member.told = picture

    # Arrivals

    def _admit(self, member: MemberRecord, now: float) -> None:
        join = member.join
        may_be_replaced = join.fault is not None and join.fault.is_a_node_fault and self._can_do_without(member)
        if join.fault and (self._topology.resizable or self.attempt or may_be_replaced) and member is not self.own:
            self._refuse(member, self._for_a_newcomer(join.fault, exits.FAULTY_NODE))
            return
        self._recall(join.job_history)
        member.assignment = join.last_assignment
        self._put_on_probation(member)
        self._members[join.instance] = member
        if join.node_rank is not None:
            self._ranks[join.node_rank] = member
        self._attach(member, join.report, now)
        if join.fault and not self.verdict:
            self._tell_latecomers_until = now + join_timeout.time_to_tell(self._settings)
            self.decide(join.fault)
        self._compare_timeouts(member)
        if finding := roster.unlike_range(join, self.own.join):
            self.warn(finding)

    def _for_a_newcomer(self, refusal: Outcome, retried_code: int) -> Outcome:
        """Gives a node that an elastic job refuses an exit code of 128 or above.

        Kubeflow fails the whole job for one pod's lower code, though the job could do without that pod.
        """
        if self._topology.resizable and refusal.exit_code < exits.of_signal(0):
            return replace(refusal, exit_code=retried_code)
        return refusal

    def _compare_timeouts(self, member: MemberRecord) -> None:
        """Warns if a member's time-outs differ from the lead's, once for each set of values."""
        finding = roster.unlike_timeouts(member.join, self.own.join)
        if self.verdict or not finding:
            return
        if member.join.timeouts in self._timeouts_seen or len(self._timeouts_seen) >= _MOST_UNLIKE_TIMEOUTS:
            self._outbox.tell([member], m.Notice(finding))
        else:
            self._timeouts_seen.add(member.join.timeouts)
            self.warn(finding)

    def _recall(self, job_history: m.JobHistory) -> None:
        """Takes in a member's copy of the job's history, which is how a new lead learns of earlier attempts."""
        known = self._past.next_attempt if self._past else 0
        if (
            job_history.lead == self.job_history.lead
            or job_history.next_attempt <= known
            or (self._past and self._has_led)
        ):
            return
        if not self._has_led:
            self.job_history = replace(self.job_history, restarts=0, attempts=())
        self._past = job_history
        self._past_pending = True
        if not self.attempt:
            self._absorb_past()

    def _absorb_past(self) -> None:
        if self._past and self._past_pending:
            self.job_history = self.job_history.following(self._past)
            self._past_pending = False
            for member in self._members.values():
                self._put_on_probation(member)
                self._brief(member)

    def _put_on_probation(self, member: MemberRecord) -> None:
        if probation := roster.probation(member.host, self.job_history.attempts, self._settings.rejoin_delay):
            delay, reason = probation
            member.benched_until = member.arrived + delay
            member.bench_reason = reason
            self.warn(reason)

    def _attach(self, member: MemberRecord, report: m.Report, now: float) -> None:
        assert member.link is not None
        self._links[member.link] = member
        member.heard = now
        member.told = None
        self.take_report(member, report, now)
        self._brief(member)

    def _brief(self, member: MemberRecord) -> None:
        """Tells a member all that it may have missed."""
        attempt = self.attempt if self.is_training(member) else None
        welcome = m.Welcome(
            host=self.own.host,
            second_port=self.own.join.second_port,
            attempt=attempt.number if attempt else None,
            job_history=self.job_history.brief(),
            heartbeat=self._settings.heartbeat,
            job_is_over=self.verdict is not None,
        )
        self._outbox.tell([member], welcome)
        if attempt:
            self._outbox.tell([member], attempt.starts[member])
            if attempt.stop:
                self._outbox.tell([member], attempt.stop)
        if self.verdict:
            self._inform([member], self.verdict)

    def _inform(self, members: Sequence[MemberRecord], outcome: Outcome) -> None:
        self._outbox.tell(members, m.Verdict(outcome))
        self._informed.update(x.join.instance if x.join.node_rank is None else x.join.node_rank for x in members)

    def _settle_contests(self, now: float) -> None:
        for link, newcomer in list(self._contenders.items()):
            holder = self._ranks.get(newcomer.join.node_rank or 0)
            if holder and holder is not self.own and holder.heard <= newcomer.arrived:
                if self.is_training(holder) or now < newcomer.arrived + _CHALLENGE:
                    continue
                self._drop(holder, "it did not answer, and another node took its rank")
                holder = None
            if holder is None:
                # An attempt that has lost the rank ends first, so that its verdict is about that.
                if not self.attempt:
                    del self._contenders[link]
                    self._admit(newcomer, now)
            elif holder.report.signal is not None or roster.is_successor(newcomer, holder, self.own):
                self.keep_waiting([newcomer], m.Waiting(roster.duplicate(holder, newcomer)))
            else:
                self._refuse(newcomer, Outcome(exits.CONFIG, roster.duplicate(holder, newcomer)))

    # Departures

    def _check_pulses(self, now: float) -> None:
        timeout = self._settings.node_timeout
        quiet = [x for x in self._members.values() if x.link is None or now - x.heard > timeout / 2]
        for member in quiet:
            if member is self.own:
                continue
            if self._is_lost(member, now):
                self._drop(member, f"nothing was heard from it for {phrases.seconds(timeout)} (--node-timeout)")
            elif member.link is None:
                self._check_port(member, now, _BETWEEN_PORT_CHECKS)
            elif self._holds_up_the_end(member):
                self._check_port(member, now, timeout / 4)

    def _is_lost(self, member: MemberRecord, now: float) -> bool:
        settings, silence = self._settings, now - member.heard
        if not (self.attempt and self.is_training(member)):
            return settings.is_lost(silence, silence)
        is_only_paused = now - member.port_open_at <= settings.node_timeout and silence < settings.join_timeout
        if is_only_paused and self._holds_up_the_end(member):
            return False
        return settings.is_lost(silence, now - self.attempt.progress_at)

    def _holds_up_the_end(self, member: MemberRecord) -> bool:
        """True if other nodes have finished and wait for this one. No collective can then show that it is alive."""
        return self.attempt is not None and self.is_training(member) and self.attempt.is_finishing

    def _check_port(self, member: MemberRecord, now: float, pause: float) -> None:
        if self.dialable and now - member.port_checked_at >= pause:
            member.port_checked_at = now
            self._outbox.append(
                CheckPort(member.join.instance, member.address(member.lead_addr), member.join.second_port)
            )

    def _hang_up(self, link: int, forget: bool = True) -> None:
        self._outbox.append(Close(link))
        self.closed(link, forget)

    def _drop(self, member: MemberRecord, why: str) -> None:
        member.lost = why
        if self.attempt and self.is_training(member):  # a launcher that was only paused reads this when it wakes
            self._outbox.tell([member], m.Stop(self.attempt.number, 0, why, member.loss()))
        del self._members[member.join.instance]
        if member.join.node_rank is not None and self._ranks.get(member.join.node_rank) is member:
            del self._ranks[member.join.node_rank]
        if member.link is not None:
            self._hang_up(member.link, forget=False)

    def _refuse(self, member: MemberRecord, outcome: Outcome) -> None:
        self._outbox.tell([member], m.Verdict(outcome))
        if member.link is not None:
            self._hang_up(member.link)
        if outcome.cause:
            if outcome.cause not in self.refusals:
                self.refusals.append(outcome.cause)
            needs_one = outcome.is_a_node_fault and not (self._topology.resizable or self.attempt)
            next_step = "waits for its replacement" if needs_one else "goes on without it"
            self.warn(outcome.cause.adding(f"{member.host} was refused; the job {next_step}"))


def _has_saved(report: m.Report) -> bool:
    return report.training is not None and report.training.save is not None
