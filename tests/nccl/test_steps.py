"""Steps on NCCL. The simulator does no arithmetic, so a test that needs true numbers keeps its weights on the CPU."""

import pytest

from tests.lab.steps import JOB, warning
from tests.nccl.conftest import PRELUDE

ON_THE_GPU = (JOB, "--device=cuda")
ON_THE_CPU = (JOB, "--backend=cpu:gloo,cuda:nccl")
FUSED = (
    "w = torch.nn.Parameter(torch.ones(4).cuda()); w.grad = w.detach().clone()\no = torch.optim.Adam([w], fused=True)\n"
)


def test_a_stall_among_regular_steps_is_told_early(launch):
    text = warning(launch(*ON_THE_GPU, "--fault=hang"), "collective-stalled")
    assert "for rank 2" in text and "the last step was 24" in text and "waited 6" not in text


@pytest.mark.parametrize("fault", ["evaluate", "save"])
def test_a_pause_with_a_reason_is_not(launch, fault):
    launch(*ON_THE_GPU, f"--fault={fault}", "--pause=18", ranks=2).succeeds()


@pytest.mark.parametrize(("resume", "is_warned_of"), [("nothing", True), ("all", False)])
def test_an_attempt_that_has_not_resumed(launch, resume, is_warned_of):
    script = ("--save-every=10", "--fault=kill", f"--resume={resume}")
    job = launch("--max-restarts=1", *ON_THE_GPU, *script, ranks=1).succeeds(quietly=False)
    assert ("not-resumed" in job.warnings) == is_warned_of and job.report["seconds_by_use"]["redone"] > 0


@pytest.mark.parametrize(
    ("script", "codes"),
    [("--fault=nan", ["non-finite"]), ("--fault=nudge", ["replicas-diverged"]), ("--style=scaler", [])],
)
def test_numerics(launch, script, codes):
    assert launch("--check-numerics", *ON_THE_CPU, script).succeeds(quietly=False).warnings == codes


def test_no_step_waits_for_the_gpu_and_a_step_number_there_is_still_read(launch, script):
    body = """
        o.state[w] = {"exp_avg": w.grad.clone(), "exp_avg_sq": w.grad.clone(), "step": torch.tensor(801.0).cuda()}
        rig.kernel(20)
        busy = torch.cuda.current_stream().record_event()
        for _ in range(5): o.step()
        assert not busy.query()
        torch.cuda.synchronize(); o.step(); dist.destroy_process_group()
    """
    job = launch("--check-numerics", script(body, PRELUDE + FUSED), ranks=1).succeeds(quietly=False)
    (attempt,) = job.report["attempts"]
    assert (attempt["first_step"], attempt["steps"]) == (800, 6)


def test_a_capture_of_the_optimizer_is_not_disturbed(launch, script):
    body = """
        o.param_groups[0]["capturable"] = True
        rig.kernel(1); o.step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()): o.step(); o.step()
        graph.replay(); torch.cuda.synchronize(); o.step(); dist.destroy_process_group()
    """
    job = launch("--check-numerics", script(body, PRELUDE + FUSED), ranks=1).succeeds(quietly=False)
    assert job.report["attempts"][0]["steps"] == 4
