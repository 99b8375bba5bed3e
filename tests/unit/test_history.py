"""From reports and events to the account of a run."""

import json
import tracemalloc

import pytest

from ptlaunch.explain.history import folding, reader, words
from ptlaunch.explain.history.account import accounts
from ptlaunch.explain.history.costs import Costs
from ptlaunch.explain.history.page import document
from ptlaunch.model import events as e
from ptlaunch.model.finding import Finding, Outcome, terminated
from ptlaunch.model.job import AttemptRecord
from ptlaunch.model.timeline import Stage
from tests.lab import memory
from tests.lab.histories import EPOCH, REAL, STRAGGLER, Job, large_job, long_job, raised


def runs_in(*files):
    records = reader.Reader()
    for lines in files:
        records.read("file", lines.splitlines(True) if isinstance(lines, str) else lines).check()
    return accounts(records.launchers())


def run_in(*files):
    [run] = runs_in(*files)
    return run


def real(*names):
    return run_in(*((REAL / name).read_text() for name in names))


def spent(run):
    return [round(seconds) for seconds in run.seconds_by_stage.values()]


def stages(node):
    return [(piece.main_stage.value, round(piece.start - EPOCH), round(piece.end - EPOCH)) for piece in node.pieces]


def labels(run):
    return [row.nodes[0].host if len(row.nodes) == 1 else len(row.nodes) for row in folding.rows(run, Costs(run))]


@pytest.mark.parametrize(
    "names",
    [["events.jsonl"], ["report.json"], ["replacement.json", "report.json"], ["report.json", "events.jsonl"] * 2],
    ids=" ".join,
)
def test_a_real_job_reads_the_same_from_any_of_its_files(names):
    run = real(*names)
    assert words.result(run) == "succeeded after 2 restarts"
    assert [attempt.ending for attempt in run.attempts] == ["failed", "node-lost", "succeeded"]
    assert [node.host for node in run.nodes] == ["bert-master-0", "bert-worker-0"]
    assert [one.finding.code for one in run.sightings] == ["missing-nodes", "worker-exception", "node-lost"]
    assert run.sightings[1].count == 1 and spent(run) == [7, 4, 32, 11] and not words.caveats(run)


@pytest.mark.parametrize(
    ("name", "result", "codes"),
    [
        ("between.json", "has no recorded end", ["missing-nodes", "worker-exception"]),
        ("no-attempt.json", "failed before any attempt, with exit code 78", ["bad-setting"]),
        ("pod.log", "failed before any attempt, with exit code 200", ["missing-nodes"]),
        ("replacement.json", "succeeded after 2 restarts", ["worker-exception", "node-lost"]),
        ("1f30203.json", "succeeded after 1 restart", ["worker-exception"]),
    ],
)
def test_other_real_files(name, result, codes):
    run = real(name)
    assert (words.result(run), [one.finding.code for one in run.sightings]) == (result, codes)


def test_the_first_releases_attempts_lie_end_to_end_and_its_nodes_reports_are_one_run():
    run = real("1f30203.json", "1f30203.json")
    assert [(attempt.started_at, attempt.duration) for attempt in run.attempts] == [(0, 12.65), (12.65, 14.844)]
    assert [len(node.attempts) for node in run.nodes] == [2, 2]


def test_a_killed_node_trains_until_its_attempt_ends_though_it_wrote_nothing():
    job = Job(2).start(10).lose(1000, 1).add(1100, 1).start(1200).finish(2000)
    healthy, killed = run_in(job.lines).nodes
    assert stages(killed)[2:4] == [("training", 20, 1000), ("waiting", 1100, 1210)]
    assert [code for _, code in killed.exits] == [None, 0] and [code for _, code in healthy.exits] == [0]


def test_the_nodes_of_a_running_job_have_not_vanished():
    job = Job(2).start(10)
    job.nodes[0].emit(500, e.Found(STRAGGLER))
    run = run_in(job.lines)
    assert run.outcome is None and [attempt.ending for attempt in run.attempts] == [None]
    assert [(stages(node)[-1], node.exits) for node in run.nodes] == [(("training", 20, 500), [])] * 2


def test_a_signal_ends_the_attempt_that_has_no_end_of_its_own():
    run = run_in(Job(2).start(10).end(100, terminated(15, "host-0", 0)).lines)
    assert [(attempt.ending, attempt.duration) for attempt in run.attempts] == [("terminated", 90)]
    assert words.result(run) == "was stopped, with exit code 143"


def test_a_node_that_leaves_an_elastic_job_does_not_end_it():
    job = Job(3, knows_its_rank=False).start(10)
    job.nodes.pop(1).end(100, terminated(15, "host-1", 1))
    run = run_in(job.fail(101, None, "node-left").start(110).lines)
    assert run.outcome is None and len(run.launchers) == 3


def test_with_no_node_that_saw_it_all_the_time_still_adds_up_to_the_runs():
    job = Job(2).start(0).lose(500, 0).add(490, 0, "new-0").start(500).lose(1000, 1).add(990, 1, "new-1").start(1000)
    run = run_in(job.finish(2000).lines)
    assert len(run.witnesses) == 4 and sum(run.seconds_by_stage.values()) == pytest.approx(2000)


@pytest.mark.parametrize("ahead", [-7200, 45])
@pytest.mark.parametrize("given", ["events", "files", "reports", "running", "killed"])
def test_a_wrong_clock_is_put_right(ahead, given):
    job = Job(2, ahead={1: ahead}).start(10)
    if given == "killed":
        job.lose(300, 1).end(300, Outcome(202))
    elif given == "running":
        job.tell(300, e.Found(STRAGGLER))
    else:
        job.finish(300)
    files = {"files": [node.lines for node in job.nodes], "reports": [node.report() for node in job.nodes]}
    run = run_in(*files.get(given, [job.lines]))
    assert stages(run.nodes[1]) == [("waiting", 0, 10), ("starting", 10, 20), ("training", 20, 300)]
    assert f"host-1 was {'45 s ahead' if ahead > 0 else '2 h 0 min behind'}" in words.caveats(run)[-1]


def test_without_the_roll_call_a_late_node_is_not_taken_for_a_wrong_clock():
    early, late = Job(2).start(10, trains_after=90), Job(2, at=60).start(70, trains_after=30)
    assert stages(run_in(early.nodes[0].lines, late.nodes[1].lines).nodes[1])[1] == ("starting", 70, 100)


@pytest.mark.parametrize("shared", [True, False], ids=["one file", "a file for each node"])
def test_runs_of_one_name_are_kept_apart(shared):
    jobs = [
        Job(2).start(10).finish(100, raised(1)),
        Job(2, at=99).start(110),  # restarted while the last was ending, and then killed
        Job(2, at=200).end(230, Outcome(200)),
        Job(2, at=240).start(250).finish(300),
    ]
    by_node = [[line for job in jobs for line in job.nodes[rank].lines] for rank in (1, 0)]
    runs = runs_in(*([[line for job in jobs for line in job.lines]] if shared else by_node))
    assert [run.outcome and run.outcome.exit_code for run in runs] == [0, 200, None, 1]
    assert [len(run.launchers) for run in runs] == [2] * 4


def test_jobs_that_run_at_once_are_kept_apart():
    jobs = [Job(2, name="a"), Job(2, name="b"), Job(0, name="a").add(0, 0, "x").add(0, 1, "y")]
    lines = [line for n, job in enumerate(jobs) for line in job.start(10 + n).finish(100 + n).lines]
    runs = runs_in(sorted(lines, key=lambda line: json.loads(line)["time"]))
    hosts = [(run.job, *(node.host for node in run.nodes)) for run in runs]
    assert hosts == [("a", "x", "y"), ("b", "host-0", "host-1"), ("a", "host-0", "host-1")]


def test_launchers_that_share_a_host_are_nodes_of_their_own():
    job = Job(0).add(0, 0, "box").add(0, 1, "box").start(10).finish(100)
    assert [(node.rank, len(node.pieces)) for node in run_in(job.lines).nodes] == [(0, 3), (1, 3)]


@pytest.mark.parametrize("order", [1, -1], ids=["oldest first", "newest first"])
def test_a_rotated_file_is_one_run(order):
    job = Job(2).start(10)
    cut = len(job.lines)
    job.tell(400, e.Found(STRAGGLER)).fail(500, raised(1)).start(510).finish(1000)
    run = run_in(*[job.lines[:cut], job.lines[cut:]][::order])
    assert spent(run) == [10, 10, 960, 20] and [code for node in run.nodes for _, code in node.exits] == [0, 0]


def test_a_finding_is_closed_by_the_end_of_its_own_code_in_its_own_attempt():
    slow = Finding("slow-input", "the ranks wait for their loader", "", severity="warning")
    job = Job(2).start(10).tell(50, e.Found(STRAGGLER)).tell(60, e.Found(slow))
    job.tell(80, e.TroubleEnded("straggler", "it keeps up")).fail(100, None).start(110)
    straggler, slow_input = run_in(job.tell(150, e.TroubleEnded("slow-input", "over")).lines).sightings
    assert (straggler.periods[0].ended_at, straggler.closing_text, straggler.nodes) == (EPOCH + 80, "it keeps up", 2)
    assert slow_input.periods[0].ended_at is None


@pytest.mark.parametrize("given", ["events", "report"])
def test_of_two_stragglers_only_the_one_that_caught_up_has_an_end(given):
    other = Finding("straggler", "the others wait for rank 1", "", severity="warning", rank=1)
    job = Job(2).start(10).tell(50, e.Found(STRAGGLER)).tell(60, e.Found(other))
    job.tell(80, e.TroubleEnded("straggler", "it keeps up", rank=1)).finish(100)
    sightings = run_in(job.lines if given == "events" else job.nodes[0].report()).sightings
    assert [one.periods[0].ended_at for one in sightings] == [None, EPOCH + 80]


def test_a_large_job_folds_to_its_odd_nodes():
    job = large_job(40)
    assert labels(run_in(job.lines)) == ["host-20", "host-3", "host-11", 36, "host-7", "spare-0"]
    assert labels(run_in(job.nodes[0].report())) == ["host-20", "host-3", "host-11", 36, "host-0", "spare-0"]


def test_nodes_that_all_differ_still_fit():
    job = Job(60).start(10)
    for node in job.nodes:
        node.emit(20, e.Found(Finding("shm-small", f"{node.host} has little", "", severity="warning", host=node.host)))
        node.end(100, Outcome(node.rank))
    run = run_in(job.lines)
    rows = folding.rows(run, Costs(run))
    assert len(rows) < 20 and sum(len(row.nodes) for row in rows) == 60 and not rows[-1].is_alike


def test_a_long_job_keeps_its_totals_and_its_rare_finding_in_a_small_page():
    job = long_job(500, size=1)
    rare = Job(1).start(30).tell(100, e.Found(STRAGGLER)).lines[-1]
    run = run_in([*job.lines[:4], rare, *job.lines[4:-1]])  # without its last line, which states the totals
    assert run.seconds_by_stage[Stage.TRAINING] == pytest.approx(540 * 500) and len(run.nodes[0].pieces) <= 301
    page = document.render([run], [], [])
    assert len(page) < 300_000 and STRAGGLER.message in page and "KeyError: 498" in page


def test_memory_does_not_grow_with_the_events(monkeypatch):
    monkeypatch.setattr(reader, "_MOST_LAUNCHERS", 20)
    started, *_, stage = Job(1).start(10).lines

    def lines(count):
        yield from (started for _ in range(count))
        for n in range(count):
            yield stage.replace("2026", str(2026 + n // 12)).replace("-01-", f"-{n % 12 + 1:02}-")
        at_the_last_line[count] = memory.held()

    at_the_last_line = {}
    for count in (320, 960):
        tracemalloc.start()
        try:
            reader.Reader().read("file", lines(count))
        finally:
            tracemalloc.stop()
    assert at_the_last_line[960] < 1.5 * at_the_last_line[320]


def test_the_reports_of_an_elastic_job_are_one_run_though_its_ranks_changed():
    job = Job(3, knows_its_rank=False).start(10)
    leaver = job.nodes.pop(1)
    job.fail(100, None, "node-left")
    left = leaver.report()
    job.start(110).finish(200)
    assert len(run_in(left, *(node.report() for node in job.nodes)).launchers) == 3


def test_without_the_roll_call_a_nodes_own_record_sets_no_clock_and_no_size():
    early, late = Job(2).start(10, trains_after=0), Job(2, at=60).start(70, trains_after=0)
    late.nodes[1].emit(
        80, e.AttemptEnded(AttemptRecord(0, 1, ("host-1",), 10, "failed", None, (), EPOCH + 70), False, "")
    )
    run = run_in(early.nodes[0].lines, late.nodes[1].lines)
    assert [launcher.started_at - EPOCH for launcher in run.launchers] == [60, 0] and run.size == 2


def page_of(*files):
    return document.render(runs_in(*files), [], [])


def test_the_host_that_cost_the_most_comes_first_among_many_harmless_ones():
    job = Job(300).start(10)
    for turn, node in enumerate([150, *range(250)]):
        began, lasts = (100, 3 * 3600) if not turn else (12_000 + 50 * turn, 30)
        slow = Finding("straggler", f"slow {turn}", "", (), "warning", node, node, f"host-{node}", cost=0.2)
        job.nodes[0].emit(began, e.Found(slow))
        job.nodes[0].emit(began + lasts, e.TroubleEnded("straggler", "over", node))
    page = page_of(job.finish(30_000).lines)
    assert labels(run_in(job.lines))[0] == "host-150" and page.index("host-") == page.index("host-150")
    assert page.partition("<h2>Findings")[2].partition("<p>")[2].startswith("slow 0<")


def test_nodes_that_lived_at_different_times_are_not_alike():
    job = Job(20).start(10)
    for number, came in enumerate((1000, 5000)):
        job.add(came, 20, f"visitor-{number}", knows_its_rank=False).nodes.pop().end(came + 60, Outcome(143))
    assert labels(run_in(job.finish(10_000).lines)) == [20, "visitor-0", "visitor-1"]


def test_the_report_of_a_node_that_left_is_not_taken_for_the_job():
    job = Job(4).start(10)
    left = terminated(15, "host-2", 2)
    job.fail(100, left.cause, "node-left", goes_on=False).end(100, left)
    assert "ended on host-2" in page_of(job.nodes[2].report()) and "1 of the job's 4 nodes" in page_of(
        job.nodes[2].report()
    )
    assert "was stopped" in page_of(job.lines) and "may have gone on" not in page_of(job.lines)


def test_a_lost_lead_is_the_cause_though_no_attempt_ended():
    job = Job(3).start(10)
    job.nodes.pop(0)
    (attempt,) = run_in(job.tell(500, e.LeadLost("host-0")).lines).attempts
    assert (attempt.ending, attempt.cause.host, attempt.duration) == ("node-lost", "host-0", 490)


def test_a_lost_lead_is_the_cause_of_a_job_that_never_formed_again():
    gave_up = Outcome(200, Finding("master-unreachable", "the master cannot be reached", ""))
    page = page_of(Job(3).start(10).lose(500, 0).end(1400, gave_up).lines)
    assert page.index("node 0 (host-0) was lost") < page.index("the master cannot be reached")
