"""--check-numerics on gloo: each finding, and the healthy jobs that resemble it."""

import re

import pytest

from tests.lab.scripts import GROUP
from tests.lab.steps import JOB, warning


@pytest.fixture
def launch(start):
    return lambda *job, ranks=3: start("ptlaunch", "--warm", "--check-numerics", f"--nproc-per-node={ranks}", JOB, *job)


@pytest.mark.quick
@pytest.mark.parametrize("script", ["--fault=nan", "--fault=inf-weight", "--fault=nan --optimizer=fused"])
def test_the_first_step_that_is_not_finite_and_its_rank(launch, script):
    job = launch(*script.split(), "--at=9", "--step=0.1", "--steps=12").succeeds(quietly=False)
    assert "in step 9, on rank 2 (node 0" in warning(job, "non-finite") and job.warnings == ["non-finite"]
    assert job.report["findings"][0]["rank"] == 2


def test_sharded_weights_that_are_not_finite_blame_no_rank(launch):
    job = launch("--fault=nan", "--style=sharded", "--at=9", "--step=0.1", "--steps=12").succeeds(quietly=False)
    assert "cannot tell where it began" in warning(job, "non-finite") and "rank" not in job.report["findings"][0]


def test_a_nan_that_reaches_all_ranks_through_an_unchecked_weight_has_not_begun_on_all(start, script):
    body = """
        net = torch.nn.Sequential(torch.nn.Linear(8, 2048), *(torch.nn.Linear(2048, 2048) for _ in range(8)))
        model, optimizer = torch.nn.parallel.DistributedDataParallel(net), torch.optim.SGD(net.parameters(), lr=1e-6)
        for step in range(1, 13):
            if step == 10 and rank == 1:
                net[1].weight.register_hook(lambda gradient: gradient * float("nan"))
            optimizer.zero_grad(); model(torch.rand(8)).sum().backward(); optimizer.step()
        del model; gc.collect(); dist.barrier(); dist.destroy_process_group()
    """
    job = start("ptlaunch", "--check-numerics", "--nproc-per-node=2", script(body, GROUP)).succeeds(quietly=False)
    text = warning(job, "non-finite")
    assert "cannot tell where it began" in text
    assert re.search(r"(in step|and) 10\b", text) or ("step 11" in text and "may have begun earlier" in text)


@pytest.mark.quick
def test_a_replica_that_drifts_is_found_while_the_job_runs(launch, touch):
    job = launch("--fault=nudge", "--at=70", "--hold")
    text = warning(job, "replicas-diverged")
    assert "rank 2 (node 0" in text and "the first that differs is 2.weight" in text
    touch("finish")
    assert job.succeeds(quietly=False).warnings == ["replicas-diverged"]


@pytest.mark.parametrize("ranks", [2, 3])
def test_calling_the_inner_module_blames_no_rank(launch, ranks):
    job = launch("--style=module", ranks=ranks).succeeds(quietly=False)
    text = warning(job, "replicas-diverged")
    assert "model.module(x)" in text and "no majority agrees" in text and "rank" not in job.report["findings"][0]


@pytest.mark.parametrize(
    "script",
    [
        "--style=scaler",
        "--style=scaler --optimizer=fused",
        "--style=sharded",
        "--style=local-sgd",
        "--optimizer=zero",
    ],
)
def test_healthy_twins_are_silent_and_end_with_torchruns_weights(launch, start, script):
    plain = start("torchrun", "--standalone", "--nproc-per-node=2", JOB, *script.split()).succeeds()
    job = launch(*script.split(), ranks=2).succeeds()
    assert job.says("^weights .*") == plain.says("^weights .*")


@pytest.mark.parametrize(
    "body",
    [
        """
        for epoch in range(3):
            with model.join():
                for _ in range(3 + 2 * rank): step()
        """,
        """
        from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as hooks
        model.register_comm_hook(hooks.PostLocalSGDState(None, dist.new_subgroups(1)[0], 2), hooks.post_localSGD_hook)
        for _ in range(20): step()
        """,
    ],
    ids=["uneven inputs", "torch's local SGD"],
)
def test_ddp_that_does_not_keep_weights_equal_is_left_alone(start, script, body):
    prelude = GROUP + (
        "model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4)); torch.manual_seed(rank)\n"
        "o = torch.optim.SGD(model.parameters(), lr=0.1)\n"
        "def step(): o.zero_grad(); model(torch.rand(4)).sum().backward(); o.step()\n"
    )
    ending = "\n        del model; gc.collect(); dist.barrier(); dist.destroy_process_group()"
    start("ptlaunch", "--check-numerics", "--nproc-per-node=2", script(body + ending, prelude)).succeeds()


def test_it_is_off_by_default(start):
    start("ptlaunch", "--warm", "--nproc-per-node=2", JOB, "--fault=nan", "--style=module").succeeds()
