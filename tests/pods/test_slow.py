"""Slow jobs on gloo, and their healthy twins."""

import json

import pytest

from tests.lab import slow
from tests.lab.pods import pytorchjob
from tests.lab.slow import JOB, QUICKLY, line

AN_HOUR_AHEAD = ["unshare", "--time", "--monotonic=3600", "--boottime=3600", "--fork"]


@pytest.fixture
def trouble(tmp_path):
    return tmp_path / "trouble"


@pytest.fixture
def one_node(start):
    return lambda case, **env: start("ptlaunch", "--nproc-per-node=3", JOB, case, **QUICKLY | env)


def test_a_rank_that_is_a_fifth_slower_is_named_on_nodes_whose_clocks_differ(lab, gpus, trouble):
    first, second = lab.job_pods(2)
    command, hot = ["ptlaunch", "--nproc-per-node=2", JOB, "straggler"], gpus(2).variables | {"FAKE_CLOCK": 0x40}
    nodes = [
        first.run(*command, **pytorchjob(0, 2) | QUICKLY),
        second.run(*AN_HOUR_AHEAD, *command, **pytorchjob(1, 2) | QUICKLY | hot),
    ]
    text = slow.provoke(nodes, trouble, "straggler")
    assert "wait for rank 3 (node 1, bert-worker-0), which costs the job about" in text
    assert f"at {line('dawdles')}" in text and f"waits for it at {line('syncs on gloo')}" in text
    assert "on bert-worker-0 is held down by heat" in text


@pytest.mark.quick
def test_one_ranks_slow_loader_makes_it_a_straggler(one_node, trouble):
    text = slow.provoke([one_node("slow-input-of-one", LOADERS=1)], trouble, "straggler")
    assert "wait for rank 2" in text and "waiting for its loader" in text and line("decodes") in text


def test_slow_input_has_the_line_in_the_dataset_though_only_one_rank_waits_for_it(one_node, trouble):
    text = slow.provoke([one_node("slow-input-ahead", LOADERS=1)], trouble, "slow-input")
    assert line("decodes") in text and line("loads") in text


def test_a_slowdown_says_what_has_changed(cgroup, start, trouble):
    limited = cgroup("memory", ("memory.limit_in_bytes", "2G"), ("memory.max", "2G"))
    job = start(*limited, "ptlaunch", "--nproc-per-node=2", JOB, "slowdown", **QUICKLY)
    text = slow.provoke([job], trouble, "slowdown")
    assert "of its memory limit (2.0 GiB)" in text and "the memory of rank" in text and line("crawls") in text


def test_a_throttled_node_is_evidence(cgroup, lab):
    limited = cgroup("cpu", ("cpu.cfs_quota_us", "-1"), ("cpu.max", "max"))
    first, second = lab.job_pods(2)
    lead = first.run("ptlaunch", JOB, "throttled", **pytorchjob(0, 2) | QUICKLY)
    second.run(*limited, "ptlaunch", JOB, "throttled", **pytorchjob(1, 2) | QUICKLY)
    slow.train_for(lead, 1)
    cgroup.limit(("cpu.cfs_quota_us", "10000"), ("cpu.max", "10000 100000"))
    text = lead.says(r"warning\[straggler\].*\n(?:  .*\n)*?  hint")[0]
    assert "wait for rank 1" in text and "bert-worker-0 was throttled at its CPU limit" in text
    assert "rank 1 waits for a CPU core" in text


@pytest.mark.parametrize("case", ["checkpoint", "evaluation", "warm-up", "pipeline", "pipeline-async", "noisy"])
def test_healthy_twins(one_node, trouble, case):
    slow.is_left_alone(one_node(case), trouble)


def test_status_and_a_profile_show_the_same_from_any_node(lab, trouble):
    pods = lab.job_pods(2)
    trouble.touch()
    env = QUICKLY | {"LOADERS": 1}
    nodes = [pod.run("ptlaunch", JOB, "slow-input-of-one", **pytorchjob(n, 2) | env) for n, pod in enumerate(pods)]
    slow.train_for(nodes[0], 6)

    ranks = json.loads(pods[1].exec("ptlaunch", "status", "--json").out)["ranks"]
    assert [max(rank["shares"], key=rank["shares"].get) for rank in ranks] == ["waiting", "loading"]
    assert all(0 < rank["rate"] < 7 for rank in ranks)  # a batch takes 0.15 s

    shown = pods[1].exec("ptlaunch", "stacks", "--sample=3s", "--speedscope=profile.json").out
    differences, in_loaders = shown.split("how the ranks differ:")[1].split("in the loaders' workers")
    assert line("loads") in differences and line("syncs on gloo") in differences and line("decodes") in in_loaders
    saved = json.loads((lab.folder / "profile.json").read_text())
    first, frames = saved["profiles"][0], saved["shared"]["frames"]
    heaviest = max(zip(first["weights"], first["samples"], strict=True))[1]
    assert first["name"].startswith("rank 0") and sum(first["weights"]) == pytest.approx(3)
    assert f"{line('syncs on gloo')} in data_parallel" in [frames[index]["name"] for index in heaviest]
