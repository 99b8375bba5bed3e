"""Signals under a shell script, and what it leaves behind."""

import signal

import pytest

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
def test_the_script_saves_and_then_the_wrapper_stops_too(start, script, touch, shell, wrapper, last):
    script(SAVES)
    job = start("ptlaunch", "--shutdown-timeout=1h", "--", shell, "-c", wrapper)
    job.says("^up")
    job.signal(signal.SIGTERM)
    job.says("^signalled")
    touch("finish")
    job.fails(143, "terminated")
    assert job.out == "up\nsignalled\nsaved\n" + last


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
    assert "left running: sleep" in start("ptlaunch", "--", "sh", "-c", "setsid sleep 600 &").succeeds().err
    assert "left running" not in start("ptlaunch", "--", "true").succeeds().err
