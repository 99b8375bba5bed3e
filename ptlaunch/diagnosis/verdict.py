"""Picks a failed attempt's one cause. Order is that of arrival at the lead, so no clocks are compared."""

from collections.abc import Sequence
from dataclasses import replace

from ptlaunch.diagnosis import idleness, mismatches, stalls
from ptlaunch.model import exits, phrases
from ptlaunch.model.finding import Outcome
from ptlaunch.model.ranks import Failure, RankView

_ORDER = ("cause", "maybe", "symptom")
stall = stalls.explain
no_progress = idleness.explain
mismatch = mismatches.find


def verdict(failures: Sequence[Failure], ranks: Sequence[RankView]) -> Outcome:
    """`ranks` is the state of the job when it showed only symptoms."""
    first = min(failures, key=lambda failure: _ORDER.index(failure.weight))
    cause = first.outcome.cause
    if cause is None:
        return first.outcome
    if first.weight == "symptom" and ranks and ranks[0].world_size > 1:
        # A rank that failed while it waited tells who it waited for by where it stood.
        waiting = [replace(v, phase=v.sample.phase) if v.phase == "failed" else v for v in ranks]
        if finding := mismatches.find(waiting):
            return Outcome(exits.CONFIG, finding.adding(f"then {cause.message}"))
        if finding := stalls.explain(waiting, None):
            return Outcome(first.outcome.exit_code, finding.adding(f"then {cause.message}"))
    others = [(f.weight, c) for f in failures if f is not first and (c := f.outcome.cause) and c.rank is not None]
    culprit = f"rank {cause.rank}" if cause.rank is not None else f"node {cause.node_rank}"
    if also := [c.rank for weight, c in others if weight != "symptom" and c.rank is not None]:
        cause = cause.adding(f"{phrases.numbered('rank', also)} failed too")
    if after := [c.rank for weight, c in others if weight == "symptom" and c.rank is not None]:
        cause = cause.adding(
            f"{phrases.numbered('rank', after)} failed afterwards because {'they' if after[1:] else 'it'} lost"
            f" {culprit}"
        )
    return Outcome(first.outcome.exit_code, cause)
