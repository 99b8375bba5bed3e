"""The journal and the file of events, on a simulated clock."""

import json
import os
import tracemalloc

import pytest

from ptlaunch.diagnosis.training import ledger
from ptlaunch.model import events as e
from ptlaunch.model.finding import Finding, Outcome
from ptlaunch.model.job import AttemptRecord
from ptlaunch.model.plan import Assignment
from ptlaunch.model.timeline import Stage
from ptlaunch.report.console import Console
from ptlaunch.report.event_file import EventFile
from ptlaunch.report.journal import Journal
from ptlaunch.report.log_stream import LogStream
from tests.lab import memory

HOUR = 3600
DAY = 24 * HOUR


class Simulated:
    def __init__(self):
        self.now = 1_800_000_000.0
        self.journal = Journal(Console(LogStream(2, "utf-8"), {}), ledger.of, lambda: self.now)

    def tell(self, event, then=0):
        self.journal.read(e.Stamped(self.now, event))
        self.now += then

    def begin(self, attempt):
        self.tell(e.AttemptStarted(Assignment(attempt, 0, 1, "127.0.0.1", 29500, "job"), is_routine=False))

    def run_for_an_hour(self, attempt):
        """Five slow spells and five stalls, then a failure."""
        began = self.now
        self.begin(attempt)
        for _ in range(5):
            for code, stage in (("straggler", Stage.TRAINING), ("collective-stalled", Stage.WAITING)):
                self.tell(e.Found(Finding(code, f"at {self.now}", "look")))
                self.tell(e.StageEntered(stage), then=350)
                self.tell(e.TroubleEnded(code, "over"))
        self.tell(e.StageEntered(Stage.RECOVERING), then=100)
        cause = Finding("worker-exit", f"at {self.now}", "look")
        self.tell(e.AttemptEnded(record(attempt, began, HOUR, cause), goes_on=True, next_step="restart"))


def record(attempt, began, duration, cause=None):
    return AttemptRecord(attempt, 1, ("a",), duration, "failed" if cause else "succeeded", cause, started_at=began)


def test_a_month_of_events_leaves_memory_flat_and_the_totals_whole():
    job, used = Simulated(), []
    tracemalloc.start()
    try:
        for hours in (range(10 * 24), range(10 * 24, 30 * 24)):
            for hour in hours:
                job.run_for_an_hour(hour)
            used.append(memory.held())
    finally:
        tracemalloc.stop()
    assert used[1] - used[0] < 10_000
    report = json.loads(job.journal.report(Outcome(0), ())())
    assert sum(report["seconds_by_stage"].values()) == 30 * DAY
    assert report["seconds_by_stage"]["recovering"] == 30 * 24 * 100
    assert job.journal.findings.counts["straggler"] == 30 * 24 * 5


@pytest.mark.parametrize(
    "ending", [e.TroubleEnded("straggler", "over"), e.AttemptEnded(record(0, 0.0, 1), goes_on=True, next_step="")]
)
def test_a_trouble_holds_until_it_or_its_attempt_ends(ending):
    job = Simulated()
    job.tell(e.Found(Finding("straggler", "rank 1 is slow", "look")))
    job.tell(e.TroubleEnded("slowdown", "over"))
    assert job.journal.findings.troubles == {"straggler"}
    job.tell(ending)
    assert job.journal.findings.troubles == set()


def test_one_stragglers_end_leaves_the_other():
    job = Simulated()
    for rank in (1, 2):
        job.tell(e.Found(Finding("straggler", f"rank {rank} is slow", "look", rank=rank)))
    job.tell(e.TroubleEnded("straggler", "over", rank=1))
    assert job.journal.findings.troubles == {"straggler"}
    job.tell(e.TroubleEnded("straggler", "over", rank=2))
    assert job.journal.findings.troubles == set()


def test_a_replacement_counts_the_time_before_it_came():
    job = Simulated()
    attempts = [record(0, job.now - 700, 100), record(1, job.now, 60)]
    job.begin(1)
    job.tell(e.StageEntered(Stage.RECOVERING), then=10)
    job.tell(e.StageEntered(Stage.TRAINING), then=50)
    assert job.journal.recovery(attempts).endswith("after 1 restart, and lost at least 10 min in recovering")


def test_a_late_reader_is_told_how_many_lines_it_missed(tmp_path):
    os.mkfifo(path := tmp_path / "fifo")
    file = EventFile(str(path), pytest.fail, lambda number: b"dropped %d\n" % number)
    for number in range(1500):
        file.put(b"%d\n" % number)
    with open(path, "rb", buffering=0) as reader:
        assert file.flushed(60)
        lines = reader.read(60_000).decode().splitlines()
    dropped = [int(line.split()[1]) for line in lines if line.startswith("dropped")]
    assert dropped and sum(dropped) + len(lines) - len(dropped) == 1500
    assert lines[-1] == "1499"
