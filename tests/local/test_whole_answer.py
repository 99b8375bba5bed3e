"""Someone who has only the verdict knows the reason, the place and the time."""

import re
import signal
import sys
import time
from datetime import datetime, timezone
from pathlib import Path

import pytest

from tests.lab import scripts
from tests.lab.scripts import GROUP, PLAIN, TORCH, line_of

QUICK = ("--warm", "--stall-report=2", "--hang-timeout=4")
LOADER = """
    class Data(torch.utils.data.Dataset):
        def __len__(self): return 4
        def __getitem__(self, index): return {}["label"]  # here
    list(torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="fork"))
"""
CHAIN = """
    try: open("data/shard-17.tar")  # here
    except OSError as error: raise RuntimeError("the data set could not be built") from error
"""
CHECKPOINT = """
    import torch.distributed.checkpoint as dcp
    dcp.save({"w": torch.ones(2)}, checkpoint_id="saved")
    dcp.load({"w": torch.ones(3)}, checkpoint_id="saved")  # here
"""
REASONS = {
    "later lines": (
        TORCH,
        "torch.nn.Linear(4, 2).load_state_dict(torch.nn.Linear(4, 3).state_dict())  # here",
        "size mismatch for weight",
    ),
    "a chain": (PLAIN, CHAIN, "data/shard-17.tar"),
    "a loader's worker": (TORCH, LOADER, "KeyError: 'label'"),
    "a loader's worker, in a chain": (
        TORCH,
        LOADER.replace("    list(", "    try: list(").replace("  # here", "")
        + "    except KeyError as error: raise RuntimeError('epoch 0 failed') from error  # here\n",
        "KeyError: 'label'",
    ),
    "a distributed checkpoint": (TORCH, CHECKPOINT, "Size mismatch"),
    "colours": (PLAIN, r"raise ValueError('\x1b[1mno\x1b[0m such shard')  # here", "no such shard"),
    "spaces of other scripts": (PLAIN, r"raise ValueError('no\u3000shard')  # here", "no\u3000shard"),
}


@pytest.mark.parametrize("name", REASONS)
def test_the_live_verdict_and_explain_give_the_reason(start, script, name):
    head, body, reason = REASONS[name]
    path = script(body, head)
    job = start("ptlaunch", path)
    verdict = job.fails(1, "worker-exception", reason, line_of(path, "# here"), "traceback is above")
    assert "\x1b" not in verdict and r"\x1b" not in verdict
    plain = start("python", path, RANK=0, WORLD_SIZE=1)
    plain.wait()
    assert reason in start("ptlaunch", "explain", plain.err_path).succeeds().out


@pytest.mark.skipif(sys.version_info < (3, 11), reason="it needs ExceptionGroup")
def test_a_groups_members(start, script):
    path = script("raise ExceptionGroup('uploads failed', [OSError('bucket is gone'), KeyError('token')])")
    start("ptlaunch", path).fails(1, "worker-exception", "OSError: bucket is gone", "KeyError: 'token'")


def test_a_path_starts_at_the_working_directory(start, script):
    body = """
        os.mkdir("moth"); open("moth/__init__.py", "w").write("raise KeyError(3)")
        sys.path.insert(0, os.getcwd()); import moth
    """
    start("ptlaunch", script(body)).fails(1, "worker-exception", "at moth/__init__.py:1")


@pytest.mark.quick
def test_when_it_began_and_where_the_output_is(start, script):
    before = int(time.time())
    job = start("ptlaunch", "--log-dir=logs", "--redirects=3", script("raise KeyError('label')"))
    verdict = job.fails(1, "worker-exception")
    said = datetime.strptime(re.search(r"it began at (.*) UTC", verdict)[1], "%Y-%m-%d %H:%M:%S")
    assert before <= said.replace(tzinfo=timezone.utc).timestamp() <= time.time()
    assert job.report["cause"]["began_at"]
    named = re.search(r"\S*attempt_0/0/stderr.log", verdict)[0]
    assert "KeyError: 'label'" in (job.err_path.parent / Path(named)).read_text()
    assert job.err.count("raised KeyError") == 1


def test_it_began_when_the_rank_raised_however_long_it_took_to_exit(start, script):
    body = """
        import threading
        threading.Thread(target=lambda: (time.sleep(6), print("finished", time.time(), flush=True))).start()
        print("raises", time.time(), flush=True); raise KeyError("label")
    """
    job = start("ptlaunch", script(body))
    job.fails(1, "worker-exception")
    raised, finished = (float(job.says(rf"^{word} (\S+)")[0]) for word in ("raises", "finished"))
    began = datetime.fromisoformat(job.report["cause"]["began_at"].replace("Z", "+00:00")).timestamp()
    assert abs(began - raised) < abs(began - finished)


def test_a_breakpoint_without_a_terminal(start, script):
    start("ptlaunch", script("breakpoint()\nsay('after')")).fails(1, "worker-exception", "came to a breakpoint")


def test_the_users_own_interrupt_is_no_error(start, script):
    job = start("ptlaunch", script(scripts.HOLD))
    job.says("up 0")
    job.signal(signal.SIGINT)
    assert job.wait() == 130 and job.err.endswith("ptlaunch: interrupted\n") and "error[" not in job.err, repr(job)


@pytest.mark.parametrize("skips", [2, None])
def test_the_root_that_made_the_call_is_not_blamed(start, script, skips):
    body = f"""
        if rank != {skips}: dist.broadcast_object_list([{{"step": 40}}], src=0)
        for step in range(5): dist.all_reduce(x)
        dist.destroy_process_group()
    """
    job = start("ptlaunch", "--nproc-per-node=4", *QUICK, script(body, GROUP))
    if skips:
        assert job.fails(203, "collective-stalled").splitlines()[0].endswith("for rank 2")
    else:
        job.succeeds()


@pytest.mark.parametrize("group", ["None", "dist.new_group()"], ids=["shared", "its-own"])
def test_a_checkpoint_thread(start, script, group):
    body = f"""
        import torch.distributed.checkpoint as dcp
        group = {group}
        dist.barrier()
        for step in range(10):
            pending = dcp.async_save({{"w": x}}, checkpoint_id=f"saved{{step}}", process_group=group)
            if rank == 1: time.sleep(0.3)
            dist.barrier()
            pending.result()
        dist.destroy_process_group()
    """
    job = start("ptlaunch", "--nproc-per-node=2", "--warm", "--stall-report=6", "--hang-timeout=8", script(body, GROUP))
    if group == "None":
        job.fails(203, "collective-stalled", "checkpoint thread of async_save")
    else:
        job.succeeds()


HELD = {
    "compiling": """
        def backend(graph, inputs): wait_for("finish"); return graph.forward
        if rank == 1: torch.compile(lambda x: x + 1, backend=backend)(x)  # here
    """,
    "saving": """
        class Slow:
            def __reduce__(self): wait_for("finish"); return int, ()
        if rank == 1: torch.save(Slow(), "saved")  # here
    """,
}


@pytest.mark.parametrize("task", HELD)
def test_the_first_warning_says_what_the_rank_does_and_has_its_stack(start, script, touch, task):
    path = script(HELD[task] + "    dist.all_reduce(x); dist.destroy_process_group()", GROUP + "import torch._dynamo\n")
    job = start("ptlaunch", "--nproc-per-node=2", "--warm", "--stall-report=4", path)
    warning = job.says(r"warning\[collective-stalled\].*\n(?:  .*\n)*  hint")[0]
    assert f"is {task}" in warning and "stack of rank 1" in warning and line_of(path, "# here") in warning, warning
    picked = start("ptlaunch", "stacks", "--rank", "1").succeeds().out
    assert "rank 1, thread" in picked and "rank 0, thread" not in picked
    start("ptlaunch", "stacks", "--rank", "7").fails(2, "bad-setting", "ranks 0-1")
    touch("finish")
    job.succeeds(quietly=False)


def test_a_sleeping_rank_does_no_work_and_a_stalled_one_has_no_rate(start, script, touch):
    body = """
        for step in range(40): dist.all_reduce(x); time.sleep(0.05)
        if rank == 1: time.sleep(600)
        dist.barrier()
    """
    job = start("ptlaunch", "--nproc-per-node=2", "--warm", "--stall-report=8", script(body, GROUP))
    job.says(r"warning\[collective-stalled\]")
    rows = [line for line in start("ptlaunch", "status").succeeds().out.splitlines() if re.match(r"\d +0 +\d+ ", line)]
    assert len(rows) == 2 and not re.search(r"\d/s", "".join(rows)) and "100%" not in rows[1], rows


def test_a_rank_that_had_finished_is_not_said_to_be_killed(start, script):
    path = script("say('trained')")
    wrapper = f"trap '' TERM; torchrun --standalone {path}; echo over; while :; do sleep 0.1; done"
    job = start("ptlaunch", "--shutdown-timeout=1", "--", "bash", "-c", wrapper)
    job.says("over")
    job.signal(signal.SIGTERM)
    job.fails(143, "terminated", "while stopping, the command on")
    assert not re.search(r"killing rank|rank 0 (was killed|to end)|while stopping, rank", job.err), repr(job)
