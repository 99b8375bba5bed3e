"""Commands that start their own ranks, through the image's entrypoint, on one node and on two."""

import json
import re
import signal

import pytest

from tests.lab import scripts
from tests.lab.pods import elastic, pytorchjob
from tests.lab.processes import BIN, ROOT, is_gone, until

ENTRYPOINT = ROOT / "entrypoints/ptlaunch-entrypoint"
IMAGE = {"PATH": f"{ROOT}/entrypoints:{BIN}:/usr/sbin:/usr/bin:/bin", "KUBERNETES_SERVICE_HOST": None}
WRAPPER = '#!/bin/bash\nset -e\necho first lines\ntorchrun --nproc_per_node=${N:-2} job.py "$@"\necho last lines'
ON_A_BRANCH = 'if [ -n "$OWN" ]; then exec torchrun --nproc_per_node=${N:-2} job.py; else python job.py; fi'
TRAINS = 'say("trains", dist.get_rank(), "of", dist.get_world_size()); dist.barrier(); dist.destroy_process_group()'
SPAWNS = """
def work(index, count):
    dist.init_process_group("gloo", {place})
    {body}

if __name__ == "__main__":
    if not os.path.exists("never"):
        torch.multiprocessing.start_processes(work, (2,), nprocs=2, start_method="{method}")
"""
IN_THE_JOB = "rank=rank * count + index, world_size=world * count"
ON_ITS_OWN = '"tcp://127.0.0.1:12355", rank=index, world_size=count'


@pytest.fixture
def run(lab):
    def run(size, *argv, **env):
        pods = lab.job_pods(size)
        return [pod.run(ENTRYPOINT, *argv, **pytorchjob(rank, size) | IMAGE | env) for rank, pod in enumerate(pods)]

    return run


def trained(nodes):
    return sorted(line for node in nodes for line in node.out.splitlines() if line.startswith("trains"))


def one_world(size):
    return [f"trains {rank} of {size}" for rank in range(size)]


@pytest.mark.quick
def test_a_wrapper_with_torchrun_inside_runs_once_and_is_one_world(run, script):
    script(TRAINS, scripts.GROUP)
    nodes = run(2, script(WRAPPER, "", "train.sh"), N=1, PET_NPROC_PER_NODE=2)
    for node in nodes:
        assert node.succeeds().out.count("first lines") == 1 and node.out.endswith("last lines\n")
        assert "starts its own ranks with torchrun, so it runs once per node" in node.err
    assert trained(nodes) == one_world(2)


def test_a_launcher_on_a_branch_that_is_taken(run, script):
    script('say("trains", rank, "of", world); assert attempt == 0')
    nodes = run(2, "bash", "-c", ON_A_BRANCH, OWN=1, N=1, PET_NPROC_PER_NODE=2)
    assert trained([node.succeeds() for node in nodes]) == one_world(2)


@pytest.mark.parametrize("size", [1, 2])
def test_a_launcher_on_a_branch_that_is_not_taken_leaves_a_lone_rank(run, script, size):
    script(TRAINS, scripts.GROUP)
    for node in run(size, "--max-restarts=1", "--", "bash", "-c", ON_A_BRANCH, PET_NPROC_PER_NODE=2):
        node.fails(78, "lone-rank", f"{2 * size} ranks were planned", "add --per-worker")
        assert not node.out and len(node.report["attempts"]) == 1


def test_a_launcher_that_the_text_hides_is_refused_on_every_node(run, script):
    script('say("trains")')
    for node in run(2, "bash", "-c", "$(echo torchrun) job.py"):
        node.fails(78, "nested-launcher", "add --per-node")
        assert not node.out


def test_its_twin_that_only_one_node_runs(run, script):
    script('say("side job")', name="side.py")
    script(TRAINS, scripts.GROUP)
    nodes = run(2, "bash", "-c", "[ $RANK = 1 ] || $(echo torchrun) --standalone side.py; python job.py")
    assert trained([node.succeeds() for node in nodes]) == one_world(2) and "side job" in nodes[0].out


def test_a_later_torchrun_on_node_0_alone(run, script):
    script('say(sys.argv[1], "of", world)')
    text = "torchrun --nnodes $WORLD_SIZE --node-rank $RANK job.py train; [ $RANK = 1 ] || torchrun job.py eval"
    assert [node.succeeds().out for node in run(2, "bash", "-c", text)] == ["train of 2\neval of 1\n", "train of 2\n"]


@pytest.mark.parametrize(("method", "options"), [("spawn", []), ("fork", ["--warm"])])
def test_a_spawn_on_a_branch_runs_once(start, script, method, options):
    path = script(SPAWNS.format(place=IN_THE_JOB, body=TRAINS, method=method), scripts.TORCH)
    job = start("ptlaunch", *options, path).succeeds(quietly=False)
    assert "with mp.spawn, so it runs once" in job.err and not job.warnings and trained([job]) == one_world(2)


def test_a_torchrun_in_the_scripts_own_process(start, script):
    script('say("trains", rank, "of", world)')
    cli = script(
        "import torch.distributed.run as r\nif len(sys.argv): r.main(['--nproc-per-node=2', 'job.py'])", name="cli.py"
    )
    assert trained([start("ptlaunch", cli).succeeds()]) == one_world(2)


def test_what_a_rank_starts_after_it_has_joined_changes_nothing(start, script):
    body = f"""
torch.multiprocessing.start_processes(lambda _: say("helper"), start_method="fork")
open("torchrun", "w").close(); os.system(sys.executable + " torchrun x.py")
{TRAINS}
"""
    job = start("ptlaunch", script(body, scripts.GROUP)).succeeds()
    assert job.out == "helper\ntrains 0 of 1\n" and "once per node" not in job.err


def test_per_worker_forces_the_other_way(start, script, tmp_path):
    script("say('launcher of', rank)", name="torchrun")
    job = start("ptlaunch", "--per-worker", "--nproc-per-node=2", "--", "sh", "-c", "python torchrun x.py").succeeds()
    assert sorted(job.out.splitlines()) == ["launcher of 0", "launcher of 1"]


@pytest.mark.quick
def test_a_script_that_fixes_its_own_world_is_not_distributed(run, script):
    nodes = run(2, script(SPAWNS.format(place=ON_ITS_OWN, body=TRAINS, method="fork"), scripts.TORCH))
    for node in nodes:
        assert node.succeeds(quietly=False).warnings == ["not-distributed"] and "had 2 ranks" in node.err
    assert trained(nodes) == sorted(one_world(2) * 2)


def test_its_twin_that_reads_the_environment(run, script):
    nodes = run(2, script(SPAWNS.format(place=IN_THE_JOB, body=TRAINS, method="fork"), scripts.TORCH))
    assert trained([node.succeeds() for node in nodes]) == one_world(4)


def test_workers_that_never_join_are_not_distributed(start, script):
    job = start("ptlaunch", "--warm", "--nproc-per-node=2", script("torch.optim.SGD([x])", scripts.TORCH))
    assert job.succeeds(quietly=False).warnings == ["not-distributed"] and "no rank called" in job.err


def test_an_exception_under_torchrun_is_every_nodes_verdict_and_is_retried(run, script):
    body = 'say("up", attempt); dist.barrier()\nif rank == 1: raise ValueError("empty shard")\ndist.barrier()'
    path = script(body, scripts.GROUP)
    nodes = run(2, "--max-restarts=1", "--", script(WRAPPER, "", "train.sh"), N=1)
    for node in nodes:
        assert node.wait() == 1 and re.findall(r"up (\d)", node.out) == ["0", "1"]
        cause = node.report["cause"]
        assert cause["message"] == "rank 1 (node 1, bert-worker-0) raised ValueError: empty shard"
        assert scripts.line_of(path, "ValueError") in cause["evidence"][0]


@pytest.mark.parametrize(
    ("fault", "code", "said"),
    [
        ("raise ValueError('empty shard')", 1, "rank 1 (node 0, solo) raised ValueError: empty shard"),
        ("os.abort()", 134, "rank 1 (node 0, solo) was killed by SIGABRT"),
        ("os.kill(os.getpid(), 9)", 137, "rank 1 (node 0, solo) was killed by SIGKILL"),
    ],
    ids=["raises", "crashes", "is-killed"],
)
@pytest.mark.quick
def test_a_spawned_ranks_failure(lab, script, fault, code, said):
    body = f"dist.barrier(); time.sleep(1.5)\n    if index: {fault}\n    dist.barrier()"
    path = script(SPAWNS.format(place=IN_THE_JOB, body=body, method="fork"), scripts.TORCH)
    job = lab.pod("solo").run("ptlaunch", "--per-node", path)
    assert job.wait() == code and job.report["cause"]["message"] == said, job


def test_a_skipped_collective_in_a_second_launch(lab, script):
    script("", name="first.py")
    path = script("dist.barrier()\nif rank == 1: time.sleep(600)\ndist.all_reduce(x)", scripts.GROUP)
    text = "torchrun --nproc_per_node=3 first.py && torchrun --nproc_per_node=2 job.py"
    job = lab.pod("solo").run("ptlaunch", "--stall-report=2", "--", "bash", "-c", text)
    job.says(rf"warning\[collective-stalled\].* all_reduce for rank 1\n.*{scripts.line_of(path, 'sleep(600)')}")
    ranks = json.loads(job.pod.exec("ptlaunch", "status", "--json").succeeds().out)["ranks"]
    assert [(rank["rank"], rank["phase"]) for rank in ranks] == [(0, "collective"), (1, "running")]
    assert scripts.line_of(path, "sleep(600)") in job.pod.exec("ptlaunch", "stacks").succeeds().out


SAVES = """
def save(*_):
    say("saving", rank)
    if rank: wait_for("leave"); touch("left"); os._exit(143)
    wait_for("left"); time.sleep(0.5); say("torchrun has had time to look")
    wait_for("finish"); say("saved"); sys.exit(0)
signal.signal(15, save); signal.signal(10, lambda *_: say("noted")); say("up"); time.sleep(600)
"""


def test_signals_reach_each_rank_once_and_torchrun_kills_none(start, script, touch):
    script(SAVES)
    job = start("ptlaunch", "--shutdown-timeout=1h", "--", script(WRAPPER, "", "train.sh"))
    job.says("^up", 2)
    job.signal(signal.SIGUSR1)
    job.says("^noted", 2)
    job.signal(signal.SIGTERM)
    job.says("^saving", 2)
    job.signal(signal.SIGSTOP)  # so that torchrun would be the first to see rank 1 end
    touch("leave")
    job.says("^torchrun has had time")
    job.signal(signal.SIGCONT)
    job.says("waiting for rank 0 to end")
    touch("finish")
    assert "while stopping" not in job.fails(143, "terminated") and "Traceback" not in job.err
    assert sorted(re.findall("^sav.*", job.out, re.MULTILINE)) == ["saved", "saving 0", "saving 1"]


def test_a_failure_that_the_wrapper_gets_over_ends_nothing_and_a_killed_launcher_leaves_no_rank(start, script):
    script('if not os.path.exists("tried"): touch("tried"); 1 / 0\nsay("up", os.getpid()); time.sleep(600)')
    job = start("ptlaunch", "--", "bash", "-c", "until torchrun job.py; do :; done")
    (pid,) = map(int, job.says(r"^up (\d+)"))
    status = ["ptlaunch", "status", "--json", f"--pid={job.main.pid}"]
    until(lambda: [rank["pid"] for rank in json.loads(start(*status).succeeds().out)["ranks"]] == [pid])
    processes = job.descendants()
    assert not job.warnings and pid in [process.pid for process in processes]
    job.main.kill()
    until(lambda: all(map(is_gone, processes)))


URL = f'dist.init_process_group("gloo", sys.argv[1], rank=int(sys.argv[2]), world_size=2)\n{TRAINS}'


@pytest.mark.quick
def test_a_script_that_is_given_the_master_port(lab, script):
    path = script(URL, scripts.TORCH)
    nodes = [
        pod.run("ptlaunch", "--warm", path, "tcp://bert-master-0:23456", rank, **pytorchjob(rank, 2) | IMAGE)
        for rank, pod in enumerate(lab.job_pods(2))
    ]
    assert trained([node.succeeds() for node in nodes]) == one_world(2)


def test_reconnection_and_replacement_while_the_script_has_the_master_port(lab, script, touch):
    listens = "import socket\nif rank == 0: own = socket.create_server(('', 23456))\n"
    argv = ["--per-node", "--max-restarts=1", "--store-port=23456", script(listens + scripts.HOLD)]
    lead, member = lab.job(2, *argv, **IMAGE)
    member.says("^up 0")
    lead.says("^up 0")
    member.pod.sh("ss", "-K", "dport = :23456")
    until(lambda: member.pod.sh("ss", "-Htn", "state", "established", "dport != :23456"))
    states = until(lambda: member.pod.exec("ptlaunch", "status", "--json").out.count('"state": "running"') == 3)
    assert states and not lead.warnings
    member.pod.delete()
    heir = lab.pod("bert-worker-0").run("ptlaunch", *argv, **pytorchjob(1, 2) | IMAGE)
    heir.says("^up 1")
    touch("finish")
    assert lead.succeeds(quietly=False).warnings[0] == "node-lost" and heir.wait() == 0


def test_a_sleeping_pod_leaves_the_port_to_a_job_that_is_typed_in(run, script):
    (pod,) = run(1, "sh", "-c", "exec sleep infinity", PET_NPROC_PER_NODE=2)
    until(lambda: pod.main.name() == "sleep")
    assert not pod.descendants()
    assert pod.pod.exec("torchrun", script("say(rank)")).succeeds().out.split() in (["0", "1"], ["1", "0"])


@pytest.mark.parametrize(
    ("name", "env"), [("deepspeed", {"RANK": 1}), ("deepspeed", {"JOB_COMPLETION_INDEX": 1}), ("mpirun", {})]
)
def test_a_launcher_that_knows_more_than_the_platform_is_left_to_it(start, script, name, env):
    script("#!/bin/sh\necho ${WORLD_SIZE-unset} $$", "", name)
    job = start("ptlaunch", "--", f"./{name}", "x.py", **env).succeeds()
    assert job.out == f"unset {job.popen.pid}\n" and "so it runs as it is" in job.err
    assert "so it runs as it is" in start("ptlaunch", "plan", "--", f"./{name}", "x.py", **env).succeeds().err


@pytest.mark.parametrize(("last", "warnings"), [("{}; true", ["swallowed-sigterm"]), ("exec {}", [])])
def test_a_shell_as_pid_1(lab, last, warnings):
    job = lab.pod("solo").run("bash", "-c", last.format("ptlaunch --per-node -- true"))
    assert job.succeeds(quietly=False).warnings == warnings


def test_another_python_on_the_path(start, script, tmp_path):
    script("#!/bin/sh\ntrue", "", "other/bin/python")
    job = start(BIN / "ptlaunch", "--per-node", "--", "python", "-c", "", PATH=f"{tmp_path}/other/bin:/usr/bin")
    assert job.succeeds(quietly=False).warnings == ["other-python"]


@pytest.mark.parametrize(("lr", "warnings"), [("0.1", []), ("s3cret", ["command-skew"])])
def test_nodes_with_unlike_arguments(lab, lr, warnings):
    nodes = [
        pod.run(
            "ptlaunch",
            "--per-node",
            "--",
            "true",
            f"--out=run1/node{rank}",
            "--seed=0",
            "--lr",
            own,
            **pytorchjob(rank, 2) | IMAGE,
        )
        for rank, (pod, own) in enumerate(zip(lab.job_pods(2), ("0.1", lr), strict=True))
    ]
    for node in nodes:
        assert node.succeeds(quietly=False).warnings == warnings
        assert ("--lr" in node.err) == bool(warnings) and "s3cret" not in node.err


def slurm_step(step, node):
    shape = {"SLURM_STEP_NUM_NODES": 2, "SLURM_STEP_NODELIST": "n[0-1]", "SLURM_NODEID": node}
    return shape | {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": step}


def test_two_steps_of_one_slurm_job_stay_apart(lab, script, touch):
    path = script("say(os.environ['SLURM_STEP_ID'], os.environ['MASTER_PORT']); wait_for('finish')")
    first, second = lab.pod("n0"), lab.pod("n1")

    def task(step, node):
        return (first, second)[node].run("ptlaunch", "--per-node", path, **slurm_step(step, node))

    nodes = [task(0, 0)]
    until(lambda: ":29500" in first.sh("ss", "-Hltn"))
    nodes += [task(1, 1), task(1, 0)]
    nodes[1].says(r"^1 \d+")
    assert not nodes[0].out
    nodes.append(task(0, 1))
    touch("finish")
    outs = [node.succeeds(quietly=False).out for node in nodes]
    assert outs[0] == outs[3] != outs[1] == outs[2]
    assert "so this job meets at port" in nodes[2].err and "wrong-job" not in nodes[0].err


@pytest.mark.parametrize(("rdzv_id", "code"), [(None, 78), ("same", 0)])
def test_two_host_network_jobs_stay_apart(lab, rdzv_id, code):
    first, second = lab.pod("gpu-a"), lab.pod("gpu-b")
    with open(second.folder / "hosts", "a") as hosts:
        hosts.write(f"{first.address} gpt-master-0\n")
    first.run("ptlaunch", "--per-node", "--", "true", **pytorchjob(0, 2), PET_RDZV_ID=rdzv_id)
    stray = second.run("ptlaunch", "--per-node", "--", "true", **pytorchjob(1, 2, "gpt"), PET_RDZV_ID=rdzv_id)
    assert stray.wait() == code and ("wrong-job" in stray.err) == bool(code)


@pytest.mark.parametrize(("argv", "code"), [(["sh", "-c", "kill -SEGV $$"], 1), (["absent"], 1), (["true"], 0)])
def test_torchruns_exit_codes(start, argv, code):
    job = start("ptlaunch", "--per-node", "--exit-codes=torchrun", "--", *argv)
    assert job.wait() == job.report["exit_code"] == code


def test_a_newcomer_never_ends_with_a_code_that_fails_an_elastic_job(lab, script, touch):
    argv = ["ptlaunch", "--per-node", "--exit-codes=torchrun", script(scripts.HOLD)]
    lead = lab.pod("el-worker-0").run(*argv, **elastic("1:2") | IMAGE)
    lead.says("^up 0")
    lab.pod("el-worker-1").run(*argv, **elastic("1:2") | IMAGE, GLOO_SOCKET_IFNAME="ib0").fails(201, "bad-interface")
    second = lab.pod("el-worker-2").run(*argv, **elastic("1:3") | IMAGE)
    second.says("^up 1 rank 1 of 2")
    third = lab.pod("el-worker-3").run(*argv, **elastic("1:3") | IMAGE)
    third.says("waiting as a spare")
    touch("finish")
    for node in (lead, second, third):
        assert "size-mismatch" in node.succeeds(quietly=False).warnings


def test_a_sibling_that_ignores_its_launchers_sigterm_is_ended_by_the_hang_timeout(lab, script):
    """Lightning's ranks do. `mp.spawn` then waits for 30 s, and here for ever."""
    body = "signal.signal(15, signal.SIG_IGN); dist.barrier()\n    if index: 1 / 0\n    time.sleep(600)"
    text = SPAWNS.format(place=IN_THE_JOB, body=body, method="fork")
    path = script("os.kill = lambda pid, number: None\n" + text, scripts.TORCH)
    job = lab.pod("solo").run("ptlaunch", "--per-node", "--hang-timeout=2", "--shutdown-timeout=1", path)
    job.fails(1, "worker-exception", "rank 1 (node 0, solo) raised ZeroDivisionError")


def test_a_step_that_fails_in_one_ranks_wrapper_costs_no_sibling_its_life(start, script):
    script('say("up"); wait_for("failed"); time.sleep(2); say("done"); touch("done")')
    script('wait_for("go"); touch("failed"); 1 / 0', name="step.py")
    each = "if [ $RANK = 0 ]; then python job.py; else python step.py; while [ ! -e done ]; do sleep 0.1; done; fi"
    argv = ["--per-node", "--shutdown-timeout=0.5", "--", "torchrun", "--nproc-per-node=2", "--no-python", "sh", "-c"]
    job = start("ptlaunch", *argv, each)
    job.says("^up")
    (job.err_path.parent / "go").touch()
    assert job.wait() == 0 and job.out == "up\ndone\n"


BARE = """
import multiprocessing
def work(index):
    dist.init_process_group("gloo", rank=2 * rank + index, world_size=2 * world)
    say("trains", dist.get_rank(), "of", dist.get_world_size()); dist.barrier()
    if dist.get_rank() == 3: {fault}
    dist.barrier(); dist.destroy_process_group()
ranks = [multiprocessing.get_context("fork").Process(target=work, args=(index,)) for index in range(2)]
for process in ranks: process.start()
for process in ranks: process.join()
sys.exit(any(process.exitcode for process in ranks))
"""


@pytest.mark.parametrize(("fault", "code"), [("pass", 0), ("os.abort()", 134)])
def test_bare_processes_are_seen_as_they_join(run, script, fault, code):
    nodes = run(2, script(BARE.format(fault=fault), scripts.TORCH))
    for node in nodes:
        assert node.wait() == code and not node.warnings and "once per node" in node.err, node
        assert not code or node.report["cause"]["rank"] == 3, node
    assert trained(nodes) == one_world(4)


def test_a_shells_loop_that_gives_out_ranks(start, script):
    script(TRAINS, scripts.GROUP)
    loop = ["sh", "-c", "for n in 0 1; do RANK=$n WORLD_SIZE=2 MASTER_PORT=12355 python job.py & done; wait"]
    refused = start("ptlaunch", "--nproc-per-node=2", "--", *loop)
    assert refused.fails(78, "nested-launcher", "add --per-node") and not refused.out
    assert trained([start("ptlaunch", "--per-node", "--", *loop).succeeds()]) == one_world(2)


def test_helpers_that_a_library_spawns_before_training_change_nothing(start, script):
    script("def prepare(): torch.multiprocessing.start_processes(abs, start_method='fork')", scripts.TORCH, "data.py")
    path = script(f"import data; data.prepare(); dist.init_process_group('gloo'); {TRAINS}", scripts.TORCH)
    assert trained([start("ptlaunch", "--warm", "--nproc-per-node=2", path).succeeds()]) == one_world(2)


@pytest.mark.parametrize(
    "argv",
    [
        ["sh", "-c", "if [ $LOCAL_RANK = 0 ]; then python ./torchrun x.py; fi; python job.py"],
        ["torchrun", "--no-python", "sh", "-c", "if [ $RANK = 0 ]; then python ./torchrun x.py; fi; python job.py"],
    ],
    ids=["reads-its-local-rank", "is-given-to-torchrun"],
)
def test_a_wrapper_for_each_worker_may_run_a_launcher_on_the_side(start, script, argv):
    script("", name="torchrun")
    script('say("trains", rank, "of", world)')
    assert trained([start("ptlaunch", "--nproc-per-node=2", "--", *argv).succeeds()]) == one_world(2)
