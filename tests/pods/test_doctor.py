import json

import pytest

from tests.lab import scripts
from tests.lab.pods import pytorchjob
from tests.lab.processes import until

STATIC = ("--nnodes=2", "--master-port=23456")


def checked(pod, code):
    """Doctor judges only processes that have gone idle, so it is asked until they have."""
    documents = []

    def finding():
        documents.append(json.loads(pod.exec("ptlaunch", "doctor", "--json").out))
        return next((finding for finding in documents[-1]["findings"] if finding["code"] == code), None)

    return json.dumps(until(finding, lambda: json.dumps(documents[-1], indent=1)))


def test_a_sound_node_and_a_name_that_does_not_resolve(lab):
    master, worker = lab.job_pods(2)
    assert "port 23456 is free" in master.run("ptlaunch", "doctor", **pytorchjob(0, 2)).succeeds().out
    lab.dns.records.clear()
    checked = worker.run("ptlaunch", "doctor", **pytorchjob(1, 2))
    assert checked.wait() == 1 and "error[master-unresolvable]" in checked.out


@pytest.mark.parametrize(
    ("address", "rank", "code", "text"),
    [
        ("127.0.0.1", 1, "loopback-master", "--master-addr=bert-master-0"),
        ("typo", 1, "master-unresolvable", "typo (from --master-addr)"),
        ("bert-worker-0", 0, "missing-nodes", "waits for 1 of 2 nodes"),
    ],
)
def test_plain_torchrun_that_cannot_form(lab, script, address, rank, code, text):
    pod = lab.pod("bert-worker-0")
    pod.run(
        "torchrun", *STATIC, f"--master-addr={address}", f"--node-rank={rank}", script("pass"), **pytorchjob(rank, 2)
    )
    assert text in checked(pod, code)


def test_plain_python_behind_a_firewall(lab, script):
    master, worker = lab.job_pods(2)
    master.firewall("tcp dport 23456 drop")
    worker.run("python", script("pass", scripts.GROUP), **pytorchjob(1, 2))
    assert "python (process 1) is waiting" in checked(worker, "master-unreachable")


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ("if rank: time.sleep(600)\ndist.init_process_group('gloo')", "init-stalled"),
        ("dist.init_process_group('gloo')\nif rank: time.sleep(600)\ndist.barrier()", "collective-stalled"),
    ],
)
@pytest.mark.quick
def test_plain_torchrun_with_a_stuck_rank(lab, script, body, code):
    pod, path = lab.pod("solo"), script("say('up')\n" + body, scripts.TORCH)
    pod.run("torchrun", "--nproc-per-node=2", path).says("^up", 2)
    until(lambda: scripts.line_of(path, "sleep(600)") in checked(pod, code))


@pytest.mark.parametrize(
    "launcher", [["ptlaunch"], ["torchrun", *STATIC, "--master-addr=bert-master-0"]], ids=lambda words: words[0]
)
def test_it_is_safe_and_quiet_beside_a_healthy_job(lab, script, touch, launcher):
    path, pods = script(scripts.LOOP, scripts.GROUP), lab.job_pods(2)
    nodes = [pod.run(*launcher, f"--node-rank={rank}", path, **pytorchjob(rank, 2)) for rank, pod in enumerate(pods)]
    nodes[1].says("^step")
    for pod in pods:
        assert json.loads(pod.exec("ptlaunch", "doctor", "--json").succeeds().out)["findings"] == []
    touch("finish")
    for node in nodes:
        node.succeeds()


@pytest.mark.quick
def test_doctor_job_checks_a_real_all_reduce(lab):
    for node in lab.job(2, "doctor", "--job"):
        assert "all-reduce of 2 ranks on gloo: the sum is right; latency" in node.succeeds(quietly=False).out
        assert "command-skew" not in node.warnings


def test_doctor_job_names_a_slow_node(lab):
    pods = lab.job_pods(3)
    pods[2].sh("tc", "qdisc", "add", "dev", "eth0", "root", "tbf", "rate", "40mbit", "burst", "64kb", "latency", "1s")
    for node in lab.job(3, "doctor", "--job", "--json", pods=pods):
        findings = json.loads(node.succeeds(quietly=False).out)["findings"]
        assert [f["host"] for f in findings if f["code"] == "slow-node" and "transfers" in f["message"]] == [
            "bert-worker-1"
        ]
