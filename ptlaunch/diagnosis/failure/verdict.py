"""Picks a failed attempt's one cause. Order is that of arrival at the lead, so no clocks are compared."""

from collections.abc import Sequence
from dataclasses import replace

from ptlaunch.diagnosis import signatures
from ptlaunch.diagnosis.stall import idleness, mismatches, stalls
from ptlaunch.model import exits, phrases
from ptlaunch.model.finding import Finding, Outcome
from ptlaunch.model.job import Failure
from ptlaunch.model.ranks import RankView

_ORDER = ("cause", "maybe", "symptom")
stall = stalls.explain
no_progress = idleness.explain
mismatch = mismatches.find


def verdict(failures: Sequence[Failure], ranks: Sequence[RankView]) -> Outcome:
    """`ranks` is the state of the job when it showed only symptoms."""
    first = min(failures, key=lambda failure: (not failure.outcome.is_a_node_fault, _ORDER.index(failure.weight)))
    if first.weight == "symptom":
        of_the_network = next(filter(_is_of_the_network, failures), None)
        behind = None if first is of_the_network else _behind_a_symptom(first, ranks)
        if behind and behind.cause and (behind.cause.rank is not None or not of_the_network):
            return behind
        first = of_the_network or first
    if not (cause := first.outcome.cause):
        return first.outcome
    if _gave_no_reason(first) and (silent := list(filter(_gave_no_reason, failures)))[1:]:
        return replace(first.outcome, cause=_cannot_tell(silent))
    return replace(first.outcome, cause=_with_the_others(cause, [f for f in failures if f is not first]))


def _gave_no_reason(failure: Failure) -> bool:
    cause = failure.outcome.cause
    is_an_exit = cause is not None and cause.code == "worker-exit" and cause.rank is not None
    return is_an_exit and failure.weight == "maybe" and not (cause and cause.evidence)


def _cannot_tell(failures: Sequence[Failure]) -> Finding:
    """A script that catches every exception exits in the same way for its own fault and for a lost peer."""
    causes = [failure.outcome.cause for failure in failures if failure.outcome.cause]
    ranks = phrases.numbered("rank", [cause.rank or 0 for cause in causes])
    return Finding(
        "worker-exit",
        f"{ranks} exited with an error and gave no reason, so ptlaunch cannot tell which failed first",
        "read what they printed; if the script catches exceptions, have it print the traceback to standard error",
        (f"the first to be heard of: {causes[0].message}",),
    )


def _is_of_the_network(failure: Failure) -> bool:
    return failure.outcome.cause is not None and failure.outcome.cause.code in ("fabric-fault", "peer-unreachable")


def _behind_a_symptom(symptom: Failure, ranks: Sequence[RankView]) -> Outcome | None:
    """A rank that failed while it waited tells who it waited for by where it stood."""
    cause = symptom.outcome.cause
    if not (cause and ranks and ranks[0].world_size > 1):
        return None
    waiting = [replace(v, phase=v.sample.phase) if v.phase == "failed" else v for v in ranks]
    then = [f"then {cause.message}", *filter(None, [symptom.nccl_reason])]
    if finding := mismatches.find(waiting):
        return Outcome(exits.CONFIG, finding.adding(*then))
    if finding := stalls.explain(waiting, None):
        if finding.rank is None and cause.hint == signatures.NCCL_SET_UP_HINT:  # nobody was absent, so it is its own
            return symptom.outcome
        return Outcome(symptom.outcome.exit_code, finding.adding(*then))
    return None


def _with_the_others(cause: Finding, others: Sequence[Failure]) -> Finding:
    also, afterwards = [], []
    for failure in others:
        if failure.outcome.cause and (rank := failure.outcome.cause.rank) is not None:
            if failure.weight == "symptom":
                afterwards.append(rank)
            else:
                also.append(rank)
    if also:
        cause = cause.adding(f"{phrases.numbered('rank', also)} failed too")
    if afterwards:
        culprit = f"rank {cause.rank}" if cause.rank is not None else f"node {cause.node_rank}"
        if cause.rank is None and cause.node_rank is None:
            culprit = "a peer"
        they = "it" if len(afterwards) == 1 else "they"
        cause = cause.adding(f"{phrases.numbered('rank', afterwards)} failed afterwards because {they} lost {culprit}")
    return cause
