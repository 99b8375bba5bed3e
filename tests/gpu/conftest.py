"""The harness of `make test-gpu`. It uses no plugin of pytest's, and runs the cases side by side in threads."""

import contextlib
import itertools
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.lab")

from tests.lab.processes import Process  # noqa: E402

_CORES_OF_A_JOB = 3
_MOST_AT_ONCE = 4
_OF_THE_MACHINE = ("CUDA", "NVIDIA", "TRITON", "CC", "CXX", "CPATH", "LIBRARY_PATH", "PYTHONPATH", "USER")


def pytest_addoption(parser):
    parser.addoption("--on-gloo", action="store_true", help="check the harness itself, with no GPU")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--on-gloo"):
        items[:] = [item for item in items if not item.callspec.params["case"].needs_a_gpu]


class Machine:
    """Starts one case's processes, in a folder of its own."""

    def __init__(self, folder, has_a_gpu, cleanup):
        self.folder, self.has_a_gpu, self._cleanup = folder, has_a_gpu, cleanup
        self._numbers = itertools.count()
        first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
        self._env = {name: value for name, value in os.environ.items() if name.startswith(_OF_THE_MACHINE)}
        self._env |= {
            "PATH": os.environ["PATH"],
            "CUDA_VISIBLE_DEVICES": first_gpu if has_a_gpu else "",
            "TMPDIR": cleanup.enter_context(tempfile.TemporaryDirectory(prefix="run")),
        }

    def python(self, *argv):
        process = Process(
            [sys.executable, *argv], self._env, self.folder, self.folder / f"process-{next(self._numbers)}"
        )
        self._cleanup.callback(process.kill)
        return process

    def ptlaunch(self, *argv):
        return self.python("-m", "ptlaunch", *argv)


def _run(case, folder, has_a_gpu):
    with contextlib.ExitStack() as cleanup:
        case.check(Machine(folder, has_a_gpu, cleanup))


@pytest.fixture(scope="session")
def outcomes(request, tmp_path_factory):
    """A future for each selected case. Those that must be alone come last, one by one."""
    has_a_gpu = not request.config.getoption("--on-gloo")
    if has_a_gpu and subprocess.run([sys.executable, "-c", "import torch; torch.ones(1).cuda()"]).returncode:
        pytest.exit("torch cannot use a GPU here; `make test-gpu-on-gloo` needs none", 1)
    cases = [item.callspec.params["case"] for item in request.session.items]
    at_once = min(_MOST_AT_ONCE, max(2, len(os.sched_getaffinity(0)) // _CORES_OF_A_JOB))
    futures = {}
    for is_alone in (False, True):
        with ThreadPoolExecutor(1 if is_alone else at_once) as pool:
            for case in (case for case in cases if case.is_alone == is_alone):
                futures[case] = pool.submit(_run, case, Path(tmp_path_factory.mktemp("case")), has_a_gpu)
    return futures
