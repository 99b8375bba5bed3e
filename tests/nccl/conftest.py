"""These tests run under the CUDA build of torch, with the simulator in place of the driver and NCCL."""

import sys
from importlib.metadata import version
from pathlib import Path

import pytest

SIMULATOR = Path(__file__).with_name("simulator")
JOB = SIMULATOR / "job.py"
PRELUDE = "import os, time, torch, torch.distributed as dist\nimport rig\nrank = rig.RANK\nx = rig.start()\n"
LIMITS = ("--stall-report=3", "--hang-timeout=5")
RECORDER_OFF = {"TORCH_FR_BUFFER_SIZE": 0}
BLOCKING_WAIT = {"TORCH_NCCL_BLOCKING_WAIT": 1}
HAS_NCCL2 = tuple(map(int, version("torch").split(".")[:2])) >= (2, 15)
"""Then "nccl" is ProcessGroupNCCL2, and else ProcessGroupNCCL."""
only_on_nccl2 = pytest.mark.skipif(not HAS_NCCL2, reason="this torch has the old backend")


def simulator_variables(folder):
    """Those that put a process on the simulator."""
    library = Path(sys.prefix) / "sim/libcuda.so.1"
    assert library.exists(), "the simulator is not built in this environment: run `make test-nccl`"
    (meeting_place := folder / "rig").mkdir()
    return {
        "LD_PRELOAD": library,
        "LD_LIBRARY_PATH": library.parent,
        "RIG_DIR": meeting_place,
        "PYTHONPATH": SIMULATOR,
        "CUDA_VISIBLE_DEVICES": None,
    }


@pytest.fixture
def simulated(tmp_path):
    return simulator_variables(tmp_path)


@pytest.fixture
def launch(start, simulated):
    """Starts a job of one node. Its workers are forked, which saves most of the time."""

    def launch(*argv, ranks=3, **env):
        return start("ptlaunch", "--warm", f"--nproc-per-node={ranks}", *argv, **simulated | env)

    return launch
