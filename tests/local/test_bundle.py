"""A bundle, in an image that has torch and nothing of ptlaunch's. `make e2e` builds a real one."""

import importlib.util
import shutil
import sys
from pathlib import Path

import pytest

from tests.lab.processes import ROOT

LIBRARIES = ("click", "psutil", "tenacity", "pynvml", "charset_normalizer", "prometheus_client", "dns")


def place_of(name):
    origin = Path(importlib.util.find_spec(name).origin)
    return origin.parent if origin.name == "__init__.py" else origin


@pytest.fixture
def bundled(start, tmp_path):
    lib, program = tmp_path / "the bundle/lib", tmp_path / "the bundle/bin/ptlaunch"
    shutil.copytree(ROOT / "ptlaunch", lib / "ptlaunch")
    program.parent.mkdir()
    shutil.copy(ROOT / "entrypoints/bundled-ptlaunch", program)
    for place in map(place_of, LIBRARIES):
        (lib / place.name).symlink_to(place)

    start(sys.executable, "-m", "venv", "--without-pip", "image").succeeds()
    installed = next(tmp_path.glob("image/lib/*/site-packages"))
    for place in place_of("torch").parent.iterdir():
        if not place.name.startswith(LIBRARIES) and "ptlaunch" not in place.name:
            (installed / place.name).symlink_to(place)
    (installed / "click.py").write_text("VERSION = 'ancient'")
    return lambda *argv, **env: start(program, *argv, **{"PATH": f"{tmp_path}/image/bin:/usr/bin:/bin"} | env)


@pytest.mark.parametrize("mode", ["--per-worker", "--warm"])
@pytest.mark.quick
def test_it_counts_gpus_and_names_a_failure_and_the_workers_see_only_the_images_libraries(bundled, script, gpus, mode):
    body = f"""
        import click, importlib.util
        say(click.VERSION, [name for name in {("ptlaunch", *LIBRARIES[1:])} if importlib.util.find_spec(name)])
        touch(str(rank)); wait_for(str(1 - rank)); wait_for("never") if rank == 0 else 1 / 0
    """
    job = bundled(mode, "--", "python", script(body), **gpus(2).variables)
    job.fails(1, "worker-exception", "rank 1", "ZeroDivisionError")
    assert job.out == "ancient []\n" * 2


def test_doctors_own_worker_finds_the_bundle(bundled):
    assert "all-reduce" in bundled("doctor", "--job").succeeds().out.lower()


@pytest.mark.parametrize("python", ["/nowhere/python", "nowhere", "./image", "./image/pyvenv.cfg"])
def test_a_python_that_is_not_a_program(bundled, python):
    job = bundled("--version", PTLAUNCH_PYTHON=python)
    job.fails(78, "bad-setting", "PTLAUNCH_PYTHON names no program")
