"""Which processes are ranks, what they have joined, and whether that fits the decision. With no process."""

import pytest

from ptlaunch.model.job import Joined
from ptlaunch.model.plan import Scan
from ptlaunch.model.ranks import InitCall
from ptlaunch.model.readings import Given, Step
from tests.lab.node import PORT, Node, raised

LAUNCHES = Scan(launcher="torchrun")


def numbers(node):
    return [rank.rank for rank in node.ranks.all()]


def joins(rank, size, port=PORT, agent_store=True, spawn_index=None):
    return Step(joining=InitCall(rank, size, "127.0.0.1", port, agent_store), spawn_index=spawn_index)


def test_an_inner_torchruns_ranks_are_known_before_they_import_anything():
    node = Node(2, nnodes=2, node_rank=1, per_node=1)
    assert node.ranks.all()[0].view().stands_for_its_node
    node.torchrun(4, first=2, count=2)
    assert numbers(node) == [2, 3]


def test_lightnings_ranks_are_numbered_from_their_node():
    node = Node(2, nnodes=2, node_rank=1, per_node=1)
    first = node.python()
    node.python(first, given=Given(rank=1, local_rank=1, world_size=4))
    node.trains(first, 2, 4)
    assert numbers(node) == [2, 3]


def test_a_spawned_process_is_a_rank_once_it_joins_a_world():
    node = Node(2, per_node=1)
    script = node.python()
    one, _, other = (node.python(script) for _ in range(3))
    assert not node.ranks.adopted
    node.trains(other, 1, 2)
    node.trains(one, 0, 2)
    assert [rank.pid for rank in node.ranks.all()] == [one.pid, other.pid]


@pytest.mark.parametrize("is_loader", [True, False])
def test_a_child_of_a_rank_is_no_rank(is_loader):
    node = Node(2, per_node=1)
    _, ranks = node.torchrun(2)
    node.trains(ranks[1], 1, 2)
    child = node.python(ranks[1], is_loader=is_loader, given=ranks[1].hello.given)
    node.trains(child, 0, 1)
    assert numbers(node) == [0, 1] and node.ranks.all()[1].children == [child]


@pytest.mark.parametrize(
    ("worlds", "joined"),
    [
        ([(0, 2), (1, 2)], None),
        ([(0, 1), (0, 1)], Joined(1)),
        ([(None, None), (None, None)], Joined(0)),
        ([None, None], None),
    ],
    ids=["one-world", "each-its-own", "no-world", "no-training"],
)
def test_what_the_workers_have_joined(worlds, joined):
    node = Node(2)
    for worker, world in enumerate(worlds):
        python = node.python(of=worker)
        if world:
            node.trains(python, *world)
        node.runs(python)
    assert node.ranks.joined() == joined


def test_a_worker_that_left_with_no_report_may_have_joined_unseen():
    node = Node(2)
    node.trains(node.python(of=0))
    assert node.ranks.joined() == Joined(0)
    node.ends(node.python(of=1))
    assert node.ranks.joined() is None


@pytest.mark.parametrize(("size", "joined"), [(4, None), (2, Joined(2))], ids=["whole-job", "each-node-alone"])
def test_what_an_inner_launch_has_joined(size, joined):
    node = Node(2, nnodes=2, per_node=1)
    for number, python in enumerate(node.torchrun(size, count=2)[1]):
        node.trains(python, number, size)
    assert node.ranks.joined() == joined


@pytest.mark.parametrize(
    "steps",
    [
        [Step(launcher="torchrun")] * 2,
        [joins(1, 2, spawn_index=1)] * 2,
        [joins(0, 2, port=12355)] * 2,
    ],
    ids=["launcher", "spawn", "own-port"],
)
def test_a_launcher_in_every_worker_is_held_and_refused(steps):
    node = Node(2)
    assert not node.takes_step(node.workers[0], steps[0]) and not node.ranks.contradictions.nested_launcher
    assert not node.takes_step(node.workers[1], steps[1])
    outcome = node.ranks.contradictions.nested_launcher.outcome
    assert (outcome.exit_code, outcome.cause.code) == (78, "nested-launcher") and "--per-node" in outcome.cause.hint


@pytest.mark.parametrize(
    "step", [joins(0, 2), joins(0, 1, port=12355, agent_store=False)], ids=["the-jobs-world", "a-helpers-world"]
)
def test_what_every_worker_may_do(step):
    node = Node(2)
    assert all(node.takes_step(worker, step) for worker in node.workers)
    assert not node.ranks.contradictions.nested_launcher


@pytest.mark.parametrize("joined", [0, 1], ids=["itself", "its-peer"])
def test_a_launcher_beside_a_world_is_a_side_job(joined):
    node = Node(2)
    node.trains(node.python(of=joined), joined, 2)
    assert node.takes_step(node.workers[0], Step(launcher="torchrun"))


def test_one_worker_may_begin_a_launcher():
    node = Node(1)
    assert node.takes_step(node.workers[0], Step(launcher="torchrun")) and not node.ranks.contradictions.nested_launcher


@pytest.mark.parametrize(
    ("nproc", "steps", "is_lone"),
    [
        (2, [joins(0, 1)], True),
        (1, [joins(0, 1)], False),
        (2, [joins(0, 2)], False),
        (2, [joins(0, 1, port=12355)], False),
        (2, [joins(0, 1, spawn_index=0)], False),
        (2, [Step(launcher="torchrun"), joins(0, 1)], False),
    ],
    ids=["alone", "one-planned", "two", "own-port", "spawned", "a-later-step"],
)
def test_a_command_that_ran_once_may_not_join_the_jobs_world_alone(nproc, steps, is_lone):
    node = Node(nproc, scan=LAUNCHES)
    assert all(node.takes_step(node.workers[0], step) for step in steps) != is_lone
    assert [failure.outcome.cause.code for failure in node.failures.all()] == ["lone-rank"] * is_lone


def test_a_command_that_ran_once_and_lacks_a_rank_is_told_the_option():
    node = Node(2, scan=LAUNCHES)
    node.runs(node.python(), raised("KeyError", "'LOCAL_RANK'"))
    node.exits(1)
    node.failed(78, "lone-rank", "--per-worker")
