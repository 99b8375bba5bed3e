"""Tells from NCCL's time-outs which rank was absent or odd. The watchdog fires on those that wait, never on it."""

import signal
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from ptlaunch.diagnosis.signatures import SIZE_HINT
from ptlaunch.explain.logs.runs import Run
from ptlaunch.explain.logs.watchdog import DEFAULT_GROUP, UNNAMED, Position, Wait
from ptlaunch.model import phrases
from ptlaunch.model.finding import Finding

_NAMES = {
    "ALLREDUCE": "all_reduce",
    "ALLGATHER": "all_gather",
    "ALLTOALL": "all_to_all",
}
_TRANSFERS = ("SEND", "RECV", "RECVANYSOURCE", "COALESCED")
"""Each pair of ranks counts its own, so their numbers cannot be compared. A batch may hold transfers."""
_OF_ONE_SIZE = ("ALLREDUCE", "BROADCAST", "REDUCE", "_ALLGATHER_BASE", "_REDUCE_SCATTER_BASE")
_MOST_WORKERS = 64
_CLEAR_MAJORITY = 4
"""So many ranks against each odd one are enough, whatever the unheard ones did."""
_CLEAR_WITNESSES = 3
"""With fewer time-outs and no count of the ranks, a gap in their numbers says little."""
_LARGEST_JOB = 2**16
_ABSENT_HINT = (
    "read what it printed last: it was stuck or slow (a data loader, saving, evaluation), or had fewer batches;"
    " `ptlaunch stacks` shows its line while it happens"
)
_ORDER_HINT = "every rank must make the same collective calls in the same order; look for a branch on the rank or data"
_UNSURE_HINT = "give the whole logs of all nodes; with NCCL_DEBUG=INFO they also tell how many ranks there are"
_DUMPS_HINT = "give `ptlaunch explain` the flight recorder's dumps, which torch writes to ~/.cache/torch on each node"


@dataclass(frozen=True)
class _Stall:
    waits: dict[int, Wait]
    positions: dict[int, Position]
    heard: set[int]
    alarmed: set[int]
    """Ranks that show any sign of having timed out themselves."""
    world_size: int | None
    workers: int
    """How many torchrun's clean-up shows, or 0."""
    is_whole: bool
    """The logs reach the job's end, so a rank without a time-out is not just cut off."""
    shows_every_node: bool
    """One missing rank cannot be a node whose log was left out."""

    @property
    def first(self) -> Wait:
        return next(iter(self.waits.values()))

    @cached_property
    def is_of_the_world(self) -> bool:
        """Group 0 is the world. Lines that name no group leave it open, and the ranks' numbers decide."""
        return all(wait.group in (None, DEFAULT_GROUP) for wait in self.waits.values()) and self.has_global_ranks

    @cached_property
    def has_global_ranks(self) -> bool:
        return all(rank == wait.rank_in_group for rank, wait in self.waits.items())

    @cached_property
    def is_in_one_group(self) -> bool:
        groups = {wait.group for wait in self.waits.values()}
        if any(wait.operation in _TRANSFERS for wait in self.waits.values()):
            return False
        if self.has_global_ranks:
            return len(groups - {None}) <= 1
        places = {wait.rank_in_group for wait in self.waits.values()}
        return len(groups) == 1 and None not in groups and len(places) == len(self.waits)

    @cached_property
    def is_in_one_collective(self) -> bool:
        return self.is_in_one_group and len(self.split(lambda wait: (wait.number, wait.operation))) == 1

    @cached_property
    def present(self) -> set[int]:
        """Ranks that had queued the collective, whether or not their own time ran out."""
        if not self.is_of_the_world:
            return set(self.waits)
        return set(self.waits) | {rank for rank, at in self.positions.items() if at.queued >= self.first.number}

    @cached_property
    def silent(self) -> set[int]:
        size = self.size or max(self.heard | set(self.waits)) + 1
        return set(range(min(size, _LARGEST_JOB))) - self.present

    @cached_property
    def size(self) -> int | None:
        """Of the group that waits, if the logs tell."""
        if self.has_global_ranks and self.first.group_size and self.first.group_size > max(self.waits):
            return self.first.group_size
        if self.world_size and self.world_size > max(self.heard | set(self.waits)):
            return self.world_size
        return None

    def split(self, by: Callable[[Wait], Hashable]) -> list[list[int]]:
        """The ranks that agree, the largest party first."""
        parties = defaultdict(list)
        for rank, wait in self.waits.items():
            parties[by(wait)].append(rank)
        return sorted(parties.values(), key=len, reverse=True)

    def odd_party(self, parties: list[list[int]]) -> list[int] | None:
        """The smaller of two parties, unless the ranks that were not heard could turn the vote."""
        if len(parties) != 2:
            return None
        usual, odd = parties
        unheard = len(self.silent) if self.has_global_ranks else 0
        if len(usual) > len(odd) + unheard or len(usual) >= _CLEAR_MAJORITY * len(odd):
            return odd
        return None

    @property
    def lacks_just_one(self) -> bool:
        """The silent ranks may be more than a gap in the numbers shows, since the highest leave none."""
        if len(self.silent) != 1:
            return False
        if self.size or self.workers == len(self.present) + 1:
            return True
        return self.workers <= len(self.present) and len(self.present) >= _CLEAR_WITNESSES

    def timed_out(self, ranks: Iterable[int]) -> str:
        ranks = list(ranks)
        wait = self.waits[ranks[0]]
        after = f" after {phrases.seconds(wait.seconds)}" if wait.seconds else ""
        return f"{phrases.numbered('rank', ranks)} timed out in {_collective(wait)}{after}"

    @property
    def waited(self) -> str:
        """Counts the ranks, so that the only one that a message names is the one that it blames."""
        after = f" after {phrases.seconds(self.first.seconds)}" if self.first.seconds else ""
        return f"{phrases.counted(len(self.waits), 'other rank')} timed out{after}"


def explain(runs: Sequence[Run]) -> Finding | None:
    stall = _stall(runs)
    if not stall:
        return None
    for rule in (_unlike_operations, _unlike_sizes, _out_of_step, _behind, _silent, _all_present):
        if finding := rule(stall):
            return finding
    return _cannot_tell(stall)


def _stall(runs: Sequence[Run]) -> _Stall | None:
    waits = {rank: wait for run in runs for rank, wait in run.waits.items()}
    if not waits:
        return None
    watchdogs = [run.log.watchdog for run in runs]
    failures = [failure for run in runs for failure in run.failures]
    heard = {rank for watchdog in watchdogs for rank in watchdog.heard}
    heard |= {failure.rank for failure in failures if failure.rank is not None}
    alarmed = {rank for watchdog in watchdogs for rank in watchdog.alarmed}
    alarmed |= {failure.rank for failure in failures if failure.rank is not None and failure.status == -signal.SIGABRT}
    sizes = [watchdog.world_size for watchdog in watchdogs if watchdog.world_size]
    for run in runs:
        heard |= _ranks_of_the_node(run)
    has_ended = any(run.has_ended or run.log.watchdog.has_aborted for run in runs)
    several_to_a_log = any(len(run.waits) > 1 or run.log.endings.closed_others for run in runs)
    return _Stall(
        waits,
        positions={rank: position for run in runs for rank, position in run.positions.items()},
        heard=heard,
        alarmed=alarmed,
        world_size=max(sizes, default=None),
        workers=sum(_workers(run) for run in runs),
        is_whole=(has_ended or bool(sizes)) and not any(watchdog.is_partial for watchdog in watchdogs),
        shows_every_node=several_to_a_log or len(runs) > len(waits),
    )


def _workers(run: Run) -> int:
    closed = run.log.endings.closed_others
    failed = [failure for failure in run.failures if not failure.is_of_a_task]
    return closed + len(failed) if closed else 0


def _ranks_of_the_node(run: Run) -> set[int]:
    """torchrun ends the workers that have not failed, which tells how many it had, if the log is one node's."""
    failures = [failure for failure in run.failures if not failure.is_of_a_task]
    if len(failures) != 1 or run.stops or run.outlived:
        return set()
    rank, local_rank = failures[0].rank, failures[0].local_rank
    if rank is None or local_rank is None:
        return set()
    first = rank - local_rank
    return set(range(first, first + min(run.log.endings.closed_others, _MOST_WORKERS) + 1))


def _unlike_operations(stall: _Stall) -> Finding | None:
    parties = stall.split(lambda wait: wait.operation)
    if not stall.is_in_one_group or len(parties) == 1 or len(stall.split(lambda wait: wait.number)) > 1:
        return None
    evidence = _evidence(stall, parties)
    names = [_name(stall.waits[party[0]]) for party in parties]
    odd = stall.odd_party(parties)
    if not odd:
        message = f"the ranks timed out in unlike collectives: number {stall.first.number} was {' or '.join(names)}"
        return Finding("collective-stalled", message, _ORDER_HINT, evidence)
    message = (
        f"{phrases.numbered('rank', odd)} called {names[1]} as collective {stall.first.number},"
        f" where the others called {names[0]} and timed out"
    )
    return Finding("collective-stalled", message, _ORDER_HINT, evidence, rank=_only(odd))


def _unlike_sizes(stall: _Stall) -> Finding | None:
    parties = stall.split(lambda wait: wait.elements)
    if not stall.is_in_one_collective or len(parties) == 1 or stall.first.operation not in _OF_ONE_SIZE:
        return None
    sizes = [stall.waits[party[0]].elements for party in parties]
    if None in sizes:  # a line was cut
        return None
    evidence = tuple(
        f"{phrases.numbered('rank', party)} gave {size} elements"
        for party, size in zip(parties[: phrases.MOST_NAMED], sizes, strict=False)
    )
    odd = stall.odd_party(parties)
    if not odd:
        message = f"the ranks gave {_collective(stall.first)} tensors of unlike sizes, and timed out"
        return Finding("collective-mismatch", message, SIZE_HINT, evidence)
    message = (
        f"{phrases.numbered('rank', odd)} gave {_collective(stall.first)} a tensor of another size:"
        f" {sizes[1]} elements, where the others gave {sizes[0]} and timed out"
    )
    return Finding("collective-mismatch", message, SIZE_HINT, evidence, rank=_only(odd))


def _out_of_step(stall: _Stall) -> Finding | None:
    """A rank that is behind may only be the last to leave a collective, so it must be in another kind as well."""
    parties = stall.split(lambda wait: (wait.number, wait.operation))
    odd = stall.odd_party(parties)
    if not (stall.is_in_one_group and odd):
        return None
    usual, unusual = stall.waits[parties[0][0]], stall.waits[odd[0]]
    if unusual.number > usual.number:  # a broadcast's root, for one, need not wait for the others
        return None
    if usual.operation == unusual.operation and stall.silent:
        return None
    message = (
        f"{phrases.numbered('rank', odd)} fell out of step, into {_collective(unusual)},"
        f" while the others timed out in {_collective(usual)}"
    )
    return Finding("collective-stalled", message, _ORDER_HINT, _evidence(stall, parties), rank=_only(odd))


def _behind(stall: _Stall) -> Finding | None:
    """With the flight recorder's dumps on, a rank that hears of a time-out says how far it has come."""
    if not (stall.is_in_one_collective and stall.is_of_the_world):
        return None
    if all(wait.group is None for wait in stall.waits.values()):  # another group has numbers of its own
        return None
    behind = [rank for rank in stall.positions if rank not in stall.present]
    if not behind:
        return None
    if len(behind) > len(stall.present) and stall.silent - set(behind):  # it is open which side is the odd one
        return None
    queued = max(stall.positions[rank].queued for rank in behind)
    evidence = (stall.timed_out(stall.waits), f"{phrases.numbered('rank', behind)} had queued only {max(queued, 0)}")
    if len(stall.present) == 1 and len(behind) > 1:
        message = f"{stall.timed_out(stall.waits)}, and was the only one to call it"
        return Finding("collective-stalled", message, _ORDER_HINT, evidence[1:], rank=_only(list(stall.waits)))
    return _absent(stall, behind, evidence)


def _silent(stall: _Stall) -> Finding | None:
    """Only if there is just one. torchrun ends the rest at the first abort, and several may not have had their turn."""
    if not (stall.is_in_one_collective and stall.is_whole and stall.has_global_ranks and stall.lacks_just_one):
        return None
    (rank,) = stall.silent
    if rank in stall.alarmed:
        return None
    is_in_the_group = stall.is_of_the_world or rank < max(stall.waits) or stall.first.group_size
    if not (is_in_the_group and (rank in stall.heard or stall.shows_every_node)):
        return None
    return _absent(stall, [rank], (stall.timed_out(stall.waits), f"rank {rank} alone logged no time-out"))


def _absent(stall: _Stall, ranks: list[int], evidence: tuple[str, ...]) -> Finding:
    message = f"{phrases.numbered('rank', ranks)} never entered {_collective(stall.first)}, in which {stall.waited}"
    return Finding("collective-stalled", message, _ABSENT_HINT, evidence, rank=_only(ranks))


def _all_present(stall: _Stall) -> Finding | None:
    if not (stall.is_in_one_collective and stall.size and not stall.silent) or stall.first.operation == UNNAMED:
        return None
    message = f"all {stall.size} ranks entered {_collective(stall.first)}, and it timed out; no rank is absent"
    hint = "suspect the network or a GPU: look for NCCL WARN lines, and for an Xid in each node's dmesg"
    return Finding("collective-stalled", message, hint, (stall.timed_out(stall.waits),))


def _cannot_tell(stall: _Stall) -> Finding:
    parties = stall.split(lambda wait: (wait.group or DEFAULT_GROUP, wait.number, wait.operation))
    collective = _collective(stall.waits[parties[0][0]])
    message = f"NCCL's watchdog timed out in {collective}; these logs cannot tell which rank held it up"
    evidence = _evidence(stall, parties)
    if silent := stall.silent - stall.alarmed:
        evidence += (f"there is no time-out here of {phrases.numbered('rank', silent)}",)
    return Finding(
        "collective-stalled", message, _DUMPS_HINT if stall.first.operation == UNNAMED else _UNSURE_HINT, evidence
    )


def _only(ranks: list[int]) -> int | None:
    return ranks[0] if len(ranks) == 1 else None


def _evidence(stall: _Stall, parties: list[list[int]]) -> tuple[str, ...]:
    return tuple(stall.timed_out(party) for party in parties[: phrases.MOST_NAMED])


def _name(wait: Wait) -> str:
    operation = wait.operation.strip("_").removesuffix("_BASE")
    return _NAMES.get(operation, operation.lower())


def _collective(wait: Wait) -> str:
    group = "" if wait.group in (None, DEFAULT_GROUP) else f" of group {wait.group}"
    return f"an operation{group}" if wait.operation == UNNAMED else f"{_name(wait)} {wait.number}{group}"
