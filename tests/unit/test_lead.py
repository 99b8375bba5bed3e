"""The lead's rules, one by one, against scripted reports. `test_roll_call.py` runs it against real members."""

import itertools
from dataclasses import replace

import pytest

from ptlaunch.diagnosis.failure import verdict
from ptlaunch.model.claims import Claim
from ptlaunch.model.finding import Finding, Outcome
from ptlaunch.model.job import AttemptRecord
from ptlaunch.model.settings import Settings
from ptlaunch.rollcall import messages as m
from ptlaunch.rollcall import wire
from ptlaunch.rollcall.lead.lead import Lead
from ptlaunch.rollcall.lead.outbox import LOCAL, Close, Send
from tests.lab.simulation import failure, topology


class Node:
    def __init__(self, join, link):
        self.join, self.link, self.report, self.heard, self.verdict, self.assignment = (
            join,
            link,
            m.Report(),
            [],
            None,
            None,
        )
        self.unsent, self.silent = [], False

    def hear(self, message):
        self.heard.append(message)
        running = self.report.attempt
        match message:
            case m.CheckPath():
                self.unsent.append(m.PathChecked(message.target))
            case m.Survey():
                self.unsent.append(m.Answer(message.id, ()))
            case m.Start() if running is None:
                self.assignment, self.report = message.assignment, m.Report(message.assignment.attempt, "running")
            case m.Stop() if message.attempt == running:
                self.report = replace(self.report, state="stopped")
            case m.Ended():
                self.report = m.Report()
            case m.Welcome() if message.attempt != running:
                self.report = m.Report()
            case m.Verdict():
                self.verdict = message.outcome


class Job:
    def __init__(self, low, high, kubernetes=False, **settings):
        self.now, self.shape, self.links, self.nodes = 0.0, (low, high), itertools.count(1), []
        self.elastic, self.starts = low < high, {}
        shape = topology(low, high, 0, kubernetes)
        self.nodes.append(Node(self._join(0), LOCAL))
        self.lead = Lead(self.nodes[0].join, shape, Settings(**settings), verdict, lambda: 4000, self.now)

    def _join(self, rank):
        return m.Join(f"id{len(self.nodes)}", f"host{len(self.nodes)}", None if self.elastic else rank, *self.shape)

    def add(self, rank=None, **changes):
        self.nodes.append(node := Node(replace(self._join(rank), **changes), None))
        self.connect(node)
        return node

    def connect(self, node):
        node.link = next(self.links)
        self.lead.membership.joined(
            node.link, replace(node.join, report=node.report), "192.0.2.1", "192.0.2.2", self.now
        )

    def deliver(self):
        by_link = {node.link: node for node in self.nodes if node.link is not None}
        for action in self.lead.outbox:
            if isinstance(action, Close) and action.link in by_link:
                by_link.pop(action.link).link = None
            for link in action.links if isinstance(action, Send) else ():
                if isinstance(action.message, m.Start) and link in by_link:
                    self.starts.setdefault(action.message.assignment.attempt, {})[by_link[link]] = (
                        action.message.assignment
                    )
                if link in by_link and not by_link[link].silent:
                    by_link[link].hear(action.message)
        self.lead.outbox.clear()

    def run(self, seconds):
        for _ in range(int(seconds * 2)):
            self.now += 0.5
            self.lead.tick(self.now)
            self.deliver()
            for node in self.nodes:
                if node.link is not None and not node.silent:
                    for message in (*node.unsent, node.report):
                        self.lead.received(node.link, message, self.now)
                    node.unsent.clear()

    def fill(self):
        for rank in range(1, self.shape[1]):
            self.add(rank)
        self.run(3)
        return self


def test_each_trouble_is_told_once_however_many_nodes_have_one():
    job = Job(20, 20).fill()
    for node in job.nodes:
        stuck = Finding("unkillable-process", f"a process on {node.join.host}", "", severity="warning")
        node.report = replace(node.report, unkillable=stuck)
    job.run(5)
    told = [message.finding for message in job.nodes[1].heard if isinstance(message, m.Notice)]
    assert len(told) == len(set(told)) == 20


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_cause_outranks_symptoms_in_any_order(order):
    job = Job(3, 3).fill()
    for rank in order:
        job.nodes[rank].report = replace(
            job.nodes[rank].report, failures=(failure(rank, "cause" if rank == 1 else "symptom", 40 + rank),)
        )
        job.run(0.5)
    job.run(3)
    assert {(node.verdict.exit_code, node.verdict.cause.rank) for node in job.nodes} == {(41, 1)}
    if order[-1] == 1:
        assert job.lead.membership.verdict.cause.evidence == ("ranks 0, 2 failed afterwards because they lost rank 1",)


def test_silence_is_a_loss_only_once_collectives_stop_too():
    job = Job(2, 2).fill()
    job.nodes[1].silent = True
    job.nodes[0].report = replace(job.nodes[0].report, since_collective=1.0)
    job.run(300)
    assert not job.lead.membership.verdict
    job.nodes[0].report = replace(job.nodes[0].report, since_collective=None)
    job.run(30)
    assert job.lead.membership.verdict.exit_code == 202


def test_a_finished_node_may_vanish():
    job = Job(2, 2).fill()
    job.nodes[1].report = replace(job.nodes[1].report, state="done")
    job.run(1)
    job.nodes[1].silent = True
    job.run(100)
    job.nodes[0].report = replace(job.nodes[0].report, state="done")
    job.run(1)
    assert job.lead.membership.verdict == Outcome(0)


def test_joins_close_together_make_one_change_with_time_to_save():
    job = Job(1, 8)
    job.run(4)
    for _ in range(3):
        job.add()
        job.run(1)
    job.run(8)
    assert [len(assignments) for assignments in job.starts.values()] == [1, 4]
    assert [message.grace for message in job.nodes[0].heard if isinstance(message, m.Stop)] == [30]


def test_a_task_that_cannot_tell_it_is_one_learns_it_from_the_others():
    job = Job(3, 3)
    job.add(1, is_task=True, host="host0")
    job.add(2)
    job.run(3)
    assert [
        (n.assignment.task.local_rank, n.assignment.task.local_size, n.assignment.task.machine_rank) for n in job.nodes
    ] == [
        (0, 2, 0),
        (1, 2, 0),
        (0, 1, 1),
    ]


def test_neither_messages_nor_probes_grow_faster_than_the_job():
    def measure(size):
        job = Job(size, size)
        job.add(1)
        job.run(1)
        for rank in range(2, size):
            job.add(rank)
        job.run(3)
        for rank, node in enumerate(job.nodes):
            node.report = replace(node.report, failures=(failure(rank, "symptom" if rank else "cause"),))
        job.run(2)
        assert all(node.verdict for node in job.nodes)
        assert sum(isinstance(message, m.CheckPath) for node in job.nodes for message in node.heard) < 2 * size
        return max(len(wire.encode(message)) for message in job.nodes[1].heard)

    assert measure(1000) < measure(100) + 16


def past(count, ended, host="elsewhere"):
    cause = Finding("node-lost", "", "", host=host)
    return m.JobHistory(
        "run", 3, tuple(AttemptRecord(n, 2, (), 1.0, ended, cause) for n in range(count)), "earlier lead"
    )


def test_a_lead_that_began_alone_still_learns_the_past():
    job = Job(1, 2)
    job.run(5)
    job.add(job_history=past(5, "node-joined"))
    job.run(8)
    assert (
        job.lead.membership.job_history.restarts,
        job.lead.membership.attempt.number,
        len(job.lead.membership.attempt.members),
    ) == (3, 6, 2)
    assert [record.attempt for record in job.lead.membership.job_history.attempts] == list(range(6))


def test_a_lead_in_a_crash_loop_is_put_on_probation_by_its_members():
    job = Job(1, 2)
    job.add(job_history=past(20, "node-lost", host="host0"))
    job.run(901)
    assert not job.starts and job.lead.membership.verdict.exit_code == 200


def test_an_unanswered_port_check_is_a_loss_only_once_the_workers_miss_the_node():
    job = Job(2, 2).fill()
    job.lead.membership.closed(job.nodes[1].link)
    job.nodes[1].link = None
    for failures, verdict_code in (((), None), ((failure(0, "symptom"),), 202)):
        job.nodes[0].report = replace(job.nodes[0].report, failures=failures)
        job.run(1)
        job.lead.membership.port_checked("id1", "silent", job.now)
        job.run(3)
        assert getattr(job.lead.membership.verdict, "exit_code", None) == verdict_code


def test_an_elastic_lead_does_not_start_without_pods_that_are_holding_off_their_look_up():
    job = Job(1, 3, kubernetes=True)
    job.run(3.5)
    job.add()
    job.run(5)
    assert [len(assignments) for assignments in job.starts.values()] == [2]


@pytest.mark.parametrize(
    ("size", "given", "window"), [(1000, {}, 10), (1500, {}, 15), (1500, {"slow_report": Claim("60", "a flag")}, 10)]
)
def test_a_large_job_gets_longer_windows_and_is_told_so_unless_its_user_has_chosen(size, given, window):
    job = Job(size, size, given=given).fill()
    node = job.nodes[-1]
    node.unsent.append(m.AskTime(0))
    job.run(1)
    assert [message.window for message in node.heard if isinstance(message, m.PaceNews)] == [window]
    notices = [message.text for message in node.heard if isinstance(message, m.Notice)]
    told = "with 1500 nodes, a slow job is reported within 90 s; --slow-report sets that"
    assert notices == ([] if window == 10 else [told])


@pytest.mark.parametrize(("size", "at_the_lead"), [(3, 1.5), (500, 3.5)])
def test_a_path_to_the_lead_has_time_to_queue_behind_all_the_others(size, at_the_lead):
    job = Job(size, size).fill()
    limits = {message.target: message.timeout for message in job.nodes[1].heard if isinstance(message, m.CheckPath)}
    assert limits == {"id0": at_the_lead, "id2": 1.5}
