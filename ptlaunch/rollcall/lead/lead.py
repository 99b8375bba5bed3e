"""The lead's state machine: when an attempt starts, with whom, and what follows it.

Events and the time come in through its methods and those of `membership`; what to do goes out in `outbox`.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from ptlaunch.diagnosis.training import repeats
from ptlaunch.model import phrases
from ptlaunch.model.finding import Finding, Outcome, terminated
from ptlaunch.model.job import AttemptRecord, Ending
from ptlaunch.model.plan import DNS_HOLD_OFF, Topology
from ptlaunch.model.ranks import RankView
from ptlaunch.model.settings import Settings
from ptlaunch.rollcall import join_timeout, restarts
from ptlaunch.rollcall import messages as m
from ptlaunch.rollcall.lead import commands, forming, health_checks, overview, roster, surveys
from ptlaunch.rollcall.lead.attempt import Attempt
from ptlaunch.rollcall.lead.membership import Membership
from ptlaunch.rollcall.lead.network_check import NetworkCheck
from ptlaunch.rollcall.lead.outbox import Judge, Outbox
from ptlaunch.rollcall.lead.pace_watch import PaceWatch
from ptlaunch.rollcall.lead.profiling import Profiling
from ptlaunch.rollcall.lead.roster import MemberRecord
from ptlaunch.rollcall.lead.shared_view import Askers, SharedView, Snapshot
from ptlaunch.rollcall.lead.spares import Spares
from ptlaunch.rollcall.restarts import NextStep

_BENCH = 10.0
_BETWEEN_PICTURES = 0.5
_PAUSE_FOR_EACH_TOLD = 0.0005
_LEAST_PATIENCE = 30.0
"""However short --join-timeout is, a job with nothing wrong gets this long for its checks."""


class Lead:
    def __init__(
        self,
        own: m.Join,
        topology: Topology,
        settings: Settings,
        judge: Judge,
        pick_port: Callable[[], int | Finding],
        now: float,
        wall_clock: Callable[[], float] = time.time,
    ) -> None:
        self._wall_clock = wall_clock
        self._topology = topology
        self._settings = settings
        self._judge = judge
        self._pick_port = pick_port
        self.outbox = Outbox()
        self.membership = Membership(own, topology, settings, self.outbox, now)
        self._now = self._forming_since = self._not_before = self._next_picture = now
        self._network = NetworkCheck()
        self._health_checks = health_checks.HealthChecks(self.outbox, own.instance)
        self._surveys = surveys.Surveys(self.outbox)
        self._view = SharedView(self._survey, self._show, lambda: self._now)
        self._profiling = Profiling(self.outbox)
        self._pace: PaceWatch | None = None
        self._spares = Spares()
        self._reason: Finding | None = None

    # Events

    def received(self, link: int, message: m.FromMember, now: float) -> bool:
        """True if the state changed, so that `tick` should follow soon."""
        self._now = now
        if not (member := self.membership.heard(link, message, now)):
            return False
        if isinstance(message, m.Report):
            changed = message.differs_from(member.report)
            self.membership.take_report(member, message, now)
            return changed or message.exiting or self.membership.contested
        if isinstance(message, m.Paced | m.AskTime):
            if self._pace:
                self._pace.heard(member, message, now)
            return False
        if isinstance(message, m.PathChecked):
            self._take_check(member, message)
        elif isinstance(message, m.HealthChecked):
            self._health_checks.record(member, message, now)
        elif isinstance(message, m.Answer):
            self._surveys.record(member, message)
        elif isinstance(message, m.Ask):
            self._view.ask(member, message)
        elif isinstance(message, m.Profiled):
            self._profiling.record(member, message)
        elif isinstance(message, m.AskProfile):
            self._profiling.open_for(member, message, self._surveyed(), now)
        return True

    def tick(self, now: float) -> None:
        job, self._now = self.membership, now
        self._surveys.tick(now)
        self._watch_pace()
        job.tick(now)
        if job.verdict:
            return
        if attempt := job.attempt:
            attempt.tick(now)
            ending = attempt.ending(now)
            with self.outbox.side_work():
                for warning in attempt.steps.warnings(job.job_history.attempts, now, is_over=ending is not None):
                    job.warn(warning)
            if ending:
                if self._awaits_health_checks(attempt, ending[0]):
                    return
                self._leave_attempt_behind()
                self._conclude(attempt, *ending)
            elif self._topology.node_rank is None and len(job.present) > len(attempt.members):
                self._consider_newcomers(attempt)
        if job.attempt or job.verdict:
            return
        if departure := self._departure_between_attempts():
            job.decide(departure)
        elif job.own.report.signal is None and not job.own.is_faulty:
            self._form()

    def _watch_pace(self) -> None:
        attempt = self.membership.attempt
        if self._pace and not (attempt and attempt.undisturbed):
            self._pace.end()
            self._pace = None
        self._profiling.tick(self._now)
        if self._pace:
            with self.outbox.side_work():
                self._pace.tick(self._now)

    def _departure_between_attempts(self) -> Outcome | None:
        """The job's outcome if a node of a fixed-size job got a signal to stop between two attempts."""
        if self._topology.resizable or not self.membership.job_history.attempts:
            return None
        for member in self.membership.present:
            number = member.report.signal
            if number is not None and member.node_rank is not None and not self._settings.is_an_eviction(number):
                departure = terminated(number, member.host, member.node_rank)
                return departure.with_unsaved(member.report.unsaved)
        return None

    # Forming

    def _line_up(self) -> list[MemberRecord]:
        return forming.line_up(self.membership.present, self.membership.own, self._now)

    def _form(self) -> None:
        job, now = self.membership, self._now
        self._reason = None
        chosen = self._line_up()[: self._topology.nnodes_max]
        if self._turn_away_the_faulty(chosen):
            return
        hindrance = self._too_few(chosen)
        if hindrance:
            self._health_checks.end_round()
        elif now < self._not_before or self._may_yet_grow(chosen):
            return
        else:
            hindrance = self._not_ready(chosen)
        if not hindrance:
            port = self._pick_port()
            if isinstance(port, int):
                self._start(chosen, port)
                return
            hindrance = m.Waiting(port, certain=True)
        self._reason = hindrance.reason
        waited = now - self._forming_since
        is_overdue = waited >= self._settings.join_timeout and not hindrance.awaits_health_checks
        if is_overdue and (self._reason or waited > _LEAST_PATIENCE):
            job.decide(join_timeout.timed_out(self._reason, self._settings.join_timeout, job.job_history.attempts))
        elif now >= self._next_picture:
            self._next_picture = now + max(_BETWEEN_PICTURES, len(chosen) * _PAUSE_FOR_EACH_TOLD)
            job.keep_waiting(job.present, hindrance)

    def _too_few(self, chosen: Sequence[MemberRecord]) -> m.Waiting | None:
        job = self.membership
        if self._now < job.own.benched_until:
            return m.Waiting(job.own.bench_reason)
        if job.own in chosen and len(chosen) >= self._topology.nnodes_min:
            return None
        for member in job.present:
            if member.report.unkillable:
                return m.Waiting(member.report.unkillable)
        evidence = [f"refused earlier: {refusal.message}" for refusal in job.refusals]
        return m.Waiting(roster.missing(chosen, self._topology, evidence), certain=bool(job.job_history.attempts))

    def _may_yet_grow(self, chosen: Sequence[MemberRecord]) -> bool:
        return _are_idle(chosen) and len(chosen) < self._topology.nnodes_max and not self._settled(chosen)

    def _not_ready(self, chosen: Sequence[MemberRecord]) -> m.Waiting | None:
        if not _are_idle(chosen):
            return m.Waiting(text="waiting for the workers of the last attempt to end")
        awaited = self._health_checks.awaited(chosen, self._now)
        if not self._paths_pass(chosen) and (self._network.fault or not awaited):
            fault = self._network.fault
            return m.Waiting(fault, "testing the network between the nodes", certain=fault is not None)
        if awaited:
            labels = phrases.listing([member.label for member in awaited[: phrases.MOST_NAMED]], len(awaited))
            return m.Waiting(text=f"waiting for the GPUs and health checks of {labels}", awaits_health_checks=True)
        return None

    def _turn_away_the_faulty(self, members: Sequence[MemberRecord]) -> bool:
        """Turns away those of these members that are faulty. Returns whether there were any."""
        job = self.membership
        faults = health_checks.faulty_before(members, job.present, job.job_history.attempts)
        faults |= {member: fault for member in members if (fault := self._health_checks.fault_of(member))}
        for member, fault in faults.items():
            if not job.verdict:
                job.found_faulty(member, fault)
        return bool(faults)

    def _settled(self, members: Sequence[MemberRecord]) -> bool:
        # Pods that started together with the lead have not even looked for it yet.
        hold_off = DNS_HOLD_OFF if self._topology.claims.kubernetes else 0.0
        newcomers = [member for member in members if member.arrived >= self._forming_since]
        return self._now >= self.membership.own.arrived + hold_off + forming.SETTLE and forming.settled(
            newcomers, self._now
        )

    def _paths_pass(self, members: Sequence[MemberRecord], proven: frozenset[MemberRecord] = frozenset()) -> bool:
        if self._settings.no_network_check:
            return True
        self._network.require(members, roster.public_address(members), proven)
        for source, check in self._network.due(self._now):
            self.outbox.tell([source], check)
        return self._network.passed

    def _take_check(self, member: MemberRecord, result: m.PathChecked) -> None:
        if self._network.is_of_nccl(member, result):
            if finding := self._network.record_of_nccl(member, result, self._now):
                self.membership.warn(finding)
            return
        # A site that fixes the store's port has a firewall on this network, and the workers may use another.
        advisory = bool(self._settings.store_port)
        if not (failure := self._network.record(member, result, self._now, advisory)):
            return
        job, (suspect, finding) = self.membership, failure
        needed = suspect is job.own or job.is_training(suspect) or len(self._line_up()) <= self._topology.nnodes_min
        if advisory:
            job.dialable = False
            job.warn(finding)
        elif not needed:
            suspect.benched_until = self._now + _BENCH
            suspect.bench_reason = finding
            job.warn(finding)

    def _start(self, chosen: list[MemberRecord], port: int) -> None:
        job, settings = self.membership, self._settings
        number, hosts = job.job_history.next_attempt, tuple(member.host for member in chosen[: m.MOST_MEMBERS])
        assignments = forming.assignments(chosen, number, port, job.job_history.run_id, settings.max_restarts)
        started_at = self._wall_clock()
        starts = {
            member: m.Start(assignment, hosts, job.dialable, started_at) for member, assignment in assignments.items()
        }
        resizable, survey = self._topology.resizable, self._survey_attempt
        self._network.clear()
        self._view.forget()
        for unlike in self._health_checks.unlike_ports(chosen):
            job.warn(unlike)
        self._health_checks.forget()
        attempt = Attempt(
            number, starts, settings, resizable, self._judge, self.outbox, survey, self._now, self._wall_clock
        )
        job.begin(attempt)
        if settings.pace_window:
            self._pace = PaceWatch(
                number, chosen, settings, self.outbox, self._profiling, lambda: attempt.steps.training
            )
        eviction_skew = None if resizable else roster.eviction_skew(chosen)
        for skew in filter(None, (roster.version_skew(chosen), eviction_skew, commands.skew(chosen))):
            job.warn(skew)

    def _consider_newcomers(self, attempt: Attempt) -> None:
        room = self._topology.nnodes_max - len(attempt.members)
        idle = [x for x in self._line_up() if x not in attempt.starts and x.report.state == "idle"]
        ready = [member for member in idle if not member.report.is_importing][:room]
        for member in self.membership.present:
            if member not in attempt.starts and member not in ready:
                benched = member.bench_reason if self._now < member.benched_until else None
                text = f"the job has its {len(attempt.members)} nodes; waiting as a spare"
                if room and member.report.is_importing:
                    text = "waiting for this node's imports, before it joins the running job"
                self.membership.keep_waiting([member], m.Waiting(benched, text, certain=True, spare=True))
        if not ready or self._turn_away_the_faulty(ready):
            return
        self.membership.keep_waiting(ready, m.Waiting(text="waiting to join the running job", spare=True))
        if (
            attempt.undisturbed
            and (len(ready) == room or forming.settled(idle, self._now, awaits_imports=True))
            and not self._health_checks.awaited(ready, self._now)
            and self._paths_pass([*attempt.members, *ready], frozenset(attempt.members))
        ):
            attempt.make_room(f"{phrases.listing([member.host for member in ready])} joined")

    # Ending

    def _awaits_health_checks(self, attempt: Attempt, record: AttemptRecord) -> bool:
        """True while a failed attempt waits for health checks. They are skipped if a node was told to stop."""
        if record.ended != "failed" or attempt.has_leavers:
            return False
        return bool(self._health_checks.awaited(attempt.members, self._now, after_a_failure=True))

    def _leave_attempt_behind(self) -> None:
        self._forming_since = self._now
        self._network.clear()
        self._view.forget()
        self._health_checks.end_round()

    def _conclude(self, attempt: Attempt, record: AttemptRecord, outcome: Outcome) -> None:
        if record.ended == "succeeded" and (apart := roster.not_distributed(attempt.members)):
            self.membership.warn(apart)
        faulty = self._health_checks.faulty_in(attempt)
        if record.ended == "failed":
            outcome = attempt.dated(self._health_checks.revise(outcome, attempt)).with_unsaved(attempt.cut_short)
            ended: Ending = "node-lost" if faulty and self._topology.resizable else "failed"
            record = replace(record, ended=ended, cause=outcome.cause, faulty_gpus=self._health_checks.gpus_of(faulty))
        next_step, outcome = self._next_step(attempt, record, outcome, bool(faulty))
        record = replace(record, cost_a_restart=next_step is NextStep.RESTART)
        words = "" if next_step is NextStep.END else self._prepare(attempt, record)
        if faulty and words:
            words = f"{phrases.listing([member.label for member in faulty])} will not be used again; {words}"
        if record.ended == "node-joined" and attempt.unsaved:  # it has no cause to carry them
            self.membership.warn(attempt.unsaved[0].adding("it failed in the time that it was given to save"))
        used = self.membership.job_history.restarts + record.cost_a_restart
        self.membership.end(m.Ended(record, used, goes_on=next_step is not NextStep.END, next_step=words))
        if next_step is NextStep.END:
            self.membership.decide(outcome)
            return
        for member, fault in faulty.items():
            is_the_verdict = outcome.cause is not None and outcome.cause.node_rank == member.assignment
            self.membership.dismiss(member, outcome if is_the_verdict and outcome.is_a_node_fault else fault)

    def _next_step(
        self, attempt: Attempt, record: AttemptRecord, outcome: Outcome, has_a_fault: bool
    ) -> tuple[NextStep, Outcome]:
        """With the job's outcome, if it ends here."""
        settings, history = self._settings, self.membership.job_history
        next_step = restarts.decide(
            record.ended,
            outcome,
            resizable=self._topology.resizable,
            restarts_left=settings.max_restarts - restarts.counted(history, record, settings),
            has_leavers=attempt.has_leavers,
        )
        if has_a_fault and self._topology.nnodes_max == 1:  # there is no other node to wait for
            next_step = NextStep.END
        attempts, limit = (*history.attempts, record), settings.max_repeats
        if next_step is NextStep.RESTART and limit and not has_a_fault and repeats.without_progress(attempts) >= limit:
            why = f"--max-repeats ({limit}) ended the job, though restarts were left"
            return NextStep.END, outcome.adding(*repeats.describe(attempts), why)
        return next_step, outcome.adding(*repeats.describe(attempts)) if next_step is NextStep.END else outcome

    def _prepare(self, attempt: Attempt, record: AttemptRecord) -> str:
        """Settles when the next attempt starts, and whether a spare comes in. Returns that in words."""
        history, words = self.membership.job_history, "forming the job again; this costs no restart"
        if record.cost_a_restart:
            words = f"restart {restarts.counted(history, record, self._settings) + 1} of {self._settings.max_restarts}"
            if delay := forming.back_off((*history.attempts, record)):
                self._not_before = self._now + delay
                words += f" in {phrases.seconds(delay)}"
        spares = [member for member in self._line_up() if member not in attempt.starts]
        has_all_it_may = sum(not member.lost for member in attempt.members) == self._topology.nnodes_max
        swap = self._spares.swap(record, attempt.members, spares if has_all_it_may else (), self._now)
        return f"{swap}; {words}" if swap else words

    # Status

    def _surveyed(self) -> list[MemberRecord]:
        return self.membership.attempt.members if self.membership.attempt else self.membership.present

    def _survey(self, detail: m.Detail, done: surveys.Done, in_stall: bool = False) -> None:
        members = self._surveyed()
        self.outbox.tell(members, m.Survey(self._surveys.open(members, self._now, done), detail, in_stall))

    def _survey_attempt(self, stacks: bool, done: surveys.Done) -> None:
        def judge(views: list[RankView], silent: set[MemberRecord]) -> None:
            # A command that has started no ranks bears its node's number, which is also some rank's.
            done([view for view in views if not view.stands_for_its_node] or views, silent)

        self._survey("stacks" if stacks else "phase", judge, in_stall=True)

    def _show(self, askers: Askers, snapshot: Snapshot) -> None:
        job = self.membership
        if job.attempt:
            view = overview.running(job.attempt, job.present, snapshot.silent)
        else:
            number = job.job_history.next_attempt
            view = overview.forming(number, job.present, snapshot.silent, self._topology, self._reason)
        slow = self._pace.findings if self._pace else ()
        view = overview.with_ranks(replace(view, findings=(*job.warnings, *slow, *view.findings)), snapshot.ranks)
        view = overview.with_past(view, job.job_history, self._settings)
        for member, ids in askers.items():
            for ask_id in ids:
                self.outbox.tell([member], m.View(ask_id, view))


def _are_idle(members: Sequence[MemberRecord]) -> bool:
    return all(member.report.state == "idle" for member in members)
