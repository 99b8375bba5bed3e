"""When a rank may be killed."""

from dataclasses import replace

import pytest

from ptlaunch.diagnosis.failure.kills import Order, RankState, Reason, decide

AFTER_A_FAILURE = Order(given_at=0, grace=30, failed_at=0)
STUCK = RankState(signalled_at=0, unwritten=6, stood=6)


@pytest.mark.parametrize(
    ("rank", "order", "now", "reason"),
    [
        (RankState(signalled_at=0), AFTER_A_FAILURE, 29, None),
        (RankState(signalled_at=0), AFTER_A_FAILURE, 30, Reason.OUT_OF_TIME),
        (RankState(signalled_at=20), AFTER_A_FAILURE, 49, None),
        (STUCK, AFTER_A_FAILURE, 6, Reason.STUCK),
        (STUCK, AFTER_A_FAILURE, 4, None),
        (STUCK, Order(given_at=0, grace=30), 6, None),
        (replace(STUCK, unwritten=1), AFTER_A_FAILURE, 6, None),
        (replace(STUCK, stood=1), AFTER_A_FAILURE, 6, None),
        (RankState(lingers=True, unwritten=29), None, 5000, None),
        (RankState(lingers=True, unwritten=30), None, 30, Reason.SILENT),
        (RankState(lingers=True), AFTER_A_FAILURE, 600, None),
        (RankState(lingers=True), AFTER_A_FAILURE, 630, Reason.LINGERED),
        (RankState(lingers=True), Order(given_at=0, grace=30), 30, Reason.OUT_OF_TIME),
        (RankState(lingers=True), Order(given_at=0, grace=0), 0, Reason.NO_TIME),
    ],
)
def test_one_rank(rank, order, now, reason):
    assert decide([rank], order, 30, now) == [reason]


def test_a_rank_that_waits_for_one_that_saves_is_not_stuck():
    assert decide([STUCK, RankState(signalled_at=0)], AFTER_A_FAILURE, 30, 6) == [None, None]
