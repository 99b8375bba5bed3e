"""Why ranks that wait for each other do not go on. Each rule gives a finding, or leaves the case to the next."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from ptlaunch.diagnosis.failure import deaths
from ptlaunch.diagnosis.stall import places, waits
from ptlaunch.diagnosis.stall.waits import Wait
from ptlaunch.model import phrases
from ptlaunch.model.finding import Finding
from ptlaunch.model.ranks import Operation, RankView

_CODE = "collective-stalled"
_MOST_LINKS = 6
_SAME_SIZE_EVERYWHERE = (
    "all_reduce",
    "broadcast",
    "reduce",
    "all_gather",
    "reduce_scatter",
    "all_gather_into_tensor",
    "reduce_scatter_tensor",
)
SAME_CALLS_HINT = (
    "every rank must make the same collective calls; look for unequal batch counts and rank-dependent branches"
)
_NETWORK_HINT = (
    "all are in the same collective, which points to the network or NCCL: rerun with NCCL_DEBUG=INFO, "
    "try NCCL_P2P_DISABLE=1 or NCCL_IB_DISABLE=1, and run `ptlaunch doctor --job`"
)
_NETWORK_OR_GPU_HINT = (
    "suspect the network or a GPU: look for Xids in each node's dmesg and for a kernel that never ends, "
    "rerun with NCCL_DEBUG=INFO, and run `ptlaunch doctor --job`; if kernels this long are meant, raise the limits"
)
_BEHIND_HINT = "suspect that GPU: look for an Xid in its node's dmesg, and for a CUDA error or a kernel that never ends"


@dataclass(frozen=True)
class Stall:
    ranks: Sequence[RankView]
    waits: Sequence[Wait]
    waited: float | None
    """None after the fact, when torch's own time-out has ended the wait."""

    @cached_property
    def views(self) -> dict[int, RankView]:
        return {view.rank: view for view in self.ranks}

    @cached_property
    def wait_of(self) -> dict[int, Wait]:
        return {view.rank: wait for wait in self.waits for view in wait.waiters}

    @cached_property
    def ends(self) -> list[int]:
        """The ranks that are waited for, and wait for nobody."""
        return sorted(set().union(*{wait.awaited for wait in self.waits}) - self.wait_of.keys())

    @cached_property
    def behind(self) -> dict[int, Operation]:
        return waits.behind(self.ranks)

    def headline(self, counted: Sequence[Wait]) -> str:
        calls = {wait.call for wait in counted}
        otherwise = "a transfer" if calls == {"send", "recv"} else "a collective"
        call = calls.pop() if len(calls) == 1 else None
        return places.headline(self.ranks, len(waits.waiting_ranks(counted)), self.waited, call or otherwise)


def explain(ranks: Sequence[RankView], waited: float | None) -> Finding | None:
    found = waits.find(ranks, after_the_fact=waited is None)
    stall = Stall(ranks, found, waited)
    if not any(waited is None or waits.is_a_stall(wait, stall.views, waited) for wait in found):
        return None
    return next(filter(None, (rule(stall) for rule in _RULES)), None)


def unlike_operations(stall: Stall) -> Finding | None:
    """Members of a group have queued different things as the same collective."""
    for wait in stall.waits:
        camps: dict[str, list[RankView]] = defaultdict(list)
        for view, operation in zip(wait.waiters, _at_the_first_number(wait.operations), strict=False):
            camps[_what_must_match(operation)].append(view)
        if len(camps) > 1:
            first = min(wait.operations, key=lambda operation: operation.number)
            queued = [
                f"{places.subject(views)} queued {what} as operation {first.number} of process group {first.group}"
                for what, views in sorted(camps.items(), key=lambda camp: len(camp[1]))
            ]
            return _disagreement(stall, list(camps.values()), queued[:_MOST_LINKS])
    return None


def unlike_transfers(stall: Stall) -> Finding | None:
    """A send and its recv are both next, and differ in size."""
    for sender, wait in stall.wait_of.items():
        if wait.call != "send" or wait.awaited or not wait.operations:
            continue
        for partner in (stall.wait_of[rank] for rank in wait.partners if rank in stall.wait_of):
            sent, received = wait.operations[0], partner.operations[0]
            is_its_other_end = received.name == "recv" and partner.partners == {sender}
            if (
                is_its_other_end
                and not (_may_be_several(wait) or _may_be_several(partner))
                and _size(sent) != _size(received)
            ):
                evidence = [
                    f"{stall.views[sender].label} queued send of {_size(sent)}",
                    f"{partner.waiters[0].label} queued recv of {_size(received)}",
                    *places.lines([*wait.waiters, *partner.waiters]),
                ]
                message = f"{stall.headline([wait, partner])} whose two ends differ in size"
                return Finding(_CODE, message, "give send and recv tensors of one size and type", tuple(evidence))
    return None


def one_call_too_many(stall: Stall) -> Finding | None:
    """The waiting ranks have come to their end too, so the others did not leave early."""
    waiters = [view for wait in stall.waits for view in wait.waiters]
    have_finished = all(rank in stall.views and stall.views[rank].has_run_to_its_end for rank in stall.ends)
    if not (stall.ends and have_finished and all(view.sample.doing == "destroy" for view in waiters)):
        return None
    extra = phrases.numbered("rank", (view.rank for view in waiters))
    message = f"{stall.headline(stall.waits)}: {extra} made a call that {phrases.numbered('rank', stall.ends)} did not"
    evidence = places.lines(waiters) + places.lines([stall.views[rank] for rank in stall.ends])
    return waiters[0].blame(Finding(_CODE, message, SAME_CALLS_HINT, tuple(evidence)))


def absent_ranks(stall: Stall) -> Finding | None:
    """The chains of waits end at ranks that wait for nobody."""
    if not stall.ends:
        return None
    seen = [stall.views[rank] for rank in stall.ends if rank in stall.views]
    unseen = [rank for rank in stall.ends if rank not in stall.views]
    # One that does not answer may have come since it last did.
    culprits = [view for view in seen if not view.stillness.unanswered] or seen
    if not culprits and stall.ranks[0].is_from_a_dump:
        message = f"{stall.headline(stall.waits)}; the dumps that could show for whom are missing"
        hint = "give the dumps of all ranks; if a rank wrote none, read its log, since it may have died or been stuck"
        return Finding(_CODE, message, hint, tuple(places.lines(_waiters(stall.waits))))
    if not culprits:
        hint = "read the logs of the nodes that cannot be seen from here"
        message = f"{stall.headline(stall.waits)} for {phrases.numbered('rank', unseen)}"
        return Finding(_CODE, message, hint, (*places.lines(_waiters(stall.waits)), *places.lines_of_unseen(unseen)))
    unsure = [view for view in seen if view.stillness.unanswered != culprits[0].stillness.unanswered]
    finding = _waiting_for(stall, culprits).adding(*places.lines(unsure))
    return finding if culprits[0].is_from_a_dump else finding.adding(*places.lines_of_unseen(unseen))


def unlike_calls(stall: Stall) -> Finding | None:
    """Every rank waits, and only their stacks show that some are in another call."""
    if not any(wait.is_guess for wait in stall.waits):
        return None
    camps: dict[str, list[RankView]] = defaultdict(list)
    for view in _waiters(stall.waits):
        if view.sample.operation:
            camps[view.sample.operation].append(view)
    if len(camps) < 2 or camps.keys() == {"send", "recv"}:
        return None
    return _disagreement(stall, list(camps.values()), [])


def nobody_absent(stall: Stall) -> Finding | None:
    """Every rank that an operation needs has queued it, and still it does not end."""
    roots = [wait for wait in stall.waits if not wait.awaited]
    if not roots:
        return None
    stuck = _waiters(roots)
    evidence = [*_all_have_queued(roots[0]), *places.lines(stuck)]
    if others := stall.wait_of.keys() - waits.waiting_ranks(roots):
        evidence.append(f"{phrases.numbered('rank', others)} cannot go on without them")
    calls = {wait.call for wait in roots}
    if calls in ({"send"}, {"recv"}) and not any(map(_may_be_several, roots)):
        hint = f"all are in {calls.pop()}, so none will get to the matching call"
        return Finding(_CODE, stall.headline(roots), hint, tuple(evidence))
    if not stuck[0].sample.uses_nccl:
        return Finding(_CODE, stall.headline(roots), _NETWORK_HINT, tuple(evidence))
    evidence += places.lines([v for v in stall.ranks if v.rank not in stall.wait_of and waits.may_wait_unseen(v)])
    if all(wait.operations and not _may_be_several(wait) for wait in roots):
        reason = "no rank is absent: the network or a GPU is stuck"
    else:
        reason = "no rank is seen to be absent: the network or a GPU is stuck, or the ranks make unlike calls"
    message = f"{stall.headline(roots)}, and {reason}"
    return Finding(_CODE, message, _NETWORK_OR_GPU_HINT, (*evidence, *places.lines_on_the_recorder(stuck)))


def cycle(stall: Stall) -> Finding | None:
    """Each rank waits for the next, and the last for the first."""
    path: dict[int, None] = {}
    rank = min(stall.wait_of)
    while rank not in path:
        path[rank] = None
        rank = min(stall.wait_of[rank].awaited)
    ring = list(path)[list(path).index(rank) :]
    views = [stall.views[rank] for rank in ring]
    # A recv is often posted early. A rank that has gone on from it to a pause of its own is not held up by it.
    paused = [view for view in views if _pauses(view) and stall.wait_of[view.rank].partners]
    if 0 < len(paused) < len(views):
        return _waiting_for(stall, paused)
    links = [_link(stall, rank, after) for rank, after in zip(ring, [*ring[1:], ring[0]], strict=True)]
    message = f"{stall.headline(stall.waits)}: {phrases.numbered('rank', ring)} wait for each other in a cycle"
    hint = "this is a deadlock: ranks must queue their operations in the same order, across groups too"
    return Finding(_CODE, message, hint, (*links[:_MOST_LINKS], *places.lines(views)))


_RULES: tuple[Callable[[Stall], Finding | None], ...] = (
    unlike_operations,
    unlike_transfers,
    one_call_too_many,
    absent_ranks,
    unlike_calls,
    nobody_absent,
    cycle,
)


def _waiters(found: Sequence[Wait]) -> list[RankView]:
    return list({view.rank: view for wait in found for view in wait.waiters}.values())


def _may_be_several(wait: Wait) -> bool:
    """True if its transfer was matched as part of a batch, which the recorder cannot tell from several calls."""
    return sum(operation.may_be_in_a_batch for operation in wait.waiters[0].sample.unfinished[:2]) > 1


def _pauses(view: RankView) -> bool:
    return view.sample.in_loader or view.sample.doing == "sleep"


def _size(operation: Operation) -> str:
    return f"{operation.dtype}[{operation.elements}]"


def _at_the_first_number(operations: Sequence[Operation]) -> Sequence[Operation]:
    """What each rank had queued where the first is stuck. One that has gone on has finished that, so it had a root."""
    number = min((operation.number for operation in operations), default=0)
    disputed = {_what_must_match(operation): operation for operation in operations if operation.number == number}
    with_a_root = [operation for operation in disputed.values() if not operation.needs_every_member]
    if len(disputed) < 2 or len(with_a_root) != 1:
        return operations
    return [operation if operation.number == number else with_a_root[0] for operation in operations]


def _what_must_match(operation: Operation) -> str:
    return f"{operation.name} of {_size(operation)}" if operation.name in _SAME_SIZE_EVERYWHERE else operation.name


def _disagreement(stall: Stall, camps: list[list[RankView]], queued: list[str]) -> Finding:
    """The minority is blamed, and among equals those who have made fewer calls. A tie blames nobody."""

    def strength(views: list[RankView]) -> tuple[int, int]:
        return len(views), sum(group.started for group in views[0].sample.groups)

    majority, *minorities = sorted(camps, key=strength, reverse=True)
    odd = [view for views in minorities for view in views]
    evidence = (*queued, *places.lines(odd), *places.lines(majority))
    if strength(majority) == strength(minorities[0]):
        headline = places.headline(stall.ranks, len(majority) + len(odd), stall.waited, "collectives that do not match")
        return Finding(_CODE, headline, SAME_CALLS_HINT, evidence)
    next_up = min(filter(None, map(waits.oldest, majority)), key=lambda operation: operation.number, default=None)
    call = next_up.name if next_up else majority[0].sample.operation
    headline = places.headline(stall.ranks, len(majority), stall.waited, call or "a collective")
    message = f"{headline} for {phrases.numbered('rank', (view.rank for view in odd))}"
    return odd[0].blame(Finding(_CODE, message, SAME_CALLS_HINT, evidence))


def _waiting_for(stall: Stall, culprits: list[RankView]) -> Finding:
    numbers = {view.rank for view in culprits}
    theirs = [wait for wait in stall.waits if not numbers.issuperset(view.rank for view in wait.waiters)]
    direct = next(wait for wait in theirs if culprits[0].rank in wait.awaited)
    behind = [view for view in culprits if view.rank in stall.behind]
    evidence = [
        *(_how_far_behind(view, stall.behind[view.rank]) for view in behind[:_MOST_LINKS]),
        *places.lines([view for view in culprits if view.rank not in stall.behind]),
        *_counts(culprits[0], direct),
        *_chain(stall, direct, culprits[0].rank),
        *places.lines(_waiters(theirs)),
    ]
    message = f"{stall.headline(theirs)} for {phrases.numbered('rank', numbers)}"
    hint = _BEHIND_HINT if behind else _hint_on(culprits, stall.waited is None)
    return culprits[0].blame(Finding(_CODE, message, hint, tuple(evidence)))


def _how_far_behind(view: RankView, operation: Operation) -> str:
    return (
        f"{view.label} has queued {operation.name} {operation.number} of process group {operation.group},"
        " but its GPU is behind its peers'"
    )


def _hint_on(culprits: Sequence[RankView], has_ended: bool) -> str:
    if culprits[0].is_from_a_dump:
        return "read what that rank printed last: it was stuck or slow outside a collective, or had fewer batches"
    if all(view.has_an_unknown_end for view in culprits):
        return deaths.WRAPPER_HINT
    if all(view.has_run_to_its_end or view.sample.doing == "destroy" for view in culprits):
        return SAME_CALLS_HINT
    if all(view.sample.doing == "gpu-wait" for view in culprits):
        return f"{SAME_CALLS_HINT}, or for a kernel that never ends"
    if has_ended:
        return (
            "if that is meant (a checkpoint, say), give the process group a longer timeout; if not, start at that line"
        )
    return (
        "if that is meant (a checkpoint, say), raise --stall-report and any --hang-timeout; if not, start at that line"
    )


def _counts(culprit: RankView, wait: Wait) -> list[str]:
    if culprit.phase == "starting" and culprit.sample.where:
        return [f"rank {culprit.rank} has not called init_process_group"]
    waiter = wait.waiters[0]
    groups = waiter.sample.groups
    # Older versions of torch do not say which group gloo waits in, but a rank may have only one.
    group = wait.group or (groups[0] if len(groups) == 1 else None)
    if group is None or wait.partners or wait.call in ("send", "recv"):
        return []
    return [
        f"rank {culprit.rank} has started {phrases.counted(own.started, 'operation')} in process group {group.name},"
        f" and rank {waiter.rank} has started {group.started}"
        for own in culprit.sample.groups
        if own.name == group.name and own.started != group.started and min(own.started, group.started) >= 0
    ]


def _chain(stall: Stall, direct: Wait, culprit: int) -> list[str]:
    """One chain of waits that ends at the culprit, if any rank waits for it only through others."""
    links = [(direct.waiters[0].rank, culprit)]
    on_the_chain = {culprit}
    last = direct
    while len(links) < _MOST_LINKS:
        holders = {view.rank for view in last.waiters}
        on_the_chain |= holders
        further = [w for w in stall.waits if w.waiters[0].rank not in on_the_chain and culprit not in w.awaited]
        before = next((wait for wait in further if not holders.isdisjoint(wait.awaited)), None)
        if before is None:
            break
        holder = min(holders & before.awaited)
        links[0] = holder, links[0][1]
        links.insert(0, (before.waiters[0].rank, holder))
        last = before
    return [_link(stall, rank, awaited) for rank, awaited in links] if len(links) > 1 else []


def _link(stall: Stall, rank: int, awaited: int) -> str:
    wait = stall.wait_of[rank]
    group = f" of process group {wait.group.name}" if wait.group else ""
    return f"rank {rank} waits for rank {awaited} in {wait.call or 'a collective'}{group}"


def _all_have_queued(wait: Wait) -> list[str]:
    if not wait.operations or wait.partners or not wait.operations[0].nccl:
        return []
    operation = wait.operations[0]
    return [f"all of process group {operation.group} have queued its operation {operation.number}"]
