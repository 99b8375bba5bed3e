"""Stuck jobs, and jobs that only look it."""

import json
import re
import textwrap

import pytest

from tests.lab import scripts
from tests.lab.pods import pytorchjob
from tests.lab.processes import until
from tests.lab.scripts import GROUP, TORCH, line_of

QUICK = "--stall-report=3"
TOGETHER = 'touch(f"imported{rank}"); [wait_for(f"imported{r}") for r in range(world)]\n'


def warned(nodes, code, *texts):
    for node in nodes:
        warning = node.says(rf"^ptlaunch: warning\[{code}\].*\n(?:  .*\n)*")[0]
        assert all(text in warning for text in texts), warning


@pytest.mark.quick
def test_init_stalled_then_resumed(lab, script, touch):
    body = (
        'def download(): wait_for("finish")\nif rank == 3: download()\ndist.init_process_group("gloo")\n' + scripts.SUM
    )
    path = script(body, TORCH + TOGETHER)
    nodes = lab.job(2, QUICK, "--nproc-per-node=2", path)
    warned(
        nodes,
        "init-stalled",
        "3 of 4 ranks have waited",
        "for rank 3",
        "rank 3 (node 1, bert-worker-0) has not called it",
        line_of(path, "while not"),
    )
    touch("finish")
    for node in nodes:
        assert node.succeeds(quietly=False).warnings == ["init-stalled"]


def test_a_rank_that_exits_without_arriving(lab, script):
    nodes = lab.job(2, QUICK, script('rank or dist.init_process_group("gloo")', TORCH))
    warned(nodes, "init-stalled", "rank 1 (node 1, bert-worker-0) has not called it; it has exited")


@pytest.mark.parametrize(
    ("call", "texts"),
    [
        ('rank=int(os.environ["LOCAL_RANK"]), world_size=world', ["rank 0 is doubled", "no process is rank 1"]),
        ("rank=rank, world_size=3", ["world size of 3", "no process is rank 2"]),
        (
            'init_method="tcp://localhost:" + os.environ["MASTER_PORT"], rank=rank, world_size=world',
            ["rank 1 called", "localhost"],
        ),
        ('init_method="tcp://bert-master-0:12355", rank=rank, world_size=world', ["12355, where no store will start"]),
        ('init_method="tcp://nowhere:1", rank=rank, world_size=world', ["nowhere"]),
    ],
    ids=["local-rank", "world-size", "localhost", "port", "name"],
)
def test_init_mismatch_does_not_wait_for_the_stall_report(lab, script, call, texts):
    path = script(f'dist.init_process_group("gloo", {call})', TORCH + TOGETHER)
    warned(lab.job(2, "--stall-report=1h", path), "init-mismatch", *texts, line_of(path, "init_process_group"))


SLOW_TO_CONNECT = """
def hold(module, name):
    plain = getattr(module, name)
    setattr(module, name, lambda *arguments, **options: wait_for("finish") or plain(*arguments, **options))
def alone(**options):
    dist.init_process_group("gloo", rank=0, world_size=1, **options); say("trains"); dist.destroy_process_group()
"""
OWN_PORT = 'init_method=f"tcp://127.0.0.1:{12355 + rank}"'


@pytest.mark.parametrize(
    ("workers", "body"),
    [(1, f"alone({OWN_PORT})"), (2, "alone()")],
    ids=["one-worker-with-a-port-of-its-own", "each-rank-a-world-of-its-own"],
)
def test_a_slow_call_that_will_work_is_no_mismatch(lab, script, touch, workers, body):
    path = script(f'hold(dist.distributed_c10d, "rendezvous"); {body}', TORCH + TOGETHER + SLOW_TO_CONNECT)
    job = lab.pod("solo").run("ptlaunch", "--warm", QUICK, f"--nproc-per-node={workers}", path)
    job.says("^ptlaunch: warning")
    touch("finish")
    assert job.succeeds(quietly=False).warnings[0] == "init-stalled" and "init-mismatch" not in job.warnings, job
    assert job.out == "trains\n" * workers


def test_a_helpers_slow_call_with_a_port_of_its_own_is_no_mismatch(lab, script, touch):
    body = f"""
        import multiprocessing
        hold(sys.modules["torch.distributed.rendezvous"], "TCPStore")
        helper = multiprocessing.get_context("spawn").Process(target=alone, kwargs=dict({OWN_PORT}))
        if __name__ == "__main__": helper.start(); helper.join()
    """
    path = script(body, TORCH + SLOW_TO_CONNECT)
    job = lab.pod("solo").run("ptlaunch", "--per-worker", QUICK, "--nproc-per-node=2", path)
    job.says("^ptlaunch: warning")
    touch("finish")
    assert "init-mismatch" not in job.succeeds(quietly=False).warnings and job.out == "trains\n" * 2


LATE_RANKS = {
    "the-scripts-store-awaits-a-peer": """
        if rank == 0: store = dist.TCPStore("127.0.0.1", 12355, is_master=True, wait_for_workers=False)
        else: wait_for("finish")
        dist.init_process_group("gloo", init_method="tcp://127.0.0.1:12355", rank=rank, world_size=world)
    """,
    "the-scripts-store-comes-late": """
        if rank == 0: wait_for("finish"); store = dist.TCPStore("127.0.0.1", 12355, None, True, wait_for_workers=False)
        dist.init_process_group("gloo", init_method="tcp://127.0.0.1:12355", rank=rank, world_size=world)
    """,
    "all-have-reached-the-scripts-store": """
        if rank == 0: store = dist.TCPStore("127.0.0.1", 12355, is_master=True, wait_for_workers=False); touch("store")
        wait_for("store"); hold(dist.distributed_c10d, "_new_process_group_helper")
        dist.init_process_group("gloo", init_method="tcp://127.0.0.1:12355", rank=rank, world_size=world)
    """,
}


@pytest.mark.parametrize("name", LATE_RANKS)
def test_ranks_that_will_meet_are_no_mismatch(lab, script, touch, name):
    path = script(textwrap.dedent(LATE_RANKS[name]) + scripts.SUM, TORCH + TOGETHER + SLOW_TO_CONNECT)
    job = lab.pod("solo").run("ptlaunch", "--warm", QUICK, "--nproc-per-node=2", path)
    job.says("^ptlaunch: warning")
    touch("finish")
    assert job.succeeds(quietly=False).warnings == ["init-stalled"] and job.out.count("sum 2") == 2, job


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_spawning_script_that_is_forced_to_run_per_worker_is_pointed_to_per_node(lab, script, method):
    body = f"""
        def work(n): dist.init_process_group("gloo", init_method="tcp://127.0.0.1:12355", rank=n, world_size=2)
        if __name__ == "__main__": torch.multiprocessing.start_processes(work, nprocs=2, start_method="{method}")
    """
    job = lab.pod("solo").run("ptlaunch", "--warm", "--per-worker", "--nproc-per-node=2", script(body, TORCH))
    warned([job], "init-mismatch", "--per-node")


@pytest.mark.parametrize(
    ("odd", "texts"),
    [
        ("time.sleep(600)", ["is at {odd}", "has started 1 operation in process group 0, and rank 0 has started 2"]),
        ("dist.broadcast(x, 0)", ["is in broadcast at {odd}"]),
        (
            (
                "next(iter(torch.utils.data.DataLoader([600], num_workers=1, multiprocessing_context='fork',"
                " collate_fn=lambda b: time.sleep(*b))))"
            ),
            ["is in the data loader at {odd}"],
        ),
        ("os.kill(os.getpid(), signal.SIGSTOP)", ["is stopped"]),
        # The parent of a vfork sleeps in that state until its child gets past opening the pipe.
        (
            "os.mkfifo('pipe'); os.posix_spawn('/bin/true', ['true'], {},"
            " file_actions=[(os.POSIX_SPAWN_OPEN, 0, 'pipe', os.O_RDONLY, 0)])",
            ["is in uninterruptible sleep"],
        ),
        ("import re; re.match('(a*)*b', 'a' * 99)", ["holding the GIL"]),
    ],
    ids=["skipped", "different", "loader", "stopped", "uninterruptible", "gil"],
)
@pytest.mark.quick
def test_collective_stalled(lab, script, odd, texts):
    path = script(f"dist.barrier()\nif rank == 2: {odd}  # odd\ndist.all_reduce(x)  # waits", GROUP)
    master, worker = lab.job_pods(2)
    nodes = [
        master.run("ptlaunch", "--stall-report=5", "--nproc-per-node=2", path, **pytorchjob(0, 2)),
        worker.run("ptlaunch", path, **pytorchjob(1, 2)),
    ]
    places = [text.format(odd=line_of(path, "# odd")) for text in texts]
    warned(nodes, "collective-stalled", "2 of 3 ranks", "in all_reduce for rank 2", line_of(path, "# waits"), *places)
    assert all(node.running for node in nodes)


def test_a_wait_inside_ddps_backward_pass_and_its_end(lab, script, touch):
    body = """
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        if rank == 0: wait_for("saved")
        model(x).sum().backward()
        wait_for("finish")
    """
    path = script(body, GROUP)
    nodes = lab.job(2, "--stall-report=8", path)
    warned(nodes, "collective-stalled", "for rank 0", line_of(path, "backward"))
    touch("saved")
    for node in nodes:
        node.says("progress has resumed")
    touch("finish")
    assert [node.wait() for node in nodes] == [0, 0]


def test_a_fixed_port_works_once_it_is_the_store_port(lab, script):
    path = script('os.environ["MASTER_PORT"] = "12355"; dist.init_process_group("gloo")\n' + scripts.SUM, TORCH)
    for node in lab.job(2, "--store-port=12355", path):
        assert "sum 2" in node.succeeds().out


def test_all_in_one_collective_points_to_the_network(lab, script):
    nodes = lab.job(2, QUICK, script(scripts.LOOP, GROUP))
    nodes[0].says("^step")
    nodes[0].pod.firewall("tcp dport != 23456 drop")
    warned(nodes, "collective-stalled", "2 of 2 ranks", "points to the network or NCCL")


@pytest.mark.quick
def test_hang_timeout_prints_stacks_and_ends_the_attempt(lab, script):
    path = script("if rank == 1: time.sleep(600)\ndist.barrier()", GROUP)
    for node in lab.job(2, "--hang-timeout=4", path):
        node.fails(203, "collective-stalled", "for rank 1", line_of(path, "sleep(600)"), "--hang-timeout")
        assert "stack of rank 1" in node.err


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ("if rank == 1: time.sleep(600)\ndist.init_process_group('gloo', timeout=limit)", "init-stalled"),
        (
            (
                "dist.init_process_group('gloo'); group = dist.new_group(timeout=limit)\nif rank == 1:"
                " time.sleep(600)\ndist.all_reduce(x, group=group)"
            ),
            "collective-stalled",
        ),
    ],
)
def test_torchs_own_time_out_names_the_rank_that_was_waited_for(lab, script, body, code):
    path = script("limit = datetime.timedelta(seconds=3)\n" + body, TORCH + TOGETHER)
    for node in lab.job(2, path):
        node.fails(1, code, "for rank 1", line_of(path, "sleep(600)"))
        assert node.report["cause"]["rank"] == 1


HEALTHY = {
    "pipeline": """
        dist.init_process_group("gloo")
        for _ in range(24):
            if rank: dist.recv(x, rank - 1)
            time.sleep(0.3)
            if rank < world - 1: dist.send(x, rank + 1)
        dist.barrier()
    """,
    "subgroup": """
        dist.init_process_group("gloo"); pair = dist.new_group([0, 1])
        for _ in range(24 * (rank < 2)): dist.all_reduce(x, group=pair); time.sleep(0.3)
        dist.barrier()
    """,
    "long-import": """
        for n in range(24 * (rank == 1)): time.sleep(0.3); sys.modules[f"slow{n}"] = type(sys)("slow")
        dist.init_process_group("gloo"); dist.barrier()
    """,
    "permuted-ranks": """
        for n in range(12 * (rank == 1)): time.sleep(0.3); sys.modules[f"slow{n}"] = type(sys)("slow")
        dist.init_process_group("gloo", rank=world - 1 - rank, world_size=world); dist.barrier()
    """,
    "overlapped": """
        dist.init_process_group("gloo"); early = rank == 0 and dist.barrier(async_op=True)
        for _ in range(70): sum(range(10**6)); time.sleep(0.1)
        (early or dist.barrier(async_op=True)).wait()
    """,
    "never-distributed": "time.sleep(7)",
    "all-computing": 'dist.init_process_group("gloo"); dist.barrier()\n'
    "for _ in range(70): sum(range(10**6)); time.sleep(0.1)\ndist.barrier()",
}


@pytest.mark.parametrize("name", HEALTHY)
@pytest.mark.quick
def test_no_false_alarm(lab, script, name):
    """Here the sleeps are the workload: each outlasts both limits."""
    size = 3 if name in ("pipeline", "subgroup") else 2
    for node in lab.job(size, "--stall-report=4", "--hang-timeout=5", script(HEALTHY[name], TORCH + TOGETHER)):
        assert node.succeeds(quietly=False).warnings == (["not-distributed"] if name == "never-distributed" else [])


def test_status_and_stacks_from_any_pod(lab, script):
    path = script("def stuck(): time.sleep(600)\nsay('up')\nif rank == 2: stuck()\ndist.barrier()", GROUP)
    pods = lab.job_pods(3)
    nodes = lab.job(3, QUICK, "--node-timeout=1h", path, pods=pods[:2])
    nodes[1].says("waiting for 1 of 3")
    forming = json.loads(pods[1].exec("ptlaunch", "status", "--json").out)
    assert (forming["state"], [node["state"] for node in forming["nodes"]]) == (
        "forming",
        ["waiting", "waiting", "missing"],
    )
    assert pods[1].exec("ptlaunch", "status", "--check").wait() == 0

    pods[2].run("ptlaunch", path, **pytorchjob(2, 3))
    nodes[1].says("collective-stalled")
    status = json.loads(pods[1].exec("ptlaunch", "status", "--json").out)
    assert [(r["rank"], r["node_rank"], r["phase"]) for r in status["ranks"]] == [
        (0, 0, "collective"),
        (1, 1, "collective"),
        (2, 2, "running"),
    ]
    assert all(rank["memory_bytes"] > 10**7 and rank["cpu_percent"] is not None for rank in status["ranks"])
    assert re.search(
        rf"^2 +2 +\d+ +running .*{line_of(path, 'def stuck')}", pods[0].exec("ptlaunch", "status").out, re.M
    )
    stacks = pods[2].exec("ptlaunch", "stacks").out
    assert re.search(r"rank 2, thread MainThread\n.*in stuck\n(.*\n)*ranks 0-1, thread MainThread\n.*job.py", stacks)
    assert pods[1].exec("ptlaunch", "status", "--check").wait() == 1
    assert "collective-stalled" in pods[1].exec("ptlaunch", "doctor").succeeds().out

    pods[2].unplug()
    # The lead's last survey may still be fresh.
    until(lambda: re.search(r"2 +bert-worker-1 +no answer", pods[1].exec("ptlaunch", "status").out))
    assert re.search(r"0 +bert-master-0 +no answer", pods[2].exec("ptlaunch", "status").out)
