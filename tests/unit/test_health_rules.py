"""The rules for Xids, ports and NCCL's settings, and for tasks that share a node's GPUs."""

import resource
from dataclasses import replace

import pytest

from ptlaunch.diagnosis.hardware import fabric, gpu_faults, gpu_health
from ptlaunch.diagnosis.hardware.gpu_health import Kind
from ptlaunch.host import fabric as host_fabric
from ptlaunch.host import nccl
from ptlaunch.model.claims import Task
from ptlaunch.model.finding import Finding, Outcome
from ptlaunch.model.hardware import Fabric, Gpu, MigInstance, Port, Xid
from ptlaunch.model.host import Gpus, TorchBuild
from ptlaunch.model.job import Failure
from ptlaunch.plan import torchrun
from tests.lab.adapters import write_port
from tests.unit.test_platforms import make_plan


@pytest.mark.parametrize(
    ("xids", "while_training", "after_a_failure"),
    [
        ((48, 62, 64, 79, 95, 119, 158), Kind.FAULTY, Kind.FAULTY),
        ((74,), Kind.WARNING, Kind.FAULTY),
        ((144, 150), Kind.WARNING, Kind.OF_A_LINK),
        ((94,), Kind.WARNING, Kind.CONTAINED),
        ((13, 31, 43, 69), Kind.SCRIPTS, Kind.SCRIPTS),
        ((63, 92, 109, 121, 9999), Kind.WARNING, Kind.WARNING),
        ((45, 154), None, None),
    ],
)
def test_xids(xids, while_training, after_a_failure):
    for xid in xids:
        signs = [gpu_health.of_xid(xid, Gpu(0, recovery_action=0), has_failed) for has_failed in (False, True)]
        assert [sign and sign.kind for sign in signs] == [while_training, after_a_failure]


@pytest.mark.parametrize(
    ("action", "error", "is_the_verdict", "may_stay"),
    [
        (0, "worker-exception", False, False),
        (0, "gpu-fault", True, True),
        (1, "worker-exception", True, False),
        (1, "gpu-fault", True, False),
        (None, "worker-exception", False, False),
        (None, "gpu-fault", True, False),
    ],
)
def test_an_xid_of_nvlink5_goes_by_the_recovery_action(action, error, is_the_verdict, may_stay):
    gpu = Gpu(0, "GPU-a", recovery_action=action)
    signs = [gpu_health.of_xid(145, gpu, True), *gpu_health.standing(Gpus(own=(gpu,), devices=(gpu,)), True)]
    failure = Failure(Outcome(1, Finding(error, "it failed", "", rank=0)), "cause")
    found = gpu_faults.of_gpus(signs, gpu_faults.FailedAttempt([failure], {0: gpu}), "host")
    assert (found.fault is not None, found.may_stay) == (is_the_verdict, may_stay)
    assert found.faulty_gpus == (("GPU-a",) if is_the_verdict and not may_stay else ())


@pytest.mark.parametrize(
    ("facts", "kind"),
    [({}, Kind.FAULTY), ({"recovery_action": 0}, Kind.CONTAINED), ({"instances": (MigInstance("m"),)}, Kind.WARNING)],
    ids=["no-recovery-action", "none-needed", "shared-by-mig"],
)
def test_new_ecc_errors_after_a_failure(facts, kind):
    before, now = (Gpus(own=(gpu,), devices=(gpu,)) for gpu in (Gpu(0, "a", ecc_errors=n, **facts) for n in (0, 1)))
    assert [sign.kind for sign in gpu_health.since(before, now, has_failed=True)] == [kind]


@pytest.mark.parametrize(("own", "reported", "is_hit"), [(1, 1, True), (1, 2, False), (1, None, True), (None, 2, True)])
def test_under_mig_another_instances_xid_is_not_the_jobs(own, reported, is_hit):
    assert Gpu(0, instances=(MigInstance("m", own),)).is_hit_by(Xid(94, 0, reported)) == is_hit


@pytest.mark.parametrize(("listed", "lost"), [(1, ["GPU-b"]), (2, [])], ids=["vanished", "denied"])
def test_a_gpu_that_is_no_longer_among_the_answers(listed, lost):
    both = (Gpu(0, "GPU-a"), Gpu(1, "GPU-b"))
    before, now = Gpus(own=both, devices=both, listed=2), Gpus(own=both[:1], devices=both[:1], listed=listed)
    assert [sign.gpu.uuid for sign in gpu_health.since(before, now, has_failed=True)] == lost


def ports(*rates):
    return [Port(f"mlx5_{n}:1", rate > 0, rate or 10, physical_state="Polling") for n, rate in enumerate(rates)]


@pytest.mark.parametrize(
    ("nodes", "told"),
    [
        ([(400, 100, 0)] * 3, {}),
        ([(), ()], {}),
        ([(400, 400, 0), (400, 0, 0), (400, 400, 0)], {"1": "mlx5_1:1 is down (Polling)', 'NCCL"}),
        ([(200,), (400,)], {"0": "runs at 200 Gb/s"}),
        ([(400,), (400,), ()], {"2": "0 active RDMA ports"}),
        ([(200,), (200,), (400, 400)], {}),
    ],
    ids=["unused-ports", "no-adapters", "down", "slow", "none", "one-is-better"],
)
def test_ports_beside_their_peers(nodes, told):
    found = {f.host: str(f) for f in fabric.among_peers([(str(n), ports(*rates)) for n, rates in enumerate(nodes)])}
    assert found.keys() == told.keys() and all(text in found[host] for host, text in told.items())


@pytest.mark.parametrize(
    ("rates", "has_devices", "lockable", "told"),
    [
        ((400,), True, None, []),
        ((0,), False, 2**16, []),
        ((400,), False, 2**16, ["no /dev/infiniband"]),
        ((400,), True, 2**16, ["is 64 KiB"]),
    ],
)
def test_what_a_container_lacks_for_rdma(rates, has_devices, lockable, told):
    found = list(fabric.of_one_node(Fabric(tuple(ports(*rates)), has_devices, lockable), "host"))
    assert len(found) == len(told) and all(text in found[0].message for text in told)


@pytest.mark.parametrize(
    ("capabilities", "lockable"), [("a80425fb", 2**16), ("a80465fb", None)], ids=["plain", "IPC_LOCK"]
)
def test_reading_sysfs(tmp_path, monkeypatch, capabilities, lockable):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (2**16, 2**16))
    write_port(tmp_path, "mlx5_0", rate=2.5, times_down=3)
    write_port(tmp_path, "mlx5_1", is_active=False)
    for name, text in {"dev/infiniband/uverbs0": "", "proc/self/status": f"CapEff:\t{capabilities}\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    up, down = (
        Port("mlx5_0:1", True, 2.5, "InfiniBand", "LinkUp", 3),
        Port("mlx5_1:1", False, 400, "InfiniBand", "Polling", 0),
    )
    assert host_fabric.read(tmp_path) == Fabric((up, down), True, lockable)


@pytest.mark.parametrize(
    ("settings", "used"),
    [
        ({}, "1:1 1:2 10:1"),
        ({"NCCL_IB_HCA": "mlx5_1"}, "1:1 1:2 10:1"),
        ({"NCCL_IB_HCA": "=mlx5_1:2,mlx5_10"}, "1:2 10:1"),
        ({"NCCL_IB_HCA": "^=mlx5_1"}, "10:1"),
        ({"NCCL_IB_DISABLE": "1"}, ""),
    ],
    ids=str,
)
def test_the_ports_that_nccl_may_use(settings, used):
    every = [Port(f"mlx5_{name}", True) for name in ("1:1", "1:2", "10:1")]
    assert [port.name.removeprefix("mlx5_") for port in fabric.for_nccl(every, settings)] == used.split()


def test_only_a_port_that_was_up_can_break():
    before = [Port("a:1", True, times_down=5), Port("b:1", False, times_down=0)]
    assert not fabric.broken_link(before, [before[0], replace(before[1], times_down=9)], "host")
    assert "from 5 to 6" in str(fabric.broken_link(before, [replace(before[0], times_down=6)], "host"))


def test_nccls_environment_wins_over_its_file(tmp_path):
    (tmp_path / "nccl.conf").write_text("#NCCL_NET=x\nNCCL_IB_DISABLE=1\nNCCL_IB_DISABLE=0\nNCCL_SOCKET_IFNAME==ib0\n")
    environ = {"NCCL_CONF_FILE": str(tmp_path / "nccl.conf")}
    assert [nccl.settings(environ)[name] for name in ("NCCL_IB_DISABLE", "NCCL_SOCKET_IFNAME")] == ["1", "=ib0"]
    assert nccl.settings(environ | {"NCCL_IB_DISABLE": "0"})["NCCL_IB_DISABLE"] == "0"


@pytest.mark.parametrize(
    ("options", "mask", "gpus", "for_torchrun", "local_rank", "for_the_worker"),
    [
        ({}, None, 4, None, "2", None),
        ({"virtual_local_rank": "1"}, None, 4, "2,3,0,1", "0", None),
        ({"virtual_local_rank": "1"}, "7", 1, "7", "0", None),
        ({"virtual_local_rank": "1"}, None, 0, "2", "0", None),
        ({"numa_binding": "exclusive"}, "4,5,6,7", 4, "6,7,4,5", "2", "4,5,6,7"),
    ],
)
def test_one_task_for_each_gpu(options, mask, gpus, for_torchrun, local_rank, for_the_worker):
    torch = TorchBuild("2.13.0", "cuda", frozenset({"--virtual-local-rank", "--numa-binding"}))
    plan = make_plan(
        {"CUDA_VISIBLE_DEVICES": mask} if mask else {}, options=options, torch=torch, gpus=Gpus(gpus, gpus)
    )
    assignment = replace(torchrun.planned_assignment(plan), task=Task(2, "the test"))
    variables = plan.launching.worker_variables(plan, assignment)
    assert plan.launching.environment(plan, assignment).get("CUDA_VISIBLE_DEVICES") == for_torchrun
    assert (variables["LOCAL_RANK"], variables.get("CUDA_VISIBLE_DEVICES")) == (local_rank, for_the_worker)
    assert ("--numa-binding=node" in plan.launching.command_line(plan, assignment, (), None)) == (
        "numa_binding" in options
    )
