"""The template, and the hazards of forking workers from it."""

import json

import pytest

from ptlaunch.plan.command import of_python
from ptlaunch.warm import checks
from tests.lab import scripts
from tests.lab.processes import TRAIN, is_gone, until

WAS_WARM = 'say("warm", "torch._dynamo" in sys.modules)\n'
READ_BY_CUDA_BUILDS = ("TORCH_BLAS_PREFER_CUBLASLT", "TORCH_LINALG_PREFER_CUSOLVER", "TRITON_INTERPRET")


@pytest.mark.quick
def test_the_example_gives_the_same_checkpoint_warm_and_cold(start, tmp_path):
    for name, mode in (("warm", ["--warm"]), ("cold", [])):
        job = start("ptlaunch", *mode, "--nproc-per-node=2", TRAIN, "--steps=10", f"--checkpoint={name}/model.pt")
        job.succeeds()
    assert (tmp_path / "warm/model.pt").read_bytes() == (tmp_path / "cold/model.pt").read_bytes()


def test_generators_are_seeded_afresh_in_each_rank_and_attempt(start, script):
    body = """
        assert "torch._dynamo" in sys.modules and not {"lightning", "transformers"} & set(sys.modules)
        import numpy, random, torch
        say(json.dumps([torch.rand(1).item(), numpy.random.rand(), random.random()]))
        touch(f"{attempt}{rank}"); wait_for(f"{attempt}{1 - rank}"); sys.exit(1 - attempt)
    """
    job = start("ptlaunch", "--warm", "--nproc-per-node=2", "--max-restarts=1", script(body))
    draws = [number for line in job.succeeds(quietly=False).out.splitlines() for number in json.loads(line)]
    assert len(set(draws)) == len(draws) == 12


def test_atexit_late_threads_multiprocessing_and_thread_pools(start, script):
    body = """
        import atexit, multiprocessing, pickle, threading, torch
        class Mine: pass
        def child(): say("child")
        if __name__ == "__main__":
            say(int((torch.ones(512, 512) @ torch.ones(512, 512)).max()))
            process = multiprocessing.get_context("spawn").Process(target=child); process.start(); process.join()
            atexit.register(lambda: say("atexit", bool(pickle.dumps(Mine()))))
            threading.Thread(target=lambda: (threading.main_thread().join(), say("thread"))).start()
            sys.exit(42)
    """
    job = start("ptlaunch", "--warm", script(body))
    job.fails(42, "worker-exit")
    assert job.out.splitlines() == ["512", "child", "thread", "atexit True"]


@pytest.mark.parametrize(
    ("command", "why"),
    [
        ("python job.py", "job.py sets PYTORCH_JIT"),
        ("python -O job.py", "-O"),
        ("env python job.py", "not a Python script"),
    ],
)
@pytest.mark.quick
def test_it_starts_cold_and_says_why_once(start, script, command, why):
    script(WAS_WARM + 'os.environ["PYTORCH_JIT"] = "0"')
    job = start("ptlaunch", "--warm", "--nproc-per-node=2", "--", *command.split()).succeeds(quietly=False)
    assert job.out == "warm False\n" * 2
    assert [why in line for line in job.err.splitlines() if "despite --warm" in line] == [True]


@pytest.mark.parametrize(
    ("files", "why"),
    [
        ({"job.py": "import os; os.environ.setdefault('OMP_NUM_THREADS', '4')"}, "OMP_NUM_THREADS"),
        ({"job.py": "from os import environ; environ.update(TQDM_DISABLE='1')"}, "TQDM_DISABLE"),
        (
            {"job.py": "import setup_env", "setup_env.py": "import os; os.environ.update({'TORCH_LOGS': f()})"},
            "setup_env.py sets TORCH_LOGS",
        ),
        *(({"job.py": f"import os; os.environ['{name}'] = '1'"}, name) for name in READ_BY_CUDA_BUILDS),
        ({"job.py": "import os; del os.environ['OMP_NUM_THREADS']"}, "job.py removes OMP_NUM_THREADS"),
        ({"job.py": "import os; os.environ.pop('OMP_NUM_THREADS', None)"}, "job.py removes OMP_NUM_THREADS"),
        ({"job.py": "import os; os.environ.pop('OMP_PROC_BIND', None); {}.pop('OMP_NUM_THREADS', 1)"}, None),
        ({"job.py": "", "sympy.py": ""}, "already imported"),
        ({"job.py": "import os; os.environ['OMP_NUM_THREADS'] = '1'; os.environ['MY_OWN'] = '2'"}, None),
    ],
)
def test_what_can_be_seen_beforehand(tmp_path, files, why):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    env = {"OMP_NUM_THREADS": "1"}
    found = checks.import_obstacle(
        of_python(["python", str(tmp_path / "job.py")]), env, env, {"TORCH_LOGS": "torch"}, ["sympy"]
    )
    assert why in found if why else found is None


def test_another_interpreter_is_an_obstacle():
    assert "not ptlaunch's own" in checks.command_obstacle(of_python(["/opt/other/python", "job.py"]), {})


def test_a_variable_that_is_set_unseen_gets_a_warning(start, script):
    path = script(WAS_WARM + 'for name in ("TORCH_COMPILE_DISABLE", "MY_OWN"): os.environ[name] = "1"')
    job = start("ptlaunch", "--warm", path).succeeds(quietly=False)
    assert job.out == "warm True\n" and job.warnings == ["bad-setting"]
    assert f"{scripts.line_of(path, 'MY_OWN')} sets TORCH_COMPILE_DISABLE" in job.err


def test_restoring_the_environment_gets_no_warning(start, script):
    path = script(WAS_WARM + "saved = os.environ.copy(); os.environ.clear(); os.environ.update(saved)")
    assert start("ptlaunch", "--warm", path, OMP_NUM_THREADS=1).succeeds().out == "warm True\n"


@pytest.mark.parametrize("mode", [[], ["--warm"]], ids=["cold", "warm"])
def test_a_dead_template_costs_only_time(start, script, touch, mode):
    job = start(
        "ptlaunch", *mode, "--max-restarts=1", script('say("up", attempt); wait_for("finish"); sys.exit(1 - attempt)')
    )
    job.says("^up 0")
    template = next(
        p for p in sorted(job.main.children(), key=lambda p: p.create_time()) if "template_main" in str(p.cmdline())
    )
    template.kill()
    until(lambda: is_gone(template))
    touch("finish")
    assert "up 1" in job.succeeds(quietly=False).out and "not using the pre-imported template" in job.err


def test_a_template_with_a_thread_is_not_forked(start, script, tmp_path):
    script(
        "import threading, time; threading.Thread(target=time.sleep, args=[600], daemon=True).start()",
        "",
        "site/sitecustomize.py",
    )
    job = start("ptlaunch", "--warm", script(WAS_WARM), PYTHONPATH=tmp_path / "site").succeeds()
    assert job.out == "warm False\n" and "a thread was started in it" in job.err
