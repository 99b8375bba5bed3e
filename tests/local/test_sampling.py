"""`status --watch` and `stacks --sample`, on jobs that need no torch."""

import json
import os
import pty

import pytest

from tests.lab.processes import until
from tests.lab.scripts import line_of

SPINS_OR_SLEEPS = """
say("up")
while not os.path.exists("finish"):
    if rank: sum(range(10**6))  # spins
    else: time.sleep(0.05)  # sleeps
"""


@pytest.fixture
def job(start, script):
    def job(*options):
        started = start("ptlaunch", "--nproc-per-node=2", *options, script(SPINS_OR_SLEEPS))
        started.says("^up", 2)
        return started

    return job


@pytest.mark.quick
def test_a_profile_has_each_ranks_line_even_with_the_routine_sampling_off(job, start, touch, tmp_path):
    running = job("--slow-report=off")
    profile = json.loads(start("ptlaunch", "stacks", "--sample=1s", "--json").succeeds().out)
    for rank, marker in enumerate(("# sleeps", "# spins")):
        top = max(profile["lines"], key=lambda line: line["by_rank"].get(str(rank), 0))
        assert f"job.py:{top['where']['line']}" == line_of(tmp_path / "job.py", marker)

    unsaved = start("ptlaunch", "stacks", "--sample=0.5", "--speedscope=/dev/full")
    assert unsaved.wait() == 1 and "No space left" in unsaved.err and "BY RANK" in unsaved.out

    cut_short = start("ptlaunch", "stacks", "--sample=10m")
    cut_short.says("sampling all ranks")
    touch("finish")
    running.succeeds()
    assert cut_short.wait() == 1 and "Traceback" not in cut_short.err


def test_there_is_no_profile_without_the_probe(job, start):
    job("--no-probe")
    asked = start("ptlaunch", "stacks", "--sample=0.2")
    assert asked.wait() == 1 and "no rank could be sampled" in asked.err


@pytest.mark.parametrize(
    ("argv", "named"),
    [
        (["stacks", "--sample=soon"], "--sample='soon'"),
        (["stacks", "--sample=0"], "from 0.1 to 600 s"),
        (["stacks", "--sample=1h"], "from 0.1 to 600 s"),
        (["stacks", "--speedscope=nowhere/profile.json"], "--speedscope='nowhere/profile.json'"),
        (["status", "--watch", "--check"], "exclude each other"),
        (["--slow-report=1", "true"], "at least 6 s, or off"),
    ],
)
def test_bad_values_are_refused_at_once(start, argv, named):
    start("ptlaunch", *argv).fails(2, "bad-setting", named)


def test_watch_redraws_a_terminal_appends_to_a_file_and_ends_with_the_job(job, start, touch):
    running, (screen, terminal) = job(), pty.openpty()
    on_terminal = start("ptlaunch", "status", "--watch", stdout=terminal, TERM="xterm")
    to_a_file = start("ptlaunch", "status", "--watch")
    os.close(terminal)
    drawn = bytearray()
    until(lambda: drawn.extend(os.read(screen, 4096)) or drawn.count(b"\x1b[2Jjob running") >= 2)
    to_a_file.says("^job running", 2)
    touch("finish")
    running.succeeds()
    assert "has ended" in on_terminal.succeeds().err and "\x1b" not in to_a_file.succeeds().out
    os.close(screen)
