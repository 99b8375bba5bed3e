"""A healthy job in awkward surroundings: disks, readers, limits and bugs of the launcher's own."""

import fcntl
import json
import os
import shutil
import signal
import subprocess

import psutil
import pytest

from ptlaunch.agent import control
from tests.conftest import unavailable
from tests.lab import scripts
from tests.lab.processes import PATIENCE, full_pipe, is_gone, patched, until

FAILS_ONCE = 'say("up", attempt); wait_for("go"); sys.exit(3 if attempt == 0 else 0)'


@pytest.fixture
def small_tmp(why_not_isolated, start, tmp_path):
    """The words that give a command a TMPDIR of its own, with little room.

    It can move only to its own /dev/shm. In the shared /tmp, every other test's `ptlaunch status` would find it.
    """
    if why_not_isolated:
        unavailable(why_not_isolated)
    mounts = f"""
        mount --bind {tmp_path} {tmp_path}; mount --rbind /tmp /tmp; mount -o remount,bind,ro /tmp
        mount -t tmpfs shm /dev/shm; mount -t tmpfs -o size=256k,nr_inodes=64 tmp {start.folder}
    """
    return ["unshare", "-m", "sh", "-ec", f'{mounts} "$@"', "-"]


FILL = {"bytes": 'cat /dev/zero > "$TMPDIR/bytes"', "inodes": "while mktemp; do :; done"}


@pytest.mark.parametrize("fill", FILL.values(), ids=FILL)
@pytest.mark.quick
def test_a_full_tmp(start, script, small_tmp, fill):
    path = script("os.system('ptlaunch status --check --pid %d' % os.getppid())")
    job = start(*small_tmp, "sh", "-c", f"({fill}) >/dev/null 2>&1; exec ptlaunch {path}")
    assert job.succeeds().out == "running\n"


def test_a_tmp_that_fills_before_a_restart_costs_no_evidence(start, script, small_tmp):
    path = script(f"if attempt == 0: os.system({FILL['bytes']!r}); sys.exit(3)\nos.abort()")
    job = start(*small_tmp, "ptlaunch", "--max-restarts=1", "--no-template", path)
    job.fails(134, "worker-signal", scripts.line_of(path, "os.abort"))


@pytest.mark.parametrize("then", ["nothing", "another user takes its name"])
def test_a_cleaned_tmp(start, script, touch, then):
    job = start("ptlaunch", "--max-restarts=1", script(FAILS_ONCE))
    job.says("^up 0")
    (folder,) = start.folder.glob("ptlaunch-run-*")
    job.main.suspend()
    shutil.rmtree(folder)
    if then != "nothing":
        if os.geteuid():
            unavailable("only root can give a folder away")
        folder.mkdir()
        os.chown(folder, 12345, 12345)
    job.main.resume()
    until(lambda: start("ptlaunch", "status", "--check", f"--pid={job.main.pid}").wait() == 0)
    assert then == "nothing" or not list(folder.iterdir())
    touch("go")
    assert job.succeeds(quietly=False).out == "up 0\nup 1\n" and job.warnings == ["worker-exit"]


def test_a_cleaned_tmp_on_a_slow_disk(start, script):
    slow = """
import time, ptlaunch.supervisor.run_folder as f
plain = f.RunFolder._make_what_is_missing

def slowly(self, path):
    made = plain(self, path)
    if made and self.path:
        print("mending", flush=True)
        time.sleep(f._SLOWEST_DISK + 1)
    return made
f.RunFolder._make_what_is_missing = slowly
"""
    job = start(*patched(slow), "--per-node", script(scripts.HOLD))
    job.says("^up")
    (folder,) = start.folder.glob("ptlaunch-run-*")
    (folder / control.NAME).unlink()
    job.says("^mending")
    until(lambda: start("ptlaunch", "status", "--check", f"--pid={job.main.pid}").wait() == 0)


@pytest.mark.parametrize("code", [0, 7])
def test_a_log_whose_reader_has_gone(start, script, code):
    reading, writing = os.pipe()
    os.close(reading)
    job = start("ptlaunch", "--no-template", "--per-node", script(f"sys.exit({code})"), stdout=writing, stderr=writing)
    os.close(writing)
    assert job.wait() == job.report["exit_code"] == code


@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.quick
def test_a_stalled_reader_holds_up_nothing_and_then_gets_every_line(start, script, touch, blocking):
    with full_pipe(blocking) as (reading, writing):
        job = start("ptlaunch", "--per-node", "--max-restarts=1", script(FAILS_ONCE), stderr=writing)
        job.says("^up 0")
        assert start("ptlaunch", "status", "--check", f"--pid={job.main.pid}").wait() == 0
        touch("go")
        job.says("^up 1")
        until(job.report_path.exists)
        writing.close()
        log = reading.read().decode()
    assert job.wait() == 0 and log.endswith("in recovering\n")
    assert "restart 1 of 1" in log and "this is node 0\n" in log


def test_sigterm_with_a_stalled_reader(start, script):
    body = 'signal.signal(15, lambda *_: sys.exit(say("saved"))); say("up"); time.sleep(600)'
    with full_pipe() as (_, writing):
        job = start("ptlaunch", "--per-node", "--shutdown-timeout=1h", script(body), stderr=writing)
        job.says("^up")
        job.signal(signal.SIGTERM)
        assert job.wait() == job.report["exit_code"] == 143 and job.out == "up\nsaved\n"


def test_a_report_that_cannot_be_written_does_not_hold_back_the_verdict(start, tmp_path):
    os.mkfifo(tmp_path / "report")
    job = start("ptlaunch", "--per-node", "--shutdown-timeout=1h", "--report=report", "--", "false")
    job.says("waiting for report to be written")
    job.signal(signal.SIGTERM)
    job.fails(1, "worker-exit")


LINES = 'for n in range(3000): say(n, "x" * 100)\ntouch("written")'


def test_tee_waits_for_a_slow_reader(start, script, tmp_path):
    """It reads for longer than the time that a stalled reader is given."""
    job = start("ptlaunch", "--tee=1", "--shutdown-timeout=1", script(LINES), stdout=subprocess.PIPE)
    until((tmp_path / "written").exists)
    reader = "import sys, time\nfor line in sys.stdin: time.sleep(0.006); print(line[:20])"
    assert len(start("python", "-c", reader, stdin=job.popen.stdout).succeeds().out.splitlines()) == 3000
    job.succeeds()


def test_tee_loses_nothing_when_its_files_are_cleaned_away(start, script, touch):
    path = script('say("up"); wait_for("go")\n' + LINES)
    job = start("ptlaunch", "--tee=1", path)
    job.says("up$")
    for log in start.folder.rglob("*.log"):
        log.unlink()
    touch("go")
    assert len(job.succeeds().out.splitlines()) == 3001


def test_tee_says_where_the_lines_are_that_a_stalled_reader_never_took(start, script, tmp_path):
    job = start("ptlaunch", "--tee=1", "--log-dir=logs", script(LINES), stdout=subprocess.PIPE)
    job.says("waiting for the log's reader")
    job.signal(signal.SIGTERM)
    assert job.succeeds(quietly=False).warnings == ["log-unread"]
    (path,) = job.says(r"they are in (\S+)")
    assert len((tmp_path / path).read_text().splitlines()) == 3000


def test_a_command_on_a_hung_mount_leaves_the_launcher_awake(start, script):
    """A lease makes every `open` of the file wait, as a dead file server does."""
    path = script("#!/bin/sh\necho ran", "", "slow.sh")
    previous = signal.signal(signal.SIGIO, signal.SIG_IGN)
    with open(path) as held:
        fcntl.fcntl(held, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        job = start("ptlaunch", "--per-node", "--", path)
        until(lambda: fcntl.fcntl(held, fcntl.F_GETLEASE) != fcntl.F_WRLCK)
        until(lambda: start("ptlaunch", "status", "--check", f"--pid={job.main.pid}").wait() == 0)
        until(lambda: len(job.descendants()) == 2)  # the stand-in, and the command that cannot be loaded
        processes = job.descendants()
        job.signal(signal.SIGTERM)
        job.fails(143, "terminated")
    signal.signal(signal.SIGIO, previous)
    assert not job.out and all(map(is_gone, processes))


def test_a_program_that_is_still_being_written_is_tried_again(start, tmp_path):
    program = shutil.copy("/bin/true", tmp_path / "true")
    launcher = patched(
        "import ptlaunch.diagnosis.failure.spawning as s; plain = s.may_pass\n"
        "s.may_pass = lambda error: print('try', flush=True) or plain(error)"
    )
    with open(program, "ab"):
        job = start(*launcher, "--per-node", "--", program)
        job.says("^try")
    job.succeeds()


def test_a_lasting_failure_to_spawn_is_the_nodes_and_costs_a_restart(start, tmp_path):
    program = shutil.copy("/bin/true", tmp_path / "true")
    with open(program, "ab"):
        job = start("ptlaunch", "--per-node", "--max-restarts=1", "--", program)
        job.fails(201, "spawn-failed", "Text file busy")
    assert len(job.report["attempts"]) == 2


@pytest.mark.parametrize("limit", [20, 32])
def test_too_few_descriptors(start, limit):
    job = start(
        "prlimit", f"--nofile={limit}", "ptlaunch", "--nproc-per-node=24", "--shutdown-timeout=2", "--", "sleep", "600"
    )
    job.fails(201, "spawn-failed", "Too many open files", "ulimit -n")


def test_few_descriptors_are_enough(start):
    start("prlimit", "--nofile=32", "ptlaunch", "--nproc-per-node=8", "--", "sleep", "1").succeeds()


def test_a_low_soft_limit_on_descriptors_is_only_the_workers(start):
    job = start("prlimit", "--nofile=32:4096", "ptlaunch", "--nproc-per-node=12", "--", "sh", "-c", "ulimit -n")
    assert job.succeeds().out.split() == ["32"] * 12


def test_a_child_with_its_own_session_and_no_environment_is_ended(start, script):
    body = 'import subprocess; say(subprocess.Popen(["/bin/sleep", "600"], env={}, start_new_session=True).pid)'
    job = start("ptlaunch", "--per-node", "--shutdown-timeout=1", script(body)).succeeds()
    assert f"left running: sleep ({job.out.strip()})" in job.err and not psutil.pid_exists(int(job.out))


@pytest.fixture
def make_unkillable():
    """A tracer hears of a death before the parent does, and can keep it from ever being told."""
    tracers = []

    def make_unkillable(pid):
        code = f"import ctypes; print(ctypes.CDLL(None).ptrace(0x4206, {pid}, 0, 0), flush=True); input()"
        tracers.append(subprocess.Popen(["python3", "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        if tracers[-1].stdout.readline() != b"0\n":
            unavailable("this needs ptrace")
        return lambda: tracers[-1].communicate(b"\n", PATIENCE)

    yield make_unkillable
    for tracer in tracers:
        tracer.kill()
        tracer.wait()


@pytest.mark.parametrize("restarts", [0, 1])
@pytest.mark.quick
def test_an_unkillable_worker_is_named_and_no_attempt_starts_beside_it(start, script, touch, make_unkillable, restarts):
    body = 'say("up", attempt, rank, os.getpid()); wait_for("go")\nif attempt == 0: time.sleep(600 * rank); sys.exit(3)'
    job = start("ptlaunch", "--nproc-per-node=2", "--shutdown-timeout=1", f"--max-restarts={restarts}", script(body))
    (pid,) = job.says(r"^up 0 1 (\d+)")
    release = make_unkillable(pid)
    touch("go")
    job.says(rf"warning\[unkillable-process\]: rank 1 \(process {pid}\)")
    if not restarts:
        job.fails(3, "worker-exit", "rank 0")
        return
    job.says("waiting for the last attempt's processes")
    status = json.loads(start("ptlaunch", "status", "--json", f"--pid={job.main.pid}").succeeds().out)
    assert status["state"] == "forming" and "up 1" not in job.out
    release()
    job.succeeds(quietly=False).says("^up 1", 2)
    assert job.warnings == ["unkillable-process", "worker-exit"]


BOOM = "def boom(*_, **__): raise KeyError('planted')\n"
SIDE_WORK = {
    "survey": "import ptlaunch.workers.watching.inspection as i; i._with_sighting = boom",
    "view": "import ptlaunch.rollcall.lead.overview as o; o.running = boom",
    "diagnosis": "import ptlaunch.diagnosis.failure.verdict as v; v.mismatch = boom",
    "sampling": "import ptlaunch.workers.worker as w; w.Worker.poll = boom",
    "probe": "import ptlaunch.workers.worker as w; w.Worker.take = boom",
    "wording": "import ptlaunch.report.wording as w; plain = w.of\n"
    "w.of = lambda event: plain(event) if hasattr(event, 'finding') else boom()",
}


@pytest.mark.parametrize("bug", SIDE_WORK.values(), ids=SIDE_WORK)
def test_a_bug_in_side_work_is_a_warning(start, script, touch, bug):
    job = start(*patched(BOOM + bug), "--per-node", "--stall-report=1", script(scripts.HOLD))
    job.says("^up")
    start("ptlaunch", "status", f"--pid={job.main.pid}")
    job.says(r"warning\[internal-error\].*the job goes on\n  KeyError: 'planted'")
    touch("finish")
    assert job.wait() == 0 and "Traceback" not in job.err
    places = 2 if bug is SIDE_WORK["wording"] else 1  # the console and the journal
    assert job.warnings == ["internal-error"] * places


@pytest.mark.parametrize(
    "place", ["rollcall.member.member.Member", "rollcall.lead.lead.Lead", "workers.group.WorkerGroup"]
)
@pytest.mark.quick
def test_a_bug_in_vital_work_lets_the_workers_save_and_is_reported(start, script, touch, place):
    module, _, kind = f"ptlaunch.{place}".rpartition(".")
    bug = f"import os; from {module} import {kind} as K; plain = K.tick\n"
    bug += "K.tick = lambda *args: (boom if os.path.exists('break') else plain)(*args)"
    body = 'signal.signal(15, lambda *_: (time.sleep(0.5), say("saved"), sys.exit())); say("up"); time.sleep(600)'
    job = start(*patched(BOOM + bug), "--per-node", script(body))
    job.says("^up")
    touch("break")
    job.fails(204, "internal-error", "KeyError: 'planted'", "in boom")
    assert job.out == "up\nsaved\n" and job.report["cause"]["code"] == "internal-error"


def test_a_storm_of_status_requests_is_answered_whole(start, script, touch):
    counting = "import ptlaunch.workers.watching.inspection as i; plain = i.views\n"
    counting += "i.views = lambda *args: print('survey', flush=True) or plain(*args)"
    job = start(*patched(counting), "--per-node", script(scripts.HOLD))
    job.says("^up")
    (folder,) = start.folder.glob("ptlaunch-run-*")
    job.main.suspend()
    lines = [control._connect(str(folder), PATIENCE) for _ in range(300)]
    for number, line in enumerate(lines):
        line.sendall(b"status\n" if number % 2 else b"check\n")
    job.main.resume()
    answers = [json.loads(line.makefile("rb").readline()) for line in lines]
    assert [(answer["state"], len(answer["ranks"])) for answer in answers] == [("running", 0), ("running", 1)] * 150
    touch("finish")
    assert job.succeeds().out.count("survey") == 1


def test_the_reaper_leaves_a_commands_exit_status_to_its_caller(start):
    code = """
import asyncio
from ptlaunch.supervisor import commands
from ptlaunch.supervisor.children import Children
from ptlaunch.supervisor.nonblocking import in_thread

async def main():
    Children()
    # Its output stays open, so the reaper comes first.
    print((await in_thread(commands.run, ["sh", "-c", "sleep 0.3 & exit 7"], 100)).status)
asyncio.run(main())
"""
    assert start("python", "-c", code).succeeds().out == "7\n"
