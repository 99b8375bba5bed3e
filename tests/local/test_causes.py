"""Each kind of cause, and where the verdict goes."""

import json
import signal

import pytest

from tests.lab import scripts

PRINTS = "except Exception: import traceback; traceback.print_exc()"
AS_HYDRA = "os.write(2, b'\\nSet the environment variable HYDRA_FULL_ERROR=1 for a complete stack trace.\\n'); exit(1)"
both_ways = pytest.mark.parametrize("mode", [[], ["--warm"]], ids=["cold", "warm"])


@both_ways
@pytest.mark.quick
def test_an_exception_with_its_line_and_an_exact_traceback(start, script, mode):
    path = script("def load_shard():\n    raise ValueError('empty shard')\nload_shard()")
    job = start("ptlaunch", *mode, path)
    job.fails(
        1, "worker-exception", "raised ValueError: empty shard", f"at {scripts.line_of(path, 'raise')} in load_shard"
    )
    plain = start("python", path, RANK=0, WORLD_SIZE=1)
    assert plain.wait() == 1 and plain.err in job.err


@pytest.mark.parametrize(
    ("body", "exit_code", "code", "text"),
    [
        ("def f(:", 1, "worker-exception", "at job.py:8"),
        ("sys.excepthook = lambda *_: say('mine'); {}['k']", 1, "worker-exception", "KeyError: 'k'"),
        (
            "import threading; threading.Thread(target=time.sleep, args=[600]).start(); 1 / 0",
            1,
            "worker-exception",
            "ZeroDivisionError",
        ),
        ("raise ValueError('a\\x1b[2J\\rb' * 5000)", 1, "worker-exception", r"a\x1b[2J\rb"),
        ("import ctypes; ctypes.string_at(0)", 139, "worker-signal", "job.py:8 in <module>"),
    ],
    ids=["syntax", "own-excepthook", "never-exits", "hostile-text", "segv"],
)
@pytest.mark.quick
def test_causes_are_told_apart(start, script, body, exit_code, code, text):
    verdict = start("ptlaunch", "--shutdown-timeout=1", script(body)).fails(exit_code, code, text)
    assert len(verdict) < 1000 and "\x1b" not in verdict


@pytest.mark.parametrize(
    ("body", "exit_code", "code", "text"),
    [
        (f"try: raise OSError('CUDA out of memory')\n{PRINTS}; {AS_HYDRA}", 1, "out-of-memory", "GPU memory"),
        ("try: sys.exit(3)\nexcept SystemExit: pass\nraise SystemExit(4)", 4, "worker-exit", "code 4\n  it began at"),
    ],
    ids=["known-message", "exit-was-caught"],
)
def test_the_reason_for_an_exit_is_what_it_printed(start, script, body, exit_code, code, text):
    start("ptlaunch", script(body)).fails(exit_code, code, text)


def test_in_a_log_file_that_ranks_share_each_has_its_own_last_words(start, script):
    """Rank 0 prints its symptom, and ends, while rank 1 is still on its way out."""
    body = f"""
        class Last:
            def __del__(self, exists=os.path.exists, sleep=time.sleep, path=f"/proc/{{peer}}", mkdir=os.mkdir):
                mkdir("leaving")
                while exists(path): sleep(0.02)
        try:
            if rank: last = Last(); raise ValueError("bad batch")
            wait_for("leaving"); raise RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer")
        {PRINTS}; {AS_HYDRA}
    """
    meet = "os.symlink(f'/proc/{os.getpid()}', f'of{rank}'); wait_for('of0'); peer = os.readlink('of0')[6:]\n"
    job = start("ptlaunch", "--nproc-per-node=2", script(body, scripts.PLAIN + meet))
    assert "closed by peer" not in job.fails(1, "worker-exit", "]: rank 1", "ValueError: bad batch")


def test_a_message_is_cut_at_its_line_break_and_not_at_a_backslash(start, script):
    job = start("ptlaunch", script(r"raise OSError('no D:\\new\\data' + chr(10) + 'more')"))
    job.fails(1, "worker-exception", "raised OSError: no D:\\new\\data\n")


@pytest.mark.quick
def test_an_exception_under_a_wrapper_counts_only_if_the_wrapper_fails(start, script):
    script("raise ValueError('real')")
    tolerated = start("ptlaunch", "--", "sh", "-c", "python job.py; sleep 4")
    start("ptlaunch", "--", "sh", "-c", "python -c 1/0; python job.py; exit $?").fails(1, "worker-exception", "real")
    unrelated = start("ptlaunch", "--", "sh", "-c", "python job.py; exit 5")
    unrelated.fails(5, "worker-exit", "code 5 after a Python program that it ran raised ValueError: real")
    tolerated.succeeds()


def test_a_wrapper_that_hides_the_trainings_exception_gets_a_warning(start, script):
    script("raise ValueError('real')", scripts.GROUP)
    job = start("ptlaunch", "--", "sh", "-c", "python job.py | cat").succeeds(quietly=False)
    assert job.warnings == ["worker-exception"] and "pipefail" in job.err


def test_a_clients_time_out_is_not_taken_for_a_lost_peer(start, script):
    body = "dist.barrier()\nif rank: raise ConnectionResetError('Socket Timeout from s3')\ndist.barrier()"
    job = start("ptlaunch", "--nproc-per-node=2", script(body, scripts.GROUP))
    job.fails(1, "worker-exception", "rank 1", "from s3")


def test_a_failed_distributed_checkpoint_names_the_rank_that_could_not_write(start, script):
    body = """
        import atexit, torch.distributed.checkpoint as checkpoint
        atexit.register(touch, str(rank))
        try: checkpoint.save({"x": x}, checkpoint_id="/dev/null/saved" if rank else "saved")
        finally: rank and wait_for("0")
    """
    job = start("ptlaunch", "--warm", "--nproc-per-node=2", script(body, scripts.GROUP))
    job.fails(1, "worker-exception", "]: rank 1", "NotADirectoryError")


@pytest.mark.parametrize("clean_up", ["dist.destroy_process_group(); time.sleep(600)", "dist.barrier(group)"])
def test_an_exception_that_is_stuck_in_its_finally_block_is_named(start, script, clean_up):
    body = f"""
        group = dist.new_group(timeout=datetime.timedelta(seconds=3))
        try:
            if rank: raise ValueError("bad batch")
            dist.all_reduce(x, group=group)
        finally:
            if rank: {clean_up}
    """
    path = script(body, scripts.GROUP)
    job = start("ptlaunch", "--warm", "--nproc-per-node=2", path)
    job.fails(1, "collective-stalled", f"is handling ValueError: bad batch, raised at {scripts.line_of(path, 'raise')}")
    assert job.report["cause"]["rank"] == 1


def test_without_the_probe_an_exception_is_an_exit_code(start, script):
    job = start("ptlaunch", "--no-probe", script("say('PYTHONPATH' in os.environ); 1 / 0"))
    job.fails(1, "worker-exit")
    assert job.out == "False\n"


def test_a_broken_torch_is_reported(start, script, tmp_path):
    script("raise ImportError('libcudnn.so.9')", "", "torch/__init__.py")
    script("", "", "torch/version.py")
    script("", "", "torch/distributed/run.py")
    job = start("ptlaunch", "--", "true", PYTHONPATH=tmp_path)
    job.fails(1, "worker-exit", "torchrun", "before it started the workers")
    assert "libcudnn.so.9" in job.err


@pytest.mark.parametrize("inner", ["python -m torch.distributed.run --standalone", "ptlaunch"])
def test_a_wrapper_that_starts_a_launcher_again(start, script, inner):
    script("say(rank, world)")
    wrapper = f"if [ $HOME ]; then {inner} job.py; else python job.py; fi"
    job = start("ptlaunch", "--nproc-per-node=2", "--", "sh", "-c", wrapper).succeeds()
    assert sorted(job.out.splitlines()) == ["0 2", "1 2"]


def test_per_node_feeds_the_wrappers_own_torchrun(start, script):
    script("say(rank, world)")
    job = start("ptlaunch", "--per-node", "--nproc-per-node=2", "--", "sh", "-c", "torchrun job.py; exit $?")
    assert sorted(job.succeeds().out.splitlines()) == ["0 2", "1 2"]


@pytest.mark.quick
def test_the_verdict_goes_to_the_report_and_the_termination_message(start, script, tmp_path):
    (log := tmp_path / "termination-log").touch()
    job = start(
        "ptlaunch",
        "--report=out/r.json",
        f"--termination-log={log}",
        script("raise ValueError('é' * 9000)"),
        SECRET="hunter2",
        PTLAUNCH_TOKEN="hunter2",
    )
    job.fails(1, "worker-exception")
    text = (tmp_path / "out/r.json").read_text()
    report = json.loads(text)
    assert report.keys() >= {"schema", "exit_code", "cause", "findings", "attempts"}
    places = {"rank", "node_rank", "host", "began_at"}
    assert set(report["cause"]) == {"code", "severity", "message", "evidence", "hint", *places}
    assert [(a["attempt"], a["ended"], len(a["members"])) for a in report["attempts"]] == [(0, "failed", 1)]
    assert "hunter2" not in text + job.err and [path.name for path in (tmp_path / "out").iterdir()] == ["r.json"]
    assert log.read_text().startswith("error[worker-exception]: rank 0") and log.stat().st_size <= 4096


def test_a_report_that_cannot_be_written_changes_nothing(start, script):
    assert "could not be written" in start("ptlaunch", "--report=job.py/r.json", script("pass")).succeeds().err


def test_sigterm_is_remembered_when_the_workers_exit_0(start, script):
    job = start("ptlaunch", script('signal.signal(15, lambda *_: sys.exit(0)); say("up"); time.sleep(600)'))
    job.says("^up")
    job.signal(signal.SIGTERM)
    job.fails(143, "terminated")


@pytest.mark.quick
def test_one_node_restarts_and_backs_off(start, script):
    body = 'say(attempt, os.environ["TORCHELASTIC_MAX_RESTARTS"], os.environ["TORCHELASTIC_RUN_ID"]); sys.exit(7)'
    job = start("ptlaunch", "--max-restarts=2", "--rdzv-id=run7", script(body))
    job.fails(7, "worker-exit")
    assert job.out.splitlines() == ["0 2 run7", "1 2 run7", "2 2 run7"]
    assert job.says(r"restart \d of 2.*") == ["restart 1 of 2", "restart 2 of 2 in 1 s"]


def test_restarts_can_reuse_a_fixed_port(start, script):
    job = start(
        "ptlaunch",
        "--max-restarts=1",
        "--master-port=29612",
        script('say(os.environ["MASTER_PORT"]); sys.exit(1 - attempt)'),
    )
    assert job.succeeds(quietly=False).out.split() == ["29612", "29612"] and job.warnings == ["worker-exit"]


@both_ways
def test_a_rank_that_only_lost_its_peer_runs_its_exit_handlers_and_its_teardown(start, script, mode):
    body = """
        import atexit, functools, logging; gc.unfreeze()
        class Last:
            def __init__(self, act): self.act = act
            def __del__(self): self.act()
        class Uploader(logging.Handler):
            def close(self): wait_for("torn-down"); say("uploaded")
        dist.barrier()
        if rank:
            last = Last(functools.partial(os.mkdir, "torn-down"))
            dist.destroy_process_group(); wait_for("lost"); raise ValueError("bad batch")
        last, uploader = Last(functools.partial(os.write, 1, b"torn down\\n")), Uploader()
        atexit.register(touch, "lost")
        dist.all_reduce(x)
    """
    job = start("ptlaunch", *mode, "--nproc-per-node=2", "--shutdown-timeout=600", script(body, scripts.GROUP))
    job.fails(1, "worker-exception", "]: rank 1", "bad batch")
    assert job.out == "uploaded\ntorn down\n"


ABORTS_WHILE_FRAMES_CHANGE = """
import ctypes
libc = ctypes.CDLL(None)
def deep(n): return n and deep(n - 1)
def aborting_thread():
    timer, event = ctypes.c_void_p(), (ctypes.c_void_p * 8)(0, 2 << 32, ctypes.cast(libc.abort, ctypes.c_void_p))
    assert libc.timer_create(1, event, ctypes.byref(timer)) == 0  # SIGEV_THREAD
    libc.timer_settime(timer, 0, (ctypes.c_long * 4)(0, 0, 0, 50_000_000), None)
aborting_thread()
while True: deep(900)
"""


def test_an_abort_stays_one_even_if_writing_the_stacks_crashes(start, script):
    """Most such aborts do crash the handler, so some of these will."""
    job = start("ptlaunch", "--max-restarts=2", "--nproc-per-node=1", script(ABORTS_WHILE_FRAMES_CHANGE))
    job.fails(134, "worker-signal", "SIGABRT")
    assert "SIGSEGV" not in job.err
