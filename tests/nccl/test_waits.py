"""Chains, cycles and pipelines, and jobs that only look stuck."""

import pytest

from tests.lab.scripts import line_of
from tests.nccl.conftest import BLOCKING_WAIT, HAS_NCCL2, JOB, LIMITS, PRELUDE, RECORDER_OFF

both_ways = pytest.mark.parametrize("env", [{}, RECORDER_OFF], ids=["recorder", "no-recorder"])
CHAIN = () if HAS_NCCL2 else ("rank 2 waits for rank 1",)
"""ProcessGroupNCCL2 does not show whether a recv and the send after it are one batch."""
STAGES = """
    def stage():
        if rank: dist.recv(x, rank - 1)
        rig.kernel(0.1)
        if rank < rig.WORLD_SIZE - 1: dist.send(x, rank + 1)
        x.sum().item()
"""


@both_ways
def test_a_chain_is_followed_to_its_end(launch, script, env):
    body = """
        pairs = [dist.new_group([0, 1]), dist.new_group([1, 2])]
        own = {0: pairs[:1], 1: pairs, 2: pairs[1:]}[rank]
        rig.warm_up(x, own)
        if rank == 2: time.sleep(600)
        dist.all_reduce(x, group=own[-1]); x.sum().item()
    """
    job = launch(*LIMITS, script(body, PRELUDE), **env)
    job.fails(203, "collective-stalled", "for rank 2\n", "rank 0 waits for rank 1 in", "rank 1 waits for rank 2 in")


def test_groups_that_are_used_in_different_orders_are_a_cycle(launch, script):
    body = """
        groups = [dist.new_group(), dist.new_group()]
        rig.warm_up(x, groups)
        for group in groups[::-1] if rank else groups: dist.all_reduce(x, group=group)
        x.sum().item()
    """
    job = launch(*LIMITS, script(body, PRELUDE), ranks=2)
    job.fails(203, "collective-stalled", "in a cycle", "for rank 1 in all_reduce of process group 1")
    assert "rank" not in job.report["cause"]


def test_ranks_that_all_receive_first_are_a_cycle(launch, script):
    body = """
        dist.send(x, 0) if rank else dist.recv(x, 1)
        rig.settle()
        dist.recv(x, 1 - rank); x.sum().item()
    """
    launch(*LIMITS, script(body, PRELUDE), ranks=2).fails(203, "collective-stalled", "in a cycle", "rank 0 in recv")


def test_the_stuck_stage_of_a_pipeline(launch, script):
    path = script(STAGES + "    stage(); stage()\n    if rank == 0: time.sleep(600)\n    stage()", PRELUDE)
    job = launch(*LIMITS, path)
    job.fails(203, "collective-stalled", "in recv for rank 0\n", line_of(path, "sleep(600)"), *CHAIN)


@both_ways
def test_a_first_collective_that_one_rank_never_makes(launch, script, env):
    body = "if rank == 1: time.sleep(600)\ndist.all_reduce(x); x.sum().item()"
    call = "a collective" if HAS_NCCL2 and env else "all_reduce"  # it is set up already, so the call returns
    launch(*LIMITS, script(body, PRELUDE), **env).fails(203, "collective-stalled", f"in {call} for rank 1")


@pytest.mark.skipif(HAS_NCCL2, reason="its recorder does not show that a GPU has begun an operation")
def test_a_gpu_that_has_not_begun_what_its_peers_have(launch):
    job = launch(*LIMITS, JOB, "gpu_hang", TORCH_NCCL_ENABLE_TIMING=1)
    job.fails(203, "collective-stalled", "for rank 2\n", "its GPU is behind")


def test_a_rank_that_is_behind_because_only_it_blocks_is_not_blamed(launch, script):
    body = """
        rig.warm_up(x); rig.net_down()
        for _ in range(5000):
            dist.all_reduce(x)
            if rank == 0: float(x[0])
    """
    job = launch(*LIMITS, script(body, PRELUDE), **RECORDER_OFF)
    job.fails(203, "collective-stalled", "the network or a GPU")
    assert "rank" not in job.report["cause"]


# Here the seconds are the workload: each outlasts both limits.
HEALTHY = {
    "pipeline": STAGES + "    for _ in range(80): stage()",
    "graph": """
        rig.warm_up(x); graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph): dist.all_reduce(x)
        for _ in range(40): rig.kernel(0.2); graph.replay(); x.sum().item()
    """,
    "evaluation-after-graphs": """
        rig.warm_up(x); graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph): dist.all_reduce(x)
        graph.replay(); rig.settle()
        for _ in range(18 * (rank == 0)): rig.kernel(0.5); x[0].item()
        if rank == 0: open("evaluated", "w").close()
        while not os.path.exists("evaluated"): time.sleep(0.1)
    """,
    "a-call-that-raised": """
        try: dist.all_gather_into_tensor(torch.ones(5, device="cuda"), x)
        except (RuntimeError, ValueError): rig.warm_up(x)
        else: raise SystemExit("the call was to raise")
        for _ in range(16): rig.kernel(0.5); x[0].item()
    """,
    "overlapped": """
        rig.warm_up(x)
        early = rank == 0 and dist.all_reduce(x, async_op=True)
        for _ in range(60): sum(range(10**6)); time.sleep(0.1)
        (early or dist.all_reduce(x, async_op=True)).wait(); x.sum().item()
    """,
}


@pytest.mark.parametrize("env", [{}, RECORDER_OFF, BLOCKING_WAIT], ids=["recorder", "no-recorder", "blocking-wait"])
@pytest.mark.parametrize("name", HEALTHY)
def test_no_false_alarm(launch, script, name, env):
    launch(*LIMITS, script(HEALTHY[name], PRELUDE), **env).succeeds()


LONG_KERNEL = "rig.warm_up(x); rig.kernel(9); x.sum().item(); rig.finish()"


def test_a_long_kernel_with_nothing_queued_behind_it(launch, script):
    launch(*LIMITS, script(LONG_KERNEL, PRELUDE)).succeeds()


@pytest.mark.parametrize("work", ["for _ in range(16): rig.kernel(0.5); x[0].item()", "rig.kernel(8); x[0].item()"])
def test_work_on_the_gpu_still_counts_once_it_has_ended(launch, script, work):
    """The pause that follows it is within the limits, but the two together are not."""
    body = f"""
        rig.warm_up(x)
        if rank == 0:
            {work}
            for _ in range(15): time.sleep(0.1)
            open("evaluated", "w").close()
        while not os.path.exists("evaluated"): time.sleep(0.1)
    """
    launch(*LIMITS, script(body, PRELUDE), ranks=2).succeeds()


def test_without_the_recorder_it_takes_the_driver_to_tell_a_long_kernel(launch, script, simulated, nvml):
    libraries = f"{simulated['LD_LIBRARY_PATH']}:{nvml['LD_LIBRARY_PATH']}"
    path = script(LONG_KERNEL, PRELUDE)
    launch(*LIMITS, path, LD_LIBRARY_PATH=libraries, FAKE_GPUS=3, FAKE_LOAD=100, **RECORDER_OFF).succeeds()


@pytest.mark.skipif(HAS_NCCL2, reason="its watchdog has no name of its own, and its recorder has no CUDA events")
def test_a_short_wait_makes_no_cuda_call_from_the_probe(launch, script, start, touch):
    """The simulator names the thread of each query. The probe's has the process's name, unlike torch's own."""
    body = """
        rig.warm_up(x)
        while rank and not os.path.exists("finish"): time.sleep(0.02)
        dist.all_reduce(x); print("queued"); x.sum().item(); rig.finish()
    """
    job = launch(script(body, PRELUDE), ranks=2, RIG_LOG_QUERIES=1)
    job.says("^queued")

    def askers_after(more):
        return job.says(r"^query from (.*)\n", times=job.err.count("query from") + more)

    before = askers_after(30)
    start("ptlaunch", "stacks").succeeds()
    assert set(askers_after(1)[len(before) :]) == {"pt_nccl_watchdg"}
    touch("finish")
    job.succeeds()
