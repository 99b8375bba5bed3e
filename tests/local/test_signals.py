"""No signal is lost, whenever it comes, and no pause or lost fork does harm."""

import re
import signal
from pathlib import Path

import psutil
import pytest

from tests.lab.processes import is_gone, patched, until

SIGNALS_ITSELF = """
import os, sys

class Finalizer:
    def __del__(self): os.kill(os.getpid(), 15); sum(range(10**5))

def watch(event, args):
    if event == "import" and args[0] == {module!r}: Finalizer()
sys.addaudithook(watch)
"""


@pytest.mark.parametrize("module", ["click", "ptlaunch.cli.ending", "ptlaunch.agent.node"])
def test_sigterm_during_an_import_even_as_pid_1_and_inside_a_finalizer(lab, module):
    job = lab.pod("solo").run(*patched(SIGNALS_ITSELF.format(module=module)), "--", "sleep", "600")
    job.fails(143, "terminated")
    assert "Exception ignored" not in job.err and job.report["exit_code"] == 143


def test_sigterm_while_the_gpu_driver_hangs(start, nvml):
    job = start("ptlaunch", "--gpu-timeout=1h", "--", "true", FAKE_INIT=-1, **nvml)
    (query,) = until(lambda: job.descendants())
    job.signal(signal.SIGTERM)
    job.fails(143, "terminated")
    until(lambda: is_gone(query))


@pytest.mark.parametrize("python", ["pass", "1 / 0"])
def test_sigterm_reaches_a_wrapper_whose_python_has_just_exited(start, python):
    wrapper = f"trap 'echo told; exit' TERM; python -c '{python}'; echo up; sleep 600 & wait"
    job = start("ptlaunch", "--per-node", "--shutdown-timeout=1h", "--", "bash", "-c", wrapper)
    job.says("^up")
    job.signal(signal.SIGTERM)
    job.fails(143, "terminated")
    assert job.out == "up\ntold\n"


@pytest.mark.parametrize(
    ("handler", "named"),
    [
        ("open('/dev/full', 'wb', 0).write(b'x')", "raised OSError: [Errno 28] No space left on device"),
        ("os.abort()", "was killed by SIGABRT"),
        ("sys.exit(1)", None),
        ("signal.default_int_handler(2, None)", None),
    ],
    ids=["raises", "crashes", "exits", "interrupts-itself"],
)
@pytest.mark.quick
def test_a_rank_that_fails_while_saving_is_in_the_verdict(start, script, handler, named):
    body = f'def save(*_): {handler}\nsignal.signal(15, save); say("up"); time.sleep(600)'
    job = start("ptlaunch", "--per-node", script(body))
    job.says("^up")
    job.signal(signal.SIGTERM)
    verdict = job.fails(143, "terminated")
    if named:
        assert re.search(rf"while stopping, rank 0 .* {re.escape(named)}.*\n  at job.py:\d+ in save", verdict)
    else:
        assert "while stopping" not in verdict


def test_a_rank_that_runs_out_of_time_while_saving_is_in_the_verdict(start, script):
    path = script('signal.signal(15, lambda *_: None); say("up"); time.sleep(600)')
    job = start("ptlaunch", "--per-node", "--shutdown-timeout=1", path)
    job.says("^up")
    job.signal(signal.SIGTERM)
    job.fails(143, "terminated", "while stopping, rank 0", "had not ended within 1 s", "may be incomplete")


RESTARTS = 'say("up", attempt, rank); wait_for("go"); sys.exit(3 if attempt == 0 else 0)'


def template_of(job):
    return min(job.main.children(), key=psutil.Process.create_time)


def is_asked_to_fork(template):
    """Then it holds no socket yet, but the launcher has one more, whose other end is in flight."""
    queued = [Path(f"/proc/{template.pid}/fdinfo/{fd.name}") for fd in Path(f"/proc/{template.pid}/fd").iterdir()]
    return any(re.search(r"scm_fds: [1-9]", path.read_text()) for path in queued)


def test_a_pause_during_a_fork_starts_torchrun_once(start, script, touch):
    job = start(
        *patched("import ptlaunch.warm.template as t; t._FORK_TIMEOUT = 4"), "--max-restarts=1", script(RESTARTS)
    )
    job.says("^up 0")
    template = template_of(job)
    template.suspend()
    touch("go")
    until(lambda: is_asked_to_fork(template))
    job.main.suspend()
    template.resume()
    start("sleep", "5").wait()  # the pause is the fault
    job.main.resume()
    assert job.succeeds(quietly=False).out == "up 0 0\nup 1 0\n" and "not using" not in job.err


def test_a_fork_that_is_killed_before_it_reports_is_replaced_at_once(start, script, touch):
    job = start(
        *patched("import ptlaunch.warm.template as t; t._FORK_TIMEOUT = 3600"),
        "--max-restarts=1",
        script(RESTARTS),
    )
    job.says("^up 0")
    template = template_of(job)
    template.suspend()
    touch("go")
    until(lambda: is_asked_to_fork(template))
    job.main.suspend()
    known = set(job.descendants())
    template.resume()
    (fork,) = until(lambda: [process for process in job.main.children() if process not in known])
    fork.kill()
    until(lambda: is_gone(fork))
    job.main.resume()
    assert job.succeeds(quietly=False).out == "up 0 0\nup 1 0\n" and job.warnings == ["worker-exit"]


def test_a_signal_that_the_user_named_may_go_to_every_process(start, script):
    """As `scancel --signal` sends it."""
    body = 'signal.signal(14, lambda *_: touch("told")); say("up", os.getpid()); wait_for("told")\n'
    body += 'time.sleep(1); say("saved")'
    job = start("ptlaunch", "--signals-to-handle=SIGALRM", script(body))
    job.says("^up")
    for process in (*job.descendants(), job.main):
        process.send_signal(signal.SIGALRM)
    job.fails(142, "terminated")
    assert job.out.endswith("saved\n")
