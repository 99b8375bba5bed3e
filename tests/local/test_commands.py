"""Commands as people type them."""

import json
import os
import re
import shlex
import sys

import pytest

from ptlaunch.host.facts import torch_build
from ptlaunch.model.settings import OPTIONS, spelling
from tests.lab import scripts
from tests.lab.processes import TRAIN

SHOW = 'say(json.dumps({"argv": sys.argv[1:], "env": dict(os.environ)}))'
AWKWARD = ["--r=16", "", "--", "a b", "$$ ${local_rank} $HOME", "-m", "--help", "é\n", "--nnodes=3"]


def shown(job):
    return sorted(map(json.loads, job.succeeds().out.splitlines()), key=lambda seen: seen["env"]["RANK"])


def planned(start, *argv, **env):
    return json.loads(start("ptlaunch", "plan", "--json", *argv, **env).succeeds().out)


@pytest.mark.parametrize(
    "typed",
    [
        "-- python job.py",
        "run job.py",
        "-m job",
        "-- ./wrapper.sh",
        "--exec -- python -u job.py",
    ],
)
@pytest.mark.quick
def test_arguments_arrive_byte_for_byte(start, script, typed):
    script(SHOW)
    script('#!/bin/sh\npython job.py "$@"', "", "wrapper.sh")
    (seen,) = shown(start("ptlaunch", *typed.split(), *AWKWARD, b"\xff"))
    assert seen["argv"] == [*AWKWARD, os.fsdecode(b"\xff")]


def test_a_torchrun_commands_arguments_are_what_torchrun_makes_them(start, script):
    command = ["torchrun", "--standalone", script(SHOW), *AWKWARD[1:]]
    (plain,), (launched,) = shown(start(*command)), shown(start("ptlaunch", "--", *command))
    assert launched["argv"] == plain["argv"] and "$ 0 $HOME" in plain["argv"]


@pytest.mark.parametrize(
    ("typed", "workers", "command"),
    [
        ("-- python3 -X dev -m pkg a", 1, "python3 -u -X dev -m pkg a"),
        ("-- /opt/other/python3.9 -u job.py", 1, "/opt/other/python3.9 -u job.py"),
        ("--nproc_per_node=2 --no_python job.py", 2, "job.py"),
        ("--nproc 2 --nnode=1 -t=3 --max_restarts 2 job.py", 2, "PYTHON -u job.py"),
        ("-- torchrun --nproc_per_node 3 -m pkg -x", 3, "PYTHON -u -m pkg -x"),
        ("--nproc-per-node 2 -- torchrun --nproc-per-node 3 --no-python true", 2, "true"),
        ("-- python -u -m torch.distributed.run --nproc-per-node=3 job", 3, "PYTHON -u job"),
        ("-m torch.distributed.run --nproc-per-node=3 job.py", 3, "PYTHON -u job.py"),
        ("-- python -m torch.distributed.launch --use_env job.py", 1, "PYTHON -u job.py"),
        ("-- ptlaunch run --nproc-per-node 2 -- true", 2, "true"),
    ],
)
def test_how_a_command_is_read(start, typed, workers, command):
    document = planned(start, *typed.split())
    ending = re.sub(r"^\S*/bin/python[0-9.]*", "PYTHON", shlex.join(document["command"]).partition("standin.py ")[2])
    assert (document["nproc_per_node"], ending) == (workers, command)


def test_every_option_of_the_installed_torchrun_is_known():
    assert len(torch_build().options) > 20
    assert torch_build().options - {"--print-completion"} <= {spelling(name) for name in OPTIONS}


@pytest.mark.parametrize(
    ("typed", "flag"),
    [
        ("-- python -m torch.distributed.launch --nproc_per_node=2", "--local-rank"),
        ("--local-rank-arg=local_rank --nproc-per-node=2", "--local_rank"),
    ],
)
def test_old_scripts_get_their_local_rank_argument(start, script, typed, flag):
    job = start("ptlaunch", *typed.split(), script(SHOW), "x")
    assert [seen["argv"] for seen in shown(job)] == [[f"{flag}=0", "x"], [f"{flag}=1", "x"]]


@pytest.mark.parametrize(
    ("typed", "text"),
    [
        ("--nproc-per-nod3 2 job.py", "--nproc-per-node"),
        ("--join-timeout soon job.py", "--join-timeout='soon'"),
        ("--node-rank= job.py", "--node-rank=''"),
        ("--max-restarts -1 job.py", "--max-restarts='-1'"),
        ("--nnodes", "requires an argument"),
        ("--tee 7 job.py", "--tee='7'"),
        ("-- torchrun --nnodes 1", "names no script"),
        ("", "no command"),
    ],
)
def test_bad_usage(start, typed, text):
    start("ptlaunch", *typed.split()).fails(2, "bad-setting", text)


def test_a_misspelt_command_gets_a_suggestion(start):
    start("ptlaunch", "statsu").fails(127, "command-not-found", "did you mean `ptlaunch status`?")


def test_a_bad_variable_is_reported_too(start):
    job = start("ptlaunch", "--", "true", PET_NNODES="two")
    job.fails(78, "bad-setting", "PET_NNODES='two'")
    assert (job.report["exit_code"], job.report["cause"]["code"], job.report["attempts"]) == (78, "bad-setting", [])


@pytest.mark.parametrize(
    ("typed", "code"), [("nope", 127), ("python nope.py", 127), ("./data", 126), ("./crlf.sh", 127)]
)
@pytest.mark.quick
def test_a_command_that_cannot_start(start, script, typed, code):
    script("x", "", "data")
    script("#!/bin/sh\r\ntrue\r", "", "crlf.sh")
    start("ptlaunch", "--", *typed.split()).fails(code, "command-not-found", typed.split()[-1])


@pytest.mark.quick
def test_workers_get_what_torchrun_gives_and_no_leftovers(start, script):
    job = script(SHOW)
    stale = {
        "NODE_RANK": "0",
        "GROUP_RANK": "5",
        "PET_STANDALONE": "",
        "TORCHELASTIC_RESTART_COUNT": "9",
        "PTLAUNCH_TOKEN": "s",
    }
    ours = start("ptlaunch", "--nproc-per-node=2", job, OMP_NUM_THREADS=1, **stale)
    theirs = start(
        "python", "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-port=29611", job, OMP_NUM_THREADS=1
    )
    per_run = ("MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE", "PTLAUNCH_REPORT")
    for seen, wanted in zip(shown(ours), shown(theirs), strict=True):
        added = {name for name in seen["env"].keys() - wanted["env"].keys() if not name.startswith("_PTLAUNCH")}
        assert added - {"TORCH_NCCL_TRACE_BUFFER_SIZE"} == {"PYTHONPATH"}  # the first is for a torch before 2.12
        assert {name for name, value in wanted["env"].items() if seen["env"][name] != value} <= set(per_run)


@pytest.mark.quick
def test_per_node_runs_a_script_that_spawns_its_workers(start, script):
    body = """
        def work(local):
            n = int(os.environ["NPROC_PER_NODE"])
            dist.init_process_group("gloo", rank=rank * n + local, world_size=world * n)
            dist.all_reduce(x); say("sum", int(x[0])); dist.destroy_process_group()
        if __name__ == "__main__":
            say("once"); torch.multiprocessing.spawn(work, nprocs=int(os.environ["NPROC_PER_NODE"]))
    """
    job = start("ptlaunch", "--per-node", "--nproc-per-node=2", script(body, scripts.TORCH))
    assert job.succeeds().out.splitlines() == ["once", "sum 2", "sum 2"]


@pytest.mark.quick
def test_exec_replaces_the_process(start, script):
    job = start("ptlaunch", "--exec", script("say(os.getppid())"))
    assert int(job.succeeds().out) == job.popen.pid


def test_the_planned_command_runs_as_printed(start, script):
    text = start("ptlaunch", "plan", "--nproc-per-node=2", script("say(rank)")).succeeds().out
    assert re.search(r"^nproc_per_node +2 +--nproc-per-node$", text, re.MULTILINE)
    line = next(line for line in text.splitlines() if "torch.distributed.run" in line)
    assert sorted(start("sh", "-c", line).succeeds().out.split()) == ["0", "1"]


def test_plan_imports_nothing_heavy(start):
    imported = re.findall(
        r"\| +(\w+)$", start(sys.executable, "-X", "importtime", "-m", "ptlaunch", "plan").succeeds().err, re.M
    )
    assert "click" in imported
    assert not {"torch", "asyncio", "psutil", "tenacity", "pynvml"} & set(imported)


def test_the_example_trains_and_resumes_to_the_same_loss_as_torchrun(start):
    first = start("ptlaunch", "--nproc-per-node=2", TRAIN, "--steps=20").succeeds()
    assert len([line for line in first.err.splitlines() if line.startswith("ptlaunch")]) <= 3
    resumed = start("ptlaunch", "--warm", "--nproc-per-node=2", TRAIN, "--steps=40").succeeds()
    whole = start("torchrun", "--nproc-per-node=2", TRAIN, "--steps=40", "--checkpoint=other.pt").succeeds()
    assert "resuming after step 20" in resumed.out
    assert resumed.says(r"step 40: loss (\S+)") == whole.says(r"step 40: loss (\S+)")


def test_the_example_frees_ddp_before_its_group(start, script):
    """Otherwise it hangs in about one run of a hundred, inside torch and under any launcher."""
    body = """
        import runpy
        def destroy(destroy=dist.destroy_process_group):
            say("alive", sum(type(one) is torch.nn.parallel.DistributedDataParallel for one in gc.get_objects()))
            destroy()
        dist.destroy_process_group = destroy
        runpy.run_path(sys.argv.pop(1), run_name="__main__")
    """
    assert start("ptlaunch", script(body, scripts.TORCH), TRAIN, "--steps=2").succeeds().says(r"alive (\d)") == ["0"]


@pytest.mark.quick
def test_auto_follows_a_real_cpu_quota(cgroup, start):
    inside = cgroup("cpu", ("cpu.cfs_quota_us", "200000"), ("cpu.max", "200000 100000"))
    document = json.loads(start(*inside, "ptlaunch", "plan", "--json", "--nproc-per-node=auto").succeeds().out)
    assert document["nproc_per_node"] == min(2, len(os.sched_getaffinity(0)))
    assert "CPU quota" in document["sources"]["nproc_per_node"]


def test_a_run_without_linuxs_facilities(start, script):
    """As on macOS, the launcher has no prctl and no CPU affinity."""
    launcher = script(
        """
        import os
        from ptlaunch.supervisor import kernel
        from ptlaunch.cli.main import main
        kernel._prctl = None
        del os.sched_getaffinity
        main()
        """,
        "",
        "portable.py",
    )
    start("python", launcher, "--nproc-per-node=2", script("sys.exit(42 * rank)")).fails(42, "worker-exit", "rank 1")
