"""The stall rules, on samples that were recorded from torch's NCCL backend and on jobs built for the purpose."""

import json
from dataclasses import replace

import pytest

from ptlaunch.diagnosis.stall import idleness, stalls
from ptlaunch.model import codec
from ptlaunch.model.frames import Frame
from ptlaunch.model.ranks import Condition, Group, Operation, RankView, Sample, Stillness
from tests.lab.processes import ROOT

WAITED = 6.0
IDLE = Stillness(unmoved=WAITED, same_place=WAITED, idle=WAITED)
SPINNING = replace(IDLE, idle=0.0)
"""As a thread that waits for a real GPU does."""


def recorded(case, recorder=True):
    samples = map(json.loads, (ROOT / "tests/fixtures/stalls.jsonl").read_text().splitlines())
    (sample,) = (sample for sample in samples if (sample["case"], sample["recorder"]) == (case, recorder))
    return [codec.load(RankView, view) for view in sample["ranks"]]


def changed(ranks, numbers, stillness=None, **sample):
    return [
        replace(view, stillness=stillness or view.stillness, sample=replace(view.sample, **sample))
        if view.rank in numbers
        else view
        for view in ranks
    ]


def text(finding):
    return "\n".join((finding.message, *finding.evidence, finding.hint))


@pytest.mark.parametrize(
    ("case", "recorder", "blamed", "words"),
    [
        ("loader", True, 2, "2 of 3 ranks have waited 6 s in all_reduce for rank 2\n"),
        ("loader", False, 2, "rank 2 has started 10 operations in process group 0, and rank 0 has started 11"),
        ("gil", True, 2, "for rank 2\n"),
        ("constructor", True, 2, "in DDP's constructor for rank 2"),
        ("graph", True, 2, "in a replayed CUDA graph for rank 2"),
        ("p2p", True, 2, "in batch_isend_irecv for rank 2"),
        ("wrong_group", True, 2, "1 of 4 ranks has waited 6 s in all_reduce for rank 2\n"),
        ("skip", True, 2, "ranks 0-1 queued all_reduce of Float[1] as operation 2"),
        ("skip", False, 2, "the same collective calls"),
        ("destroy", True, 2, "rank 2 made a call that ranks 0-1 did not"),
        ("exit0", True, 2, "has exited with code 0"),
        ("network", True, None, "no rank is absent: the network or a GPU"),
    ],
)
@pytest.mark.parametrize("spins", [False, True], ids=["as-recorded", "spinning"])
def test_recorded_stalls(case, recorder, blamed, words, spins):
    ranks = recorded(case, recorder)
    if spins:
        waiting = [view.rank for view in ranks if view.sample.doing != "sleep" and not view.condition]
        ranks = changed(ranks, waiting, SPINNING)
    finding = stalls.explain(ranks, WAITED)
    assert (finding.code, finding.rank) == ("collective-stalled", blamed)
    assert words in text(finding)


@pytest.mark.parametrize(
    ("case", "recorder"), [("compile_backward", True), ("p2p_healthy", True), ("network", False), ("p2p", False)]
)
def test_no_stall_is_claimed_without_an_unfinished_operation(case, recorder):
    assert stalls.explain(recorded(case, recorder), WAITED) is None


def test_an_idle_rank_that_nobody_waits_for_is_not_mentioned():
    assert "rank 1" not in text(stalls.explain(recorded("wrong_group"), WAITED))


def test_a_graph_is_no_stall_while_the_other_rank_works_or_the_waiters_move_on():
    assert stalls.explain(changed(recorded("graph"), [2], SPINNING), WAITED) is None
    assert stalls.explain(changed(recorded("graph"), [0, 1], replace(IDLE, same_place=1.0)), WAITED) is None


def test_an_operation_that_is_overlapped_with_work_is_no_stall():
    working = Stillness(unmoved=WAITED)
    assert stalls.explain(changed(recorded("loader"), [0, 1], working, doing="other"), WAITED) is None


def test_a_rank_that_holds_the_gil_is_blamed_if_nobody_else_is_absent():
    ranks = recorded("gil")
    ranks[2] = replace(ranks[0], rank=2)
    assert stalls.explain(ranks, WAITED).rank == 1


def test_a_stopped_rank_is_blamed_although_it_has_queued_the_collective():
    ranks = recorded("network")
    ranks[1] = replace(ranks[1], condition=Condition.STOPPED)
    assert stalls.explain(ranks, WAITED).rank == 1


def test_ranks_that_cannot_be_seen_are_named_and_not_blamed():
    finding = stalls.explain(recorded("loader")[:2], WAITED)
    assert finding.rank is None and "rank 2 cannot be seen from here" in finding.evidence


def job(*ranks):
    """Each rank is its groups, as {name: (members, collectives started)}, and then its unfinished operations."""
    views = []
    for rank, (groups, *unfinished) in enumerate(ranks):
        joined = [
            Group(name, started, members, len(members), members[0], members.index(rank), True, 600, True, started)
            for name, (members, started) in groups.items()
        ]
        phase, doing = ("collective", "gpu-wait") if unfinished else ("running", "sleep")
        where = Frame("train.py", 1, "main")
        sample = Sample(phase, where=where, groups=tuple(joined), unfinished=tuple(unfinished), doing=doing)
        views.append(RankView(rank, 0, "node", 1, len(ranks), phase, sample=sample, stillness=IDLE))
    return views


def collective(group, number=1, name="all_reduce", elements=4):
    return Operation(group, name, number, True, elements, "Float")


def send(peer, elements=4):
    return Operation("0", "send", 1, True, elements, "Float", sends_to=(peer,))


def recv(peer):
    return Operation("0", "recv", 1, True, 4, "Float", receives_from=(peer,))


PAIR, TRIO = {"0": ((0, 1), 1)}, {"0": ((0, 1, 2), 1)}


def test_only_the_oldest_operation_counts():
    ranks = job(
        ({"dp": ((0, 2), 1), "tp": ((0, 1), 1)}, collective("dp"), collective("tp")),
        ({"tp": ((0, 1), 0)},),
        ({"dp": ((0, 2), 0)},),
    )
    assert stalls.explain(ranks, WAITED).message.endswith("for rank 2")


def test_a_chain_leads_through_a_rank_that_has_queued_the_collective_behind_another():
    ranks = job(
        ({"a": ((0, 1), 1)}, collective("a")),
        ({"a": ((0, 1), 1), "b": ((1, 2), 1)}, collective("b"), collective("a")),
        ({"b": ((1, 2), 0)},),
    )
    finding = stalls.explain(ranks, WAITED)
    assert finding.rank == 2 and "rank 0 waits for rank 1 in all_reduce of process group a" in finding.evidence


def test_a_chain_can_end_at_a_group_that_nobody_is_absent_from():
    ranks = job(
        ({"a": ((0, 1), 1)}, collective("a")),
        ({"a": ((0, 1), 0), "b": ((1, 2), 1)}, collective("b")),
        ({"b": ((1, 2), 1)}, collective("b")),
    )
    finding = stalls.explain(ranks, WAITED)
    assert finding.rank is None and "rank 0 cannot go on without them" in finding.evidence


def test_a_cycle_leaves_out_the_ranks_that_only_lead_into_it():
    finding = stalls.explain(job((TRIO, recv(1)), (TRIO, recv(2)), (TRIO, recv(1))), WAITED)
    assert finding.rank is None and finding.message.endswith("ranks 1-2 wait for each other in a cycle")


def test_a_recv_that_a_pausing_rank_posted_early_is_no_cycle():
    ranks = job(({"0": ((0, 1), 2)}, collective("0", 2)), (PAIR, recv(0)))
    assert "in a cycle" in stalls.explain(ranks, WAITED).message
    assert stalls.explain(changed(ranks, [1], doing="other", in_loader=True), WAITED).rank == 1


def test_groups_that_share_a_name_are_kept_apart():
    low, high = {"1": ((0, 1), 5)}, {"1": ((2, 3), 0)}
    finding = stalls.explain(job((low, collective("1", 5)), (low, collective("1", 5)), (high,), (high,)), WAITED)
    assert finding.rank is None and "no rank is absent" in finding.message


def test_a_transfer_that_both_ends_have_queued():
    assert "no rank is absent" in stalls.explain(job((PAIR, send(1)), (PAIR, recv(0))), WAITED).message
    unlike = stalls.explain(job((PAIR, send(1, elements=8)), (PAIR, recv(0))), WAITED)
    assert "send of Float[8]" in text(unlike) and "recv of Float[4]" in text(unlike)


def test_a_tie_between_unlike_collectives_blames_nobody():
    finding = stalls.explain(job((PAIR, collective("0")), (PAIR, collective("0", name="broadcast"))), WAITED)
    assert finding.rank is None and "queued broadcast" in text(finding) and "queued all_reduce" in text(finding)


def test_all_to_all_may_differ_in_size():
    ranks = job(*((PAIR, collective("0", name="all_to_all", elements=size)) for size in (4, 8)))
    assert "no rank is absent" in stalls.explain(ranks, WAITED).message


def test_a_root_that_has_finished_its_broadcast_early_does_not_wait():
    assert stalls.explain(job(({"0": ((0, 1), 2)},), (PAIR,)), WAITED) is None


def test_no_progress_needs_every_rank_to_be_seen_idle():
    ranks = changed(recorded("p2p_healthy"), [0, 1, 2], IDLE)
    assert idleness.explain(ranks, WAITED).code == "no-progress"
    assert idleness.explain(ranks, WAITED + 1) is None
    assert idleness.explain(ranks[:2], WAITED) is None
    assert idleness.explain(changed(ranks, [0, 1, 2], trains=False), WAITED) is None
    for unsure in ({"idle": 1.0}, {"gpu_idle": 1.0}, {"unanswered": True}, {"wakes_soon": True}):
        assert idleness.explain(changed(ranks, [1], replace(IDLE, **unsure)), WAITED) is None


def test_a_wait_for_the_gpu_is_work_unless_the_driver_says_otherwise():
    ranks = changed(recorded("p2p_healthy"), [0, 1, 2], IDLE, doing="gpu-wait")
    assert idleness.explain(ranks, WAITED) is None
    assert idleness.explain(changed(ranks, [0, 1, 2], replace(IDLE, gpu_idle=WAITED)), WAITED)


@pytest.mark.parametrize(("case", "blamed"), [("p2p", 2), ("network", None)])
def test_no_progress_never_blames_a_rank_that_waits_for_its_gpu(case, blamed):
    assert idleness.explain(recorded(case, recorder=False), WAITED).rank == blamed


@pytest.mark.parametrize(("is_unknown", "hint"), [(True, "pipefail"), (False, "unequal batch counts")])
def test_no_progress_points_at_a_wrapper_only_if_it_hides_how_a_rank_ended(is_unknown, hint):
    ranks = recorded("p2p", recorder=False)
    ranks[2] = replace(ranks[2], phase="finished", has_an_unknown_end=is_unknown)
    finding = idleness.explain(ranks, WAITED)
    assert finding.rank == 2 and hint in finding.hint


def test_the_old_count_of_a_rank_that_left_without_a_word_proves_nothing():
    ranks = recorded("loader", recorder=False)
    ranks[2] = replace(ranks[2], phase="finished")
    assert stalls.explain(ranks, WAITED) is None
    assert stalls.explain(changed(ranks, [2], doing="exit"), WAITED).rank == 2


def test_an_old_count_does_not_hide_the_rank_that_is_behind():
    ranks = recorded("loader", recorder=False)
    groups = (replace(ranks[1].sample.groups[0], started=3),)
    ranks[1] = replace(
        changed(ranks, [1], replace(IDLE, unanswered=True), groups=groups)[1], condition=Condition.HOLDS_THE_GIL
    )
    assert stalls.explain(ranks, WAITED).message.endswith("for rank 2")


def test_after_a_time_out_every_rank_that_waits_for_its_gpu_has_waited():
    ranks = recorded("p2p", recorder=False)
    assert stalls.explain(ranks, None) is None
    finding = stalls.explain(changed(ranks, [0], replace(IDLE, waited_long=True)), None)
    assert finding.message == "2 of 3 ranks waited in a collective for rank 2"
