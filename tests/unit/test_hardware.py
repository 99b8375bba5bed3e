import pytest

from ptlaunch.host import cgroups
from ptlaunch.model.hardware import MemoryUse
from ptlaunch.model.host import Gpus
from tests.unit.test_platforms import make_plan


def tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


def test_cgroup_v2_takes_the_tightest_ancestor(tmp_path):
    top = "sys/fs/cgroup"
    files = {
        "proc/self/cgroup": "0::/pod/app",
        f"{top}/pod/cpu.max": "250000 100000",
        f"{top}/pod/app/cpu.max": "max 100000",
        f"{top}/pod/memory.max": "1048576",
        f"{top}/pod/app/memory.max": "max",
        f"{top}/pod/app/memory.events": "oom 4\noom_kill 2\noom_group_kill 0",
    }
    assert cgroups.cpu_quota(tree(tmp_path, files)) == 2.5
    state = cgroups.memory_state(tmp_path)
    assert (state.oom_kills, state.limit) == (2, 2**20)


def test_cgroup_v1_in_a_container_that_sees_the_hosts_path(tmp_path):
    top = "sys/fs/cgroup"
    files = {
        "proc/self/cgroup": "4:memory:/kubepods/x\n2:cpu,cpuacct:/kubepods/x\n0::/",
        f"{top}/cpu,cpuacct/cpu.cfs_quota_us": "300000",
        f"{top}/cpu,cpuacct/cpu.cfs_period_us": "100000",
        f"{top}/memory/memory.limit_in_bytes": "9223372036854771712",
        f"{top}/memory/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 1",
    }
    assert cgroups.cpu_quota(tree(tmp_path, files)) == 3
    state = cgroups.memory_state(tmp_path)
    assert (state.oom_kills, state.limit) == (1, None)


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/", {"memory.max": "1000", "memory.current": "990", "memory.stat": "file 700\nshmem 100\n{}"}),
        ("4:memory:/", {"memory.limit_in_bytes": "1000", "memory.usage_in_bytes": "990", "memory.stat": "{}"}),
    ],
    ids=["v2", "v1"],
)
def test_cached_files_do_not_count_as_memory_in_use(tmp_path, line, files):
    stat = "inactive_file 400\nactive_file 200\ntotal_inactive_file 400\ntotal_active_file 200"
    folder = f"sys/fs/cgroup/{line.split(':')[1]}"
    tree(tmp_path, {"proc/self/cgroup": line} | {f"{folder}/{name}": text.format(stat) for name, text in files.items()})
    assert cgroups.MemoryMeter(tmp_path).read() == MemoryUse(390, 1000)


def test_a_system_without_cgroups_has_no_limits(tmp_path):
    assert cgroups.cpu_quota(tmp_path) is None
    assert cgroups.memory_state(tmp_path).limit is None


@pytest.mark.parametrize(
    ("asked", "facts", "workers", "threads"),
    [
        (None, {}, 1, None),
        (None, {"cpu_quota": 3.0}, 1, "3"),
        ("auto", {}, 1, None),
        ("auto", {"cpu_quota": 4.5}, 4, "1"),
        ("auto", {"cpu_quota": 0.5}, 1, "1"),
        ("CPU", {}, 8, "1"),
        ("cpu", {"cpu_quota": 16.0, "cpus": 2}, 2, "1"),
        ("2", {}, 2, "4"),
        (None, {"gpus": Gpus(4, 4)}, 4, "1"),
        (None, {"foreign_accelerator": True, "counted_by_torch": 2}, 2, "1"),
        (None, {"foreign_accelerator": True, "counted_by_torch": 0}, 1, None),
    ],
)
def test_workers_and_threads(asked, facts, workers, threads):
    plan = make_plan({"PET_NPROC_PER_NODE": asked or ""}, **facts)
    assert (plan.nproc, plan.environment.get("OMP_NUM_THREADS")) == (workers, threads)
    assert bool(plan.notes) == bool(threads)


def test_the_users_thread_count_wins():
    assert make_plan({"OMP_NUM_THREADS": "7", "PET_NPROC_PER_NODE": "2"}).environment["OMP_NUM_THREADS"] == "7"


@pytest.mark.parametrize(
    ("env", "gpus", "severity"),
    [
        ({"NCCL_SOCKET_IFNAME": "eth"}, 1, None),
        ({"NCCL_SOCKET_IFNAME": "^docker,lo"}, 1, None),
        ({"NCCL_SOCKET_IFNAME": "ib0,eth0"}, 1, None),
        ({"NCCL_SOCKET_IFNAME": "=eth"}, 1, "warning"),
        ({"NCCL_SOCKET_IFNAME": "ib0"}, 0, "warning"),
        ({"GLOO_SOCKET_IFNAME": "eth0"}, 0, None),
        ({"GLOO_SOCKET_IFNAME": "eth"}, 0, "error"),
        ({"GLOO_SOCKET_IFNAME": "ib0"}, 1, "warning"),
    ],
)
def test_a_missing_interface_is_an_error_only_for_the_backend_in_use(env, gpus, severity):
    plan = make_plan(env, gpus=Gpus(gpus, gpus))
    findings = [*plan.warnings, *([plan.fault.cause] if plan.fault else [])]
    assert [(f.code, f.severity) for f in findings] == [("bad-interface", severity)] * bool(severity)


def test_a_hang_timeout_that_cannot_work_is_a_warning():
    assert "--no-probe" in make_plan({}, options={"hang_timeout": "5m", "no_probe": "1"}).warnings[0].message
    assert not make_plan({}, options={"hang_timeout": "5m"}).warnings
