"""The lead's state machine. Events and the time come in through its methods; what to do goes out in `outbox`."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from ptlaunch.model import exits, phrases
from ptlaunch.model.finding import Finding, Outcome, node_lost
from ptlaunch.model.plan import Topology
from ptlaunch.model.ranks import AttemptRecord, RankView
from ptlaunch.model.settings import Settings
from ptlaunch.rollcall import forming, overview, roster, surveys
from ptlaunch.rollcall import messages as m
from ptlaunch.rollcall.attempt import Attempt
from ptlaunch.rollcall.outbox import LOCAL, Close, Dial, Judge, Outbox, Send
from ptlaunch.rollcall.paths import Paths
from ptlaunch.rollcall.roster import Member

CHALLENGE = 1.5
"""How long the holder of a rank has to show that it is alive, when another node claims it."""
_BENCH = 10.0
_BETWEEN_PICTURES = 0.5
_BETWEEN_DIALS = 0.5


class Lead:
    def __init__(
        self,
        own: m.Join,
        topology: Topology,
        settings: Settings,
        judge: Judge,
        pick_port: Callable[[], int | Finding],
        now: float,
    ) -> None:
        self._topology, self._settings, self._judge, self._pick_port = topology, settings, judge, pick_port
        self.outbox = Outbox()
        self.verdict: Outcome | None = None
        self.attempt: Attempt | None = None
        self.memory = replace(own.memory, lead=own.instance)
        self._past: m.Memory | None = own.memory if own.memory.history else None
        self._past_pending = False
        self._now = self._forming_since = self._not_before = self._next_picture = now
        self._self = Member(own, LOCAL, now)
        self._members: dict[str, Member] = {}
        self._links: dict[int, Member] = {}
        self._ranks: dict[int, Member] = {}
        self._contenders: dict[int, Member] = {}
        self._paths, self._surveys = Paths(), surveys.Surveys()
        self._paths_open = not settings.no_network_check
        self._has_led = self.faulted = False
        self._reason: Finding | None = None
        self._warnings: deque[Finding] = deque(maxlen=16)
        self._informed: set[int | str] = set()
        self._admit(self._self)

    @property
    def everyone_told(self) -> bool:
        return len(self._informed) >= self._topology.nnodes_max

    # Events

    def joined(self, link: int, join: m.Join, lead_addr: str, seen_addr: str, now: float) -> None:
        self._now = now
        newcomer, known = Member(join, link, now, lead_addr, seen_addr), self._members.get(join.instance)
        if (
            known
            and self.attempt
            and self._is_training(known)
            and join.gave_up == self.attempt.number
            and known is not self._self
        ):
            self._drop(known, "it lost contact with the lead, and stopped its workers")
        if link in self._links or link in self._contenders or join.instance == self._self.join.instance:
            self._hang_up(link)
        elif known := self._members.get(join.instance):
            if known.link is not None:
                self._hang_up(known.link, forget=False)
            self._recall(join.memory)
            known.link = link
            self._attach(known, join.report)
        elif finding := roster.objection(join, self._self.join, len(self._members) + len(self._contenders)):
            self._refuse(newcomer, Outcome(exits.CONFIG, finding))
        elif join.node_rank in self._ranks and not self.verdict:
            self._contenders[link] = newcomer
            self.outbox.tell([self._ranks[join.node_rank or 0]], m.Beat(urgent=True))
        else:
            self._admit(newcomer)

    def received(self, link: int, message: m.FromMember, now: float) -> bool:
        """True if the state changed, so that `tick` should follow soon."""
        self._now = now
        member = self._links.get(link)
        if member is None:
            if link in self._contenders and isinstance(message, m.Report):
                self.outbox.append(Send((link,), m.Beat()))
            return False
        member.heard = now
        if isinstance(message, m.Report):
            before = member.report
            self._take_report(member, message)
            self.outbox.tell([member], m.Beat())
            same = (before.state, before.failures, before.signal) == (message.state, message.failures, message.signal)
            return not same or bool(self._contenders)
        if isinstance(message, m.Checked):
            self._take_check(member, message)
        elif isinstance(message, m.Answer):
            self._surveys.record(member, message)
        elif isinstance(message, m.Ask) and len(self._surveys) < surveys.MOST_OPEN:
            self._survey("stacks" if message.stacks else "usage", lambda *seen: self._show(member, message.id, *seen))
        return True

    def closed(self, link: int, now: float) -> None:
        self._now = now
        self._detach(link)

    def gone(self, instance: str, certain: bool = True) -> None:
        """A launcher does not answer. If that is not `certain` to be for good, the workers must miss it too."""
        member = self._members.get(instance)
        if member and member.link is None and (certain or (self.attempt and self.attempt.troubled)):
            self._drop(member, "its connection closed, and its launcher no longer answers")

    def turned_away(self, finding: Finding) -> None:
        """A connection failed the handshake in a way that the job's owner should know of."""
        self._warn(finding)

    def paused(self, now: float) -> None:
        """This process did not run for a while, so the silence of the others means nothing."""
        for member in self._members.values():
            member.heard = now

    def tick(self, now: float) -> None:
        self._now = now
        self._surveys.tick(now)
        if self.verdict:
            return
        self._check_pulses()
        self._settle_contests()
        if self.attempt:
            self.attempt.tick(now)
            if ending := self.attempt.ending(now):
                self._conclude(self.attempt, *ending)
            elif self._topology.node_rank is None and len(self._members) > len(self.attempt.members):
                self._consider_newcomers(self.attempt)
        if not (self.attempt or self.verdict) and self._self.report.signal is None:
            self._form()

    # Membership

    def _admit(self, member: Member) -> None:
        join = member.join
        if join.fault and (self._topology.resizable or self.attempt) and member is not self._self:
            self._refuse(member, join.fault)
            return
        self._recall(join.memory)
        member.seat = join.last_seat
        self._put_on_probation(member)
        self._members[join.instance] = member
        if join.node_rank is not None:
            self._ranks[join.node_rank] = member
        self._attach(member, join.report)
        if join.fault and not self.verdict:
            self.faulted = True
            self._decide(join.fault)

    def _recall(self, memory: m.Memory) -> None:
        """A lead that replaces another learns the job's past from the members, who may come after it has begun."""
        known = self._past.next_attempt if self._past else 0
        if memory.lead == self.memory.lead or memory.next_attempt <= known or (self._past and self._has_led):
            return
        if not self._has_led:
            self.memory = replace(self.memory, restarts=0, history=())
        self._past, self._past_pending = memory, True
        if not self.attempt:
            self._absorb_past()

    def _absorb_past(self) -> None:
        if self._past and self._past_pending:
            self.memory, self._past_pending = self.memory.following(self._past), False
            for member in self._members.values():
                self._put_on_probation(member)
                self._brief(member)

    def _put_on_probation(self, member: Member) -> None:
        if delay := roster.probation(member.host, self.memory.history, self._settings.rejoin_delay):
            member.benched_until, member.bench_reason = member.arrived + delay[0], delay[1]
            self._warn(delay[1])

    def _attach(self, member: Member, report: m.Report) -> None:
        assert member.link is not None
        self._links[member.link] = member
        member.heard, member.told = self._now, None
        self._take_report(member, report)
        self._brief(member)

    def _brief(self, member: Member) -> None:
        """Tells a member all that it may have missed."""
        attempt = self.attempt if self._is_training(member) else None
        own = self._self.join
        number = attempt.number if attempt else None
        self.outbox.tell([member], m.Welcome(own.host, own.echo_port, number, self.memory.brief()))
        if attempt:
            self.outbox.tell([member], attempt.starts[member])
            if attempt.stop:
                self.outbox.tell([member], attempt.stop)
        if self.verdict:
            self._inform([member], self.verdict)

    def _is_training(self, member: Member) -> bool:
        return self.attempt is not None and member in self.attempt.starts

    def _take_report(self, member: Member, report: m.Report) -> None:
        if report.state != member.report.state:
            member.told = None  # it does not listen to what the job waits for until its workers are gone
        member.report = report
        if self.attempt:
            self.attempt.heard(member, self._now)

    def _detach(self, link: int, forget: bool = True) -> None:
        self._contenders.pop(link, None)
        if member := self._links.pop(link, None):
            member.link = None
            if forget and not self._is_training(member):
                self._drop(member, "its connection closed")

    def _hang_up(self, link: int, forget: bool = True) -> None:
        self.outbox.append(Close(link))
        self._detach(link, forget)

    def _drop(self, member: Member, why: str) -> None:
        member.lost = why
        if self.attempt and self._is_training(member):  # a launcher that was only paused reads this when it wakes
            self.outbox.tell([member], m.Stop(self.attempt.number, 0, why, node_lost(member.host, member.seat, why)))
        del self._members[member.join.instance]
        if member.join.node_rank is not None and self._ranks.get(member.join.node_rank) is member:
            del self._ranks[member.join.node_rank]
        if member.link is not None:
            self._hang_up(member.link, forget=False)

    def _refuse(self, member: Member, outcome: Outcome) -> None:
        self.outbox.tell([member], m.Verdict(outcome))
        if member.link is not None:
            self._hang_up(member.link)
        if outcome.cause:
            self._warn(outcome.cause.adding(f"{member.host} was refused; the job goes on without it"))

    def _warn(self, finding: Finding) -> None:
        if finding.as_warning() not in self._warnings:
            self._warnings.append(finding.as_warning())
            self.outbox.tell(self._members.values(), m.Notice(finding.as_warning()))

    def _check_pulses(self) -> None:
        now, attempt = self._now, self.attempt
        for member in [
            x for x in self._members.values() if x.link is None or now - x.heard > self._settings.node_timeout
        ]:
            since_progress = now - attempt.progress_at if attempt and self._is_training(member) else now - member.heard
            if member is self._self:
                continue
            if self._settings.is_lost(now - member.heard, since_progress):
                limit = phrases.seconds(self._settings.node_timeout)
                self._drop(member, f"nothing was heard from it for {limit} (--node-timeout)")
            elif member.link is None and self._paths_open and now >= member.dial_at:
                member.dial_at = now + _BETWEEN_DIALS
                self.outbox.append(Dial(member.join.instance, member.address(member.lead_addr), member.join.echo_port))

    def _settle_contests(self) -> None:
        for link, newcomer in list(self._contenders.items()):
            holder = self._ranks.get(newcomer.join.node_rank or 0)
            if holder and holder is not self._self and holder.heard <= newcomer.arrived:
                if self._is_training(holder) or self._now < newcomer.arrived + CHALLENGE:
                    continue
                self._drop(holder, "it did not answer, and another node took its rank")
                holder = None
            if holder is None:
                # An attempt that has lost the rank ends first, so that its verdict is about that.
                if not self.attempt:
                    del self._contenders[link]
                    self._admit(newcomer)
            elif holder.report.signal is not None or roster.is_successor(newcomer, holder, self._self):
                self._keep_waiting([newcomer], m.Waiting(roster.duplicate(holder, newcomer)))
            else:
                self._refuse(newcomer, Outcome(exits.CONFIG, roster.duplicate(holder, newcomer)))

    # Forming

    def _line_up(self) -> list[Member]:
        return forming.line_up(self._members.values(), self._self, self._now)

    def _form(self) -> None:
        topology, now = self._topology, self._now
        fit = self._line_up()
        chosen = fit[: topology.nnodes_max]
        text, certain = "", False
        self._reason = None
        if now < self._self.benched_until:
            self._reason = self._self.bench_reason
        elif len(chosen) < topology.nnodes_min:
            evidence = [f"refused earlier: {w.message}" for w in self._warnings if "was refused" in "".join(w.evidence)]
            self._reason = roster.missing(chosen, topology, evidence[-3:])
            certain = bool(self.memory.history)
        elif now < self._not_before:
            return
        elif any(member.report.state != "idle" for member in chosen):
            text = "waiting for the workers of the last attempt to end"
        elif len(chosen) < topology.nnodes_max and not self._settled(chosen):
            return
        elif not self._paths_pass(chosen):
            self._reason, text, certain = self._paths.fault, "testing the network between the nodes", True
        elif isinstance(port := self._pick_port(), Finding):
            self._reason, certain = port, True
        else:
            self._start(chosen, port)
            return
        if now >= self._forming_since + self._settings.join_timeout and (
            self._reason or now > self._forming_since + 30
        ):
            self._decide(forming.timed_out(self._reason, self._settings.join_timeout))
        elif now >= self._next_picture:
            self._next_picture = now + _BETWEEN_PICTURES
            self._keep_waiting(
                list(self._members.values()), m.Waiting(self._reason, text, certain and bool(self._reason))
            )

    def _settled(self, members: Sequence[Member]) -> bool:
        # Pods that started together with the lead have not even looked for it yet.
        hold_off = forming.DNS_HOLD_OFF * self._topology.claims.kubernetes
        newcomers = [member for member in members if member.arrived >= self._forming_since]
        return self._now >= self._self.arrived + hold_off + forming.SETTLE and forming.settled(newcomers, self._now)

    def _keep_waiting(self, members: Sequence[Member], picture: m.Waiting) -> None:
        self.outbox.tell([member for member in members if member.told != picture], picture)
        for member in members:
            member.told = picture

    def _paths_pass(self, members: Sequence[Member], proven: frozenset[Member] = frozenset()) -> bool:
        if self._settings.no_network_check:
            return True
        self._paths.require(members, roster.public_address(members), proven)
        for source, check in self._paths.due(self._now):
            self.outbox.tell([source], check)
        return self._paths.passed

    def _take_check(self, member: Member, result: m.Checked) -> None:
        # A site that fixes the store's port has a firewall on this network, and the workers may use another.
        advisory = bool(self._settings.store_port)
        if not (failure := self._paths.record(member, result, self._now, advisory)):
            return
        suspect, finding = failure
        if advisory:
            self._paths_open = False
        elif (
            suspect is not self._self
            and not self._is_training(suspect)
            and len(self._line_up()) > self._topology.nnodes_min
        ):
            suspect.benched_until, suspect.bench_reason = self._now + _BENCH, finding
        else:
            return
        self._warn(finding)

    def _start(self, chosen: list[Member], port: int) -> None:
        number, self._has_led = self.memory.next_attempt, True
        seats = forming.seats(chosen, number, port, self.memory.run_id, self._settings.max_restarts)
        for member in self._members.values():
            member.seat, member.told = seats[member].node_rank if member in seats else None, None
        if skew := roster.version_skew(chosen):
            self._warn(skew)
        hosts = tuple(member.host for member in chosen[: m.MOST_MEMBERS])
        starts = {member: m.Start(seat, hosts, self._paths_open) for member, seat in seats.items()}
        for member, start in starts.items():
            self.outbox.tell([member], start)
        self._paths.clear()
        self.attempt = Attempt(
            number,
            starts,
            self._settings,
            self._topology.resizable,
            self._judge,
            self.outbox,
            self._survey_attempt,
            self._now,
        )

    def _consider_newcomers(self, attempt: Attempt) -> None:
        room = self._topology.nnodes_max - len(attempt.members)
        ready = [x for x in self._line_up() if x not in attempt.starts and x.report.state == "idle"][:room]
        for member in self._members.values():
            if member not in attempt.starts and member not in ready:
                benched = member.bench_reason if self._now < member.benched_until else None
                text = f"the job has its {len(attempt.members)} nodes; waiting as a spare"
                self._keep_waiting([member], m.Waiting(benched, text, certain=True, spare=True))
        if not ready:
            return
        self._keep_waiting(ready, m.Waiting(text="waiting to join the running job", spare=True))
        if (
            attempt.undisturbed
            and (len(ready) == room or forming.settled(ready, self._now))
            and self._paths_pass([*attempt.members, *ready], frozenset(attempt.members))
        ):
            attempt.make_room(f"{phrases.listing([member.host for member in ready])} joined")

    # Ending

    def _conclude(self, attempt: Attempt, record: AttemptRecord, outcome: Outcome) -> None:
        budget, restarts = self._settings.max_restarts, self.memory.restarts
        sequel, curable = "", outcome.exit_code not in exits.INCURABLE and not attempt.has_leavers
        if self._topology.resizable and record.ended in ("node-lost", "node-left", "node-joined"):
            sequel = "forming the job again; this costs no restart"
        elif record.ended in ("failed", "node-lost") and restarts < budget and curable:
            restarts += 1
            delay = forming.back_off((*self.memory.history, record))
            self._not_before = self._now + delay
            sequel = f"restart {restarts} of {budget}" + (f" in {phrases.seconds(delay)}" if delay else "")
        self.memory = self.memory.after(record, restarts)
        self.attempt, self._forming_since = None, self._now
        self._paths.clear()
        self.outbox.tell([self._self], m.Ended(record, restarts, sequel))
        self.outbox.tell(
            (x for x in self._members.values() if x is not self._self), m.Ended(m.brief(record), restarts, sequel)
        )
        for member in [member for member in self._members.values() if member.link is None]:
            self._drop(member, "its connection closed")
        self._absorb_past()
        if not sequel:
            self._decide(outcome)

    def _decide(self, outcome: Outcome) -> None:
        self.verdict = outcome
        self._inform([*self._members.values(), *self._contenders.values()], outcome)

    def _inform(self, members: Sequence[Member], outcome: Outcome) -> None:
        self.outbox.tell(members, m.Verdict(outcome))
        self._informed.update(x.join.instance if x.join.node_rank is None else x.join.node_rank for x in members)

    # Status

    def _survey(self, detail: m.Detail, done: surveys.Done) -> None:
        members = self.attempt.members if self.attempt else list(self._members.values())
        self.outbox.tell(members, m.Survey(self._surveys.open(members, self._now, done), detail))

    def _survey_attempt(self, stacks: bool, done: surveys.Done) -> None:
        self._survey("stacks" if stacks else "phase", done)

    def _show(self, asker: Member, ask_id: int, ranks: list[RankView], silent: set[Member]) -> None:
        present = list(self._members.values())
        if self.attempt:
            job = overview.running(self.attempt, present, silent)
        else:
            job = overview.forming(self.memory.next_attempt, present, silent, self._topology, self._reason)
        job = replace(job, findings=(*self._warnings, *job.findings))
        self.outbox.tell([asker], m.View(ask_id, overview.with_ranks(job, ranks)))
