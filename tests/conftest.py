import functools
import itertools
import os
import shutil
import signal
import subprocess
import tempfile
import textwrap
from pathlib import Path

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.lab")

from tests.lab import pods, scripts  # noqa: E402
from tests.lab.processes import ROOT, Process, until  # noqa: E402

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=200)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--ipv6", action="store_true", help="give the pod lab IPv6 addresses only")
    parser.addoption("--part", choices=["quick", "rest"], help="run only the tests of `make test`, or only the others")


def pytest_collection_modifyitems(config, items):
    """The quick tests are the unit tests, and the first case of each process test that is marked `quick`."""
    if not (part := config.getoption("--part")):
        return
    first_cases = {item.function: item for item in reversed(items) if item.get_closest_marker("quick")}
    quick = {*first_cases.values(), *(item for item in items if item.path.parent.name == "unit")}
    items[:] = [item for item in items if (item in quick) == (part == "quick")]


def unavailable(reason):
    """CI has all that the tests need, so there a skip would hide a loss."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session", autouse=True)
def why_not_isolated(tmp_path_factory):
    if not (reason := pods.isolate()):
        pods.hide_other_jobs(tmp_path_factory.getbasetemp())
    return reason


@pytest.fixture(scope="session", autouse=True)
def default_signals():
    """A run in the background or under nohup ignores these, and its children would inherit that."""
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture
def make_lab(why_not_isolated, tmp_path):
    if why_not_isolated:
        unavailable(why_not_isolated)
    labs = []
    yield lambda **options: labs.append(pods.Lab(tmp_path, **options)) or labs[-1]
    for lab in labs:
        lab.close()


@pytest.fixture
def lab(make_lab, request):
    return make_lab(ipv6=request.config.getoption("--ipv6"))


@pytest.fixture
def start(tmp_path):
    """Starts a process in the test's folder. Upper-case keywords are environment variables."""
    started, numbers, short_folder = [], itertools.count(), tempfile.mkdtemp(prefix="run")

    def start(*argv, **keywords):
        env = {"TMPDIR": short_folder} | {name: keywords.pop(name) for name in list(keywords) if name.isupper()}
        started.append(Process(argv, env, tmp_path, tmp_path / f"process-{next(numbers)}", **keywords))
        return started[-1]

    start.folder = Path(short_folder)
    yield start
    for process in started:
        process.kill()
    shutil.rmtree(short_folder, ignore_errors=True)


@pytest.fixture
def script(tmp_path):
    def script(body, prelude=scripts.PLAIN, name="job.py"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(prelude + textwrap.dedent(body).lstrip("\n") + "\n")
        path.chmod(0o755 if body.lstrip().startswith("#!") else 0o644)
        return path

    return script


@pytest.fixture
def touch(tmp_path):
    return lambda name: (tmp_path / name).touch()


@pytest.fixture(scope="session")
def nvml(tmp_path_factory):
    """The variables that make the stand-in driver the one that is loaded."""
    if not shutil.which("cc"):
        unavailable("the stand-in for NVML needs a C compiler")
    folder = tmp_path_factory.mktemp("nvml")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", ROOT / "tests/fixtures/nvml.c"], check=True
    )
    return {"LD_LIBRARY_PATH": folder, "CUDA_VISIBLE_DEVICES": None}


class Gpus:
    """One machine's, which a test can break while a job runs."""

    def __init__(self, folder, variables):
        folder.mkdir()
        self.folder, self.variables = folder, variables | {"FAKE_STATE": folder}

    def set(self, **state):
        until((self.folder / "listening").exists)
        for name, value in state.items():
            (self.folder / "new").write_text(str(value))
            (self.folder / "new").rename(self.folder / name)


@pytest.fixture
def gpus(nvml, tmp_path):
    serials = itertools.count()

    def gpus(count=1):
        serial = next(serials)
        return Gpus(tmp_path / f"gpus-{serial}", nvml | {"FAKE_GPUS": count, "FAKE_SERIAL": serial})

    return gpus


@pytest.fixture
def cgroup():
    """Makes a real cgroup with one limit, and gives the words that start a command inside it. `limit` changes it."""
    made = []

    def limit(folder, is_v1, v1, v2):
        name, value = v1 if is_v1 else v2
        (folder / name).write_text(value)

    def cgroup(controller, v1, v2):
        lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
        own = next((f"{names}{path}" for _, names, path in lines if controller in names.split(",")), None)
        try:
            made.append(Path(tempfile.mkdtemp(prefix="ptlaunch-test-", dir=f"/sys/fs/cgroup/{own or ''}")))
            cgroup.limit = functools.partial(limit, made[-1], bool(own))
            cgroup.limit(v1, v2)
        except OSError as error:
            unavailable(f"cannot make a {controller} cgroup: {error}")
        return ["sh", "-c", f'echo $$ > {made[-1]}/cgroup.procs && exec "$@"', "-"]

    yield cgroup
    for folder in made:
        until(lambda folder=folder: subprocess.run(["rmdir", folder], capture_output=True).returncode == 0)
