"""Restarts and elastic jobs."""

import re
import shutil
import signal

import pytest

from ptlaunch.model import phrases
from tests.conftest import unavailable
from tests.lab import scripts
from tests.lab.pods import elastic, pytorchjob
from tests.lab.processes import ROOT, environment, is_gone, until


def endings(node):
    return [(attempt["ended"], attempt["nnodes"]) for attempt in node.report["attempts"]]


def all_up(nodes, attempt):
    """Waits until exactly these nodes train, and gives their ranks."""
    return [int(node.says(rf"^up {attempt} rank (\d+) of {len(nodes)}$")[0]) for node in nodes]


@pytest.fixture
def finish(touch):
    def finish(nodes):
        touch("finish")
        for node in nodes:
            node.succeeds(quietly=False)

    return finish


@pytest.fixture
def join(lab, script):
    """Adds a pod to an elastic job."""
    script(scripts.HOLD, name="hold.py")
    script(scripts.LOOP, scripts.GROUP, name="loop.py")

    def join(index, nnodes, *options, job="hold.py", **env):
        return lab.pod(f"el-worker-{index}").run(
            "ptlaunch", *options, job, **elastic(nnodes) | {"KUBERNETES_SERVICE_HOST": None} | env
        )

    return join


def test_the_example_goes_from_3_to_2_to_3_nodes_with_no_restarts_allowed(lab):
    def start(index):
        options = {"ENDPOINT": "el-worker-0:23456", "PTLAUNCH_MAX_RESTARTS": 0}
        return lab.pod(f"el-worker-{index}").run(ROOT / "examples/elastic.sh", "--steps=100000", **options)

    nodes = [start(index) for index in range(3)]
    nodes[0].says("with 3 workers")
    nodes[1].signal(signal.SIGTERM)
    nodes[1].fails(143, "terminated")
    nodes[0].says(r"with 3 workers(?:.*\n)+.*with 2 workers")
    nodes[1] = start(3)
    nodes[0].says(r"with 3 workers(?:.*\n)+.*with 2 workers(?:.*\n)+.*with 3 workers")
    assert all(node.running for node in nodes)
    stops, resumes = nodes[0].says(r"rank 0 stops after step (\d+)"), nodes[0].says(r"resuming after step (\d+)")
    assert resumes[-2:] == stops[-2:]


@pytest.mark.parametrize("victim", [0, 1], ids=["the-lead", "a-member"])
@pytest.mark.quick
def test_a_job_of_fixed_size_survives_an_eviction(lab, script, finish, victim):
    saves = 'signal.signal(15, lambda *_: sys.exit(say("saved"))); ' + scripts.HOLD
    argv = ["--survive-eviction", "--exit-codes=torchrun", "--per-node", script(saves)]
    env = {"KUBERNETES_SERVICE_HOST": None}
    nodes = lab.job(2, *argv, **env)
    all_up(nodes, 0)
    evicted, survivor = nodes[victim], nodes[1 - victim]
    evicted.signal(signal.SIGTERM)
    evicted.fails(143, "terminated")
    assert "saved" in evicted.out and survivor.says("^saved")
    evicted.pod.delete()
    nodes[victim] = lab.pod(evicted.pod.name).run("ptlaunch", *argv, **pytorchjob(victim, 2) | env)
    all_up(nodes, 1)
    finish(nodes)
    assert endings(survivor) == [("node-left", 2), ("succeeded", 2)]


@pytest.mark.quick
def test_one_failure_costs_one_restart_even_with_workers_that_trap_sigterm(lab, script):
    body = """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        say("up", attempt, os.environ["TORCHELASTIC_MAX_RESTARTS"], os.environ["TORCHELASTIC_RUN_ID"]); dist.barrier()
        if attempt == 0: os.kill(os.getpid(), 9) if rank == 2 else time.sleep(600) if rank else dist.barrier()
        dist.destroy_process_group()
    """
    for node in lab.job(3, "--max-restarts=1", "--shutdown-timeout=2", script(body, scripts.GROUP)):
        assert node.succeeds(quietly=False).out == "up 0 1 bert\nup 1 1 bert\n"
        assert node.says(r"warning\[worker-signal\]: rank 2")
        assert endings(node) == [("failed", 3), ("succeeded", 3)]


@pytest.mark.parametrize("lost", [0, 1], ids=["lead", "member"])
def test_a_fixed_job_waits_for_a_replacement_until_its_restarts_are_spent(lab, script, lost):
    path = script(scripts.HOLD)
    nodes = lab.job(2, "--max-restarts=1", path)
    all_up(nodes, 0)
    name = nodes[lost].pod.name
    nodes[lost].pod.crash()
    nodes[lost] = lab.pod(name).run("ptlaunch", "--max-restarts=1", path, **pytorchjob(lost, 2))
    assert all_up(nodes, 1) == [0, 1]
    nodes[1].pod.crash()
    nodes[0].fails(202, "node-lost", "node 1 (bert-worker-0)")
    assert endings(nodes[0]) == [("node-lost", 2), ("node-lost", 2)]


def test_a_death_is_free_and_survivors_keep_their_order(join, finish):
    nodes = [join(0, "2:4", job="loop.py")]
    nodes[0].says("waiting for 1 more of at least 2")
    nodes += [join(index, "2:4", job="loop.py") for index in (1, 2, 3)]
    attempt = int(nodes[0].says(r"^up (\d+) rank 0 of 4")[0])
    nodes = [node for _, node in sorted(zip(all_up(nodes, attempt), nodes, strict=True), key=lambda pair: pair[0])]
    nodes.pop(1).pod.crash()
    assert all_up(nodes, attempt + 1) == [0, 1, 2]
    finish(nodes)
    assert endings(nodes[2])[-2:] == [("node-lost", 4), ("succeeded", 3)]


def test_a_spare_outlasts_the_join_time_out_and_exits_0_with_the_job(join, finish):
    nodes = [join(index, "2:2") for index in range(2)]
    all_up(nodes, 0)
    spare = join(2, "2:2", "--join-timeout=2")
    spare.says("waiting as a spare")
    join(3, "2:2", "--join-timeout=5", PET_RDZV_ENDPOINT="el-worker-0:9").fails(200, "master-refused")
    finish([*nodes, spare])
    assert not spare.out


@pytest.mark.quick
def test_a_spare_takes_a_lost_nodes_place(join, finish):
    nodes = [join(index, "1:2") for index in range(2)]
    attempt = int(nodes[1].says(r"^up (\d+) rank 1")[0])
    spare = join(2, "1:2")
    spare.says("waiting as a spare")
    nodes[1].pod.crash()
    assert all_up([nodes[0], spare], attempt + 1) == [0, 1]
    finish([nodes[0], spare])


def test_below_the_minimum_it_waits_then_gives_up(join):
    nodes = [join(index, "2:3", "--join-timeout=8") for index in range(2)]
    all_up(nodes, 0)
    nodes[1].signal(signal.SIGTERM)
    nodes[1].fails(143, "terminated")
    nodes[0].says(r"forming the job again(?s:.*)warning\[missing-nodes\]")
    nodes[0].fails(200, "missing-nodes", "waiting for 1 more of at least 2")


def test_a_node_that_comes_too_late_does_not_exit_0(join, finish):
    finish([join(0, "1:2")])
    join(1, "1:2", "--join-timeout=2").fails(200, "master-refused")


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=["killed", "terminated"])
@pytest.mark.quick
def test_the_lead_comes_back_at_a_new_address_and_learns_the_history(join, script, finish, how):
    script("if attempt == 0 and rank == 1: sys.exit(3)\n" + scripts.HOLD, name="once.py")
    options = ("3:4", "--max-restarts=1")
    nodes = [join(index, *options, job="once.py") for index in range(3)]
    before = all_up(nodes, 1)
    nodes[0].signal(how)
    assert nodes[0].wait() != 0
    nodes[0].pod.delete()
    nodes[0] = join(0, *options, job="once.py")
    assert all_up(nodes, 2) == before
    worker = next(p for p in nodes[1].main.children() if p.cmdline()[-1] == "once.py" and "-S" not in p.cmdline())
    worker.kill()
    for node in nodes:
        node.fails(137, "worker-signal")
        assert [ended for ended, _ in endings(node)] == [
            "failed",
            "node-lost" if how == signal.SIGKILL else "node-left",
            "failed",
        ]


def test_a_split_leaves_only_the_leads_side_training_and_heals(join, finish):
    nodes = [join(index, "1:2", "--node-timeout=4", job="loop.py") for index in range(2)]
    attempt = int(nodes[1].says(r"^up (\d+) rank 1")[0])
    cut_off = [p for p in nodes[1].main.children() if p.cmdline()[-1] == "loop.py"]
    nodes[1].pod.unplug()
    all_up(nodes[:1], attempt + 1)
    assert cut_off and all(map(is_gone, cut_off))
    nodes[1].pod.plug_in()
    all_up(nodes, attempt + 2)
    finish(nodes)


def test_a_vanished_node_of_a_fixed_job(lab, script):
    nodes = lab.job(2, "--node-timeout=4", script(scripts.LOOP, scripts.GROUP))
    all_up(nodes, 0)
    nodes[1].pod.unplug()
    nodes[0].fails(202, "node-lost", "node 1 (bert-worker-0)", "--node-timeout")
    nodes[1].fails(202, "node-lost", "node 0 (bert-master-0)")


@pytest.mark.parametrize("trouble", ["reset", "dropped", "paused-member", "paused-lead"])
def test_trouble_on_the_roll_call_alone_restarts_nothing(lab, script, finish, trouble):
    nodes = lab.job(2, "--node-timeout=4", script(scripts.LOOP, scripts.GROUP))
    steps = len(nodes[0].says("^step"))
    paused = nodes[trouble == "paused-member"].main
    if trouble.startswith("paused"):
        paused.suspend()
    else:
        nodes[0].pod.firewall("tcp dport 23456 " + ("drop" if trouble == "dropped" else "reject with tcp reset"))
    nodes[0].says("^step", steps + 16)  # twice the time-out, at least
    paused.resume()
    nodes[0].pod.firewall()
    finish(nodes)
    assert all(endings(node) == [("succeeded", 2)] and not node.warnings for node in nodes)


def test_a_second_fault_in_the_middle_of_a_recovery(join, script, finish, touch):
    saves = "signal.signal(signal.SIGTERM, lambda *_: (say('saving'), wait_for('saved'), sys.exit()))\n"
    script(saves + scripts.HOLD, name="slow.py")
    nodes = [join(index, "1:3", "--shutdown-timeout=1h", job="slow.py") for index in range(3)]
    attempt = int(nodes[0].says(r"^up (\d+) rank 0 of 3")[0])
    all_up(nodes, attempt)
    nodes[2].signal(signal.SIGTERM)
    nodes[1].says("^saving")
    nodes[1].pod.crash()
    touch("saved")
    all_up(nodes[:1], attempt + 1)
    nodes[2].fails(143, "terminated")
    finish(nodes[:1])


def test_a_node_that_keeps_dying_is_kept_out(join, finish):
    lead = join(0, "1:2", "--rejoin-delay=1h")
    for _ in range(3):
        flapper = join(1, "1:2")
        flapper.says("^up")
        flapper.pod.crash()
    lead.says(r"warning\[node-lost\]", 3)
    flapper = join(1, "1:2")
    flapper.says("dropped out of 3 short attempts")
    finish([lead, flapper])
    assert not flapper.out and endings(lead)[-1] == ("succeeded", 1)


@pytest.mark.parametrize("fault", ["driver", "network"])
def test_a_faulty_newcomer_does_not_disturb_an_elastic_job(lab, join, finish, nvml, fault):
    lead = join(0, "1:2")
    lead.says("^up")
    if fault == "driver":
        join(1, "1:2", FAKE_INIT=18, **nvml).fails(201, "gpu-driver")
    else:
        (pod := lab.pod("el-worker-1")).firewall("tcp flags syn / syn,ack drop")
        pod.run("ptlaunch", "hold.py", **elastic("1:2"))
        lead.says("peer-unreachable")
    finish([lead])
    assert endings(lead) == [("succeeded", 1)]


def test_torchruns_own_rendezvous_gets_the_settings_that_make_it_work(lab, script, finish):
    """Nobody can resolve a pod's name here, the master's endpoint is an alias, and a scale-up must not deadlock."""
    path, pods = script(scripts.LOOP, scripts.GROUP), [lab.pod(name, published=False) for name in ("a", "b")]
    lab.dns.records["el-worker-0"] = pods[0].address
    options = ("--no-roll-call", "--rdzv-conf=last_call_timeout=1", "--max-restarts=3", path)
    nodes = [pods[0].run("ptlaunch", *options, **elastic("1:2"))]
    nodes[0].says("rank 0 of 1")
    nodes.append(pods[1].run("ptlaunch", *options, **elastic("1:2")))
    until(lambda: all(re.search(r"rank \d of 2\nstep", node.out) for node in nodes), lambda: repr(nodes))
    finish(nodes)


def test_etcd_keeps_torchruns_rendezvous_and_may_come_late(lab, script):
    if not shutil.which("etcd", path=environment({})["PATH"]):
        unavailable("this needs etcd, 3.5 or older")
    options = ("--nnodes=2", "--rdzv-backend=etcd-v2", "--rdzv-endpoint=etcd", script(scripts.SUM, scripts.GROUP))
    server, nodes = lab.pod("etcd"), [lab.pod(name, published=False).run("ptlaunch", *options) for name in "ab"]
    nodes[0].says(r"warning\[master-refused\].*etcd:2379")
    url = f"http://{phrases.endpoint(server.address, 2379)}"
    server.run("etcd", "--enable-v2", f"--listen-client-urls={url}", f"--advertise-client-urls={url}")
    assert sorted(node.succeeds(quietly=False).out for node in nodes) == ["sum 2 on rank 0\n", "sum 2 on rank 1\n"]


def test_members_that_gave_up_on_a_frozen_lead_form_again_for_free(join, finish):
    nodes = [join(index, "2:3", "--node-timeout=3") for index in range(2)]
    all_up(nodes, 0)
    nodes[0].main.suspend()
    nodes[1].says("waiting for the lead to come back")
    nodes[0].main.resume()
    all_up(nodes, 1)
    finish(nodes)
    assert endings(nodes[0]) == endings(nodes[1]) == [("node-lost", 2), ("succeeded", 2)]
