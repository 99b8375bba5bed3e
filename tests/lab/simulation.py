"""The real lead and real members, with a simulated network, clock and workers. It has no socket and no sleep."""

import itertools
import math
import signal
from collections import deque
from dataclasses import dataclass, field

from ptlaunch.agent.clock import AwakeClock
from ptlaunch.diagnosis.failure import verdict
from ptlaunch.model.claims import Claims
from ptlaunch.model.events import Wait
from ptlaunch.model.finding import Finding, Outcome
from ptlaunch.model.hardware import HealthResult
from ptlaunch.model.job import Failure
from ptlaunch.model.plan import Topology
from ptlaunch.model.settings import Settings
from ptlaunch.rollcall import messages as m
from ptlaunch.rollcall.lead.lead import Lead
from ptlaunch.rollcall.lead.outbox import LOCAL, CheckPort, Close, Mishap, Send
from ptlaunch.rollcall.member import orders as o
from ptlaunch.rollcall.member.member import Member
from ptlaunch.rollcall.member.states import State

STEP = 0.25
NO_ANSWER = Finding("master-unreachable", "the master cannot be reached", "")
CLOSED = "closed"


def failure(rank, weight, code=1):
    return Failure(Outcome(code, Finding("worker-exception", f"rank {rank} failed", "", rank=rank)), weight)


def topology(low, high, rank, kubernetes=False):
    claims = Claims("plain", kubernetes=kubernetes)
    return Topology(low, high, None if low < high else rank, "lead", 1, "static", None, None, {}, claims)


@dataclass(eq=False)
class Workers:
    assignment: object
    lead: str
    moved_at: float
    collective_at: float | None = None
    state: str = "running"
    failures: tuple = ()
    unkillable: Finding | None = None
    signals: list = field(default_factory=list)
    ends_at: float = math.inf
    odd_init: bool = False

    def status(self, now):
        since = None if self.collective_at is None else now - self.collective_at
        report = m.Report(
            self.assignment.attempt,
            self.state,
            self.failures,
            still=now - self.moved_at,
            since_collective=since,
            unkillable=self.unkillable,
            odd_init=self.odd_init,
        )
        return o.WorkersStatus(report, True, (self.assignment.node_rank,) if self.state == "running" else ())


@dataclass(eq=False)
class Connection:
    """Like TCP, it keeps the order, and holds what it cannot deliver."""

    link: int
    node: "Node"
    host: "Node"
    up: deque = field(default_factory=deque)
    down: deque = field(default_factory=deque)


class Node:
    def __init__(self, job, name, rank, leads, settings):
        self.job, self.name, self.settings = job, name, settings
        self.clock = AwakeClock(job.time)
        shape = topology(*job.shape, rank)
        instance, timeouts = f"{name}-{len(job.nodes)}", m.Timeouts.of(settings)
        self.identity = m.Join(
            instance,
            name,
            shape.node_rank,
            *job.shape,
            job_history=m.JobHistory("run"),
            timeouts=timeouts,
            has_health_checks=job.has_health_checks,
            survives_eviction=settings.survive_eviction,
        )
        self.health_check, self.checked, self.has_shown_a_fault = HealthResult(), [], False
        self.member = Member(self.identity, shape, settings, lambda: NO_ANSWER, self.now)
        self.lead = self.connection = self.workers = self.outcome = self.signalled_at = None
        self.assignments, self.events, self.views, self.surveys, self.stops = [], [], [], [], []
        self.later, self.accepted = deque(), {}
        self.has_exited = False
        self.save_time, self.clearing_time, self.cleared_at = 0.5, 0, math.inf
        self.paused_until = self.frozen_until = self.cut_until = 0.0
        """A pause is the launcher's alone, and a freeze takes the workers too."""
        if leads:
            self.lead = Lead(
                self.member.introduction(""), shape, settings, verdict, lambda: 4000, self.now, lambda: 1e9 + job.time
            )
            self.member.became_lead(self.now)

    @property
    def now(self):
        return self.clock.read(self.job.time)

    @property
    def is_awake(self):
        return not self.has_exited and self.job.time >= max(self.paused_until, self.frozen_until)

    @property
    def is_reachable(self):
        return self.job.time >= self.cut_until

    def signal(self, number=signal.SIGTERM):
        def handle():
            self.signalled_at = self.signalled_at or self.now
            self.member.signalled(number, self.now)

        self.later.append(handle)

    def break_gpu(self):
        self.health_check = HealthResult(
            Outcome(201, Finding("gpu-fault", f"{self.name} is faulty", "", host=self.name))
        )

    def exit(self):
        self.has_exited, self.workers = True, None
        self.hang_up()
        for connection in self.accepted.values():
            connection.down.append(CLOSED)

    def hang_up(self):
        if self.connection:
            self.connection.up.append(CLOSED)
            self.connection = None

    def send(self, message):
        if self.lead:
            self.lead.received(LOCAL, message, self.now)
        elif self.connection:
            self.connection.up.append(message)

    def step(self):
        for _ in range(len(self.later)):
            self.later.popleft()()
            self.carry_out()
        if self.job.time >= self.cleared_at:
            self.cleared()
        if self.lead:
            self.step_lead()
        elif self.outcome is None:
            self.step_connection()
        if self.workers:
            self.member.workers_changed(self.workers.status(self.now), self.now)
            self.carry_out()
        self.member.tick(self.now)
        self.carry_out()
        sees_members_off = self.lead and self.lead.membership.verdict and self.lead.membership.yet_to_hear
        if self.outcome and not sees_members_off:
            self.exit()

    def step_connection(self):
        host = self.job.host
        if not self.connection and self.is_reachable and host.is_reachable and host.is_awake:
            self.connection = Connection(next(self.job.links), self, host)
            host.accepted[self.connection.link] = self.connection
            self.member.connected("192.0.2.2", self.now)
        elif not self.connection:
            self.member.obstructed(Wait.because_of(NO_ANSWER))
        self.carry_out()
        for _ in range(self.job.dice.randint(1, 20)):
            line = self.connection
            if not (line and line.down and self.is_reachable and line.host.is_reachable):
                break
            if (message := line.down.popleft()) == CLOSED:
                self.hang_up()
                self.member.disconnected(True, self.now)
            else:
                self.member.received(message, self.now)
            self.carry_out()

    def step_lead(self):
        membership = self.lead.membership
        for line in self.job.dice.sample(list(self.accepted.values()), len(self.accepted)):
            while line.up and line.link in self.accepted and self.is_reachable and line.node.is_reachable:
                if (message := line.up.popleft()) == CLOSED:
                    del self.accepted[line.link]
                    membership.closed(line.link)
                elif isinstance(message, m.Join):
                    membership.joined(line.link, message, "192.0.2.1", "192.0.2.2", self.now)
                else:
                    self.lead.received(line.link, message, self.now)
        self.lead.tick(self.now)
        actions = self.lead.outbox[:]
        self.lead.outbox.clear()
        for action in actions:
            self.act_for_lead(action)

    def act_for_lead(self, action):
        match action:
            case Send(links, message):
                for link in links:
                    if link == LOCAL:
                        self.later.append(lambda: self.member.received(message, self.now))
                    elif link in self.accepted:
                        self.accepted[link].down.append(message)
            case Close(link) if link in self.accepted:
                self.accepted.pop(link).down.append(CLOSED)
            case CheckPort(instance):
                target = next(node for node in self.job.nodes if node.identity.instance == instance)
                self.lead.membership.port_checked(instance, self.check_port(target), self.now)
            case Mishap(error):
                raise error

    def check_port(self, target):
        if not (self.is_reachable and target.is_reachable):
            return "silent"
        return "refused" if target.has_exited else "open"

    def carry_out(self):
        while self.member.orders:
            match order := self.member.orders.popleft():
                case o.StartWorkers(assignment):
                    assert self.workers is None, "two attempts on one node"
                    assert self.signalled_at is None, "workers were started after a signal"
                    assert not self.has_shown_a_fault, "a faulty node was used again"
                    self.workers = Workers(assignment, self.member.job_history.lead, self.now)
                    self.assignments.append(assignment)
                case o.StopWorkers(number, grace):
                    self.stops.append(order)
                    self.workers.signals.append(number)
                    self.workers.ends_at = min(self.workers.ends_at, self.job.time + min(grace, self.save_time))
                case o.ClearWorkers():
                    self.workers.ends_at = self.job.time
                    self.cleared_at = self.job.time + self.clearing_time
                case o.TellLead(message):
                    self.send(message)
                case o.Redial():
                    self.hang_up()
                    self.later.append(lambda: self.connection or self.member.disconnected(False, self.now))
                case o.CheckLeadsPort():
                    old = next(n for n in self.job.nodes if n.identity.instance == self.member.lead.job_history.lead)
                    self.later.append(lambda old=old: self.member.port_checked(self.check_port(old), self.now))
                case o.Emit(event):
                    self.events.append(event)
                case o.Finish(outcome):
                    assert self.outcome is None, "it finished twice"
                    self.outcome, self.finished_at = outcome, self.now
                case m.CheckPath():
                    self.send(m.PathChecked(order.target))
                case m.CheckHealth():
                    self.checked.append(order)
                    self.has_shown_a_fault = self.health_check.fault is not None
                    answer = m.HealthChecked(order.id, self.health_check)
                    self.later.append(lambda answer=answer: self.send(answer))
                case m.Survey():
                    self.surveys.append(order)
                    self.send(m.Answer(order.id, ()))
                case m.View():
                    self.views.append(order)

    def cleared(self):
        self.workers, self.cleared_at = None, math.inf
        self.member.workers_cleared(self.now)
        self.carry_out()


class Job:
    def __init__(self, dice, low, high, has_health_checks=False, **settings):
        self.has_health_checks = has_health_checks
        self.dice, self.shape, self.settings = dice, (low, high), Settings(**settings)
        self.time, self.links, self.nodes = 0.0, itertools.count(1), []
        self.may_finish = False
        self.host = self.add(0, leads=True)

    def add(self, rank, leads=False, settings=None):
        self.nodes.append(node := Node(self, f"host{rank}", rank, leads, settings or self.settings))
        if leads:
            self.host = node
        return node

    def form(self):
        for rank in range(len(self.nodes), self.shape[1]):
            self.add(rank)
        self.run_until(lambda: all(node.workers and node.workers.collective_at for node in self.nodes))
        return self

    @property
    def living(self):
        return [node for node in self.nodes if not node.has_exited]

    def run(self, seconds):
        for _ in range(round(seconds / STEP)):
            self.time += STEP
            self.train()
            for node in self.dice.sample(self.nodes, len(self.nodes)):
                if node.is_awake:
                    node.step()

    def run_until(self, condition, most=600):
        deadline = self.time + most
        while not condition():
            assert self.time < deadline, [(node.name, node.member.state, node.outcome) for node in self.nodes]
            self.run(STEP)

    def finish(self):
        self.may_finish = True
        self.run_until(lambda: not self.living, most=3 * self.settings.join_timeout)
        assert all(node.member.state is State.ENDED for node in self.nodes if node.outcome)

    def train(self):
        """An attempt moves while all its workers run and can reach each other. One that loses a peer raises."""
        attempts = {}
        for node in self.living:
            if workers := node.workers:
                if self.time >= workers.ends_at:
                    workers.state = "stopped"
                attempts.setdefault((workers.lead, workers.assignment.attempt), []).append(node)
        for nodes in attempts.values():
            running = [node for node in nodes if node.workers.state == "running" and not node.workers.failures]
            able = [node for node in running if node.is_reachable and self.time >= node.frozen_until]
            for node in running:
                self._train(node, moves=len(able) == node.workers.assignment.nnodes, peers=len(running))

    def _train(self, node, moves, peers):
        workers = node.workers
        if moves:
            if node.is_awake:  # only then is it seen
                workers.moved_at = workers.collective_at = node.now
            workers.state = "done" if self.may_finish else "running"
        elif workers.collective_at and peers < workers.assignment.nnodes and self.dice.random() < 0.2:
            workers.failures = (failure(workers.assignment.node_rank, "symptom"),)
