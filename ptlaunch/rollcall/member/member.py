"""The member's state machine: this node's part in the job, from the first call to its exit code.

Messages, signals, news of the workers and the time come in through its methods; what to do goes out in `orders`.
"""

import math
import signal
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from ptlaunch.diagnosis.hardware import memory
from ptlaunch.model import events, exits, phrases
from ptlaunch.model.events import Awaited, Wait
from ptlaunch.model.finding import Finding, Outcome, node_lost, terminated
from ptlaunch.model.hardware import MemoryUse
from ptlaunch.model.plan import Assignment, PortState, Topology
from ptlaunch.model.settings import Settings
from ptlaunch.rollcall import join_timeout, restarts
from ptlaunch.rollcall import messages as m
from ptlaunch.rollcall.member import orders as o
from ptlaunch.rollcall.member.contact import Contact, Link
from ptlaunch.rollcall.member.own_attempt import OwnAttempt
from ptlaunch.rollcall.member.states import TRANSITIONS, State, Trigger
from ptlaunch.rollcall.restarts import NextStep

VERDICT_WAIT = 2.0
"""Extra seconds to wait for the lead's verdict. Its time-outs are the same as this node's, and it should decide."""
_BETWEEN_PORT_CHECKS = 0.5
_WAITING_TO_FORM = (State.JOINING, State.SPARE)
_UNDER_THE_LEAD = (State.RUNNING, State.STOPPING, State.LEAVING)
_WITHOUT_THE_LEAD = (State.CUT_OFF, State.GIVING_UP)


class Member:
    def __init__(
        self, identity: m.Join, topology: Topology, settings: Settings, no_answer: Callable[[], Finding], now: float
    ) -> None:
        """`identity` has the constant fields of this node's `Join`. `no_answer` says why the lead cannot be reached."""
        self._identity = identity
        self._topology = topology
        self._settings = settings
        self._no_answer = no_answer
        self.orders: deque[o.Order] = deque()
        self.state = State.JOINING
        self.job_history = identity.job_history
        self.contact = Contact(settings, now)
        self.lead: m.Welcome | None = None
        self.obstacle: Finding | None = None
        """What keeps the job from forming."""
        self.job_is_stalled = False
        self._now = now
        self._entered_at = now
        self._attempt: OwnAttempt | None = None
        self._own_assignment: Assignment | None = None
        self._signal: int | None = None
        self._leave_by = math.inf
        self._awaits_health_checks = False
        self._is_importing = False
        self._warnings: tuple[Finding, ...] = ()
        self._memory_use: MemoryUse | None = None
        self._leads_memory_use: MemoryUse | None = None

    # The connection

    def connected(self, own_addr: str, now: float) -> None:
        self.contact.linked(Link.REMOTE, now)
        self.orders.append(o.TellLead(self.introduction(own_addr)))

    def became_lead(self, now: float, own_assignment: Assignment | None = None) -> None:
        """Notes that this node is the lead. `own_assignment` is its place under torchrun's own rendezvous."""
        self._own_assignment = own_assignment
        self.contact.linked(Link.LOCAL, now)

    def disconnected(self, by_peer: bool, now: float) -> None:
        self._now = now
        self.contact.linked(Link.NONE, now)
        self._move(Trigger.NO_LONGER_SPARE)
        if self.state is State.SIGNING_OFF:
            self.finish(self._own_termination())
        elif self.state in _UNDER_THE_LEAD and by_peer and self._current.start.lead_answers:
            self._check_port()

    def obstructed(self, wait: Wait) -> None:
        """Takes news of why the lead cannot be reached yet."""
        if self.state in _WAITING_TO_FORM:
            self._wait_to_form(wait)

    def port_checked(self, result: PortState, now: float) -> None:
        """Takes the result of a port check. A refusal proves the lead gone; silence does only if workers fail too."""
        self._now = now
        if self.state not in _UNDER_THE_LEAD or self.contact.link is not Link.NONE:
            return
        is_troubled = self.state is not State.RUNNING or bool(self._current.workers.report.failures)
        if result == "refused" or (result == "silent" and is_troubled):
            self._lose_lead("its connection closed, and its launcher no longer answers")
        else:
            self._current.next_port_check = now + _BETWEEN_PORT_CHECKS

    @property
    def port_while_lent(self) -> int | None:
        """The lead's second port while its master port is lent to torch's store, and otherwise None."""
        is_lent = self.state in _UNDER_THE_LEAD and self._current.assignment.store_port == self._topology.master_port
        return self.lead.second_port if is_lent and self.lead else None

    def introduction(self, own_addr: str) -> m.Join:
        attempt = self._attempt
        return replace(
            self._identity,
            addr=own_addr,
            job_history=self.job_history.brief(),
            last_assignment=attempt.assignment.node_rank if attempt else None,
            gave_up=attempt.assignment.attempt if attempt and attempt.ending_alone else None,
            report=self._report(),
        )

    # The lead's messages

    def received(self, message: m.FromLead, now: float) -> None:
        self._now = now
        self.contact.heard(now)
        if self.state is State.ENDED:
            return
        match message:
            case m.Welcome():
                self._welcomed(message)
            case m.Beat():
                self._leads_memory_use = message.memory_use
                self.job_is_stalled = message.is_stalled
                if self.state in _UNDER_THE_LEAD and message.training:
                    self._current.leads_training = message.training
                if message.urgent:
                    self.report(now)
            case m.Waiting():
                self._kept_waiting(message)
            case m.Notice():
                self._noticed(message)
            case m.Start():
                self._start(message)
            case m.Stop():
                self._stop(message)
            case m.Ended():
                self._attempt_ended(message)
            case m.Verdict():
                self._judged(message.outcome)
            case (
                m.CheckPath()
                | m.CheckHealth()
                | m.Survey()
                | m.View()
                | m.PaceNews()
                | m.TakeProfile()
                | m.ProfileView()
            ):
                self.orders.append(message)

    def _welcomed(self, welcome: m.Welcome) -> None:
        is_same_lead = welcome.job_history.lead == self.job_history.lead
        is_left_out = self.state in _UNDER_THE_LEAD and welcome.attempt != self._current.assignment.attempt
        if is_left_out and not is_same_lead:
            self._lose_lead("a new launcher answers at its address")
            return
        self.lead = welcome
        self.contact.keep_pace_with(welcome.heartbeat)
        if is_same_lead or welcome.job_history.next_attempt >= self.job_history.next_attempt:
            self.job_history = welcome.job_history.completed_by(self.job_history)
        if is_left_out and not welcome.job_is_over:
            if self.state is not State.LEAVING:
                self._emit(events.LeftBehind())
            self._move(Trigger.ATTEMPT_OVER)

    def _kept_waiting(self, waiting: m.Waiting) -> None:
        if self.state not in _WAITING_TO_FORM or not (waiting.reason or waiting.text):
            return
        self._awaits_health_checks = waiting.awaits_health_checks
        self._move(Trigger.MADE_SPARE if waiting.spare else Trigger.NO_LONGER_SPARE)
        if waiting.reason:
            self._wait_to_form(Wait.because_of(waiting.reason, waiting.certain))
        else:
            self._wait_to_form(Wait(Awaited.FORMING, waiting.text, certain=waiting.certain))

    def _noticed(self, notice: m.Notice) -> None:
        if notice.ends:
            self._emit(events.TroubleEnded(notice.ends, notice.text, notice.ends_rank))
        elif not notice.finding:
            self._emit(events.LeadRemarked(notice.text))
        elif notice.finding not in (self._report().unkillable, *self._warnings):  # this node has said those itself
            self._emit(events.Found(notice.finding))

    def _start(self, start: m.Start) -> None:
        if not self._move(Trigger.START):
            return
        assignment = self._own_assignment or start.assignment.with_own_task(self._topology.task)
        workers = o.WorkersStatus(m.Report(assignment.attempt, "running"))
        self._attempt = OwnAttempt(replace(start, assignment=assignment), self._now, workers)
        self.obstacle = None
        self.job_is_stalled = False
        self._awaits_health_checks = False
        if self.lead and self.lead.job_history.lead != self.job_history.lead:
            self.job_history = self.lead.job_history
        is_as_planned = assignment.nnodes == 1 and assignment.attempt == 0 and not self._topology.resizable
        self._emit(events.AttemptStarted(assignment, is_routine=is_as_planned or self._own_assignment is not None))
        self.orders.append(o.Narrate(None))
        self.orders.append(o.StartWorkers(assignment))
        self.workers_changed(workers, self._now)

    def _stop(self, stop: m.Stop) -> None:
        if self.state not in (*_UNDER_THE_LEAD, *_WITHOUT_THE_LEAD) or stop.attempt != self._current.assignment.attempt:
            return
        if self._move(Trigger.STOP):
            self._emit(
                events.StopOrdered(stop.why, has_a_verdict=stop.outcome is not None and stop.outcome.cause is not None)
            )
        self._current.stop = stop
        self.orders.append(o.StopWorkers(signal.SIGTERM, stop.grace, stop.after_a_failure))

    def _attempt_ended(self, ended: m.Ended) -> None:
        record = ended.record
        earlier = tuple(known for known in self.job_history.attempts if known.attempt < record.attempt)
        self.job_history = replace(self.job_history, attempts=earlier).after(record, ended.restarts)
        if self._signal is None:
            self._emit(events.AttemptEnded(record, ended.goes_on, ended.next_step))
        if not ended.goes_on:  # the verdict follows
            if self.state in _UNDER_THE_LEAD:
                self._current.has_succeeded = record.ended == "succeeded"
        elif self.state is State.JOINING:
            self._entered_at = self._now
        else:
            self._move(Trigger.ATTEMPT_OVER)

    def _judged(self, verdict: Outcome) -> None:
        """Takes the verdict. A node that has lost its lead first waits for its workers, which that lead has not."""
        if self.state in _WITHOUT_THE_LEAD:
            self._current.verdict = verdict
            self._move(Trigger.NO_RESTART)
        else:
            self.finish(verdict)

    # Signals

    def signalled(self, number: int, now: float) -> None:
        """Takes a signal to stop.

        A second Ctrl-C exits at once; other repeats are ignored, since schedulers send them.
        """
        self._now = now
        if self._signal is not None:
            if number == signal.SIGINT:
                self.finish(self._own_termination())
            return
        grace = self._settings.shutdown_timeout
        self._signal = number
        self._leave_by = now + grace + VERDICT_WAIT
        if self.state in (State.RUNNING, State.STOPPING):
            self._emit(events.SignalReceived(number, grace))
            self.orders.append(o.StopWorkers(number, grace))
        self._move(Trigger.SIGNAL)
        self._report_if_due()

    def _sign_off(self) -> None:
        """Exits on a signal with no workers running. If the signal ends the whole job, it first tells the lead."""
        job_goes_on = self._topology.resizable or self._settings.is_an_eviction(self._signal)
        ends_the_job = bool(self.job_history.attempts) and not job_goes_on
        if ends_the_job and self.contact.link is not Link.NONE:
            self._leave_by = self._now + VERDICT_WAIT
            self.report(self._now)
        else:
            self.finish(self._own_termination())

    def _own_termination(self) -> Outcome:
        rank = self._topology.node_rank
        if self._attempt and self._report().attempt is not None:
            rank = self._attempt.assignment.node_rank
        outcome = terminated(self._signal or signal.SIGTERM, self._identity.host, rank)
        return outcome.with_unsaved(self._report().unsaved)

    # The workers

    def workers_changed(self, workers: o.WorkersStatus, now: float) -> None:
        self._now = now
        if self.state in _WAITING_TO_FORM:
            return
        self._current.workers = workers
        if workers.report.state == "stopped":
            self._move(Trigger.WORKERS_STOPPED)
        if self.state in (*_UNDER_THE_LEAD, *_WITHOUT_THE_LEAD):
            self.orders.append(o.Narrate(self._current.awaited(is_stopping=self.state is not State.RUNNING)))
        self._report_if_due()

    def workers_cleared(self, now: float) -> None:
        self._now = now
        self._current.workers = o.WorkersStatus(m.Report())
        if self._move(Trigger.CLEARED):
            self.orders.append(o.Narrate(None))
            self._wait_to_form(Wait(Awaited.NEXT_ATTEMPT))
        self._report_if_due()

    def importing(self, is_importing: bool, now: float) -> None:
        self._now = now
        self._is_importing = is_importing
        self._report_if_due()

    def health_changed(self, warnings: tuple[Finding, ...], memory_use: MemoryUse | None, now: float) -> None:
        self._now = now
        self._warnings = warnings
        self._memory_use = memory_use
        self._report_if_due()

    # The clock

    def tick(self, now: float) -> None:
        self._now = now
        if self.state is State.ENDED:
            return
        self._report_if_due()
        if now >= self._leave_by:
            self.finish(self._own_outcome())
        elif self._identity.fault and now - self._entered_at >= join_timeout.time_to_tell(self._settings):
            self.finish(self._identity.fault)
        elif self.contact.link is not Link.LOCAL:
            self._watch_lead()

    def _watch_lead(self) -> None:
        if self.contact.is_stale(self._now):
            self._redial()
        if self.state in _UNDER_THE_LEAD:
            self._watch_lead_of_attempt()
        elif self._has_waited_too_long():
            is_dialling = self.contact.link is Link.NONE
            reason = self._report().unkillable or self.obstacle or (self._no_answer() if is_dialling else None)
            self.finish(join_timeout.timed_out(reason, self._settings.join_timeout, self.job_history.attempts))

    def _has_waited_too_long(self) -> bool:
        waited, limit = self._now - self._entered_at, max(self._settings.join_timeout, join_timeout.SHORTEST_JOIN)
        if self.state is State.CLEARING:
            return bool(self._report().unkillable) and min(waited, self.contact.silence(self._now)) >= limit
        if self.contact.link is Link.REMOTE:
            limit += math.inf if self._awaits_health_checks else VERDICT_WAIT
        return self.state is State.JOINING and waited >= limit

    def _watch_lead_of_attempt(self) -> None:
        settings, attempt = self._settings, self._current
        if self._now >= attempt.next_port_check and self.contact.link is Link.NONE:
            self._check_port()
        report, silence = attempt.workers.report, self.contact.silence(self._now)
        if report.state == "done" and silence < settings.join_timeout:
            return  # it has no collectives to show that the job lives, and nothing to lose by waiting
        since_progress = silence if report.since_collective is None else report.since_collective
        if settings.is_lost(silence, since_progress):
            why = f"nothing was heard from it for {phrases.seconds(settings.node_timeout)} (--node-timeout)"
            self._lose_lead(why, may_be_a_split=True)

    # A lost lead

    def _check_port(self) -> None:
        assert self.lead
        self._current.next_port_check = math.inf
        self.orders.append(o.CheckLeadsPort(self.lead.second_port))

    def _lose_lead(self, why: str, may_be_a_split: bool = False) -> None:
        assert self.lead
        attempt = self._current
        if attempt.has_succeeded:
            self.finish(Outcome(exits.OK))
            return
        if self.state is State.RUNNING:
            self._emit(events.LeadLost(self.lead.host))
        loss = memory.when_last_heard(node_lost(self.lead.host, 0, why), self._leads_memory_use)
        attempt.ending_alone = attempt.verdict_so_far or loss
        goes_on = self._record_alone(attempt.ending_alone) is not NextStep.END
        # Beyond a split the job may be about to go on, and two halves must never both write checkpoints.
        must_not_write = goes_on and may_be_a_split and self.state is not State.LEAVING
        grace = 0 if must_not_write else self._settings.shutdown_timeout
        self.orders.append(o.StopWorkers(signal.SIGTERM, grace, after_a_failure=True))
        self._move(Trigger.LEAD_LOST if goes_on else Trigger.NO_RESTART)
        self._redial()  # the next lead must hear of this attempt
        self.workers_changed(attempt.workers, self._now)

    def _record_alone(self, outcome: Outcome) -> NextStep:
        """Does what the lead would have done at the end of the attempt, unless it already has."""
        attempt, assignment, used = self._current, self._current.assignment, self.job_history.restarts
        if self.job_history.next_attempt > assignment.attempt:
            return NextStep.END
        resizable = self._topology.resizable
        ended = restarts.ending_without_lead(outcome, resizable, self._settings)
        duration = round(self._now - attempt.began, 3)
        record = attempt.start.record(attempt.start.members, duration, ended, outcome, attempt.training)
        next_step = restarts.decide(
            ended,
            outcome,
            resizable=resizable,
            restarts_left=assignment.max_restarts - restarts.counted(self.job_history, record, self._settings),
            has_leavers=self._signal is not None,
        )
        record = replace(record, cost_a_restart=next_step is NextStep.RESTART)
        self.job_history = self.job_history.after(record, used + record.cost_a_restart)
        return next_step

    def _redial(self) -> None:
        if self.contact.link is Link.REMOTE:
            self.orders.append(o.Redial())
            self.contact.linked(Link.NONE, self._now)
            self._move(Trigger.NO_LONGER_SPARE)

    # Changes of state

    def finish(self, outcome: Outcome) -> None:
        if self.state is State.ENDED:
            return
        if self._signal is not None and outcome.exit_code == exits.OK:
            outcome = self._own_termination()
        self.state = State.ENDED
        self.orders.append(o.TellLead(replace(self._report(), exiting=True)))
        self.orders.append(o.Narrate(None))
        fault = self._identity.fault
        if fault and fault.cause:  # the lead may have chosen another exit code for it
            is_the_same = outcome.cause is not None and outcome.cause.code == fault.cause.code
            outcome = replace(fault, exit_code=outcome.exit_code) if is_the_same else fault
        self.orders.append(o.Finish(outcome))

    def _move(self, trigger: Trigger) -> bool:
        """Changes state as `TRANSITIONS` says. Returns False if the trigger means nothing in this state."""
        before, after = self.state, TRANSITIONS[self.state].get(trigger)
        if after is None:
            return False
        if after is State.ENDED:
            self.finish(self._own_outcome())
            return True
        self.state = after
        self._entered_at = self._now
        if after is State.CLEARING:
            self._clear(has_lost_lead=before is State.CUT_OFF)
        elif after is State.SIGNING_OFF:
            self._sign_off()
        return True

    def _clear(self, has_lost_lead: bool) -> None:
        if has_lost_lead:
            if (outcome := self._current.ending_alone) and outcome.cause:
                self._emit(events.Found(outcome.cause.as_warning()))
            self._emit(events.AwaitingNewLead())
        self.orders.append(o.Narrate(None))
        self.orders.append(o.ClearWorkers())

    def _own_outcome(self) -> Outcome:
        """The outcome with which this node exits if no verdict comes from the lead."""
        if self.state in (State.LEAVING, State.GIVING_UP):
            if self._current.verdict_so_far:
                return self._current.verdict_so_far.with_unsaved(self._report().unsaved)
            if self._signal is None and self._current.ending_alone:
                return self._current.ending_alone.with_unsaved(self._report().unsaved)
        return self._own_termination()

    # Reports and events

    def report(self, now: float) -> None:
        """Sends a report, whether or not one is due."""
        if self.state is not State.ENDED:
            report = self._report()
            self.contact.reported(report, now)
            self.orders.append(o.TellLead(report))

    def _report_if_due(self) -> None:
        if self.contact.is_worth_sending(self._report(), self._now):
            self.report(self._now)

    def _report(self) -> m.Report:
        of_workers = self._attempt.workers.report if self._attempt else m.Report()
        return replace(
            of_workers,
            signal=self._signal,
            warnings=self._warnings,
            memory_use=self._memory_use,
            is_importing=self._is_importing,
        )

    def _wait_to_form(self, wait: Wait) -> None:
        self.obstacle = wait.finding
        self.orders.append(o.Narrate(wait))

    def _emit(self, event: events.Event) -> None:
        self.orders.append(o.Emit(event))

    @property
    def _current(self) -> OwnAttempt:
        assert self._attempt
        return self._attempt
