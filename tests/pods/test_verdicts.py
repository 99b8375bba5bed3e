"""One cause, on every node."""

import json
import os
import signal

import pytest

from tests.lab import scripts
from tests.lab.pods import pytorchjob
from tests.lab.processes import TRAIN, until


def agree(nodes, exit_code, code, *texts):
    (verdict,) = {node.fails(exit_code, code, *texts) for node in nodes}
    return verdict


def failing(script, rank, how):
    return script(f"dist.barrier()\nif rank == {rank}:\n    {how}\ndist.all_reduce(x)", scripts.GROUP)


@pytest.mark.parametrize("run", range(int(os.environ.get("TEST_REPEATS", 1))))
@pytest.mark.quick
def test_all_three_nodes_name_the_rank_that_raised(lab, script, run):
    rank = (run + 1) % 3
    path = failing(script, rank, "raise ValueError('empty shard')")
    nodes = lab.job(3, path)
    who = f"rank {rank} (node {rank}, {nodes[rank].pod.name}) raised ValueError: empty shard"
    agree(nodes, 1, "worker-exception", who, scripts.line_of(path, "raise"))
    assert "Traceback" in nodes[rank].err
    assert all(node.report["cause"]["rank"] == rank for node in nodes)


@pytest.mark.parametrize("ipv6", [False, True], ids=["ipv4", "ipv6"])
def test_a_cause_that_arrives_after_its_symptoms(make_lab, script, ipv6):
    path = failing(script, 2, "dist.destroy_process_group(); wait_for('0'); wait_for('1'); raise KeyError('late')")
    path.write_text(
        path.read_text().replace("dist.barrier()", "import atexit; atexit.register(touch, str(rank)); dist.barrier()")
    )
    agree(make_lab(ipv6=ipv6).job(3, path), 1, "worker-exception", "rank 2", "KeyError")


@pytest.mark.parametrize(
    ("how", "exit_code", "code", "text"),
    [
        ("sys.exit(42)", 42, "worker-exit", "code 42"),
        ("import ctypes; ctypes.string_at(0)", 139, "worker-signal", "SIGSEGV"),
        ("raise torch.cuda.OutOfMemoryError('CUDA out of memory.')", 1, "out-of-memory", "GPU memory"),
        ("os.abort()", 134, "worker-signal", "SIGABRT"),
        ("sys.exit(0)", 1, "collective-stalled", "has exited with code 0"),
    ],
)
def test_the_healthy_node_does_not_blame_itself(lab, script, how, exit_code, code, text):
    agree(lab.job(2, failing(script, 1, how)), exit_code, code, "rank 1 (node 1, bert-worker-0)", text)


def test_a_script_that_catches_everything_is_not_blamed_for_exiting_first(lab, script):
    body = """
        import atexit; atexit.register(touch, str(rank))
        try:
            dist.barrier()
            if rank == 1: raise ValueError("empty shard")
            dist.all_reduce(x)
        except Exception:
            import traceback; traceback.print_exc()
            dist.destroy_process_group()
            if rank == 1: wait_for("0")
            sys.exit(1)
    """
    nodes = lab.job(2, script(body, scripts.GROUP))
    agree(nodes, 1, "worker-exit", "rank 1 (node 1, bert-worker-0) exited with code 1", "ValueError: empty shard")


@pytest.mark.quick
def test_the_kernels_oom_kill(cgroup, lab, script):
    limited = cgroup("memory", ("memory.limit_in_bytes", str(2**30)), ("memory.max", str(2**30)))
    path = script("hoard = [b'x' * 2**24 for _ in range(256 * rank)]; time.sleep(600)")
    master, worker = lab.job_pods(2)
    nodes = [
        master.run("ptlaunch", path, **pytorchjob(0, 2)),
        worker.run("ptlaunch", path, prefix=limited, **pytorchjob(1, 2)),
    ]
    agree(nodes, 137, "out-of-memory", "rank 1", "the memory limit is 1.0 GiB")


LOADER = """
data = [torch.ones(1).expand(2**23)] * 4
next(iter(torch.utils.data.DataLoader(data, batch_size=4, num_workers=1, multiprocessing_context="fork")))
dist.barrier()
"""


def test_exhausted_shm_beside_a_node_that_has_enough(lab, script):
    pods = [lab.pod("bert-master-0"), lab.pod("bert-worker-0", shm="64m")]
    nodes = lab.job(2, script(LOADER, scripts.GROUP), pods=pods)
    agree(nodes, 1, "shm-exhausted", "rank 1", "64 MiB")


def test_a_wrapper_whose_torchrun_keeps_to_its_node_is_not_distributed(lab, script):
    script("pass")
    for node in lab.job(2, "--", "sh", "-c", "torchrun --standalone job.py; exit $?"):
        assert node.succeeds(quietly=False).warnings == ["not-distributed"]


@pytest.mark.parametrize("lost", [0, 2], ids=["lead", "member"])
@pytest.mark.parametrize("body", [scripts.LOOP, scripts.HOLD], ids=["training", "idle"])
@pytest.mark.quick
def test_a_killed_node_is_named_without_waiting_for_the_time_out(lab, script, lost, body):
    nodes = lab.job(3, "--node-timeout=1h", script(body, scripts.GROUP if body == scripts.LOOP else scripts.PLAIN))
    for node in nodes:
        node.says("^up")
    victim = nodes.pop(lost).pod
    victim.crash()
    for node in nodes:
        node.fails(202, "node-lost", f"node {lost} ({victim.name})")


@pytest.mark.parametrize("code", [0, 9])
def test_a_node_that_finishes_early_waits_for_the_jobs_result(lab, script, touch, code):
    nodes = lab.job(2, "--node-timeout=4", script(f"if rank: wait_for('finish'); sys.exit({code})"))
    nodes[0].says("workers have finished; waiting for the other nodes")
    assert nodes[0].running
    touch("finish")
    assert [node.wait() for node in nodes] == [code, code]


@pytest.mark.parametrize("first", [0, 1], ids=["lead", "member"])
def test_sigterm_is_relayed_so_that_a_collective_checkpoint_finishes(lab, first):
    nodes = lab.job(2, "--max-restarts=2", TRAIN, "--steps=100000", "--step-seconds=0.01")
    nodes[0].says("^step")
    nodes[first].signal(signal.SIGTERM)
    agree(nodes, 143, "terminated", f"node {first} ({nodes[first].pod.name})")
    (step,) = {node.says(r"stops after step (\d+)")[0] for node in nodes}
    assert nodes[0].says(r"^step (\d+):.*saved")[-1] == step


def test_without_the_roll_call_the_exit_code_is_still_the_workers(lab, script):
    nodes = lab.job(2, "--no-roll-call", failing(script, 1, "sys.exit(42)"))
    nodes[1].fails(42, "worker-exit", "rank 1")
    nodes[0].fails(1, "collective-stalled", "rank 1 cannot be seen from here")
    for number, node in enumerate(nodes):
        (lab.folder / f"{number}.log").write_text(node.err)
    assert "error[worker-exit]: rank 1" in nodes[0].pod.run("ptlaunch", "explain", "0.log", "1.log").succeeds().out


ENDS_ON_RANK_1 = """
say("up")
if rank == 1: wait_for("fail"); {how}
wait_for("go")
{rest}
"""
EACH_HIDDEN_FAILURE = pytest.mark.parametrize(
    ("how", "exit_code", "code"), [("os.abort()", 134, "worker-signal"), ("1 / 0", 1, "worker-exception")]
)


def ended_behind_a_pipe(lab, script, how, rest):
    """Rank 1 has, by running `how`, and its node has finished. Rank 0 runs `rest` once there is a file named go."""
    script(ENDS_ON_RANK_1.format(how=how, rest=rest), scripts.GROUP)
    nodes = lab.job(2, "--", "sh", "-c", 'if [ "$RANK" = 1 ]; then python job.py | cat; else python job.py; fi')
    nodes[1].says("^up")

    def phases():
        status = json.loads(nodes[1].pod.exec("ptlaunch", "status", "--json", "--pid=1").succeeds().out)
        return [rank["phase"] for rank in status["ranks"]]

    until(lambda: phases() == ["running", "running"])
    (lab.folder / "fail").touch()
    nodes[1].says("this node's workers have finished")
    return nodes


@EACH_HIDDEN_FAILURE
def test_what_a_wrapper_hid_is_the_cause_even_if_its_node_is_slow_to_answer(lab, script, how, exit_code, code):
    nodes = ended_behind_a_pipe(lab, script, how, "dist.all_reduce(x)")
    nodes[1].main.suspend()
    (lab.folder / "go").touch()
    nodes[0].says("the job is over; waiting for node 1")
    nodes[1].main.resume()
    agree(nodes, exit_code, code, "rank 1 (node 1, bert-worker-0)")


@EACH_HIDDEN_FAILURE
def test_what_a_wrapper_hid_fails_no_job_that_does_without_the_rank(lab, script, how, exit_code, code):
    nodes = ended_behind_a_pipe(lab, script, how, "dist.destroy_process_group()")
    (lab.folder / "go").touch()
    assert nodes[0].succeeds() and nodes[1].succeeds(quietly=False).warnings == [code]


@pytest.mark.parametrize("how", ["os.kill(os.getpid(), signal.SIGKILL)", "sys.exit(3)"])
def test_a_wrappers_code_is_not_given_as_the_ranks(lab, script, how):
    nodes = ended_behind_a_pipe(lab, script, how, "dist.all_reduce(x)")
    (lab.folder / "go").touch()
    agree(
        nodes,
        1,
        "collective-stalled",
        "rank 1 (node 1, bert-worker-0) has exited, but its wrapper hides how",
        "pipefail",
    )


def test_sagemakers_failure_file(lab, script):
    script("raise ValueError('no data')")
    steps = "mount -t tmpfs none /opt; mkdir -p /opt/ml/output; ptlaunch job.py; cat /opt/ml/output/failure"
    assert (
        lab.pod("algo-1")
        .run("sh", "-c", steps, TRAINING_JOB_NAME="j")
        .succeeds(quietly=False)
        .out.startswith("error[worker-exception]: rank 0")
    )


@pytest.mark.parametrize(("folder", "code"), [("/mnt", "disk-full"), ("/dev/shm", "shm-exhausted")])
def test_a_full_disk_behind_torch_save(lab, script, folder, code):
    save = (
        "torch.save(torch.ones(10**6), '/mnt/a.pt')"
        if folder == "/mnt"
        else "open('/dev/shm/a', 'wb').write(bytes(2**22))"
    )
    path = script(f"if rank == 1: {save}\ndist.barrier()", scripts.GROUP)
    small_disk = ["sh", "-ec", 'mount -t tmpfs -o size=1m none /mnt; exec "$@"', "-"]
    job = lab.pod("solo", shm="1m").run(*small_disk, "ptlaunch", "--warm", "--nproc-per-node=2", path)
    job.fails(1, code, "rank 1 (node 0, solo)")
