"""How often a command runs is decided once, and it then does what it does without ptlaunch."""

import json

import pytest

from tests.lab import scripts
from tests.lab.processes import ROOT

ENTRYPOINT = ROOT / "entrypoints/ptlaunch-entrypoint"
NO_RANK = "import os, sys, time\ndef say(*words): os.write(1, (' '.join(map(str, words)) + '\\n').encode())\n"
WITH_TORCH = NO_RANK + "import torch, torch.distributed as dist, torch.multiprocessing as mp\n"
TRAINS = 'say("trains", dist.get_rank(), "of", dist.get_world_size()); dist.barrier(); dist.destroy_process_group()'
RUN = f"""
def run(rank, size, port=23456):
    dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{{port}}", rank=rank, world_size=size)
    {TRAINS}
"""
WORLD_OF_TWO = ["trains 0 of 2", "trains 1 of 2"]


@pytest.fixture
def solo(lab):
    """Starts a command in a pod, where any port is free."""
    return lab.pod("solo").run


def said(job):
    return sorted(job.out.splitlines())


@pytest.mark.quick
def test_first_lines_run_once_though_the_launcher_is_on_a_branch(start, script, tmp_path):
    script('say("rows", len(open("data").readlines()))')
    text = 'seq 100 >> data; if [ "${N:-2}" -gt 1 ]; then torchrun --nproc-per-node 2 job.py; else python job.py; fi'
    assert start("ptlaunch", "--", "bash", "-c", text).succeeds().out == "rows 100\n" * 2


def test_a_spawn_on_a_branch_after_side_effects_and_a_loader(solo, script):
    body = """
        os.makedirs("out")
        sum(torch.utils.data.DataLoader(range(3)))
        if len(sys.argv): mp.start_processes(run, (2,), nprocs=2, start_method="fork")
        else: run(0, 1)
    """
    assert said(solo("ptlaunch", script(body, WITH_TORCH + RUN)).succeeds()) == WORLD_OF_TWO


@pytest.mark.parametrize("steps", ["python helpers.py && python job.py", "python job.py && python helpers.py"])
def test_a_spawn_that_joins_no_world_changes_nothing(start, script, steps):
    script("mp.start_processes(abs, start_method='fork')", WITH_TORCH, "helpers.py")
    script(TRAINS, scripts.GROUP)
    assert said(start("ptlaunch", "--nproc-per-node=2", "--", "sh", "-c", steps).succeeds()) == WORLD_OF_TWO


def test_a_spawn_after_a_library_has_joined_the_world(start, script):
    path = script(
        f"getattr(dist, 'init_' + 'process_group')('gloo'); {TRAINS}\nmp.start_processes(abs, start_method='fork')",
        WITH_TORCH,
    )
    assert said(start("ptlaunch", "--warm", "--nproc-per-node=2", path).succeeds()) == WORLD_OF_TWO


def test_a_loop_of_launchers_that_may_be_empty(start, script):
    script('say("trains", rank, "of", world)')
    text = "python job.py; for saved in $CHECKPOINTS; do torchrun eval.py $saved; done"
    assert said(start("ptlaunch", "--nproc-per-node=2", "--", "bash", "-c", text).succeeds()) == WORLD_OF_TWO


@pytest.mark.parametrize("servers", ["rank == 0", "True"], ids=["of-one-rank", "of-every-rank"])
def test_a_helpers_own_world_is_left_alone(solo, script, servers):
    script(
        "say = lambda *_: None; run(int(sys.argv[1]), 2, 23456 + int(os.environ['RANK']))",
        WITH_TORCH + RUN,
        "server.py",
    )
    body = f"""
        import subprocess
        env = {{name: value for name, value in os.environ.items() if not name.startswith("TORCHELASTIC")}}
        servers = [subprocess.Popen([sys.executable, "server.py", str(n)], env=env) for n in range(2) if {servers}]
        assert not any(server.wait() for server in servers)
        dist.init_process_group("gloo"); {TRAINS}
    """
    assert said(solo("ptlaunch", "--nproc-per-node=2", script(body, scripts.TORCH)).succeeds()) == WORLD_OF_TWO


HIDDEN = {
    "torchrun": "os.system(''.join(['torch', 'run']) + ' --standalone --nproc-per-node 2 train.py')",
    "own-port": "getattr(mp, 'start_processes')(run, (2,), nprocs=2, start_method='fork')",
    "jobs-port": "getattr(mp, 'start_processes')(run, (2, os.environ['MASTER_PORT']), nprocs=2, start_method='fork')",
}


@pytest.mark.parametrize("launch", HIDDEN.values(), ids=HIDDEN)
@pytest.mark.quick
def test_a_launcher_in_every_worker_is_refused_before_training_and_one_worker_just_runs_it(solo, script, launch):
    script(TRAINS, scripts.GROUP, "train.py")
    path = script(launch, WITH_TORCH + RUN)
    refused = solo("ptlaunch", "--warm", "--nproc-per-node=2", "--max-restarts=2", path)
    refused.fails(78, "nested-launcher", "add --per-node")
    assert not refused.out and len(refused.report["attempts"]) == 1
    assert said(solo("ptlaunch", "--warm", path).succeeds()) == WORLD_OF_TWO


def test_a_launcher_that_every_worker_begins_after_training_is_a_side_job(start, script):
    script("say('side job')", name="side.py")
    body = f"{TRAINS}\nos.system(''.join(['torch', 'run']) + ' --standalone side.py')"
    job = start("ptlaunch", "--warm", "--nproc-per-node=2", script(body, scripts.GROUP))
    assert said(job.succeeds()) == ["side job", "side job", *WORLD_OF_TWO]


def test_a_wrapper_may_give_each_worker_another_rank(start, script):
    script(TRAINS, scripts.GROUP)
    job = start("ptlaunch", "--nproc-per-node=2", "--", "sh", "-c", "RANK=$((1 - RANK)) python job.py; true")
    assert said(job.succeeds()) == WORLD_OF_TWO


def test_a_script_that_needs_a_rank_and_runs_once_is_told_the_option(start, script):
    script("def rank(): return os.environ['LOCAL' + '_RANK']\nrank()", NO_RANK)
    text = "if [ $MANY ]; then torchrun job.py; else python job.py; fi"
    start("ptlaunch", "--", "sh", "-c", text).fails(78, "lone-rank", "KeyError: 'LOCAL_RANK'", "add --per-worker")


def test_after_an_order_nothing_is_a_contradiction(start, script):
    script(TRAINS, scripts.GROUP)
    text = "if [ $MANY ]; then torchrun many.py; else python job.py; fi"
    job = start("ptlaunch", "--per-node", "--nproc-per-node=2", "--", "sh", "-c", text)
    assert job.succeeds().out == "trains 0 of 1\n"


def test_training_alone_beside_an_unused_launcher_is_warned_of(start, script):
    script("torch.optim.SGD([torch.ones(1)])", WITH_TORCH)
    job = start("ptlaunch", "--nproc-per-node=2", "--", "sh", "-c", "python job.py; [ -z $EVAL ] || torchrun eval.py")
    assert job.succeeds(quietly=False).warnings == ["not-distributed"] and "add --per-worker" in job.err


def test_one_worker_with_a_port_of_its_own_trains(solo, script):
    body = f"""
        for port in "12355", os.environ["MASTER_PORT"], "12356":
            os.environ["MASTER_PORT"] = port
            dist.init_process_group("gloo", rank=0, world_size=1); {TRAINS}
    """
    job = solo("ptlaunch", "--warm", script(body, WITH_TORCH)).succeeds()
    assert job.out == "trains 0 of 1\n" * 3 and "hosts its own store at port 12355" in job.err


def test_one_worker_joins_a_store_that_the_script_has_started(solo, script):
    body = 'store = dist.TCPStore("127.0.0.1", 23456, is_master=True, wait_for_workers=False); run(0, 1)'
    job = solo("ptlaunch", "--warm", script(body, WITH_TORCH + RUN)).succeeds()
    assert job.out == "trains 0 of 1\n" and "hosts its own store" not in job.err


def test_a_store_that_lingers_is_hosted_again_and_not_joined(solo, script):
    body = f"""
        dist.init_process_group("gloo", init_method="tcp://127.0.0.1:23456", rank=0, world_size=1)
        old = dist.distributed_c10d._get_default_store(); dist.destroy_process_group()
        dist.init_process_group("gloo", init_method="tcp://127.0.0.1:23456", rank=0, world_size=1)
        del old; dist.distributed_c10d._get_default_store().add("key", 1); {TRAINS}
    """
    assert solo("ptlaunch", "--warm", script(body, WITH_TORCH)).succeeds().out == "trains 0 of 1\n"


def test_a_port_of_its_own_works_after_the_script_has_restored_its_environment(solo, script):
    body = "os.environ.update(dict(os.environ)); run(0, 1)"
    assert solo("ptlaunch", "--warm", script(body, WITH_TORCH + RUN)).succeeds().out == "trains 0 of 1\n"


def test_a_world_of_one_before_the_jobs_own_is_still_one_job(solo, script, touch):
    body = f"""
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        say("alone"); wait_for("finish"); dist.destroy_process_group()
        dist.init_process_group("gloo"); {TRAINS}
    """
    job = solo("ptlaunch", "--warm", "--nproc-per-node=2", script(body, scripts.TORCH))
    job.says("^alone", times=2)
    solo("ptlaunch", "stacks").succeeds()  # which makes it look at them
    touch("finish")
    assert said(job.succeeds())[2:] == WORLD_OF_TWO


def test_a_later_plain_step_is_given_no_rank(start, script):
    script("say('trains')")
    script("say('alone' if 'RANK' not in os.environ else os.environ['LOCAL_RANK'])", NO_RANK, "eval.py")
    assert start("ptlaunch", "--", "sh", "-c", "torchrun job.py && python eval.py").succeeds().out == "trains\nalone\n"


@pytest.mark.parametrize("mode", ["--per-node", "--per-worker", "--warm"])
def test_inherited_descriptors_stay_open(start, script, mode):
    script("say(open(sys.argv[1]).read().strip())")
    assert start("bash", "-c", f"ptlaunch {mode} job.py <(echo lr=1)").succeeds().out == "lr=1\n"


@pytest.mark.parametrize("command", [["job.py"], ["--", "sh", "-c", "torchrun job.py"]], ids=["direct", "wrapped"])
@pytest.mark.quick
def test_log_options_reach_torchrun(start, script, tmp_path, command):
    script("say('hello', attempt); sys.exit(len(sys.argv) - attempt)")
    job = start("ptlaunch", "--max-restarts=1", "--log-dir=logs", *command, PET_TEE=3).succeeds(quietly=False)
    assert job.out == "[default0]:hello 0\n[default0]:hello 1\n"
    logs = sorted(tmp_path.glob("logs/*/*/0/stdout.log"), key=lambda path: path.read_text())
    assert [path.read_text() for path in logs] == ["hello 0\n", "hello 1\n"]
    if command == ["job.py"]:
        assert [path.parts[-3] for path in logs] == ["attempt_0", "attempt_1"]
        assert len(list((tmp_path / "logs").iterdir())) == 1 and not logs[1].parents[1].is_symlink()


def test_a_torchrun_commands_arguments_are_still_templates(start, script):
    path = script("say(*sys.argv[1:])")
    assert start("ptlaunch", "--", "torchrun", path, "${local_rank}", "$$").succeeds().out == "0 $\n"


@pytest.mark.parametrize("command", [["HF_TOKEN=SECRET", "python", "job.py"], ["python job.py --key SECRET"]])
def test_a_secret_in_a_mistyped_command_is_kept_out_of_the_files(start, tmp_path, touch, command):
    touch("term")
    job = start("ptlaunch", "--events=events", "--termination-log=term", "--", *command)
    assert "SECRET" not in job.fails(127, "command-not-found", "no shell reads")
    assert all("SECRET" not in path.read_text() for path in (job.report_path, tmp_path / "events", tmp_path / "term"))


# Behind the image's ENTRYPOINT


@pytest.fixture
def on_two_gpus(start, gpus):
    return lambda *argv: start(ENTRYPOINT, *argv, **gpus(2).variables)


def succeeded(job):
    """A node with GPUs and a CPU build of torch is always warned of."""
    assert job.succeeds(quietly=False).warnings in ([], ["torch-without-cuda"]), job
    return job


@pytest.mark.parametrize("command", [["python", "job.py"], ["sh", "-c", "mkdir out && python job.py"]], ids=str)
@pytest.mark.quick
def test_a_program_that_never_asks_for_its_rank_runs_once(on_two_gpus, script, command):
    copies = "os.environ.copy(), dict(os.environ), {**os.environ}, dict(**os.environ), {}.update(os.environ)"
    script(f"{copies}; os.mkdir('prepared'); say('once')", WITH_TORCH)
    job = succeeded(on_two_gpus(*command))
    assert job.out == "once\n" and "never asked for its rank" in job.err


@pytest.mark.parametrize(
    "asks", ["say('trains', os.getenv('RA' + 'NK'), 'of 2')", f"getattr(dist, 'init_process_group')('gloo'); {TRAINS}"]
)
@pytest.mark.quick
def test_one_that_asks_out_of_sight_gets_every_gpu(on_two_gpus, script, asks):
    job = succeeded(on_two_gpus("python", script(asks, WITH_TORCH if "dist" in asks else NO_RANK)))
    assert said(job) == WORLD_OF_TWO and "the first has asked for its rank" in job.err


def test_one_that_takes_its_rank_from_a_copy_out_of_sight_gets_every_gpu_when_it_joins(on_two_gpus, script):
    body = "run(*(int(dict(os.environ)[name]) for name in ['RANK', 'WORLD_SIZE', 'MASTER_PORT']))"
    assert said(succeeded(on_two_gpus("python", script(body, WITH_TORCH + RUN)))) == WORLD_OF_TWO


def test_one_that_spawns_its_own_ranks_out_of_sight_runs_as_under_python(solo, gpus, script):
    path = script(HIDDEN["own-port"], WITH_TORCH + RUN)
    assert said(succeeded(solo(ENTRYPOINT, "python", path, **gpus(2).variables))) == WORLD_OF_TWO


@pytest.mark.parametrize("then", ["", "; touch(rank); wait_for('1')"], ids=["ends", "waits-for-its-peer"])
def test_a_python_that_loads_no_probe_gets_every_gpu(on_two_gpus, script, then):
    script('#!/bin/sh\nexec python -E "$@"', "", "own/python")
    prelude = scripts.PLAIN.replace('os.environ["', 'os.environ["" + "')
    job = succeeded(on_two_gpus("own/python", script(f"rank = str(rank); say(rank){then}", prelude)))
    assert said(job) == ["0", "1"] and "has no probe" in job.err


@pytest.mark.parametrize(
    "line", ["cat run.sh | bash", "mkdir out; result=$(python job.py); echo $result", "ls >&2; command python job.py"]
)
def test_what_the_scan_cannot_follow_is_not_taken_for_a_tool(start, script, line):
    script("say('rank', rank)")
    script("python job.py", "", "run.sh")
    assert start(ENTRYPOINT, "bash", "-c", line).succeeds().out == "rank 0\n"


@pytest.mark.parametrize(
    ("words", "rule", "runs"),
    [
        (["--per-node", "job.py"], 1, "once per node"),
        (["--", "torchrun", "job.py"], 1, "once per worker"),
        (["--", "uv", "run", "torchrun", "job.py"], 2, "once per node"),
        (["--", "sleep", "infinity"], 3, "as it is"),
        (["job.py"], 4, "once, until it asks for its rank"),
        (["--nproc-per-node=2", "job.py"], 5, "once per worker"),
    ],
)
@pytest.mark.quick
def test_plan_says_which_line_of_the_rule_applies(on_two_gpus, script, words, rule, runs):
    script("", "")
    assert f"runs {runs}, by line {rule} of the rule" in on_two_gpus("plan", *words).succeeds(quietly=False).out
    planned = json.loads(on_two_gpus("plan", "--json", *words).succeeds(quietly=False).out)
    assert (planned["rule"], planned["runs"]) == (rule, runs)
