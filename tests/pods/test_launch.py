"""From a scheduler's environment to running workers, across pods."""

import signal

import pytest

from tests.lab import scripts
from tests.lab.pods import pytorchjob
from tests.lab.processes import TRAIN, until

all_ways = pytest.mark.parametrize("mode", [[], ["--no-roll-call"], ["--exec"]], ids=str)


def test_the_example_trains_with_3_and_1_workers_and_a_late_name(lab):
    master, worker = lab.job_pods(2, published=False)
    first = master.run("ptlaunch", "--nproc-per-node=3", TRAIN, "--steps=5", **pytorchjob(0, 2))
    second = worker.run("ptlaunch", "--", "python", TRAIN, "--steps=5", **pytorchjob(1, 2))
    second.says(r"warning\[master-unresolvable\].*bert-master-0.*\n.*readiness probe")
    master.publish()
    assert "with 4 workers" in first.succeeds(quietly=False).out
    assert "rank 3 of 4 (local rank 0)" in second.succeeds(quietly=False).out


@pytest.mark.parametrize("mode", ["--no-roll-call", "--exec"])
@pytest.mark.quick
def test_unlike_nodes_and_a_late_name_without_the_roll_call(lab, script, mode):
    (master, worker), path = lab.job_pods(2, published=False), script("say(rank, world)")
    first = master.run("ptlaunch", mode, "--nproc-per-node=3", path, **pytorchjob(0, 2))
    second = worker.run("ptlaunch", mode, path, **pytorchjob(1, 2))
    second.says(r"warning\[master-unresolvable\]")
    master.publish()
    assert sorted(first.succeeds(quietly=False).out.splitlines()) == ["0 4", "1 4", "2 4"]
    assert second.succeeds(quietly=False).out == "3 4\n"


@all_ways
def test_ipv6_only(make_lab, script, mode):
    for node in make_lab(ipv6=True).job(2, *mode, script(scripts.SUM, scripts.GROUP)):
        assert "sum 2" in node.succeeds(quietly=False).out
        assert not set(node.warnings) - {"master-refused"}


@pytest.mark.quick
def test_a_healthy_job_is_quiet_and_its_master_never_needs_its_own_name(lab, script):
    pods = lab.job_pods(3, published=False)
    nodes = lab.job(3, script(scripts.SUM, scripts.GROUP), pods=pods[:1], MASTER_ADDR="bert-master-0.nowhere")
    for rank in (1, 2):
        nodes.append(pods[rank].run("ptlaunch", "job.py", **pytorchjob(rank, 3) | {"MASTER_ADDR": pods[0].address}))
    for rank, node in enumerate(nodes):
        assert node.succeeds().out == f"sum 3 on rank {rank}\n"


def test_pods_that_start_together_cause_no_cached_miss(lab, script):
    lab.dns.remembers_misses = True
    pods = lab.job_pods(2, published=False)
    nodes = lab.job(2, script("pass"), pods=pods)
    nodes[1].says("node 1 of 2")
    pods[0].publish()  # as the endpoints controller does, a moment after the pods have started
    for node in nodes:
        node.succeeds()
    assert ("bert-master-0", None) not in lab.dns.queries


@pytest.mark.parametrize("by", ["its SRV record", "other flags"])
@pytest.mark.quick
def test_a_late_master_is_found_past_a_cached_miss(lab, by):
    lab.dns.is_new = by == "other flags"
    lab.dns.remembers_misses = True
    master, worker = lab.job_pods(2, published=False)
    with open(worker.folder / "resolv.conf", "a") as resolver:
        resolver.write("search team.svc.cluster.local svc.cluster.local cluster.local\n")
    node = worker.run("ptlaunch", "--per-node", "--", "true", **pytorchjob(1, 2))
    name = "bert-master-0.team.svc.cluster.local"
    node.says("master-unresolvable")
    lab.dns.records[name] = master.address
    master.run("ptlaunch", "--per-node", "--", "true", **pytorchjob(0, 2)).succeeds(quietly=False)
    assert node.wait() == 0 and (name, None) in lab.dns.queries


@pytest.mark.parametrize("mode", [[], ["--exec"]], ids=str)
@pytest.mark.parametrize("code", ["master-unresolvable", "master-refused", "master-unreachable"])
def test_the_failing_stage_is_named_at_the_time_out(lab, mode, code):
    master, worker = lab.job_pods(2, published=code != "master-unresolvable")
    if code == "master-unreachable":
        master.firewall("tcp dport 23456 drop")
    node = worker.run("ptlaunch", *mode, "--join-timeout=3", "--", "true", **pytorchjob(1, 2))
    node.fails(200, code, "bert-master-0", "MASTER_ADDR", "3 s")


def test_a_loopback_master_fails_at_once(lab):
    node = lab.pod("bert-worker-0").run(
        "ptlaunch", "--", "torchrun", "--master-addr=localhost", "x.py", **pytorchjob(1, 2)
    )
    node.fails(78, "loopback-master", "bert-master-0")


@pytest.mark.parametrize("mode", [[], ["--exec"]], ids=str)
@pytest.mark.quick
def test_a_task_per_slot_keeps_the_schedulers_ranks(lab, script, mode):
    path = script(
        'dist.all_reduce(x); say(rank, os.environ["LOCAL_RANK"], os.environ["LOCAL_WORLD_SIZE"], int(x[0]))'
        "; dist.destroy_process_group()",
        scripts.GROUP,
    )
    first, second = lab.pod("mj-worker-0"), lab.pod("mj-worker-1")
    tasks = {}
    for rank, (pod, local, size) in enumerate([(first, 0, 2), (first, 1, 2), (second, 0, 1)]):
        given = {"RANK": rank, "SIZE": 3, "LOCAL_RANK": local, "LOCAL_SIZE": size}
        env = {f"OMPI_COMM_WORLD_{name}": value for name, value in given.items()}
        tasks[f"{rank} {local} {size} 3\n"] = pod.run("ptlaunch", *mode, path, MASTER_ADDR="mj-worker-0", **env)
    assert [task.succeeds(quietly=False).out for task in tasks.values()] == list(tasks)


def test_per_node_across_pods(lab, script):
    path = script(
        'dist.init_process_group("gloo"); say("LOCAL_RANK" in os.environ, os.environ["NODE_RANK"]); dist.barrier()'
        "; dist.destroy_process_group()",
        scripts.TORCH,
    )
    assert [node.succeeds().out for node in lab.job(2, "--per-node", path)] == ["False 0\n", "False 1\n"]


@pytest.mark.parametrize("own_entry", ["127.0.1.1", "10.77.9.9", "fd00:99::5", None])
def test_a_host_name_that_would_mislead_gloo_is_repaired(lab, script, own_entry):
    odd, sound = lab.pod("bert-master-0", published=False, own_entry=own_entry), lab.pod("bert-worker-0")
    nodes = lab.job(2, script(scripts.SUM, scripts.GROUP), pods=[odd, sound], MASTER_ADDR=odd.address)
    assert ["set GLOO_SOCKET_IFNAME=eth0" in node.succeeds().err for node in nodes] == [True, False]


@pytest.mark.parametrize("ipv6", [False, True], ids=["met-by-ipv4", "met-by-ipv6"])
def test_dual_stack_host_names_of_unlike_families_are_repaired(make_lab, script, ipv6):
    lab, other = make_lab(ipv6=ipv6), "10.99.0.{}" if ipv6 else "fd00:99::{}"
    pods = [lab.pod("bert-master-0", published=False, own_entry=other.format(1)), lab.pod("bert-worker-0")]
    for number, pod in enumerate(pods, 1):
        pod.sh("ip", "addr", "add", other.format(number) + "/24", "dev", "eth0", "nodad")
    nodes = lab.job(2, script(scripts.SUM, scripts.GROUP), pods=pods, MASTER_ADDR=pods[0].address)
    assert ["of the other IP family" in node.succeeds().err for node in nodes] == [not ipv6, ipv6]


def test_the_users_interface_wins(lab, script):
    pods = lab.job_pods(2, own_entry="127.0.1.1")
    for node in lab.job(2, script(scripts.SUM, scripts.GROUP), pods=pods, GLOO_SOCKET_IFNAME="eth0"):
        assert "set GLOO" not in node.succeeds().err


def test_small_shm(lab):
    assert lab.pod("solo", shm="64m").run("ptlaunch", "--", "true").succeeds(quietly=False).warnings == ["small-shm"]


def test_as_pid_1_it_reaps_orphans_and_obeys_sigterm(lab, script):
    node = lab.pod("solo").run("ptlaunch", script('os.system("true &"); say("up", os.getppid()); time.sleep(600)'))
    node.says("^up 1$")
    until(lambda: all(child.name() not in ("true", "sh") for child in node.descendants()))
    node.signal(signal.SIGTERM)
    node.fails(143, "terminated")
