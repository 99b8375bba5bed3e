"""Which calls of init_process_group cannot work."""

from dataclasses import replace

import pytest

from ptlaunch.diagnosis.stall import mismatches
from ptlaunch.model.ranks import InitCall, RankView, Sample

JOBS_PORT = 29500


def call(rank, size=2, port=JOBS_PORT, **more):
    return InitCall(rank, size, "127.0.0.1", port, **more)


def job(*calls):
    """None is a rank that has not come to the call."""
    base = RankView(0, 0, "solo", 1, len(calls), "starting", store_addr="127.0.0.1", store_port=JOBS_PORT)
    calling = replace(base, phase="init_process_group")
    return [
        replace(calling, rank=rank, sample=Sample(inits=(one,))) if one else replace(base, rank=rank)
        for rank, one in enumerate(calls)
    ]


@pytest.mark.parametrize(
    "calls",
    [
        (call(0, size=1), call(0, size=1)),
        (call(0, size=1), call(1)),
        (None, call(1, port=12355)),
        (call(0, port=12355, has_a_store=True), call(1, port=12355)),
    ],
    ids=["worlds-of-one", "a-world-of-one-comes-first", "a-store-may-yet-start", "a-store-has-started"],
)
def test_calls_that_can_work(calls):
    assert mismatches.find(job(*calls)) is None


@pytest.mark.parametrize(
    ("calls", "text"),
    [
        ((call(0), call(0)), "ranks that other processes have too"),
        ((call(0, size=3), call(1)), "a world size of 3"),
        ((call(0, port=12355), call(1, port=12355)), "ranks 0-1 called init_process_group with 127.0.0.1:12355"),
        ((call(0, port=12355), call(1, has_a_store=True)), "rank 0 called init_process_group with 127.0.0.1:12355"),
        ((call(0, port=12355), call(1, port=12355), None), "where no store will start"),
    ],
)
def test_calls_that_cannot(calls, text):
    assert text in mismatches.find(job(*calls)).message


def test_each_machine_may_have_a_world_at_a_store_on_its_own_loopback():
    ranks = job(*(call(rank % 2, port=12355, has_a_store=True) for rank in range(4)))
    assert mismatches.find([replace(view, host=f"node-{view.rank // 2}") for view in ranks]) is None
    assert "ranks that other processes have too" in mismatches.find(ranks).message
