"""The cases of the simulator's job.py, with the flight recorder on and off."""

import pytest

from tests.lab.scripts import line_of
from tests.nccl.conftest import BLOCKING_WAIT, HAS_NCCL2, JOB, LIMITS, RECORDER_OFF, SIMULATOR, only_on_nccl2

ASLEEP = f"{line_of(SIMULATOR / 'rig.py', 'time.sleep(10_000)')} in forever"
NETWORK_OR_GPU = "the network or a GPU"
STALL, NO_PROGRESS = "collective-stalled", "no-progress"
BATCH = "a transfer" if HAS_NCCL2 else "batch_isend_irecv"

# The case, the rank to blame, what the verdict says with the recorder on, and its code and words with it off.
CASES = [
    ("loader", 2, ["in all_reduce for rank 2", f"is in the data loader at {ASLEEP}"], STALL, ["the data loader"]),
    ("fsdp", 2, ["in all_gather_into_tensor for rank 2", "the data loader"], STALL, ["the data loader"]),
    ("gil", 2, ["for rank 2\n", "the data loader", "is holding the GIL"], STALL, ["for rank 2\n"]),
    ("constructor", 2, ["in DDP's constructor for rank 2", ASLEEP], STALL, ["in DDP's constructor for rank 2"]),
    ("barrier", 2, ["in barrier for rank 2", ASLEEP], STALL, ["in barrier for rank 2"]),
    ("funcol", 2, ["in all_reduce for rank 2", ASLEEP], STALL, [ASLEEP]),
    ("graph", 2, ["in a replayed CUDA graph for rank 2", ASLEEP], STALL, [ASLEEP]),
    ("p2p", 2, [f"in {BATCH} for rank 2", ASLEEP], NO_PROGRESS, [ASLEEP]),
    ("p2p_after_collectives", 2, [f"in {BATCH} for rank 2"], NO_PROGRESS, [ASLEEP]),
    ("wrong_group", 2, ["1 of 4 ranks", "for rank 2\n"], STALL, ["1 of 4 ranks", "for rank 2\n"]),
    ("skip", 2, ["queued all_reduce of Float[4]", "0-1 queued all_reduce of Float[1]"], STALL, ["the same collective"]),
    ("destroy", 2, ["rank 2 made a call that ranks 0-1 did not"], NO_PROGRESS, ["is in destroy_process_group"]),
    ("exit0", 2, ["for rank 2", "unequal batch counts"], NO_PROGRESS, ["has exited with code 0"]),
    ("network", None, ["no rank is absent", NETWORK_OR_GPU], NO_PROGRESS, [NETWORK_OR_GPU]),
    ("network_rank0_logs", None, ["no rank is absent", NETWORK_OR_GPU], None, [NETWORK_OR_GPU]),
    ("gpu_hang", None, ["no rank is absent", NETWORK_OR_GPU], NO_PROGRESS, [NETWORK_OR_GPU]),
    ("gpu_hang_rank0_logs", None, ["no rank is absent", NETWORK_OR_GPU], None, [NETWORK_OR_GPU]),
]


def run(launch, case, **env):
    return launch(*LIMITS, JOB, case, ranks=4 if case == "wrong_group" else 3, **env)


def blamed(job):
    return job.report["cause"].get("rank")


@pytest.mark.parametrize(("case", "rank", "texts"), [pytest.param(*case[:3], id=case[0]) for case in CASES])
def test_with_the_recorder(launch, case, rank, texts):
    job = run(launch, case)
    job.fails(203, STALL, *texts)
    assert blamed(job) == rank


@pytest.mark.parametrize(("case", "rank", "code", "texts"), [pytest.param(*c[:2], *c[3:], id=c[0]) for c in CASES])
def test_without_the_recorder(launch, case, rank, code, texts):
    """With no code given, it depends on the version of torch whether the ranks' counts come to differ."""
    job = run(launch, case, **RECORDER_OFF)
    job.fails(203, code or job.report["cause"]["code"], *texts)
    assert blamed(job) == rank


@pytest.mark.parametrize("env", [{}, RECORDER_OFF], ids=["recorder", "no-recorder"])
def test_a_rank_that_never_joins(launch, env):
    """The old class makes its communicator only in the first collective."""
    job = run(launch, "late_init", **env)
    job.fails(203, "init-stalled" if HAS_NCCL2 else STALL, "has not called", ASLEEP)
    assert blamed(job) == 2


@only_on_nccl2
@pytest.mark.parametrize(("case", "rank"), [("loader", 2), ("p2p", 2), ("skip", 2), ("network", None)])
def test_the_lazy_form(launch, case, rank):
    job = run(launch, case, BACKEND="nccl-lazy")
    job.fails(203, STALL)
    assert blamed(job) == rank and "does not know" not in job.err


@only_on_nccl2
@pytest.mark.parametrize("env", [{}, RECORDER_OFF], ids=["recorder", "no-recorder"])
def test_the_lazy_form_with_nothing_wrong(launch, env):
    run(launch, "compile_backward", PAUSE=9, BACKEND="nccl-lazy", **env).succeeds()


def test_a_group_with_a_gloo_half(launch):
    job = run(launch, "loader", BACKEND="cpu:gloo,cuda:nccl")
    job.fails(203, STALL, "in all_reduce for rank 2")


def test_a_backend_that_the_probe_does_not_know_is_said_and_goes_by_counts(launch):
    job = run(launch, "loader", BACKENDS_NAME="ProcessGroupXCCL")
    job.fails(203, STALL, "for rank 2", "rank 2 has started")
    assert job.err.count("does not know the backend ProcessGroupXCCL") == 1


def test_its_healthy_twin(launch):
    run(launch, "compile_backward", PAUSE=9, BACKENDS_NAME="ProcessGroupXCCL").succeeds()


def test_unlike_operations_are_both_shown(launch):
    job = run(launch, "mismatch")
    job.fails(203, STALL, "queued broadcast of Float[4]", "ranks 0-1 queued all_reduce of Float[4]")
    assert blamed(job) == 2


def test_unlike_operations_blame_nobody_without_the_recorder(launch):
    job = run(launch, "mismatch", **RECORDER_OFF)
    job.fails(203, NO_PROGRESS, "do not make the same collective calls", "flight recorder has no entries")
    assert blamed(job) is None


@pytest.mark.parametrize("case", ["loader", "barrier"])
def test_with_blocking_wait(launch, case):
    job = run(launch, case, **BLOCKING_WAIT)
    job.fails(203, STALL, "for rank 2", ASLEEP)


@pytest.mark.parametrize("env", [{}, RECORDER_OFF, BLOCKING_WAIT], ids=["recorder", "no-recorder", "blocking-wait"])
@pytest.mark.parametrize("case", ["healthy", "compile_backward", "p2p_healthy"])
def test_nothing_is_wrong(launch, case, env):
    assert "\nfinished\n" in run(launch, case, PAUSE=9, **env).succeeds().out


def test_ddp_trains_with_default_options(start, simulated):
    job = start("ptlaunch", "--nproc-per-node=2", JOB, "healthy", **simulated)
    assert "\nfinished\n" in job.succeeds().out


def test_every_node_names_the_absent_rank(lab, simulated):
    for node in lab.job(3, "--warm", "--nproc-per-node=1", *LIMITS, JOB, "loader", **simulated):
        node.fails(203, STALL, "rank 2 (node 2, bert-worker-1) is in the data loader")


def test_ranks_that_a_wrappers_torchrun_starts_get_the_same_verdict(start, simulated):
    wrapper = f"torchrun --nproc_per_node=3 {JOB} loader; exit"
    job = start("ptlaunch", "--stall-report=8", "--hang-timeout=12", "--", "sh", "-c", wrapper, **simulated)
    job.fails(203, STALL, "in all_reduce for rank 2", f"is in the data loader at {ASLEEP}")
