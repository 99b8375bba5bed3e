"""Which of several failures is the cause."""

from ptlaunch.diagnosis.failure.verdict import verdict
from ptlaunch.model.finding import Finding, Outcome
from ptlaunch.model.job import Failure


def exited(rank, *evidence, weight="maybe"):
    return Failure(Outcome(1, Finding("worker-exit", f"rank {rank} exited", "", evidence, rank=rank)), weight)


def test_of_ranks_that_all_exit_without_a_reason_none_is_blamed():
    outcome = verdict([exited(2), exited(0)], [])
    assert outcome.exit_code == 1 and outcome.cause.rank is None and "ranks 0, 2 exited" in outcome.cause.message


def test_one_that_exits_alone_or_with_a_reason_is_named():
    assert verdict([exited(0, weight="symptom"), exited(2)], []).cause.rank == 2
    assert verdict([exited(2, "it printed: no data"), exited(0)], []).cause.rank == 2
