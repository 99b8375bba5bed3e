"""The package as users install it, and the image's scripts."""

import re
import shutil
import signal
import site
import sys
from pathlib import Path

import psutil
import pytest

from tests.lab.processes import ROOT, TRAIN, until

ENTRYPOINTS = ROOT / "entrypoints"


@pytest.mark.quick
def test_the_image_gets_every_dependency_but_torch():
    listed = re.search(r"^dependencies = \[(.*?)^\]", (ROOT / "pyproject.toml").read_text(), re.MULTILINE | re.DOTALL)
    wanted, dockerfile = re.findall(r'"(.*?)"', listed[1]), (ROOT / "Dockerfile.base").read_text()
    assert [requirement for requirement in wanted if f"'{requirement}'" not in dockerfile] == ["torch>=2.4"]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains_the_example(start, tmp_path, source):
    copy = tmp_path / "source"
    shutil.copytree(ROOT / "ptlaunch", copy / "ptlaunch")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    start(sys.executable, "-m", "venv", "--without-pip", "env").succeeds()
    # The dependencies come from the tests' own environment, whose .pth files, and so the checkout, stay out.
    (next(tmp_path.glob("env/lib/*/site-packages")) / "dependencies.pth").write_text(site.getsitepackages()[0])
    pip, offline = ["env/bin/python", "-m", "pip"], ["--no-index", "--no-deps", "--no-build-isolation"]
    if source == "wheel":
        start(*pip, "wheel", *offline, copy).succeeds()
        wanted = next(tmp_path.glob("*.whl"))
    else:
        commit = (
            "cd source; git init -q; git add .; git -c user.name=test -c user.email=test@example.org commit -qm test"
        )
        start("sh", "-ec", commit).succeeds()
        wanted = f"git+file://{copy}"
    start(*pip, "install", "--ignore-installed", *offline, wanted).succeeds()
    shutil.rmtree(copy)
    assert (
        str(tmp_path / "env") in start("env/bin/ptlaunch", "plan").succeeds().out.partition("standin.py")[0].split()[-1]
    )
    assert "training finished" in start("env/bin/ptlaunch", "--nproc-per-node=2", TRAIN, "--steps=3").succeeds().out


@pytest.mark.parametrize("argv", [["bash"], ["/bin/sh"], ["bash", "-c", "echo ${RANK-shell}"]])
@pytest.mark.quick
def test_the_entrypoint_still_gives_a_shell(start, tmp_path, argv):
    (tmp_path / "typed").write_text("echo ${RANK-shell}\n")
    with open(tmp_path / "typed") as typed:
        shell = start(ENTRYPOINTS / "ptlaunch-entrypoint", *argv, stdin=typed).succeeds()
    assert shell.out == ("0\n" if argv[1:] else "shell\n")


@pytest.mark.parametrize("options", [[], ["--max-restarts=1", "--"]])
def test_pyxis_sees_the_entrypoints_own_process_stop(start, options):
    job = start(ENTRYPOINTS / "ptlaunch-entrypoint", *options, "sh", "-c", "kill -STOP $$ ; exit 0")
    until(lambda: job.main.status() == psutil.STATUS_STOPPED, job.__repr__)
    job.signal(signal.SIGCONT)
    assert job.succeeds().err == ""


def test_the_base_images_entrypoint_runs_first_and_once(start, script):
    base = script('#!/bin/sh\necho banner; export COMPAT=on; exec "$@"', "", "base.sh")
    argv = (ENTRYPOINTS / "ptlaunch-entrypoint", "--", script("say(os.environ.get('COMPAT'), sys.argv[1:])"), "a b", "")
    assert start(*argv, PTLAUNCH_BASE_ENTRYPOINT=base).succeeds().out == "banner\non ['a b', '']\n"
    assert start(*argv, PTLAUNCH_BASE_ENTRYPOINT="off").succeeds().out == "None ['a b', '']\n"
    start(*argv, PTLAUNCH_BASE_ENTRYPOINT="/no/such/file").fails(78, "bad-setting", "PTLAUNCH_BASE_ENTRYPOINT")


def test_sagemakers_train_argument(start, script):
    script("say('trained', world)")
    env = {"SAGEMAKER_PROGRAM": "job.py", "PET_NPROC_PER_NODE": 2}
    assert start(ENTRYPOINTS / "ptlaunch-entrypoint", "train", **env).succeeds().out == "trained 2\n" * 2
    assert "SAGEMAKER_PROGRAM" in (unset := start(ENTRYPOINTS / "ptlaunch-entrypoint", "train")).says(
        "SAGEMAKER_PROGRAM"
    )
    assert unset.wait() == 78


@pytest.mark.parametrize(
    ("outer", "env", "launchers"),
    [
        ([], {}, 1),
        ([], {"PTLAUNCH_SHIM": "off"}, 0),
        (["ptlaunch", "--per-node", "--"], {}, 1),
        ([ENTRYPOINTS / "ptlaunch-entrypoint"], {"PET_NPROC_PER_NODE": 2}, 1),
    ],
    ids=["on", "off", "inside-ptlaunch", "behind-the-entrypoint"],
)
@pytest.mark.quick
def test_the_torchrun_shim(start, script, outer, env, launchers):
    script("say('rank', rank)")
    path = f"{ENTRYPOINTS}:{Path(sys.executable).parent}:/usr/bin:/bin"
    job = start(*outer, "bash", "-c", "true; torchrun --nproc_per_node=2 job.py", PATH=path, **env).succeeds()
    assert sorted(job.out.splitlines()) == ["rank 0", "rank 1"]
    assert job.err.count("ptlaunch: local") + job.err.count("ptlaunch: plain") == launchers
