"""`non-finite` and `replicas-diverged`, from what --check-numerics has seen on each node."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from ptlaunch.model import phrases
from ptlaunch.model.finding import Finding
from ptlaunch.model.numerics import DIGITS_OF_A_SUM, Mark, NonFinite, Numerics, RankNumerics, Replica
from ptlaunch.model.training import Count

_FOR_THE_OTHERS = 3.0
_FOR_ALL_SUMS = 7.0
"""Seconds to wait for the other nodes. They tell of a NaN at once, and send sums with their heartbeats."""
_MOST_STEPS = 256
_NON_FINITE_HINT = (
    "unless the script undoes that step, checkpoints from then on are spoilt, so keep an earlier one; look at that"
    " step's batch, the learning rate and the precision"
)
_DIVERGED_HINT = (
    "call `model(x)`, since `model.module(x)` skips DDP's all-reduce; else look for code that changes weights or"
    " gradients on one rank, or for learning rates that differ"
)


def of_a_node(counts: Iterable[tuple[int, Count]], with_names: bool) -> Numerics:
    """Ranks with the same sums share a mark, so that a healthy node sends each only once."""
    ranks, replicas = [], {}
    owners: dict[str, dict[Mark, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, count in counts:
        ranks.append(RankNumerics(rank, count.steps, count.notes.non_finite))
        for replica in count.notes.replicas:
            replicas[replica.key] = replica
            for mark in replica.marks:
                owners[replica.key][mark].append(rank)
    shared = (
        replace(
            replica,
            names=replica.names if with_names else (),
            marks=tuple(replace(mark, ranks=tuple(numbers)) for mark, numbers in owners[key].items()),
        )
        for key, replica in replicas.items()
    )
    return Numerics(tuple(ranks), tuple(shared))


@dataclass(frozen=True)
class Place:
    node_rank: int | None
    host: str


@dataclass
class _Sums:
    """Of one model at one step."""

    size: int
    by_rank: dict[int, str] = field(default_factory=dict)
    differ_since: float | None = None


def _arrival(first: NonFinite, steps_before: int) -> str:
    step, earliest_step = steps_before + first.step, steps_before + first.clean_at + 1
    if first.what == "weights" and not first.clean_at:
        return f"a NaN or an infinity is in the weights after step {step}, and may have been from the start"
    when = f"in step {step}" if first.is_of_one_step else f"between steps {earliest_step} and {step}"
    return f"a NaN or an infinity came into the {first.what} {when}"


def _was_sound(rank: RankNumerics, first: NonFinite) -> bool:
    """At the first find. Where only some steps are checked, a rank that has found nothing may not have looked."""
    if rank.non_finite:
        return rank.non_finite.clean_at >= first.step
    return first.is_of_one_step and rank.steps >= first.step


class NumericsRules:
    """Each finding is told once in an attempt."""

    def __init__(self) -> None:
        self._ranks: dict[int, RankNumerics] = {}
        self._places: dict[int, Place] = {}
        self._non_finite_since: float | None = None
        self._sums: dict[tuple[str, int], _Sums] = {}
        self._differing: dict[tuple[str, int], _Sums] = {}
        self._names: dict[str, Sequence[str]] = {}
        self._equal_at: dict[str, int] = defaultdict(int)
        self._told: set[str] = set()

    def take(self, place: Place, numerics: Numerics, now: float) -> None:
        for rank in numerics.ranks:
            self._ranks[rank.rank] = rank
            self._places[rank.rank] = place
            if rank.non_finite and self._non_finite_since is None:
                self._non_finite_since = now
        for replica in numerics.replicas if not self._told else ():
            self._take_sums(replica, now)

    def _take_sums(self, replica: Replica, now: float) -> None:
        if replica.names:
            self._names[replica.key] = replica.names
        for mark in replica.marks:
            sums = self._sums.setdefault((replica.key, mark.step), _Sums(replica.size))
            if sums.differ_since is None and next(iter(sums.by_rank.values()), mark.sums) != mark.sums:
                sums.differ_since = now
                self._differing[replica.key, mark.step] = sums
            sums.by_rank.update(dict.fromkeys(mark.ranks, mark.sums))
            if sums.differ_since is None and len(sums.by_rank) == sums.size:
                self._equal_at[replica.key] = max(self._equal_at[replica.key], mark.step)
        while len(self._sums) > _MOST_STEPS:
            del self._sums[next(iter(self._sums))]

    def due(self, now: float, steps_before: int, is_over: bool) -> list[Finding]:
        found = None
        if self._non_finite_since is not None:  # weights that are spoilt may well differ too
            if "non-finite" not in self._told and (is_over or now >= self._non_finite_since + _FOR_THE_OTHERS):
                found = self._non_finite(steps_before)
        elif not self._told:
            found = self._diverged(now, steps_before, is_over)
        if not found:
            return []
        self._told.add(found.code)
        return [found]

    def _non_finite(self, steps_before: int) -> Finding:
        spoilt = {number: rank.non_finite for number, rank in sorted(self._ranks.items()) if rank.non_finite}
        first = min(spoilt.values(), key=lambda one: (one.step, -one.clean_at))
        earliest = [number for number, one in spoilt.items() if one.step == first.step]
        seen_in = (
            (f"it was seen in {first.parameter}, and other parameters may have it too",) if first.parameter else ()
        )
        finding = Finding("non-finite", _arrival(first, steps_before), _NON_FINITE_HINT, seen_in, "warning")
        origins = self._origins(first, earliest)
        finding = self._placing(finding, origins, earliest)
        if origins or first.all_clean_at >= first.clean_at:
            return finding
        last_checked = f"after step {steps_before + first.all_clean_at}"
        return finding.adding(
            f"it may have begun earlier in another parameter, since all were last checked {last_checked}"
        )

    def _placing(self, finding: Finding, origins: Sequence[int], earliest: Sequence[int]) -> Finding:
        """Says where a NaN began."""
        began_on = earliest if len(self._ranks) == 1 else origins
        if len(began_on) == 1:
            message = f"{finding.message}, on {self._label(began_on[0])}"
            return self._blaming(replace(finding, message=message), began_on[0])
        if began_on:
            return finding.adding(f"it began on {phrases.numbered('rank', began_on)}")
        seen_on = phrases.numbered("rank", earliest)
        return finding.adding(f"it was first seen on {seen_on}; ptlaunch cannot tell where it began")

    def _origins(self, first: NonFinite, earliest: Sequence[int]) -> list[int]:
        """The ranks that had it before DDP's all-reduce, if there are others, and it is known that they had not.

        That a rank is alone with it proves nothing: its shard may hold what another rank has computed. Nor does it
        that all have it: a weight may have been spoilt a step earlier, by one of them.
        """
        origins = []
        for number, rank in self._ranks.items():
            found = rank.non_finite
            if found and number in earliest and found.in_own_gradient is not None:
                origins += [number] if found.in_own_gradient else []
            elif number in earliest or not _was_sound(rank, first):
                return []
        return origins if len(origins) < len(self._ranks) else []

    def _diverged(self, now: float, steps_before: int, is_over: bool) -> Finding | None:
        for (key, step), sums in sorted(self._differing.items(), key=lambda item: item[0][1]):
            if is_over or len(sums.by_rank) >= sums.size or now >= (sums.differ_since or now) + _FOR_ALL_SUMS:
                return self._describe(key, step, sums, steps_before)
        return None

    def _describe(self, key: str, step: int, sums: _Sums, steps_before: int) -> Finding:
        alike: dict[str, list[int]] = defaultdict(list)
        for rank, text in sorted(sums.by_rank.items()):
            alike[text].append(rank)
        usual = max(alike.values(), key=len)
        message = f"the weights that DDP should keep equal differ after step {steps_before + step}"
        evidence = [f"the first that differs is {self._first_to_differ(key, list(alike))}"]
        if 0 < self._equal_at[key] < step:
            evidence.append(f"they were equal after step {steps_before + self._equal_at[key]}")
        finding = Finding("replicas-diverged", message, _DIVERGED_HINT, tuple(evidence), "warning")
        if 2 * len(usual) <= sums.size:
            return finding.adding(f"no majority agrees among {phrases.numbered('rank', sums.by_rank)}")
        odd = [rank for rank in sums.by_rank if rank not in usual]
        if len(odd) > 1:
            return finding.adding(f"{phrases.numbered('rank', odd)} differ from the other {len(usual)}")
        return self._blaming(replace(finding, message=f"{message}: {self._label(odd[0])} is the odd one"), odd[0])

    def _first_to_differ(self, key: str, texts: Sequence[str]) -> str:
        digit = next((at for at, digits in enumerate(zip(*texts, strict=False)) if len(set(digits)) > 1), 0)
        names, index = self._names.get(key, ()), digit // DIGITS_OF_A_SUM
        return names[index] if index < len(names) else "in a model that node 0 does not have"

    def _label(self, rank: int) -> str:
        place = self._places.get(rank)
        return f"rank {rank} (node {place.node_rank}, {place.host})" if place else f"rank {rank}"

    def _blaming(self, finding: Finding, rank: int) -> Finding:
        place = self._places.get(rank, Place(None, ""))
        return replace(finding, severity="warning", rank=rank, node_rank=place.node_rank, host=place.host or None)
