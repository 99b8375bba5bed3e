"""Who waits for whom.

NCCL's operations return once they are queued, so where a rank blocks says little. What it waits for is its oldest
unfinished operation, and whom it waits for follows from that operation's group.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from ptlaunch.diagnosis.stall import phases, places
from ptlaunch.model.ranks import Group, Operation, RankView

_STILL = 0.5
_TRANSFERS = ("send", "recv")
GroupKey = tuple[str, int | None]
Participant = tuple[RankView, Group]


@dataclass(frozen=True)
class Wait:
    """Ranks that wait for one thing."""

    waiters: tuple[RankView, ...]
    awaited: frozenset[int]
    """The ranks that have not come to it. It is empty if all have, and if they cannot be told."""
    call: str | None = None
    group: Group | None = None
    """As the first waiter has it. None if the group is not known."""
    operations: tuple[Operation, ...] = ()
    """One for each waiter, if the recorder has them."""
    partners: frozenset[int] = frozenset()
    """The ranks at the other end of a recorded transfer."""
    is_guess: bool = False
    """Only the waiters' stacks show the wait."""


def find(ranks: Sequence[RankView], after_the_fact: bool) -> list[Wait]:
    """A rank's wait comes from the first of the rules that finds one."""
    job = _Job(ranks)
    rules: list[Callable[[_Job, Sequence[RankView]], list[Wait]]] = [_by_recorder, _by_counts, _by_peer]
    remaining = [view for view in ranks if _may_be_waiting(view) and view.rank not in job.behind]
    found: list[Wait] = []
    for rule in rules:
        found += rule(job, remaining)
        explained = waiting_ranks(found)
        remaining = [view for view in remaining if view.rank not in explained]
    return found + _by_stack(job, remaining, waiting_ranks(found), after_the_fact)


def behind(ranks: Sequence[RankView]) -> dict[int, Operation]:
    """The ranks whose GPU is behind its peers', each with the collective that shows it."""
    return _Job(ranks).behind


def waiting_ranks(waits: Iterable[Wait]) -> set[int]:
    return {view.rank for wait in waits for view in wait.waiters}


def is_a_stall(wait: Wait, views: Mapping[int, RankView], waited: float) -> bool:
    """Whether the wait holds its ranks up. An operation may be left unfinished on purpose, to overlap it with work."""

    def is_idle(view: RankView) -> bool:
        return view.phase in ("finished", "failed") or view.stillness.idle >= waited / 2

    waiters, awaited = wait.waiters, [views[rank] for rank in wait.awaited if rank in views]
    if not any(view.sample.uses_nccl for view in waiters):
        return True
    if wait.is_guess and all(view.phase != "collective" for view in waiters):
        # Nothing but a graph speaks for it, so the others must be plainly stuck.
        return bool(awaited) and all(is_idle(view) and _stands_in_mid_run(view) for view in awaited)
    if wait.call in _TRANSFERS and all(view.sample.hides_operations for view in waiters):
        # Nothing counts transfers, so a healthy pipeline looks the same.
        return all(map(is_idle, (*waiters, *awaited)))
    if any(_is_plainly_blocked(view) or is_idle(view) for view in waiters):
        return True
    # A thread that waits for its GPU spins, which looks like work. But it stays where it is.
    has_grounds = bool(wait.awaited or wait.operations)
    return has_grounds and any(map(has_stayed, waiters)) and all(map(is_idle, awaited))


def _is_plainly_blocked(view: RankView) -> bool:
    return view.sample.doing in ("call", "destroy") or (view.sample.doing == "gpu-wait" and has_stayed(view))


def _stands_in_mid_run(view: RankView) -> bool:
    return view.phase == "running" and view.sample.doing not in ("destroy", "exit")


def may_wait_for_gpu(view: RankView) -> bool:
    if view.condition or view.phase != "running":
        return False
    is_in_one_call = view.sample.doing == "busy-in-c" and not view.sample.in_loader and has_stayed(view)
    return view.sample.doing == "gpu-wait" or (is_in_one_call and view.sample.uses_nccl)


def may_wait_unseen(view: RankView) -> bool:
    """Its GPU may be in an operation that nothing has recorded."""
    return view.sample.hides_operations and may_wait_for_gpu(view)


def has_stayed(view: RankView) -> bool:
    return view.stillness.same_place >= max(view.stillness.unmoved / 2, _STILL)


def _may_be_waiting(view: RankView) -> bool:
    if view.condition or view.phase in ("finished", "failed"):
        return False
    return not view.sample.uses_nccl or view.stillness.unmoved >= _STILL


class _Job:
    def __init__(self, ranks: Sequence[RankView]) -> None:
        self.ranks = ranks
        self.unseen = frozenset(places.unseen(ranks))
        self.participants: dict[GroupKey, list[Participant]] = defaultdict(list)
        for view in ranks:
            for group in view.sample.groups:
                self.participants[_key(group)].append((view, group))
        self._without_groups = self.unseen | {view.rank for view in ranks if not view.sample.groups}
        self.member_at = {
            (key, g.position): view for key, participants in self.participants.items() for view, g in participants
        }
        self.behind = _behind(self)

    def not_yet_in(self, group: Group) -> set[int]:
        """Members that do not have the group: they have left it or not yet made it, or they cannot be seen."""
        inside = {view.rank for view, _ in self.participants[_key(group)]}
        if group.members is not None:
            return set(group.members) - inside
        return set() if group.size == len(inside) else set(self._without_groups - inside)


def _key(group: Group) -> GroupKey:
    return group.name, group.first or 0


def _is_frozen(view: RankView) -> bool:
    """It has failed, is stopped or sleeps in the kernel, and so cannot do its part even in what it has queued."""
    return view.phase == "failed" or (view.condition is not None and not view.stillness.unanswered)


# A rank has queued a collective, and its GPU has not done its part.


def _behind(job: _Job) -> dict[int, Operation]:
    found: dict[int, Operation] = {}
    for participants in job.participants.values():
        stuck = [(v, x) for v, g in participants for x in _collectives_in(v, g) if not v.stillness.unanswered]
        finished = max(_surely_finished(view, group) for view, group in participants)
        # An all-to-all with empty parts can end on some members while another is absent.
        by_all = min((g.started for v, g in participants if g.started >= 0 and not v.stillness.unanswered), default=0)
        overtaken = [(view, x) for view, x in stuck if x.needs_every_member and x.number <= min(finished, by_all)]
        for view, operation in (*overtaken, *_not_begun(stuck)):
            found.setdefault(view.rank, operation)
    # A rank is only behind if the job waits for it. Its peers may merely have run on to the end.
    return found if any(oldest(view) for view in job.ranks if view.rank not in found) else {}


def _collectives_in(view: RankView, group: Group) -> list[Operation]:
    """The rank's unfinished collectives of NCCL's in this group, the oldest first."""
    return [x for x in view.sample.unfinished if x.nccl and x.group == group.name and not x.is_transfer]


def _surely_finished(view: RankView, group: Group) -> int:
    """The number of the rank's last finished collective. Only an unfinished one proves that its recorder was read."""
    if view.phase == "failed" or (group.timeout and view.stillness.unmoved < _STILL):  # an abort ends them too
        return 0
    if any(operation.may_lack_older for operation in view.sample.unfinished):
        return 0
    if own := _collectives_in(view, group):
        return own[0].number - 1
    was_read = any(operation.nccl for operation in view.sample.unfinished) and not view.stillness.unanswered
    return group.started if was_read and group.recorded and not view.sample.replays_graphs else 0


def _not_begun(stuck: Sequence[tuple[RankView, Operation]]) -> list[tuple[RankView, Operation]]:
    """The ranks that have a collective next and have not begun it, though a peer's GPU has."""
    begun = {operation.number for _, operation in stuck if operation.has_started}
    waiting = [(view, operation) for view, operation in stuck if operation == view.sample.unfinished[0]]
    return [(view, operation) for view, operation in waiting if operation.number in begun and not operation.has_started]


# The flight recorder has the operation.


def oldest(view: RankView) -> Operation | None:
    """A rank that runs on past an operation of gloo's is not held up by it."""
    if view.phase != "collective":
        return None
    return next(iter(view.sample.unfinished), None)


def _by_recorder(job: _Job, candidates: Sequence[RankView]) -> list[Wait]:
    found = []
    collectives: dict[tuple[GroupKey, bool, int], list[tuple[RankView, Group, Operation]]] = defaultdict(list)
    for view in candidates:
        operation = oldest(view)
        group = next((g for g in view.sample.groups if operation and g.name == operation.group), None)
        if not (operation and group):
            continue
        if operation.is_transfer:
            found.append(_in_transfer(job, view, group))
        else:
            number = operation.number if operation.nccl else 0  # gloo's numbers count transfers too
            collectives[_key(group), operation.nccl, number].append((view, group, operation))
    for members in collectives.values():
        waiters, groups, operations = zip(*members, strict=True)
        awaited = _absent_from_collective(job, groups[0], operations[0]) - {view.rank for view in waiters}
        call = phases.DDP_SET_UP if _common_call(waiters) == phases.DDP_SET_UP else operations[0].name
        found.append(Wait(waiters, awaited, call, groups[0], operations))
    return found


def _absent_from_collective(job: _Job, group: Group, operation: Operation) -> frozenset[int]:
    absent = job.not_yet_in(group)
    for view, own in job.participants[_key(group)]:
        if _is_frozen(view) or view.rank in job.behind or not _has_come(view, own, operation):
            absent.add(view.rank)
    return frozenset(absent)


def _has_come(view: RankView, group: Group, operation: Operation) -> bool:
    """Whether a member has finished the collective, or has it next."""
    unfinished = [other for other in view.sample.unfinished if other.nccl == operation.nccl]
    in_group = [other for other in unfinished if other.group == group.name and not other.is_transfer]
    if not operation.nccl:
        return bool(in_group)
    if group.started < operation.number:
        return False
    if not in_group or in_group[0].number > operation.number:
        return True
    return in_group[0].number == operation.number and in_group[0] == unfinished[0]


def _in_transfer(job: _Job, view: RankView, group: Group) -> Wait:
    """Of transfers that may be one batch, the rank waits for the first whose other end is not queued."""
    found = [_in_one_transfer(job, view, group, operation) for operation in _next_transfers(view)]
    return next((wait for wait in found if wait.awaited), found[0])


def _next_transfers(view: RankView) -> list[Operation]:
    """The rank's next operation, and the transfers that may be in one batch with it."""
    if not (first := oldest(view)):
        return []
    batch = itertools.takewhile(
        lambda other: other.may_be_in_a_batch and other.group == first.group, view.sample.unfinished
    )
    return list(batch) or [first]


def _in_one_transfer(job: _Job, view: RankView, group: Group, operation: Operation) -> Wait:
    partners, absent = set(), set()
    for position in {*operation.sends_to, *operation.receives_from}:
        peer = job.member_at.get((_key(group), position))
        rank = peer.rank if peer else _rank_at(group, position)
        partners.add(rank)
        can_come = peer and not _is_frozen(peer) and rank not in job.behind
        if not (peer and can_come and any(_matches(operation, group, position, x) for x in _next_transfers(peer))):
            absent.add(rank)
    return Wait((view,), frozenset(absent), operation.name, group, (operation,), frozenset(partners))


def _rank_at(group: Group, position: int) -> int:
    return group.members[position] if group.members and position < len(group.members) else position


def _matches(operation: Operation, group: Group, position: int, peers: Operation) -> bool:
    """Whether the operation that a peer has next is the other end of this one."""
    if peers.group != group.name:
        return False
    sends_match = position not in operation.sends_to or group.position in peers.receives_from
    receives_match = position not in operation.receives_from or group.position in peers.sends_to
    return sends_match and receives_match


# The recorder is off, or a first collective blocks before it is recorded.


def _by_counts(job: _Job, candidates: Sequence[RankView]) -> list[Wait]:
    """A rank that has started more collectives than another member cannot finish them."""
    numbers = {view.rank for view in candidates}
    found = []
    for all_participants in job.participants.values():
        # The count of a rank that left through os._exit is up to a second old.
        participants = [(v, g) for v, g in all_participants if v.phase != "finished" or v.sample.doing == "exit"]
        lowest = _lowest_count(participants)
        ahead = [
            (v, g) for v, g in participants if v.rank in numbers and g.started > lowest and _count_shows_a_wait(v, g)
        ]
        if not ahead:
            continue
        waiters = tuple(view for view, _ in ahead)
        behind = [view for view, group in participants if group.started <= lowest]
        awaited = frozenset(view.rank for view in behind if _is_absent_by_count(view, waiters))
        found.append(Wait(waiters, awaited, _common_call(waiters), ahead[0][1]))
    return found


def _lowest_count(participants: Sequence[Participant]) -> int:
    """The count of a rank that does not answer is old, so it is used only if the others all agree."""
    fresh = {group.started for view, group in participants if not view.stillness.unanswered}
    return min(fresh if len(fresh) > 1 else (group.started for _, group in participants), default=0)


def _count_shows_a_wait(view: RankView, group: Group) -> bool:
    """If the recorder has seen a rank's last collective and has nothing unfinished, it has ended, as a root's can."""
    if group.nccl:
        return not group.recorded or (view.phase == "collective" and group.started > group.last_recorded)
    return not group.recorded and view.sample.doing == "backward"  # DDP waits for gloo there


def _is_absent_by_count(view: RankView, waiters: Sequence[RankView]) -> bool:
    """A rank may be behind only because it blocked on a stuck collective sooner than the others, who ran on."""
    sample = view.sample
    if view.condition or not sample.hides_operations:
        return True
    if sample.doing == "gpu-wait":  # if they wait at the very same line, it has made fewer calls on its way there
        return all(waiter.sample.where == sample.where for waiter in waiters)
    if may_wait_unseen(view) or sample.doing == "backward":  # a full launch queue would have stopped them too
        return any(waiter.sample.doing in ("gpu-wait", "call") for waiter in waiters)
    return True


def _common_call(views: Sequence[RankView]) -> str | None:
    calls = {view.sample.operation for view in views}
    return calls.pop() if len(calls) == 1 else None


# Only the stack shows the wait.


def _by_peer(job: _Job, candidates: Sequence[RankView]) -> list[Wait]:
    """For a blocking send or recv."""
    callers = {view.rank: view.sample for view in job.ranks if view.phase == "collective" and not view.condition}
    found = []
    for view in candidates:
        call, peer = view.sample.operation, view.sample.peer
        if view.rank not in callers or peer is None:
            continue
        other = callers.get(peer)
        is_met = other and {call, other.operation} == set(_TRANSFERS) and other.peer in (view.rank, None)
        found.append(Wait((view,), frozenset() if is_met else frozenset({peer}), call))
    return found


def _by_stack(job: _Job, candidates: Sequence[RankView], explained: set[int], after_the_fact: bool) -> list[Wait]:
    """Neither the group nor the peer is known, so they wait for whoever does not wait."""
    has_timed_out = any(view.stillness.waited_long for view in job.ranks)
    by_call: dict[str | None, list[RankView]] = defaultdict(list)
    for view in candidates:
        if view.phase == "collective":
            by_call[view.sample.operation].append(view)
        elif may_wait_unseen(view) and (has_timed_out if after_the_fact else _stands_in_a_replay(view)):
            by_call["a replayed CUDA graph" if view.sample.replays_graphs else None].append(view)
    waiting = explained | {view.rank for views in by_call.values() for view in views}
    others = [view for view in job.ranks if view.rank not in waiting and not may_wait_unseen(view)]
    awaited = job.unseen | {view.rank for view in others}
    return [Wait(tuple(views), awaited, call, is_guess=True) for call, views in by_call.items()]


def _stands_in_a_replay(view: RankView) -> bool:
    """A wait for the GPU alone proves nothing: it may run a long kernel, or the rank may be there in every step."""
    return view.sample.replays_graphs and view.sample.doing == "gpu-wait" and has_stayed(view)
