"""--health-check on one node. tests/pods/test_hardware.py has it on several."""

import signal

import psutil
import pytest

from tests.lab.processes import is_gone, until

LIGHT = ("--per-node", "--")


@pytest.mark.quick
def test_checks_run_in_order_before_each_attempt_and_once_between_two(start, tmp_path):
    checks = ["--health-check", "'echo' a >> log && echo 'b' >> 'log'", "--health-check=echo c >> log"]
    command = "echo run >> log; test $TORCHELASTIC_RESTART_COUNT = 1"
    start("ptlaunch", "--max-restarts=1", *checks, *LIGHT, "sh", "-c", command).succeeds(quietly=False)
    assert (tmp_path / "log").read_text().split() == ["a", "b", "c", "run"] * 2


@pytest.mark.parametrize(
    ("check", "texts"),
    [
        ("seq 3000000; printf 'bad \\033]0;\\377'; exit 3", ["code 3", "it printed: 3000000", r"bad \x1b]0;"]),
        ("no-such-tool", ["code 127", "not found"]),
        ("kill -SEGV $$", ["killed by SIGSEGV"]),
    ],
    ids=["noisy", "missing", "crashes"],
)
@pytest.mark.parametrize("way", [["--max-restarts=2"], ["--exec"]], ids=str)
@pytest.mark.quick
def test_a_failure_ends_one_node_before_anything_runs(start, check, texts, way):
    job = start("ptlaunch", *way, "--health-check", check, *LIGHT, "echo", "ran")
    assert len(job.fails(201, "health-check", *texts)) < 1000 and not job.out


@pytest.mark.parametrize("ending", ["time-out", "signal"])
def test_a_check_that_hangs_is_told_of_and_leaves_nothing(start, tmp_path, ending):
    limit = "--health-check-timeout=" + ("1" if ending == "time-out" else "1h")
    job = start("ptlaunch", limit, "--health-check=sleep 600 & echo $! > pid; echo probing; wait", *LIGHT, "true")
    pid = int(until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text()))
    if ending == "signal":
        job.says("waiting for the health check `sleep 600")
        job.signal(signal.SIGTERM)
        job.fails(143, "terminated")
    else:
        job.fails(201, "health-check", "did not end within 1 s", "probing")
    until(lambda: not psutil.pid_exists(pid) or is_gone(psutil.Process(pid)))


@pytest.mark.parametrize("text", ["touch ok", '"touch ok"\r', "\ufeffcd .\r\ntouch ok\r\n", "touch ok; sleep 600 &"])
def test_a_variable_as_people_write_it(start, text):
    start("ptlaunch", *LIGHT, "ls", "ok", PTLAUNCH_HEALTH_CHECK=text).succeeds()


def test_an_empty_command_is_refused(start):
    start("ptlaunch", "--health-check=", "true").fails(2, "bad-setting", "--health-check", "a shell command")


def test_doctor_runs_every_check(start):
    doctor = start("ptlaunch", "doctor", "--health-check=echo no fan; false", "--health-check=true")
    assert doctor.wait() == 1 and "`true` passes" in doctor.out and "it printed: no fan" in doctor.out
