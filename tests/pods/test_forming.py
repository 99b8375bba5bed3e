"""Every fault before torchrun starts."""

import functools
import json
import signal
import socket

import pytest

from ptlaunch import __version__
from ptlaunch.rollcall import listener, wire
from tests.lab import scripts
from tests.lab.pods import pytorchjob
from tests.lab.processes import until


@pytest.fixture
def node(script):
    path = script(scripts.HOLD)
    return lambda pod, rank, size, *options, **env: pod.run("ptlaunch", *options, path, **pytorchjob(rank, size) | env)


@pytest.fixture
def light_node(node):
    """For faults that the roll call settles alone. With --per-node nothing imports torch, which is most of the cost."""
    return functools.partial(node, PTLAUNCH_PER_NODE=1)


def finish(touch, *nodes):
    touch("finish")
    for one in nodes:
        assert "up 0" in one.succeeds(quietly=False).out


@pytest.mark.quick
def test_missing_nodes(lab, node):
    pods = lab.job_pods(3)
    nodes = [node(pods[0], 0, 4, "--join-timeout=12"), node(pods[2], 2, 4)]
    picture = "waiting for 2 of 4: node 1 (bert-worker-0), node 3 (bert-worker-2)"
    assert len({one.fails(200, "missing-nodes", picture) for one in nodes}) == 1
    assert all(f"warning[missing-nodes]: {picture}" in one.err for one in nodes)


@pytest.mark.parametrize(
    ("name", "env", "code", "texts"),
    [
        ("extra", {"RANK": 1}, "duplicate-rank", ["bert-worker-0 and extra", "node 1"]),
        ("extra", {"RANK": 0}, "duplicate-rank", ["bert-master-0 and extra", "node 0"]),
        ("extra", {"PET_NNODES": 4}, "size-mismatch", ["extra says 4 (from PET_NNODES)", "says 3 (from WORLD_SIZE)"]),
        ("gpt-worker-1", {}, "wrong-job", ["job gpt", "job bert"]),
        ("extra", {"PTLAUNCH_TOKEN": "guess"}, "bad-token", ["do not share a token"]),
        ("extra", {"PTLAUNCH_TOKEN": None}, "bad-token", ["has no PTLAUNCH_TOKEN"]),
    ],
)
def test_a_node_that_does_not_belong_is_refused_and_the_rest_go_on(lab, light_node, touch, name, env, code, texts):
    pods, token = lab.job_pods(3), {"PTLAUNCH_TOKEN": "hunter2"}
    nodes = [light_node(pods[rank], rank, 3, **token) for rank in (0, 1)]
    nodes[0].says("waiting for 1 of 3")
    light_node(lab.pod(name), 2, 3, **token | env).fails(78, code, *texts)
    finish(touch, *nodes, light_node(pods[2], 2, 3, **token))
    assert all(code in one.warnings and "hunter2" not in one.err for one in nodes)


def test_a_newcomer_does_not_disturb_a_running_job(lab, node, touch):
    nodes = [node(pod, rank, 2) for rank, pod in enumerate(lab.job_pods(2))]
    nodes[1].says("^up")
    node(lab.pod("extra"), 1, 2).fails(78, "duplicate-rank")
    finish(touch, *nodes)
    assert len(nodes[0].report["attempts"]) == 1


@pytest.mark.parametrize("replaced", [0, 1], ids=["lead", "member"])
def test_a_node_replaced_while_the_job_forms_is_no_duplicate(lab, light_node, touch, replaced):
    pods = lab.job_pods(3)
    nodes = [light_node(pods[rank], rank, 3, "--node-timeout=1h") for rank in (0, 1)]
    nodes[1].says("waiting for 1 of 3")
    pods[1].unplug() if replaced else pods[0].crash()
    nodes[replaced] = light_node(lab.pod(pods[replaced].name), replaced, 3)
    nodes[replaced].says("waiting for 1 of 3")
    finish(touch, *nodes, light_node(pods[2], 2, 3))
    assert not any("duplicate-rank" in one.warnings for one in nodes)


SERVER = """
import socket, sys
server = socket.create_server(("", 23456), family=socket.AF_INET6, dualstack_ipv6=True)
print("listening", flush=True); held = []
while True:
    peer = server.accept()[0]; held.append(peer)
    if sys.argv[1] != "silent": peer.recv(999); peer.sendall(sys.argv[1].encode()); peer.close()
"""


@pytest.mark.parametrize(
    ("answer", "told"),
    [
        ("HTTP/1.1 400 Bad Request\r\nserver: istio-envoy\r\n\r\n", "Istio"),
        ("HTTP/1.1 400 Bad Request\r\n\r\n", "an HTTP server"),
        ("SSH-2.0-OpenSSH\r\n", "another program"),
        ("", "closes them, as a proxy does"),
        ("silent", "says nothing"),
    ],
)
def test_not_a_lead_is_told_and_retried(lab, light_node, touch, answer, told):
    master, worker = lab.job_pods(2)
    master.run("python", "-c", SERVER, answer).says("listening")
    member = light_node(worker, 1, 2)
    member.says(rf"warning\[not-a-lead\].*\n.*{told}")
    master.crash()
    finish(touch, light_node(master, 0, 2), member)


def test_plain_torchrun_as_the_master(lab, node):
    master, worker = lab.job_pods(2)
    master.run("torchrun", "--nnodes=2", "--master-addr=bert-master-0", "--master-port=23456", "job.py")
    until(lambda: "23456" in master.sh("ss", "-ltn"))
    node(worker, 1, 2, "--join-timeout=4").fails(200, "not-a-lead", "plain torchrun")


@pytest.mark.quick
def test_another_version_of_the_protocol(lab, light_node):
    master, worker = lab.job_pods(2)
    master.run("python", "-c", SERVER, '{"ptlaunch": 99, "release": "7.1"}\n').says("listening")
    light_node(worker, 1, 2).fails(78, "version-skew", "runs ptlaunch 7.1", f"this node runs {__version__}")


def test_port_in_use(lab, script):
    script(SERVER, "", "squatter.py")
    command = "python squatter.py silent > up & until [ -s up ]; do sleep .1; done; ptlaunch --join-timeout=1 -- true"
    lab.pod("bert-master-0").run("sh", "-c", command, **pytorchjob(0, 2)).fails(
        200, "port-in-use", "23456", "python squatter.py"
    )


@pytest.mark.parametrize("ipv6", [False, True], ids=["ipv4", "ipv6"])
@pytest.mark.parametrize(
    ("walled", "rule", "picture"),
    [
        (
            0,
            "tcp flags syn / syn,ack tcp dport != 23456 drop",
            r"peer-unreachable\]: node \d .* cannot connect to node 0",
        ),
        (2, "tcp flags syn / syn,ack drop", r"peer-unreachable\]: node 1 \(bert-worker-0\) cannot connect to node 2"),
        (1, "meta length > 1400 drop", r"mtu-black-hole\]: .*node 1 \(bert-worker-0\)"),
    ],
    ids=["only-master-port", "one-way", "mtu"],
)
@pytest.mark.quick
def test_a_broken_path_is_named_on_every_node_until_it_clears(make_lab, light_node, touch, ipv6, walled, rule, picture):
    pods = make_lab(ipv6=ipv6).job_pods(3)
    pods[walled].firewall(rule)
    nodes = [light_node(pod, rank, 3) for rank, pod in enumerate(pods)]
    for one in nodes:
        one.says(picture)
        assert not one.out
    pods[walled].firewall()
    finish(touch, *nodes)


def test_nat(lab, light_node):
    master, worker = lab.job_pods(2)
    family, private = ("ip6", "fd00:50::2") if ":" in worker.address else ("ip", "192.168.50.2")
    worker.sh("ip", "addr", "add", private, "dev", "lo", "nodad")
    worker.sh("ip", "route", "add", master.address, "dev", "eth0", "src", private)
    chain = f"type nat hook postrouting priority 100\noif eth0 meta l4proto tcp snat to {worker.address}"
    worker.sh("nft", "-f", "-", input=f"table {family} n {{\nchain c {{\n{chain}\n}}\n}}\n")
    for one in [light_node(master, 0, 2, "--join-timeout=10"), light_node(worker, 1, 2)]:
        one.fails(200, "peer-unreachable", "cannot connect to node 1", "NAT")


@pytest.mark.parametrize("skipped", [False, True])
def test_the_network_check_can_be_skipped(lab, light_node, touch, skipped):
    master, worker = lab.job_pods(2)
    master.firewall("tcp flags syn / syn,ack tcp dport != 23456 drop")
    options = ["--no-network-check"] if skipped else []
    nodes = [light_node(master, 0, 2, *options), light_node(worker, 1, 2, *options)]
    for one in nodes:
        assert one.says("^up|peer-unreachable")[0] == ("up" if skipped else "peer-unreachable")


def test_with_a_fixed_store_port_the_network_check_only_warns(lab, node, touch):
    master, worker = lab.job_pods(2)
    master.firewall("tcp flags syn / syn,ack tcp dport != { 23456, 23457 } drop")
    nodes = [node(master, 0, 2, "--store-port=23457"), node(worker, 1, 2, "--store-port=23457")]
    finish(touch, *nodes)
    assert all("peer-unreachable" in one.warnings for one in nodes)


def test_version_skew_names_the_odd_node(lab, light_node, nvml):
    pods = lab.job_pods(3)
    nodes = [
        light_node(pod, rank, 3, FAKE_GPUS=1 + (rank == 1), FAKE_DRIVER=570 - (rank == 1), **nvml)
        for rank, pod in enumerate(pods)
    ]
    for one in nodes:
        one.says(r"warning\[version-skew\]: node 1 \(bert-worker-0\).*\n  GPU driver: 569 on node 1.*\n  GPU count: 2")
        one.says("^up")


@pytest.mark.parametrize(
    ("faulty", "env", "exit_code", "code"),
    [
        (1, {"FAKE_INIT": 18}, 201, "gpu-driver"),
        (0, {"PYTHON_EXEC": "/no/python"}, 127, "command-not-found"),
        (2, {"GLOO_SOCKET_IFNAME": "ib0"}, 78, "bad-interface"),
    ],
)
def test_a_node_that_fails_its_own_checks_tells_the_others(lab, node, nvml, faulty, env, exit_code, code):
    pods = lab.job_pods(3)
    nodes = [
        node(pod, rank, 3, MASTER_ADDR=pods[0].address, **nvml | (env if rank == faulty else {}))
        for rank, pod in enumerate(pods)
    ]
    assert len({one.fails(exit_code, code, pods[faulty].name) for one in nodes}) == 1


def test_strangers_on_the_port_cause_no_harm_and_no_noise(lab, light_node, touch):
    master, worker = lab.job_pods(2)
    lead = light_node(master, 0, 2, PTLAUNCH_TOKEN="hunter2")
    lead.says("missing-nodes")
    before, address = lead.err, (master.address, 23456)
    junk = [
        b"",
        b"GET /healthz HTTP/1.1\r\n\r\n",
        bytes(range(256)) * 9,
        b"{" * 5000,
        b'{"ptlaunch": []}\n',
        b'{"type":"Ask"}\n',
    ]
    for data in junk:
        with socket.create_connection(address, timeout=60) as stranger:
            stranger.sendall(data)
            try:
                assert stranger.recv(99) == b""
            except ConnectionResetError:
                continue
    idle = [socket.create_connection(address, timeout=60) for _ in range(listener.MOST_STRANGERS + 50)]
    idle[-1].sendall(json.dumps({"ptlaunch": wire.VERSION}).encode()[:5])
    member = light_node(worker, 1, 2, PTLAUNCH_TOKEN="hunter2", MASTER_ADDR=master.address)
    member.says("^up")
    assert idle[-1].recv(1) == b""
    for stranger in idle:
        stranger.close()
    finish(touch, lead, member)
    assert "warning" not in lead.err.removeprefix(before)


def test_a_signal_while_forming_ends_only_that_node(lab, node, touch):
    pods = lab.job_pods(3)
    lead, member = node(pods[0], 0, 3), node(pods[1], 1, 3)
    member.says("waiting for 1 of 3")
    member.signal(signal.SIGTERM)
    member.fails(143, "terminated")
    finish(touch, lead, node(pods[1], 1, 3), node(pods[2], 2, 3))
