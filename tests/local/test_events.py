"""--events, --report and the stages on one node. --per-node spares a job the import of torch."""

import json
import os
import re
import signal
import time

import pytest

from tests.conftest import unavailable
from tests.lab import scripts
from tests.lab.monitoring import await_stages, events_in, named, parse_events, seconds, stages
from tests.lab.processes import full_pipe, until
from tests.pods.test_releases import earlier  # noqa: F401

FAILS_ON_CUE = 'say("up", attempt); wait_for(f"end{attempt}"); sys.exit(7)'
LAST_LINE = (
    r"ptlaunch: the job succeeded after (\d+) restarts?, and lost (at least )?([\d.]+) s(?: in [a-z ]+|: .*)\n\Z"
)


@pytest.fixture
def events(tmp_path):
    return tmp_path / "events.jsonl"


@pytest.fixture
def launch(start, script):
    return lambda body, *options, **env: start("ptlaunch", "--per-node", *options, script(body), **env)


@pytest.mark.quick
def test_a_restart_in_the_events_the_report_status_and_the_last_line(start, script, touch, events):
    body = """
        wait_for(f"train{attempt}"); dist.init_process_group("gloo"); wait_for(f"end{attempt}")
        if attempt == 0: raise ValueError("boom")
        dist.destroy_process_group()
    """
    began = time.time()
    job = start("ptlaunch", "--warm", "--max-restarts=3", "--events", events, script(body, scripts.TORCH))
    await_stages(events, "starting")
    touch("train0")
    await_stages(events, "starting", "training")
    touch("end0")
    job.says("attempt 1 starts")

    until(job.report_path.exists)
    with job.report_path.open() as first_report:
        status = start("ptlaunch", "status").succeeds().out
        assert "attempt 1, 2 restarts left" in status
        assert re.search(r"^0 +\d{4}-\d\d-\d\d \d\d:\d\d:\d\d .* failed +worker-exception: .*boom", status, re.M)
        status = json.loads(start("ptlaunch", "status", "--json").succeeds().out)
        assert stages(events_in(events)) == ["starting", "training", "recovering"]
        touch("train1")
        await_stages(events, "starting", "training", "recovering", "training")
        touch("end1")
        report = job.succeeds(quietly=False).report
        so_far = json.load(first_report)  # it was replaced, and not written over

    assert (so_far["exit_code"], so_far["ended_at"]) == (None, None)
    assert so_far["attempts"] == status["attempts"] == report["attempts"][:1]
    assert status["restarts_left"] == 2

    assert (report["job"], report["platform"], report["exit_code"]) == ("job.py", "local", 0)
    assert all(report["versions"][name] for name in ("ptlaunch", "python", "torch"))
    first, second = report["attempts"]
    moments = [report["started_at"], first["started_at"], first["ended_at"], second["started_at"], report["ended_at"]]
    times = [began, *map(seconds, moments), time.time()]
    assert times == sorted(times)
    assert sum(report["seconds_by_stage"].values()) == pytest.approx(times[-2] - times[1], abs=0.1)
    assert [span["stage"] for span in report["stages"]] == ["waiting", *stages(events_in(events))]

    told = [event for event in events_in(events) if event["event"] not in ("stage", "waiting", "still-waiting", "note")]
    assert [(event["event"], event["attempt"]) for event in told] == [
        ("started", 0),
        ("attempt-started", 0),
        ("stopping", 0),
        ("attempt-ended", 0),
        ("attempt-started", 1),
        ("attempt-ended", 1),
        ("ended", 1),
    ]
    assert {(event["job"], event["node"]) for event in told} == {("job.py", 0)}

    restarts, at_least, lost = re.search(LAST_LINE, job.err).groups()
    assert (restarts, at_least) == ("1", "at least ")  # it has no steps to show what was done again
    assert float(lost) == pytest.approx(report["seconds_by_use"]["recovering"], abs=0.6)
    assert report["seconds_by_use"]["recovering"] >= report["seconds_by_stage"]["recovering"] - 0.6


def assert_alike(old, new):
    """Of times and versions, only the type can be the same. Keys may be added."""
    for key, value in old.items():
        if key.endswith(("_at", "_times")) or "seconds" in key or key in ("duration", "versions"):
            assert type(value) is type(new[key]), key
        elif key == "evidence":
            assert new[key][: len(value)] == value
        elif key == "cause" and value:
            assert_alike(value, new[key])
        elif key in ("findings", "stages"):
            for old_part, new_part in zip(value, new[key], strict=True):
                assert_alike(old_part, new_part)
        else:
            assert value == new[key], key


@pytest.mark.quick
def test_the_report_keeps_all_that_an_earlier_release_wrote(start, script, earlier):  # noqa: F811
    argv = ("--per-node", "--max-restarts=1", script('raise ValueError(f"boom {attempt}")'))
    old, new = (start(*launcher, *argv, PTLAUNCH_JOIN_TIMEOUTS=1).report for launcher in (earlier, ["ptlaunch"]))
    assert [finding["code"] for finding in old["findings"]] == ["bad-setting", "worker-exception", "worker-exception"]
    for old_attempt, new_attempt in zip(old.pop("attempts"), new["attempts"], strict=True):
        assert_alike(old_attempt, new_attempt)
    assert_alike(old, new)


@pytest.mark.parametrize("name", ["-", "/dev/stderr"])
def test_on_standard_error_the_verdict_is_still_last(launch, name):
    job = launch("sys.exit(7)", f"--events={name}")
    job.fails(7, "worker-exit")
    assert "and lost" not in job.err
    told = parse_events(line for line in job.err.splitlines() if line.startswith("{"))
    assert (told[0]["event"], told[-1]["event"], told[-1]["exit_code"]) == ("started", "ended", 7)
    assert job.out == ""


def test_a_log_on_standard_output_is_not_overwritten(launch):
    job = launch('say("x" * 2000)', "--events=/dev/stdout", "--report=/dev/stdout").succeeds()
    lines = job.out.splitlines()
    assert "x" * 2000 in lines and '  "exit_code": 0,' in lines
    assert named(parse_events(line for line in lines if line.startswith('{"')), "started")
    assert "succeeded after" not in job.err


def test_the_lines_survive_rotation_and_a_kill(launch, touch, events, tmp_path):
    job = launch(FAILS_ON_CUE, "--no-probe", "--max-restarts=1", "--events", events)
    await_stages(events, "starting", "training")  # with no probe, workers that run are taken to train
    events.rename(tmp_path / "rotated")
    touch("end0")
    await_stages(events, "recovering", "training")
    job.signal(signal.SIGKILL)
    job.wait()
    assert [event["attempt"] for event in named(events_in(tmp_path / "rotated"), "attempt-started")] == [0]
    assert [event["attempt"] for event in named(events_in(events), "attempt-started")] == [1]
    assert events.read_text().endswith("}\n")


def test_a_signal_ends_the_attempt_in_the_events(launch, events):
    job = launch(scripts.HOLD, "--max-restarts=1", "--events", events)
    job.says("^up")
    job.signal(signal.SIGTERM)
    job.fails(143, "terminated")
    received, attempt, ended = events_in(events)[-3:]
    assert (received["signal"], attempt["ended"], attempt["goes_on"]) == ("SIGTERM", "terminated", False)
    assert (ended["exit_code"], ended["attempt"]) == (143, 0)


@pytest.mark.parametrize("variable", ["PTLAUNCH_EVENTS", "PET_EVENTS"])
def test_a_bad_setting_still_ends_the_events(launch, events, variable):
    launch("pass", "--metrics-port=many", **{variable: events}).fails(2, "bad-setting")
    started, ended = events_in(events)
    assert (started["event"], ended["event"], ended["cause"]["code"]) == ("started", "ended", "bad-setting")


def test_a_command_that_is_never_seen_to_train_does_not_lose_its_whole_run(launch):
    job = launch("time.sleep(2) if attempt else sys.exit(1)", "--max-restarts=1").succeeds(quietly=False)
    _, at_least, lost = re.search(LAST_LINE, job.err).groups()
    assert at_least and float(lost) < job.report["attempts"][1]["duration"]


def test_a_command_that_starts_its_own_ranks_has_the_same_stages(start, script, touch, events):
    body = """
        def work(index):
            dist.init_process_group("gloo", rank=index, world_size=1); wait_for("finish"); dist.destroy_process_group()
        if not os.path.exists("never"):
            torch.multiprocessing.start_processes(work, nprocs=1, start_method="fork")
    """
    options = ("--warm", "--nproc-per-node=2", "--max-restarts=1", "--events", events)
    job = start("ptlaunch", *options, script(body, scripts.TORCH))
    await_stages(events, "starting", "training")
    touch("finish")
    assert "succeeded after" not in job.succeeds(quietly=False).err


@pytest.mark.quick
def test_a_full_disk_is_told_of_once(launch):
    job = launch("sys.exit(7)", "--max-restarts=1", "--events=/dev/full")
    job.fails(7, "worker-exit")
    assert job.err.count("events cannot be written to /dev/full (--events): No space left") == 1


def test_a_fifo_with_no_reader_holds_up_nothing(launch, events):
    os.mkfifo(events)
    job = launch("sys.exit(7)", "--events", events)
    job.fails(7, "worker-exit")
    assert "the last events could not be written" in job.err


def test_a_stalled_reader_holds_up_nothing(start, script):
    with full_pipe() as (_, writer):
        descriptor = writer.fileno()
        options = ("--per-node", "--max-restarts=1", f"--events=/dev/fd/{descriptor}")
        job = start("ptlaunch", *options, script("sys.exit(1 - attempt)"), pass_fds=[descriptor])
        assert re.search(LAST_LINE, job.succeeds(quietly=False).err)
    assert "the last events could not be written" in job.err


def test_events_go_on_once_a_full_disk_has_room(start, script, touch, tmp_path, why_not_isolated):
    if why_not_isolated:
        unavailable(why_not_isolated)
    (tmp_path / "disk").mkdir()
    page = os.sysconf("SC_PAGESIZE")
    fill = f"""
        mount -t tmpfs -o size={4 * page} disk disk
        printf '%{page - 20}s\\n' earlier > disk/events; head -c {3 * page} /dev/zero > disk/filler
        "$@" || cp disk/events events
    """
    body = 'wait_for("room"); os.remove("disk/filler"); sys.exit(7)'
    launcher = ("ptlaunch", "--per-node", "--events=disk/events", script(body))
    job = start("unshare", "--mount", "sh", "-ec", fill, "-", *launcher)
    job.says("events cannot be written")
    touch("room")
    job.says(r"error\[worker-exit\]")
    job.wait()
    _, torn, *lines = (tmp_path / "events").read_text().splitlines()
    told = parse_events(lines)
    assert len(torn) == 19
    assert told[0]["event"] == "dropped" and told[0]["events"] >= 1
    assert told[-1]["exit_code"] == 7
