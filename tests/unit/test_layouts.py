"""Layouts that are easily misread, each with its twin. The cases' expected results are model-labelled."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from ptlaunch import platforms
from ptlaunch.cli import parsing
from ptlaunch.host import cgroups
from ptlaunch.model.finding import LaunchError
from ptlaunch.plan import settings, topology
from ptlaunch.platforms.environment import Environment
from ptlaunch.report.console import render
from tests.unit.test_platforms import K8S, make_plan

CASES = {
    case["name"]: case for case in json.loads((Path(__file__).parents[1] / "fixtures/layout-cases.json").read_text())
}


@pytest.fixture
def resolve(tmp_path):
    def resolve(case, is_slurms_task=False):
        for name, text in case.get("files", {}).items():
            (tmp_path / name[1:]).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name[1:]).write_text(text)
        options, _, absorbed = parsing.absorb({}, case.get("command", ["python", "train.py"]))
        claims = platforms.detect(Environment(case["env"], case["hostname"], tmp_path, is_slurms_task))
        rule = topology.resolve_for_torchrun if absorbed.is_torchrun else topology.resolve
        return rule(settings.merge(options, case["env"]), claims)

    return resolve


@pytest.mark.parametrize("name", CASES)
def test_case(resolve, name):
    expected = CASES[name]["expect"]
    if "error" in expected:
        with pytest.raises(LaunchError) as caught:
            resolve(CASES[name])
        assert expected["error"] in render(caught.value.finding)
    else:
        shape = resolve(CASES[name])
        assert {key: getattr(shape, key) for key in expected} == expected


def test_an_indexed_job_whose_name_ends_in_a_number(resolve):
    hosts = "192.0.2.9 gpt-workers-2-0.gpt-workers-2.default.svc.cluster.local\n"
    assert resolve(CASES["jobset-replicas-one-pod-each"] | {"files": {"/etc/hosts": hosts}}).node_rank == 0


def test_skypilot_on_slurm(resolve):
    allocation = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_NODELIST": "n[1-2]"}
    own = {"SKYPILOT_NODE_IPS": "192.0.2.1\n192.0.2.2", "SKYPILOT_NUM_NODES": "2", "SKYPILOT_NODE_RANK": "1"}
    shape = resolve({"hostname": "n2", "env": allocation | own})
    assert (shape.nnodes_max, shape.node_rank, shape.master_addr) == (2, 1, "192.0.2.1")
    with pytest.raises(LaunchError):
        resolve({"hostname": "n1", "env": allocation})


@pytest.mark.parametrize(
    ("pod", "master", "more", "rank"),
    [
        ("gpt-workers-0-0", "gpt-leader-0-0.gpt", {}, None),
        ("gpt-workers-0-1", "gpt-leader-0-0.gpt", {}, None),
        ("gpt-workers-0-0", "gpt-leader-0-0.gpt", {"PET_NODE_RANK": "1"}, 1),
        ("gpt-workers-0-0", "gpt-leader-0-0.gpt", {"PET_RDZV_BACKEND": "c10d"}, "any"),
        ("gpt-leader-0-0", "gpt-leader-0-0.gpt", {}, 0),
        ("gpt-workers-0-1", "gpt-workers-0-0.gpt", {}, 1),
        ("gpt-0", "gpt-master", {}, 0),
        ("gpt-train-0", "gpt-master-0.default.svc", {}, 0),
        ("gpt-0", "192.0.2.0", {}, 0),
    ],
)
def test_a_jobset_whose_master_is_in_another_job(resolve, pod, master, more, rank):
    env = K8S | {"JOB_COMPLETION_INDEX": pod[-1], "WORLD_SIZE": "3", "MASTER_ADDR": master} | more
    if rank is None:
        with pytest.raises(LaunchError, match="in another Job"):
            resolve({"hostname": pod, "env": env})
    else:
        assert resolve({"hostname": pod, "env": env}).node_rank == (None if rank == "any" else rank)


def test_a_step_that_is_started_from_a_terminal(resolve):
    assert resolve(CASES["slurm-pty-shell"], is_slurms_task=True).nnodes_max == 8


def test_the_shim_still_refuses_what_torchrun_could_not_run(resolve):
    with pytest.raises(LaunchError):
        resolve(CASES["shim-in-batch-script"] | {"command": ["torchrun", "--nnodes=2", "train.py"]})


def test_a_sagemaker_host_outside_the_distribution_runs_alone(resolve):
    case = CASES["sagemaker-heterogeneous"]
    files = {
        name: text.replace('"current_host": "algo-2"', '"current_host": "algo-1"')
        for name, text in case["files"].items()
    }
    assert resolve(case | {"files": files}).nnodes_max == 1


def test_a_job_of_one_step_on_each_node_is_not_told_apart_by_step():
    env = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "3", "SLURM_STEP_NUM_NODES": "1", "SLURM_NODEID": "0"}
    shape = make_plan(env, options={"nnodes": "2", "node_rank": "1", "master_addr": "n0"}).topology
    assert not shape.marks
    whole = make_plan(env | {"SLURM_STEP_NUM_NODES": "2", "SLURM_STEP_NODELIST": "n[0-1]"}).topology
    assert whole.fingerprint != replace(whole, marks=()).fingerprint


@pytest.mark.parametrize(
    ("env", "request_", "threads"), [(K8S, 8.0, "2"), (K8S, 0.002, "1"), (K8S, None, "1"), ({}, 1.0, "24")]
)
def test_threads_with_a_request_and_no_limit(env, request_, threads):
    plan = make_plan(env | {"PET_NPROC_PER_NODE": "4"}, cpus=96, cpu_request=request_)
    assert plan.environment["OMP_NUM_THREADS"] == threads


@pytest.mark.parametrize(
    ("line", "file", "value", "cpus"),
    [("4:cpu:/", "cpu/cpu.shares", 8192, 8), ("0::/", "cpu.weight", 100, 1), ("0::/", "cpu.weight", 303, 4)],
)
def test_the_request_is_read_from_the_cgroup(tmp_path, line, file, value, cpus):
    for name, text in {"proc/self/cgroup": line, f"sys/fs/cgroup/{file}": value}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert cgroups.cpu_request(tmp_path) == pytest.approx(cpus, rel=0.01)
