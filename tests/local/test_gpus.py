"""Through the real pynvml, against a stand-in for the driver's library."""

import glob
import json
import shutil
import signal

import pytest

from tests.lab.processes import patched


@pytest.fixture
def plan(start, nvml):
    def plan(*options, **env):
        process = start("ptlaunch", "plan", "--json", *options, **nvml | env)
        process.wait()
        return process, json.loads(process.out)

    return plan


@pytest.mark.parametrize(
    ("mask", "more", "count"),
    [
        (None, {}, 4),
        (None, {"NVIDIA_VISIBLE_DEVICES": "void"}, 4),
        ("", {}, 0),
        ("-1", {}, 0),
        ("3, 1", {}, 2),
        ("0,2,-1,1", {}, 2),
        ("0,7,1", {}, 1),
        ("0,0", {}, 0),
        ("1gpu2,2x", {}, 2),
        ("GPU-aa1,GPU-aa30-0000", {}, 2),
        ("GPU-aa1,GPU-aa,GPU-aa2", {}, 1),
        ("GPU-zz", {}, 0),
        (None, {"FAKE_DENIED": 1}, 3),
        ("0,3", {"FAKE_DENIED": 1}, 1),
        (None, {"FAKE_MIG": 3, "FAKE_DRIVER": "565.57"}, 1),
        (None, {"FAKE_MIG": 3, "FAKE_DRIVER": "570.86"}, 6),
        (None, {"FAKE_MIG": 3, "FAKE_SHARED_INSTANCE": 1}, 4),
        (None, {"FAKE_MIG": 0}, 3),
        ("MIG-bb10-0000,MIG-bb20-0000", {"FAKE_MIG": 3, "FAKE_DRIVER": "565.57"}, 1),
        ("MIG-bb10-0000,MIG-bb20-0000", {"FAKE_MIG": 3}, 2),
        ("MIG-GPU-aa00-0000/1/0", {"FAKE_MIG": 3}, 1),
        ("MIG-bb5", {"FAKE_MIG": 3}, 0),
    ],
)
@pytest.mark.quick
def test_gpus_are_counted_as_cuda_sees_them(plan, mask, more, count):
    process, document = plan("--nproc-per-node=gpu", FAKE_GPUS=4, CUDA_VISIBLE_DEVICES=mask, **more)
    if count:
        assert document["nproc_per_node"] == count
    else:
        process.fails(78, "too-few-gpus", "--nproc-per-node")


@pytest.mark.parametrize(("state", "evidence"), [(18, "error 18"), (999, "error 999")])
@pytest.mark.quick
def test_a_broken_driver_is_never_a_cpu_node(start, nvml, state, evidence):
    start("ptlaunch", "--", "true", FAKE_INIT=state, **nvml).fails(201, "gpu-driver", evidence)


@pytest.mark.parametrize(
    ("env", "is_a_fault"),
    [
        ({"FAKE_INIT": 9}, False),
        ({"FAKE_INIT": 28, "NVIDIA_VISIBLE_DEVICES": "all"}, False),
        ({"FAKE_INIT": 4, "CUDA_VISIBLE_DEVICES": "0"}, False),
        ({"FAKE_INIT": 9, "PET_NPROC_PER_NODE": "gpu"}, True),
        ({"FAKE_INIT": 9, "NVIDIA_VISIBLE_DEVICES": "GPU-aa00"}, True),
        ({"FAKE_INIT": 28, "CUDA_VISIBLE_DEVICES": "0"}, True),
        ({"FAKE_INIT": 9, "SLURM_JOB_GPUS": "0,1"}, True),
    ],
    ids=str,
)
@pytest.mark.skipif(glob.glob("/dev/nvidia[0-9]*"), reason="this machine is given a GPU")
def test_an_unloaded_driver_matters_only_if_a_gpu_is_expected(plan, env, is_a_fault):
    assert plan(**env)[0].wait() == (201 if is_a_fault else 0)


RECOVERING = 0b01_10_10_10
FAULTY, WEAK, BUSY = ("gpu-fault", "error"), ("gpu-fault", "warning"), ("gpu-busy", "warning")


@pytest.mark.parametrize(
    ("env", "kind", "texts"),
    [
        ({"FAKE_HANDLE": -15}, FAULTY, ["GPU 1 (UUID unknown)", "has lost it"]),
        ({"FAKE_ECC": -15}, FAULTY, ["GPU 1 (GPU-aa10-0000)", "has lost it"]),
        ({"FAKE_RECOVERY": 1, "FAKE_REMAP_FAILED": 1, "FAKE_SRAM": 1}, FAULTY, ["a reset", "remap", "SRAM"]),
        ({"FAKE_FABRIC_HEALTH": 2}, FAULTY, ["unhealthy"]),
        ({"FAKE_FABRIC_HEALTH": 2, "CUDA_VISIBLE_DEVICES": "1"}, WEAK, ["unhealthy"]),
        ({"FAKE_FABRIC_HEALTH": 2, "FAKE_FABRIC_MASK": RECOVERING, "PTLAUNCH_GPU_TIMEOUT": 3}, WEAK, ["recovering"]),
        ({"FAKE_FABRIC_STATUS": 999}, FAULTY, ["could not join"]),
        ({"FAKE_FABRIC_STATUS": 999, "FAKE_OLD_FABRIC": 1}, FAULTY, ["could not join"]),
        ({"FAKE_FABRIC_STATUS": 3}, WEAK, ["takes no part"]),
        ({"FAKE_OLD_FABRIC": 1}, None, []),
        ({"FAKE_BAD_NAME": 1}, None, []),
        ({"FAKE_RECOVERY": 1, "PTLAUNCH_GPU_CHECKS": "warn"}, WEAK, ["a reset", "the job goes on;"]),
        ({"FAKE_HANDLE": -15, "FAKE_FABRIC": 2, "PTLAUNCH_GPU_CHECKS": "off"}, None, []),
        ({"FAKE_FABRIC": 2, "PTLAUNCH_GPU_TIMEOUT": 3}, FAULTY, ["did not start"]),
        (
            {"FAKE_RECOVERY": 3, "FAKE_REMAP_PENDING": 1, "FAKE_ECC": 2, "FAKE_REPAIR": 1, "FAKE_FABRIC_HEALTH": 3},
            WEAK,
            ["peer traffic", "rows is pending", "2 uncorrected", "a repair", "limited"],
        ),
        (
            {"FAKE_RETIRING": 1, "FAKE_LINKS": 12, "FAKE_CLOCK": 0x48, "FAKE_LANES": 4},
            WEAK,
            ["retirement", "12 active NVLinks", "slowdown and heat", "4 of 16"],
        ),
        ({"FAKE_USED": 60, "FAKE_MODE": 2}, BUSY, ["60.0 GiB of its 80", "prohibits"]),
        ({"FAKE_RECOVERY": -3, "FAKE_REMAP_FAILED": -4, "FAKE_ECC": -13, "FAKE_LANES": -999}, None, []),
        ({"FAKE_CLOCK": 0x5, "FAKE_MODE": 3, "FAKE_FABRIC": 0, "FAKE_FABRIC_STATUS": 3}, None, []),
        ({"FAKE_RECOVERY": 1, "CUDA_VISIBLE_DEVICES": "0"}, None, []),
        ({"FAKE_HANDLE": -15, "CUDA_VISIBLE_DEVICES": "0"}, WEAK, ["GPU 1"]),
        ({"FAKE_HANDLE": -15, "CUDA_VISIBLE_DEVICES": "GPU-aa1"}, FAULTY, ["GPU 1"]),
    ],
    ids=str,
)
def test_the_drivers_answers_are_classed(plan, env, kind, texts):
    process, document = plan(FAKE_GPUS=2, **env)
    found = [finding for finding in document["findings"] if finding["code"].startswith("gpu-")]
    assert {(finding["code"], finding["severity"]) for finding in found} == ({kind} if kind else set())
    assert all(text in str(found) for text in texts) and process.wait() == (201 if kind == FAULTY else 0)


@pytest.mark.parametrize(
    ("cuda", "env", "is_too_old"),
    [
        ("13.0", {"FAKE_DRIVER": "570.86"}, True),
        ("12.8", {"FAKE_DRIVER": "535.54"}, False),
        ("13.0", {"FAKE_DRIVER": "570.86", "FAKE_CUDA": 13000}, False),
        ("12.1", {"FAKE_DRIVER": "470.57", "FAKE_CUDA": 11040}, True),
    ],
)
def test_doctor_names_a_driver_that_is_too_old(start, nvml, tmp_path, cuda, env, is_too_old):
    write_torch(tmp_path, f"cuda: Optional[str] = '{cuda}'")
    doctor = start("ptlaunch", "doctor", FAKE_GPUS=1, PYTHONPATH=tmp_path, **nvml | env)
    doctor.wait()
    assert ("error[cuda-mismatch]" in doctor.out) == is_too_old and f"for cuda {cuda}" in doctor.out


def test_a_fabric_that_recovers_is_waited_for(start, gpus):
    machine = gpus(2)
    for name, value in {"FAKE_FABRIC_HEALTH": 2, "FAKE_FABRIC_MASK": RECOVERING}.items():
        (machine.folder / name).write_text(str(value))
    process = start("ptlaunch", "plan", "--json", "--gpu-timeout=10m", **machine.variables)
    process.says("waiting for the GPUs' fabric")
    for name in ("FAKE_FABRIC_HEALTH", "FAKE_FABRIC_MASK"):
        (machine.folder / name).unlink()
    assert "gpu-fault" not in process.succeeds(quietly=False).out


@pytest.mark.parametrize(("workers", "codes"), [(1, set()), (2, {"too-few-gpus"})])
def test_under_mig_the_fabric_is_not_waited_for_and_two_instances_are_warned_of(plan, workers, codes):
    process, document = plan(f"--nproc-per-node={workers}", FAKE_GPUS=1, FAKE_MIG=2, FAKE_FABRIC=2)
    assert {finding["code"] for finding in document["findings"]} - {"torch-without-cuda"} == codes
    assert process.wait() == 0


COUNTS = "import types; {} = types.SimpleNamespace(device_count=lambda: {})"


@pytest.mark.parametrize(
    ("options", "env"),
    [([], {"FAKE_INIT": -2}), ([], {"FAKE_INIT": 4}), (["--gpu-checks=warn"], {"FAKE_INIT": 18})],
    ids=["our-query-crashes", "no-permission", "told-to-go-on"],
)
def test_gpus_that_nvml_cannot_count_are_counted_by_torch(plan, tmp_path, options, env):
    write_torch(tmp_path, "cuda: Optional[str] = '12.8'", COUNTS.format("cuda", 3))
    process, document = plan(*options, PYTHONPATH=tmp_path, **env)
    assert [(finding["code"], finding["severity"]) for finding in document["findings"]] == [("gpu-driver", "warning")]
    assert (process.wait(), document["nproc_per_node"]) == (0, 3)


@pytest.mark.parametrize(("kind", "module"), [("xpu", "xpu"), ("hip", "cuda")])
def test_intels_and_amds_gpus_are_counted_by_torch(start, tmp_path, kind, module):
    write_torch(tmp_path, f"{kind}: Optional[str] = '7'", COUNTS.format(module, 3))
    with_device_files = patched("import glob; glob.glob = lambda pattern: [pattern]")
    command = ("--per-node", "--", "sh", "-c", "echo $NPROC_PER_NODE $PET_NPROC_PER_NODE")
    job = start(*with_device_files, *command, PYTHONPATH=tmp_path, PET_NPROC_PER_NODE="auto")
    assert job.succeeds().out == "3 3\n"


@pytest.mark.parametrize(
    ("torch", "code"),
    [("raise ImportError('libze_loader.so')", "bad-setting"), (COUNTS.format("xpu", 0), "too-few-gpus")],
)
def test_devices_that_torch_cannot_count_are_not_guessed(start, tmp_path, torch, code):
    write_torch(tmp_path, "xpu: Optional[str] = '7'", torch)
    start("ptlaunch", "--nproc-per-node=xpu", "--", "true", PYTHONPATH=tmp_path).fails(78, code, "--nproc-per-node")


def test_a_hanging_driver(start, nvml):
    start("ptlaunch", "--gpu-timeout=1", "--", "true", FAKE_INIT=-1, **nvml).fails(201, "gpu-driver", "did not answer")


def test_the_wait_for_the_driver_is_told_and_can_be_ended(start, nvml):
    process = start("ptlaunch", "--gpu-timeout=10m", "--", "true", FAKE_INIT=-1, **nvml)
    process.says("waiting for the GPU driver")
    process.signal(signal.SIGTERM)
    process.fails(143, "terminated")


def test_a_library_that_does_not_load(start, tmp_path):
    (tmp_path / "libnvidia-ml.so.1").touch()
    start("ptlaunch", "--", "true", LD_LIBRARY_PATH=tmp_path, CUDA_VISIBLE_DEVICES=None).fails(201, "gpu-driver")


@pytest.mark.parametrize("env", [{"CUDA_VISIBLE_DEVICES": "-1"}, {"PET_NPROC_PER_NODE": "cpu"}])
def test_asking_for_the_cpu_leaves_the_driver_alone(plan, env):
    assert plan(FAKE_INIT=18, **env)[0].wait() == 0


@pytest.mark.skipif(shutil.which("nvidia-smi"), reason="this machine has a driver")
def test_no_library_means_a_cpu_node(plan):
    document = plan(LD_LIBRARY_PATH=None)[1]
    assert (document["nproc_per_node"], document["findings"]) == (1, [])


def test_more_workers_than_gpus_is_a_warning_with_both_numbers(plan):
    process, document = plan("--nproc-per-node=3", FAKE_GPUS=2)
    found = {finding["code"]: finding for finding in document["findings"]}
    assert process.wait() == 0
    assert found["too-few-gpus"]["message"] == "3 workers on this node, but 2 visible GPUs"
    assert "too-few-gpus" not in str(plan("--nproc-per-node=2", FAKE_GPUS=2)[1]["findings"])


def write_torch(folder, version_file, package="raise SystemExit(9)"):
    (folder / "torch/distributed").mkdir(parents=True)
    for name, text in {"__init__": package, "distributed/run": "", "version": version_file}.items():
        (folder / f"torch/{name}.py").write_text(text)


def test_turning_the_recorder_on_is_said(plan, tmp_path):
    write_torch(tmp_path, "__version__ = '2.8.0+cu128'")
    assert "set TORCH_FR_BUFFER_SIZE=2000" in str(plan(PYTHONPATH=tmp_path)[1]["notes"])
    assert "BUFFER_SIZE" not in str(plan(PYTHONPATH=tmp_path, TORCH_NCCL_TRACE_BUFFER_SIZE=0)[1]["notes"])


@pytest.mark.parametrize(("cuda", "warned"), [("None", True), ("'12.8'", False)])
def test_gpus_with_a_cpu_only_torch(plan, tmp_path, cuda, warned):
    write_torch(tmp_path, f"cuda: Optional[str] = {cuda}")
    assert ("torch-without-cuda" in str(plan(FAKE_GPUS=1, PYTHONPATH=tmp_path)[1]["findings"])) == warned


@pytest.mark.quick
def test_one_worker_per_gpu_and_their_use_in_status(start, nvml, script, touch):
    job = start("ptlaunch", script('say("up"); wait_for("finish")'), FAKE_GPUS=2, **nvml)
    job.says("^up", 2)
    ranks = json.loads(start("ptlaunch", "status", "--json").succeeds().out)["ranks"]
    assert [(rank["gpu_percent"], rank["gpu_memory_bytes"]) for rank in ranks] == [(10, 2**30), (20, 2**31)]
    touch("finish")
    job.succeeds(quietly=False)
