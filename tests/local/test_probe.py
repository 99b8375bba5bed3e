"""The probe changes nothing that a script can see."""

import json
import shutil
import signal
import subprocess

import pytest

from tests.lab import scripts
from tests.lab.processes import until

FACTS = """
import threading
say(json.dumps([
    sys.argv, sys.path, __name__, __file__, sorted(k for k in globals() if k.startswith("__")),
    getattr(sys.modules.get("sitecustomize"), "MARK", 0),
    sys.excepthook is sys.__excepthook__, threading.active_count(), sorted(signal.pthread_sigmask(0, [])),
    sorted(os.sched_getaffinity(0)),
    [str(signal.getsignal(n)) for n in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD)], sys.stdout.write_through,
]))
"""


@pytest.mark.parametrize("mode", [[], ["--warm"]], ids=["cold", "warm"])
@pytest.mark.parametrize("target", ["app/job.py", "-m app.job"])
@pytest.mark.quick
def test_a_worker_is_like_a_fresh_interpreter(start, script, tmp_path, mode, target):
    script(FACTS, name="app/job.py")
    script("MARK = 7", "", "site/sitecustomize.py")
    env = {"PYTHONPATH": tmp_path / "site"}
    fresh = start("taskset", "1", "python", "-u", *target.split(), "a", RANK=0, WORLD_SIZE=1, **env)
    job = start("taskset", "1", "ptlaunch", *mode, "--", "python", *target.split(), "a", **env)
    assert json.loads(job.succeeds().out) == json.loads(fresh.succeeds().out)
    assert json.loads(job.out)[5] == 7


def test_it_imports_no_torch_and_its_failure_is_harmless(start, script):
    script('say("torch" in sys.modules, "_ptlaunch_probe.reporter" in sys.modules)')
    job = start("ptlaunch", "--", "sh", "-c", "python job.py; _PTLAUNCH_RUN_DIR=/nonexistent python job.py")
    assert job.succeeds().out == "False True\n" * 2 and "Error" not in job.err


def test_children_do_not_speak_for_the_rank(start, script, touch):
    body = """
        import multiprocessing, subprocess
        def child(): raise ValueError("survived")
        if __name__ == "__main__":
            for method in ("fork", "spawn"):
                process = multiprocessing.get_context(method).Process(target=child); process.start(); process.join()
            subprocess.run([sys.executable, "-c", "1 / 0"])
            say("up", os.getpid()); wait_for("finish"); sys.exit(3)
    """
    job = start("ptlaunch", script(body))
    (pid,) = job.says(r"^up (\d+)")
    assert [rank["pid"] for rank in json.loads(start("ptlaunch", "status", "--json").succeeds().out)["ranks"]] == [
        int(pid)
    ]
    touch("finish")
    job.fails(3, "worker-exit")


def test_it_keeps_no_object_alive(start, script, touch):
    body = """
        import gc, weakref
        gc.disable()
        class Big: pass
        def step():
            big = Big(); say("up"); wait_for("finish"); return weakref.ref(big)
        say("freed", step()() is None)
    """
    job = start("ptlaunch", script(body))
    job.says("^up")
    assert "in step" in start("ptlaunch", "stacks").succeeds().out
    touch("finish")
    assert "freed True" in job.succeeds().out


def test_an_exit_that_is_caught_keeps_no_object_alive(start, script):
    body = """
        import gc, pickle, weakref
        gc.disable()
        class Big: pass
        def trial(big):
            try: 1 / 0
            except Exception: sys.exit(2)
        big = Big(); ref = weakref.ref(big)
        try: trial(big)
        except SystemExit as stop: say(stop.code)
        del big
        say(ref(), pickle.loads(pickle.dumps(sys.exit)) is sys.exit)
    """
    assert start("ptlaunch", script(body)).succeeds().out == "2\nNone True\n"


@pytest.mark.parametrize("mode", [[], ["--warm"]], ids=["cold", "warm"])
@pytest.mark.quick
def test_stacks_of_all_threads_while_the_gil_is_held(start, script, mode):
    body = """
        import re, threading
        def helper(): time.sleep(600)
        threading.Thread(target=helper, daemon=True).start()
        say("up"); re.match("(a*)*b", "a" * 99)
    """
    path = script(body, name="probe/job.py")  # the probe's own thread is left out, and not by this name
    start("ptlaunch", *mode, path).says("^up")
    stacks = start("ptlaunch", "stacks").succeeds().out
    assert (
        scripts.line_of(path, "re.match") in stacks.partition("MainThread")[2].partition("\n\n")[0]
        and stacks.count("in helper") == 1
    )


def test_another_interpreter_gets_the_probe(start, script):
    other = shutil.which("python3", path="/usr/bin")
    if not other or subprocess.run([other, "-c", "import sys; sys.exit(sys.version_info < (3, 8))"]).returncode:
        pytest.skip("there is no system Python")
    start("ptlaunch", "--", other, script("raise ValueError('there')")).fails(1, "worker-exception", "there")


def test_several_jobs_are_listed_and_a_frozen_launcher_fails_the_check(start, script):
    assert "no job" in (none := start("ptlaunch", "status")).says("no job")[0] and none.wait() == 1
    jobs = [start("ptlaunch", script(scripts.HOLD, name=name)) for name in ("a.py", "b.py")]
    for job in jobs:
        job.says("^up")
    listing = start("ptlaunch", "status")
    assert listing.wait() == 2 and "a.py" in listing.err and "b.py" in listing.err
    assert {folder.stat().st_mode & 0o777 for folder in start.folder.glob("ptlaunch-run-*")} == {0o700}
    assert start("ptlaunch", "status", "--check", f"--pid={jobs[0].popen.pid}").succeeds().out == "running\n"
    jobs[0].signal(signal.SIGSTOP)
    assert start("ptlaunch", "status", "--check", f"--pid={jobs[0].popen.pid}").wait() == 1


def test_of_two_interpreters_under_a_wrapper_the_one_that_trains_is_the_rank(start, script):
    script('touch("first"); time.sleep(600)', name="helper.py")
    body = 'signal.signal(15, lambda *_: sys.exit(say("saved"))); say("up", os.getpid()); time.sleep(600)'
    script(body, scripts.GROUP)
    job = start("ptlaunch", "--", "sh", "-c", "python helper.py & until [ -e first ]; do sleep .1; done; python job.py")
    (pid,) = job.says(r"^up (\d+)")
    until(lambda: json.loads(start("ptlaunch", "status", "--json").succeeds().out)["ranks"][0]["pid"] == int(pid))
    job.signal(signal.SIGTERM)
    job.fails(143, "terminated")
    assert "saved" in job.out


@pytest.mark.parametrize("is_stuck", [True, False])
def test_a_backend_that_the_probe_does_not_know_is_said_once_and_goes_by_counts(start, script, is_stuck):
    """Rank 0 waits outside any call of torch.distributed, so nothing but its count shows it."""
    body = f"""
        type(dist.group.WORLD._get_backend(torch.device("cpu"))).__name__ = "ProcessGroupXCCL"
        dist.barrier()
        if rank and {is_stuck}: time.sleep(600)
        work = dist.all_reduce(x, async_op=True); work.wait()
        began = time.monotonic()
        while time.monotonic() < began + 7: sum(range(10**5))  # the seconds are the workload
        dist.destroy_process_group()
    """
    limits = ("--stall-report=3", "--hang-timeout=5")
    job = start("ptlaunch", "--warm", "--nproc-per-node=2", *limits, script(body, scripts.GROUP))
    job.fails(203, "collective-stalled", "for rank 1", "rank 1 has started") if is_stuck else job.succeeds()
    assert job.err.count("does not know the backend ProcessGroupXCCL") == 1


def test_a_backend_without_counters_shows_progress_by_its_calls(start, script):
    """As with MPI. The sleeps stand for slow collectives, which together outlast the limit."""
    body = """
        class Slow(dist.ProcessGroup):
            def getBackendName(self): return "slow"
            def allreduce(self, *_): time.sleep(0.5)
        dist.Backend.register_backend("slow", lambda store, rank, size, timeout: Slow(rank, size), devices=["cpu"])
        dist.init_process_group("slow")
        for _ in range(12): dist.all_reduce(x, async_op=True)
    """
    start("ptlaunch", "--stall-report=3", "--hang-timeout=4", script(body, scripts.TORCH)).succeeds()


ITS_OWN_OBJECTS = """
import copy, os, pickle, site, sys, types
assert all(isinstance(own, types.BuiltinFunctionType) for own in (sys.exit, os.fsync, os.fdatasync))
assert type(exit).__name__ == "Quitter" and pickle.loads(pickle.dumps(exit)).name == "exit"
assert type(os.environ) is os._Environ and copy.deepcopy(os.environ).encodekey.__module__ == "os"
"""
WAYS = {"itself": ["python"], "wrapped": ["sh", "-c", 'python "$@"; exit', "-"]}
WAYS["child"] = ["python", "-c", "import subprocess, sys; sys.exit(subprocess.call(['python', *sys.argv[1:]]))"]


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.quick
def test_the_interpreters_objects_stay_its_own(start, script, way):
    start("ptlaunch", "--per-node", "--", *way, script(ITS_OWN_OBJECTS, "")).succeeds()


@pytest.mark.parametrize("folder", ["app", "on-the-path"])
def test_no_module_of_the_users_is_hidden_or_imported_early(start, script, tmp_path, folder):
    names = ["resource", "json", "socket", "signal", "typing", "bisect", "select"]
    for name in names:
        script(f"print('{name}')", "", f"{folder}/{name}.py")
    path = script(f"print('first'); import {', '.join(names)}; 1 / 0", "", "app/job.py")
    job = start("ptlaunch", "--per-node", "--", "sh", "-c", f"PYTHONPATH=$PYTHONPATH:on-the-path python {path}")
    job.fails(1, "worker-exception", "ZeroDivisionError")
    plain = start("python", path, PYTHONPATH="on-the-path")
    assert plain.wait() == 1 and job.out == plain.out and job.out.startswith("first\nresource\njson\n")


@pytest.mark.parametrize("way", ["wrapped", "child"])
def test_a_python_that_is_no_rank_has_no_thread(start, script, way):
    path = script("import os; print(len(os.listdir('/proc/self/task')))", "")
    assert start("ptlaunch", "--per-node", "--", *WAYS[way], path).succeeds().out == "1\n"


@pytest.mark.quick
def test_a_subinterpreter_gets_no_probe(start, script):
    pytest.importorskip("_testcapi")
    inside = "import os; os.write(1, b'%d' % len(os.listdir('/proc/self/task')))"
    path = script(f"import _testcapi\nexec({inside!r}); _testcapi.run_in_subinterp({inside!r})", "")
    assert start("ptlaunch", "--per-node", path).succeeds().out == "22"


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_loaders_fresh_worker_is_seen_and_another_child_has_no_thread(start, script, method):
    body = f"""
        class Slow(list):
            def __getitem__(self, _): say("up"); time.sleep(600)
        def count(): say("threads", len(os.listdir("/proc/self/task")))
        if __name__ == "__main__":
            child = torch.multiprocessing.get_context("{method}").Process(target=count); child.start(); child.join()
            list(torch.utils.data.DataLoader(Slow([0]), num_workers=1, multiprocessing_context="{method}"))
    """
    job = start("ptlaunch", "--per-worker", script(body, scripts.TORCH))
    job.says("^up")
    assert "in __getitem__" in start("ptlaunch", "stacks").succeeds().out and "threads 1" in job.out


def test_compiled_code_may_read_a_variable_while_the_probe_watches_others(start, script):
    body = """
        def step(x): return x * int(os.environ.get("SCALE", "1")) + len(os.getenv("RANK"))
        say(int(torch.compile(step, backend="eager", fullgraph=True)(x)[0]))
    """
    assert start("ptlaunch", "--warm", script(body, scripts.TORCH), SCALE=3).succeeds().out == "4\n"
