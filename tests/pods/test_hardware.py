"""Faulty GPUs, links and memory, on several nodes. The driver is a stand-in, and sysfs a folder."""

import signal

import pytest

from tests.lab import scripts
from tests.lab.adapters import write_port
from tests.lab.pods import elastic, pytorchjob

LIGHT = {"PTLAUNCH_PER_NODE": 1}
"""Nothing then imports torch, which is most of the cost."""
FAILS_ON_CUE = """
say("up", attempt, "rank", rank, "of", world)
while not os.path.exists("finish"):
    if rank == 1 and os.path.exists("fail"):
        os.remove("fail")
        raise RuntimeError(os.environ.get("ERROR", "CUDA error: unspecified launch failure"))
    time.sleep(0.02)
"""
ECC = "CUDA error: uncorrectable ECC error encountered"


@pytest.fixture
def node(lab, script):
    path = script(FAILS_ON_CUE)

    def node(rank, machine, *options, name=None, wrapper=(), **env):
        pod = lab.pod(name or (f"bert-worker-{rank - 1}" if rank else "bert-master-0"))
        variables = pytorchjob(rank, 2) | {"KUBERNETES_SERVICE_HOST": None} | machine.variables | LIGHT | env
        return pod.run(*wrapper, "ptlaunch", *options, path, **variables)

    return node


def up(nodes, attempt=0):
    for one in nodes:
        one.says(rf"^up {attempt} rank \d of {len(nodes)}$")


def agree(nodes, *expected):
    assert len({one.fails(*expected) for one in nodes}) == 1


def finish(touch, nodes):
    touch("finish")
    for one in nodes:
        one.succeeds(quietly=False)


@pytest.mark.quick
def test_an_elastic_job_loses_a_gpu_and_trains_on_without_its_node(lab, script, gpus, touch):
    body = scripts.LOOP.replace(
        "    step += 1", "    assert not os.path.exists(os.environ['FAKE_STATE'] + '/dead')\n    step += 1"
    )
    path, machines = script(body, scripts.GROUP), [gpus() for _ in range(3)]
    nodes = [
        lab.pod(f"el-worker-{index}").run("ptlaunch", "--warm", path, **elastic("2:3") | machine.variables)
        for index, machine in enumerate(machines)
    ]
    attempt = int(nodes[0].says(r"^up (\d) rank 0 of 3$")[0])
    up(nodes, attempt)
    machines[1].set(FAKE_HANDLE=-15, FAKE_XID=79)
    for one in nodes:
        one.says(r"warning\[gpu-fault\]: GPU 0 \(GPU-aa00-0001\) on el-worker-1: .* Xid 79")
    assert not any("stopping the workers" in one.err for one in nodes)
    machines[1].set(dead=1)
    nodes.pop(1).fails(
        201, "gpu-fault", "GPU 0 (GPU-aa00-0001) on el-worker-1", "Xid 79", "has lost it", "AssertionError"
    )
    up(nodes, attempt + 1)
    nodes[0].says(r"of 2\n(?:.*\n)*step 10")
    finish(touch, nodes)
    assert [(a["ended"], a["nnodes"]) for a in nodes[1].report["attempts"][-2:]] == [("node-lost", 3), ("succeeded", 2)]


@pytest.mark.parametrize(
    ("state", "exit_code", "code", "texts"),
    [
        ({"FAKE_ECC": 3}, 201, "gpu-fault", ["GPU 0 (GPU-aa00-0001) on bert-worker-0", "2 new uncorrected", "launch"]),
        ({"FAKE_INIT": 999}, 201, "gpu-driver", ["bert-worker-0 has stopped working"]),
        ({"FAKE_XID": 31}, 1, "worker-exception", ["rank 1 (node 1, bert-worker-0)", "Xid 31"]),
        ({"FAKE_ECC": -3, "FAKE_RECOVERY": -4}, 1, "worker-exception", ["unspecified launch failure"]),
    ],
    ids=["new-ecc-errors", "driver", "scripts-xid", "unknown-answers"],
)
def test_the_driver_is_asked_after_a_failure(node, gpus, touch, state, exit_code, code, texts):
    machines = gpus(), gpus()
    nodes = [node(rank, machine, FAKE_ECC=1) for rank, machine in enumerate(machines)]
    up(nodes)
    machines[1].set(**state)
    touch("fail")
    agree(nodes, exit_code, code, *texts)


def test_a_job_that_still_trains_is_only_warned(node, gpus, touch):
    machines = gpus(), gpus()
    nodes = [node(rank, machine) for rank, machine in enumerate(machines)]
    up(nodes)
    machines[1].set(FAKE_RECOVERY=1, FAKE_XID=154)
    for one in nodes:
        one.says("recovery action for it is a reset")
    finish(touch, nodes)
    assert [one.warnings.count("gpu-fault") for one in nodes] == [1, 1]


def test_a_fixed_job_waits_for_a_replacement_and_refuses_the_same_gpu(node, gpus, touch):
    broken = gpus()
    lead, member = node(0, gpus(), "--max-restarts=1"), node(1, broken, ERROR=ECC)
    up([lead, member])
    touch("fail")
    member.fails(201, "gpu-fault", "rank 1", "uncorrectable ECC", "GPU 0 (GPU-aa00-0000)")
    node(1, broken, name="restarted").fails(201, "gpu-fault", "found faulty in attempt 0")
    nodes = [lead, node(1, gpus(), name="replacement")]
    up(nodes, 1)
    finish(touch, nodes)


def test_a_contained_error_costs_a_restart_and_no_node(node, gpus, touch):
    machines = gpus(), gpus()
    nodes = [node(rank, machine, "--max-restarts=1", ERROR=ECC) for rank, machine in enumerate(machines)]
    up(nodes)
    machines[1].set(FAKE_ECC=1, FAKE_XID=94)
    nodes[0].says("Xid 94")
    touch("fail")
    up(nodes, 1)
    finish(touch, nodes)


@pytest.mark.parametrize(
    ("error", "state", "options"),
    [
        ("CUDA error: uncorrectable NVLink error detected", {"FAKE_XID": 145}, []),
        ("bad batch", {"FAKE_XID": 149}, []),
        (ECC, {"FAKE_RECOVERY": 1, "FAKE_XID": 79}, ["--gpu-checks=warn"]),
        (ECC, {}, ["--gpu-checks=off"]),
    ],
    ids=["a-link-that-healed", "an-xid-to-ignore", "warn", "off"],
)
def test_a_node_that_need_not_go_is_used_again(node, gpus, touch, error, state, options):
    machines = gpus(), gpus()
    nodes = [node(rank, machine, "--max-restarts=1", *options, ERROR=error) for rank, machine in enumerate(machines)]
    up(nodes)
    if state:
        machines[1].set(**state)
        nodes[0].says(f"Xid {state['FAKE_XID']}")
    touch("fail")
    up(nodes, 1)
    finish(touch, nodes)
    assert nodes[0].report["attempts"][0]["cause"]["code"] == ("gpu-fault" if "CUDA" in error else "worker-exception")


def test_an_xid_of_nvlink5_condemns_a_gpu_that_the_driver_wants_reset(node, gpus, touch):
    machines = gpus(), gpus()
    nodes = [node(rank, machine) for rank, machine in enumerate(machines)]
    up(nodes)
    machines[1].set(FAKE_RECOVERY=1, FAKE_XID=145)
    nodes[0].says("recovery action for it is a reset")
    touch("fail")
    agree(nodes, 201, "gpu-fault", "is faulty", "a reset")


def test_an_xid_that_the_job_outlived_has_no_part_in_its_failure(lab, script, gpus):
    machine, stops = gpus(), "if os.path.exists('seen'): after += 1; assert after < 160\n    step += 1"
    path = script("after = 0" + scripts.LOOP.replace("step += 1", stops), scripts.GROUP)
    job = lab.pod("solo").run("ptlaunch", "--warm", path, **machine.variables)
    job.says("^step")
    machine.set(FAKE_XID=74)
    job.says("Xid 74")
    (lab.folder / "seen").touch()
    job.fails(1, "worker-exception", "AssertionError")


def test_the_gpu_that_a_wrapper_chose_is_the_one_named(lab, script, gpus):
    command = ["env", "CUDA_VISIBLE_DEVICES=2", "python", script(f"raise RuntimeError('{ECC}')")]
    lab.pod("solo").run("ptlaunch", "--per-node", "--", *command, **gpus(4).variables).fails(
        201, "gpu-fault", "GPU 2 ("
    )


def test_a_faulty_lead_is_a_lost_lead(node, gpus, touch):
    broken = gpus()
    lead, member = node(0, broken, "--max-restarts=1"), node(1, gpus(), "--max-restarts=1")
    up([lead, member])
    broken.set(FAKE_REMAP_FAILED=1)
    touch("fail")
    lead.fails(201, "gpu-fault", "on bert-master-0 is faulty")
    lead.pod.delete()
    nodes = [node(0, gpus(), "--max-restarts=1"), member]
    up(nodes, 1)
    finish(touch, nodes)
    assert [attempt["ended"] for attempt in nodes[0].report["attempts"]] == ["failed", "succeeded"]


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_failed_health_check_is_named_on_every_node(node, gpus, touch, tmp_path, when):
    check = 'echo "$(hostname)" >> checked; test ! -e "sick-$(hostname)" || { echo "fan 3 stopped" >&2; exit 4; }'
    if when == "before":
        touch("sick-bert-worker-0")
    nodes = [node(rank, gpus(0), "--health-check=true", "--health-check", check) for rank in range(2)]
    if when == "after":
        up(nodes)
        touch("sick-bert-worker-0")
        touch("fail")
    agree(nodes, 201, "health-check", "on bert-worker-0 failed with code 4", "fan 3 stopped")
    assert (tmp_path / "checked").read_text().count("bert-worker-0") == (1 if when == "before" else 2)
    assert ("up 0" in nodes[0].out) == (when == "after")


def test_a_sick_newcomer_does_not_disturb_the_job(lab, script, touch):
    def join(index, check):
        env = elastic("1:2") | {"KUBERNETES_SERVICE_HOST": None, "PTLAUNCH_HEALTH_CHECK": check} | LIGHT
        return lab.pod(f"el-worker-{index}").run("ptlaunch", script(scripts.HOLD), **env)

    lead = join(0, "true")
    up([lead])
    join(1, "false").fails(201, "health-check")
    finish(touch, [lead])
    assert len(lead.report["attempts"]) == 1


def with_adapters(folder):
    script = f'mount -t tmpfs none /sys/class; ln -s {folder}/sys/class/infiniband /sys/class; exec "$@"'
    return ["sh", "-ec", script, "-"]


@pytest.mark.quick
def test_a_slow_port_is_warned_of_and_a_broken_link_explains_a_lost_peer(node, gpus, touch, tmp_path):
    for rank, rate in enumerate((400, 100)):
        write_port(tmp_path / f"root{rank}", "mlx5_0", rate=rate)
    lost = "[/gloo/transport/tcp/pair.cc:547] Connection closed by peer"
    nodes = [node(rank, gpus(), wrapper=with_adapters(tmp_path / f"root{rank}"), ERROR=lost) for rank in range(2)]
    up(nodes)
    assert all("port mlx5_0:1 on bert-worker-0 runs at 100 Gb/s, and its peers' at 400" in one.err for one in nodes)
    write_port(tmp_path / "root0", "mlx5_0", times_down=1)
    touch("fail")
    agree(nodes, 201, "fabric-fault", "port mlx5_0:1 on bert-master-0", "link_downed")


@pytest.mark.parametrize(
    ("name", "env", "is_warned"),
    [
        ("ib0", {}, True),
        ("docker0", {"NCCL_SOCKET_IFNAME": "docker0"}, True),
        ("ib0", {"NCCL_CONF_FILE": "nccl.conf"}, False),
        ("docker0", {}, False),
    ],
    ids=["its-own-choice", "named", "named-in-a-file", "skipped"],
)
def test_the_interface_that_nccl_will_pick_is_tested_but_stops_nothing(
    node, gpus, touch, tmp_path, name, env, is_warned
):
    (tmp_path / "nccl.conf").write_text("NCCL_SOCKET_IFNAME=eth\n")
    steps = (
        f"link add {name} type veth peer name end;addr add 10.99.0.2/24 dev {name};link set {name} up;link set end up"
    )
    wrapper = ["sh", "-ec", f'echo "{steps}" | tr ";" "\\n" | ip -batch -; exec "$@"', "-"]
    nodes = [node(0, gpus()), node(1, gpus(), wrapper=wrapper, **env)]
    up(nodes)
    finish(touch, nodes)
    for one in nodes:
        assert ("NCCL on node 1 (bert-worker-0) will use the interface with 10.99.0.2" in one.err) == is_warned


HOARDS = """
if rank == int(sys.argv[1]):
    with open("cached", "wb") as file:
        for _ in range(200): file.write(b"x" * 2**20); file.flush(); os.fdatasync(file.fileno())
    time.sleep(1.2); say("cached")
    hoard = []
    while not os.path.exists("enough"): hoard.append(b"x" * 2**20); time.sleep(0.01 if len(hoard) < 120 else 0.3)
time.sleep(600)
"""


@pytest.mark.parametrize("full", [0, 1], ids=["lead", "member"])
def test_a_node_that_is_killed_for_memory_was_warned_of(cgroup, lab, script, touch, full):
    limit = str(180 * 2**20)
    limited = cgroup("memory", ("memory.limit_in_bytes", limit), ("memory.max", limit))
    path, env = script(HOARDS), {"KUBERNETES_SERVICE_HOST": None} | LIGHT
    nodes = [
        pod.run("ptlaunch", path, full, prefix=limited if rank == full else (), **pytorchjob(rank, 2) | env)
        for rank, pod in enumerate(lab.job_pods(2))
    ]
    nodes[full].says("^cached")
    assert not nodes[full].warnings
    nodes[1 - full].says(r"warning\[low-memory\]")
    touch("enough")
    nodes[full].signal(signal.SIGKILL)
    verdict = nodes[1 - full].fails(202, "node-lost", "of 180 MiB", "OOMKilled")
    assert 87 <= int(verdict.partition("when last heard, it used ")[2].partition("%")[0]) <= 100  # told in steps of 3
