"""Signals under a shell script, and what it leaves behind."""

import signal

import pytest

from tests.lab import scripts
from tests.lab.processes import until

SAVES = """
def save(*_): say("signalled"); wait_for("finish"); say("saved"); sys.exit(0)
signal.signal(signal.SIGTERM, save); say("up"); time.sleep(600)
"""


@pytest.mark.parametrize(
    ("shell", "wrapper", "last"),
    [
        ("sh", "python job.py; echo published", ""),
        ("bash", "for n in 1 2; do python job.py | cat; done; echo published", ""),
        ("bash", "trap 'echo cleaned' EXIT; python job.py; echo published", "cleaned\n"),
        ("bash", "trap 'kill $!; wait; echo trapped; exit' TERM; python job.py & wait; echo published", "trapped\n"),
        ("bash", "sh -c 'python job.py; echo inner'; echo published", ""),
    ],
    ids=["plain", "sweep", "exit-trap", "forwards", "nested"],
)
@pytest.mark.quick
def test_the_script_saves_and_then_the_wrapper_stops_too(start, script, touch, shell, wrapper, last):
    script(SAVES)
    job = start("ptlaunch", "--shutdown-timeout=1h", "--", shell, "-c", wrapper)
    job.says("^up")
    job.signal(signal.SIGTERM)
    job.says("^signalled")
    touch("finish")
    job.fails(143, "terminated")
    assert job.out == "up\nsignalled\nsaved\n" + last


TALKS_AS_IT_SAVES = """
def save(*_):
    for line in range(3000): say(line, "." * 80)
    touch("saved"); sys.exit(0)
signal.signal(signal.SIGTERM, save); touch("up"); time.sleep(600)
"""
READS_LINES = "trap : TERM; while read line; do echo $line; done"


@pytest.mark.parametrize(
    ("wrapper", "lines"),
    [
        ('trap : TERM; out=$(python job.py); echo "$out"', 3000),
        ("out=$(python job.py | cat); echo published", 0),
        (f"{READS_LINES} < <(python job.py)", 3000),
        (f"{READS_LINES} < <(torchrun --standalone job.py)", 3000),
        ("python -c \"import subprocess; subprocess.check_output(['torchrun', 'job.py'])\"; echo published", 0),
    ],
    ids=["substitution", "no-trap", "read-loop", "of-torchrun", "python-reads"],
)
def test_a_wrapper_that_reads_the_scripts_output_does_not_block_its_save(start, script, tmp_path, wrapper, lines):
    script(TALKS_AS_IT_SAVES)
    job = start("ptlaunch", "--", "bash", "-c", wrapper)
    until((tmp_path / "up").exists)
    job.signal(signal.SIGTERM)
    job.fails(143, "terminated")
    assert (tmp_path / "saved").exists() and len(job.out.splitlines()) == lines


def test_the_ranks_of_a_spawn_that_the_scan_missed_save_before_their_script_stops(start, script):
    body = """
        def save(*_): time.sleep(0.5); say("saved"); os._exit(0)
        def work(index):
            dist.init_process_group("gloo", init_method="tcp://127.0.0.1:23457", rank=index, world_size=2)
            signal.signal(15, save); say("up"); time.sleep(600)
        getattr(torch.multiprocessing, "start_processes")(work, nprocs=2, start_method="fork")
    """
    job = start("ptlaunch", script(body, scripts.TORCH))
    job.says("^up", 2)
    job.signal(signal.SIGTERM)
    job.fails(143, "terminated")
    assert job.out.count("saved") == 2


@pytest.mark.parametrize(("trap", "answer"), [("USR1", "^trapped"), ("EXIT", "SIGUSR1 was not passed to rank 0")])
def test_sigusr1_reaches_a_wrappers_trap_and_never_kills_it(start, script, touch, trap, answer):
    script('say("up"); wait_for("finish")')
    job = start("ptlaunch", "--", "bash", "-c", f"trap 'echo trapped' {trap}; python job.py & wait; wait")
    job.says("^up")
    job.signal(signal.SIGUSR1)
    job.says(answer)
    touch("finish")
    job.succeeds()


def test_it_says_what_it_ends_after_a_success(start):
    job = start("ptlaunch", "--shutdown-timeout=1", "--", "sh", "-c", "setsid sleep 600 &")
    assert "ended what the workers left running: sleep" in job.succeeds().err
    assert "left running" not in start("ptlaunch", "--", "true").succeeds().err


@pytest.mark.parametrize(("detach", "code"), [("nohup", 0), ("setsid", 0), ("setsid", 3)])
@pytest.mark.quick
def test_an_upload_that_is_left_running_may_end(start, touch, tmp_path, detach, code):
    upload = "until [ -e finish ]; do sleep 0.1; done; touch uploaded"
    job = start(
        "ptlaunch", "--per-node", "--shutdown-timeout=1h", "--", "sh", "-c", f"{detach} sh -c '{upload}' & exit {code}"
    )
    job.says("waiting up to --shutdown-timeout for what the workers left running")
    touch("finish")
    assert job.wait() == code and (tmp_path / "uploaded").exists() and "ended what" not in job.err


def test_a_signal_ends_the_wait_for_what_is_left_running(start):
    job = start("ptlaunch", "--per-node", "--shutdown-timeout=1h", "--", "sh", "-c", "setsid sleep 600 &")
    job.says("left running: sleep")
    job.signal(signal.SIGTERM)
    assert "ended what the workers left running" in job.succeeds().err


def test_a_ranks_child_has_its_time_after_sigterm(start, script, touch, tmp_path):
    script("signal.signal(15, lambda *_: (wait_for('finish'), sys.exit(touch('saved')))); touch('up'); time.sleep(600)")
    text = "python job.py & until [ -e up ]; do sleep 0.1; done; exit 3"
    job = start("ptlaunch", "--per-node", "--shutdown-timeout=1h", "--", "sh", "-c", text)
    job.says("left running: python")
    touch("finish")
    assert job.wait() == 3 and (tmp_path / "saved").exists()
