"""The simulator's failures on two nodes. The last rank, which has the fault, is alone on the second."""

import pytest

from tests.lab.pods import pytorchjob
from tests.nccl.conftest import HAS_NCCL2, JOB, LIMITS, PRELUDE

QUICK_WATCHDOG = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 250}
GPU = "GPU 0 (GPU-aa00-0001)"
MEMLOCK = "Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory"
NO_ROUTE = "socketStartConnect: Connect to 192.0.2.9<4242> failed : No route to host"

# The case, its variables, what NVML says of the last GPU once the job runs, the exit code, the finding and its words.
CASES = {
    "ecc": ("ecc", {}, {"FAKE_ECC": 1}, 201, "gpu-fault", [GPU, "1 new uncorrected ECC error", "uncorrectable ECC"]),
    "ecc-unseen-by-nvml": ("ecc", {}, {}, 201, "gpu-fault", [GPU, "uncorrectable ECC error"]),
    "ecc-in-watchdog": ("ecc_in_watchdog", {}, {"FAKE_RECOVERY": 1}, 201, "gpu-fault", [GPU, "a reset", "ECC"]),
    "nvlink": ("nvlink", {}, {"FAKE_XID": 74}, 201, "gpu-fault", [GPU, "Xid 74", "uncorrectable NVLink"]),
    "illegal": ("illegal", {}, {"FAKE_XID": 31}, 1, "worker-exception", ["illegal memory", "BLOCKING=1", "Xid 31"]),
    "assert": ("assert", {}, {"FAKE_XID": 43}, 1, "worker-exception", ["device-side assert", "out of range"]),
    "oom": ("oom", {}, {}, 1, "out-of-memory", ["GPU memory"]),
    "infiniband": (
        "ib_error",
        QUICK_WATCHDOG,
        {},
        201,
        "fabric-fault",
        ["from peer", "on adapter mlx5_"],
    ),
    "infiniband-while-the-watchdog-sleeps": (
        "ib_error",
        {"PTLAUNCH_HANG_TIMEOUT": 30},
        {},
        201,
        "fabric-fault",
        ["from peer", "on adapter mlx5_"],
    ),
    "memlock": ("init_error", {"TEXT": MEMLOCK}, {}, 201, "fabric-fault", [MEMLOCK, "memlock"]),
    "no-route": ("init_error", {"TEXT": NO_ROUTE}, {}, 1, "peer-unreachable", [f"NCCL's last error: {NO_ROUTE}"]),
    "unknown-reason": ("init_error", {"TEXT": "no plugin"}, {}, 1, "worker-exception", ["last error: no plugin"]),
}
if HAS_NCCL2:  # its errors leave out NCCL's own reason
    CASES = {name: case for name, case in CASES.items() if case[0] not in ("ib_error", "init_error")}
    CASES["no-reason"] = ("init_error", {"TEXT": MEMLOCK}, {}, 1, "worker-exception", ["NCCL_DEBUG=WARN"])


@pytest.fixture
def two_nodes(lab, simulated, gpus):
    def two_nodes(case, state, **env):
        machines, nodes = (gpus(), gpus()), []
        libraries = f"{simulated['LD_LIBRARY_PATH']}:{machines[0].variables['LD_LIBRARY_PATH']}"
        # The state changes after the health check. With NVML, torch would need more of the driver than is simulated.
        wait = "echo up; until test -e go; do sleep 0.1; done"
        command = ["sh", "-c", f'{wait}; LD_LIBRARY_PATH=$0 exec python "$@"', simulated["LD_LIBRARY_PATH"], JOB, case]
        for rank, (pod, machine) in enumerate(zip(lab.job_pods(2), machines, strict=True)):
            variables = simulated | machine.variables | {"LD_LIBRARY_PATH": libraries} | env
            nodes.append(pod.run("ptlaunch", "--", *command, **pytorchjob(rank, 2) | variables))
        nodes[1].says("^up")
        machines[1].set(**state)
        (lab.folder / "go").touch()
        return nodes

    return two_nodes


@pytest.mark.parametrize(("case", "env", "state", "exit_code", "code", "texts"), CASES.values(), ids=CASES)
def test_both_nodes_give_the_code_the_rank_and_the_reason(two_nodes, case, env, state, exit_code, code, texts):
    nodes = two_nodes(case, state, **env)
    assert len({node.fails(exit_code, code, "bert-worker-0", *texts) for node in nodes}) == 1
    assert [node.report["cause"]["rank"] for node in nodes] == [1, 1]


@pytest.mark.parametrize(
    "state",
    [{}, {"FAKE_ECC": 1, "FAKE_RECOVERY": 1, "FAKE_XID": 74}, {"FAKE_XID": 31}],
    ids=["sound", "ailing", "xid-31"],
)
def test_a_job_that_trains_is_left_alone_whatever_nvml_says(two_nodes, state):
    nodes = two_nodes("healthy", state)
    assert all(node.succeeds(quietly="FAKE_ECC" not in state) for node in nodes) and "\nfinished\n" in nodes[0].out


def test_errors_that_were_survived_are_no_fault(launch, script):
    body = """
        import sys, traceback
        try: torch.empty(2**40, device="cuda")
        except RuntimeError: traceback.print_exc()
        print("NET/IB: Got completion from peer 192.0.2.4<1> with status=12 hca mlx5_0", file=sys.stderr)
        dist.all_reduce(x); rig.finish()
    """
    launch(script(body, PRELUDE), ranks=2).succeeds()


def test_doctor_fails_when_cuda_is_broken(start, nvml):
    """The CUDA build with no simulator has no driver for CUDA, while NVML shows a GPU."""
    assert start("ptlaunch", "doctor", "--job", FAKE_GPUS=1, **nvml).wait() != 0
    assert "on gloo" in start("ptlaunch", "doctor", "--job", FAKE_GPUS=0, **nvml).succeeds().out


@pytest.mark.skipif(HAS_NCCL2, reason="its errors leave that out")
def test_nccls_last_error_is_shown_even_if_it_may_be_a_symptom(launch):
    job = launch(JOB, "init_error", TEXT=NO_ROUTE.replace("No route to host", "Connection refused"), ranks=2)
    assert job.wait() == 1 and "failed : Connection refused" in str(job.report["cause"]["evidence"])


CRASHES_ALONE = """
rig.warm_up(x); time.sleep(2)
if rank: rig.gpu_error(214)
while True: dist.all_reduce(x); time.sleep(600 * rank); x.sum().item()
"""


def test_a_crash_that_a_wrapper_hides_still_explains_the_hang(lab, script, simulated):
    command = f"python {script(CRASHES_ALONE, PRELUDE)} | cat"
    limits = ["--hang-timeout=12"] if HAS_NCCL2 else LIMITS  # its watchdog takes seconds to abort
    nodes = lab.job(2, *limits, "--", "sh", "-c", command, **simulated | QUICK_WATCHDOG)
    assert len({node.fails(201, "gpu-fault", "rank 1 (node 1, bert-worker-0)") for node in nodes}) == 1
    assert "but its wrapper exited with code 0" in nodes[1].err


RUNS_OUT_ALONE = """
rig.warm_up(x); time.sleep(2)
if rank: torch.empty(2**40, device="cuda")
while True: dist.all_reduce(x); x.sum().item()
"""


@pytest.mark.parametrize("launcher", ["python", "torchrun --nnodes=2 --node-rank=$RANK --master-addr=$MASTER_ADDR"])
def test_an_exception_that_a_wrapper_hides_still_explains_the_hang(lab, script, simulated, launcher):
    command = f"{launcher} {script(RUNS_OUT_ALONE, PRELUDE)} 2>&1 | tee log-$RANK"
    nodes = lab.job(2, *LIMITS, "--", "sh", "-c", command, **simulated)
    assert len({node.fails(1, "out-of-memory", "rank 1 (node 1, bert-worker-0)") for node in nodes}) == 1
