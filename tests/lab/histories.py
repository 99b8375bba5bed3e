"""Events and reports of jobs that are too large or too long to run. The launcher's own journal writes them."""

from types import SimpleNamespace

from ptlaunch.diagnosis.training import ledger
from ptlaunch.model import events as e
from ptlaunch.model.finding import Finding, Outcome, node_lost
from ptlaunch.model.job import AttemptRecord
from ptlaunch.model.plan import Assignment
from ptlaunch.model.timeline import Stage
from ptlaunch.report.journal import Journal
from tests.lab.processes import ROOT

REAL = ROOT / "tests/fixtures/histories"
EPOCH = 1_767_225_600
"""2026-01-01 00:00:00 UTC."""
STRAGGLER = Finding(
    "straggler", "the others wait for rank 24 (node 3, host-3)", "look at it", (), "warning", 24, 3, "host-3"
)


def raised(rank, words="ValueError: empty shard"):
    host = f"host-{rank}"
    return Finding("worker-exception", f"{host} raised {words}", "read its log", ("at a.py:1",), host=host)


class Node:
    """Its methods take seconds since EPOCH by a true clock. Its own is `ahead` of that."""

    def __init__(self, job, rank, at, host=None, ahead=0, knows_its_rank=True):
        self.rank, self.host, self._ahead, self._now = rank, host or f"host-{rank}", ahead, at
        self.lines, self._job = [], job
        self._journal = Journal(SimpleNamespace(stream=self), ledger.of, lambda: EPOCH + self._now + ahead)
        topology = SimpleNamespace(
            job=SimpleNamespace(text=job.name),
            claims=SimpleNamespace(platform="slurm"),
            node_rank=rank if knows_its_rank else None,
        )
        host = SimpleNamespace(hostname=self.host, torch=None, gpus=SimpleNamespace(driver=None))
        self._journal.describe(SimpleNamespace(topology=topology, host=host, command=None))
        self._journal.open(SimpleNamespace(report=None, events="-"))

    def write(self, line):
        self.lines.append(line)
        self._job.lines.append(line)

    def emit(self, at, event):
        self._now = at
        self._journal.read(e.Stamped(EPOCH + at + self._ahead, event))

    def end(self, at, outcome):
        self._now = at
        self._journal.close(outcome, self._job.attempts)

    def report(self):
        return self._journal.report(self._job.outcome, self._job.attempts)()


class Job:
    """`lines` is the events file that its nodes share. A node that is taken out of `nodes` has been killed."""

    def __init__(self, size, at=0, name="gpt", ahead=(), **options):
        self.name, self.lines, self.attempts, self.outcome = name, [], [], None
        self.nodes = [Node(self, rank, at, ahead=dict(ahead).get(rank, 0), **options) for rank in range(size)]

    def tell(self, at, event):
        for node in self.nodes:
            node.emit(at, event)
        return self

    def start(self, at, trains_after=10):
        self._started_at, self._members = at, tuple(node.host for node in self.nodes)
        for rank, node in enumerate(self.nodes):
            node.emit(at, e.AttemptStarted(Assignment(len(self.attempts), rank, len(self.nodes), "", 0, ""), False))
        if not self.attempts:
            self.tell(at, e.StageEntered(Stage.STARTING))
        return self.tell(at + trains_after, e.StageEntered(Stage.TRAINING))

    def fail(self, at, cause, ending="failed", goes_on=True):
        if goes_on:
            self.tell(at, e.StageEntered(Stage.RECOVERING))
        size, began = len(self._members), self._started_at
        record = AttemptRecord(len(self.attempts), size, self._members, at - began, ending, cause, (), EPOCH + began)
        self.attempts.append(record)
        return self.tell(at, e.AttemptEnded(record, goes_on, "restart"))

    def lose(self, at, rank):
        lost = self.nodes.pop(rank)
        return self.fail(at, node_lost(lost.host, rank, "its connection closed").cause, "node-lost")

    def add(self, at, rank, host=None, **options):
        self.nodes.insert(rank, Node(self, rank, at, host, **options))
        return self

    def finish(self, at, cause=None):
        self.fail(at, cause, "failed" if cause else "succeeded", goes_on=False)
        return self.end(at, Outcome(1 if cause else 0, cause))

    def end(self, at, outcome):
        self.outcome = outcome
        for node in self.nodes:
            node.end(at, outcome)
        return self


def large_job(size=1000):
    """Node 3 is slow for a while, node 7 comes late, the middle one is replaced, and the last one's clock is off."""
    job = Job(0)
    for rank in range(size):
        job.add(500 if rank == 7 else rank % 40, rank, ahead=3600 if rank == size - 1 else 0)
    job.start(600, trains_after=200)
    job.tell(2000, e.Found(STRAGGLER)).tell(3000, e.TroubleEnded("straggler", "rank 24 keeps up again"))
    job.lose(4000, size // 2).add(4300, size // 2, "spare-0").start(4400, trains_after=200)
    return job.finish(8000, raised(11))


def long_job(attempts, size=2):
    """Each attempt trains for 540 s of 600."""
    job = Job(size)
    for number in range(attempts - 1):
        job.start(600 * number + 30, trains_after=30).fail(600 * (number + 1), raised(1, f"KeyError: {number}"))
    return job.start(600 * attempts - 570, trains_after=30).finish(600 * attempts)
