"""Who is waiting, for whom, and on which line."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ptlaunch.diagnosis import signatures
from ptlaunch.model import phrases
from ptlaunch.model.finding import Finding
from ptlaunch.model.ranks import RankView, users_frame

_MOST_PLACES = 5
_STACKS = "`ptlaunch stacks` shows every rank's stack"


def explain(ranks: Sequence[RankView], waited: float | None) -> Finding | None:
    """`waited` is None after the fact, when torch's own time-out has already ended the wait."""
    in_init = [view for view in ranks if view.phase == "init_process_group" and not view.condition]
    in_collective = [view for view in ranks if view.phase == "collective" and not view.condition]
    if in_init:
        return _with_exceptions(_init_stalled(ranks, in_init, waited), ranks)
    return _with_exceptions(_collective_stalled(ranks, in_collective, waited), ranks) if in_collective else None


def _with_exceptions(finding: Finding, ranks: Sequence[RankView]) -> Finding:
    """A rank that hangs in its `finally` block has not yet printed what sent it there."""
    handlers = [
        (view, raised)
        for view in ranks
        if (raised := view.sample.handling)
        and any(frame.is_users for frame in raised.frames)
        and not ((known := signatures.of_exception(raised.text)) and known.code is None)
    ]
    if len(handlers) in (0, len(ranks)):
        return finding
    view, raised = handlers[0]
    return replace(
        view.blame(finding),
        evidence=(
            f"{view.label} is handling {raised.summary}, raised at {users_frame(raised.frames)}",
            *finding.evidence,
        ),
        hint="start with that exception; a `finally` block on one rank should neither linger nor call a collective",
    )


def _headline(ranks: Sequence[RankView], waiting: Sequence[RankView], waited: float | None, call: str) -> str:
    world = max(len(ranks), ranks[0].world_size)
    how_long = "waited" if waited is None else f"{'have' if waiting[1:] else 'has'} waited {phrases.seconds(waited)}"
    return f"{len(waiting)} of {world} ranks {how_long} in {call}"


def _unseen(ranks: Sequence[RankView]) -> list[int]:
    return sorted(set(range(min(ranks[0].world_size, 10**6))) - {view.rank for view in ranks})


def _init_stalled(ranks: Sequence[RankView], waiting: Sequence[RankView], waited: float | None) -> Finding:
    arrived = {view.rank for view in waiting}
    absent = [view for view in ranks if view.rank not in arrived and not view.sample.groups]
    headline = _headline(ranks, waiting, waited, "init_process_group")
    if not absent and not _unseen(ranks):
        hint = (
            "all have called it, so they cannot reach the store or each other: check GLOO_SOCKET_IFNAME,"
            " NCCL_SOCKET_IFNAME and firewalls"
        )
        return Finding("init-stalled", headline, hint, tuple(_places(ranks)))
    places = _places(absent, "has not called it; it ", "have not called it; each ")
    hint = f"move slow work after init_process_group, and call it on every rank; {_STACKS}"
    return _blaming("init-stalled", headline, absent, _unseen(ranks), places, hint)


def _collective_stalled(ranks: Sequence[RankView], waiting: Sequence[RankView], waited: float | None) -> Finding:
    by_call: dict[tuple[object, ...], list[RankView]] = defaultdict(list)
    for view in waiting:
        by_call[view.sample.operation, tuple((g.name, g.started) for g in view.sample.groups if g.pending)].append(view)
    waiting_ranks = {view.rank for view in waiting}
    needed = _needed(waiting)
    odd = [view for view in ranks if view.rank not in waiting_ranks and (needed is None or view.rank in needed)]
    # Among equals, the call that is furthest on is the one that waits.
    majority = max(by_call.values(), key=lambda views: (len(views), sum(g.started for g in views[0].sample.groups)))
    unseen = [rank for rank in _unseen(ranks) if needed is None or rank in needed]
    hint = f"if that is meant (a checkpoint, say), raise --stall-report and any --hang-timeout; if not, {_STACKS}"
    if unseen and not odd:
        hint = "read the logs of the nodes that cannot be seen from here"
    elif waited is None or all(view.phase == "finished" for view in odd):
        hint = (
            "every rank must make the same collective calls; look for unequal batch counts and rank-dependent branches"
        )
    if odd or unseen:
        call = majority[0].sample.operation if len(by_call) == 1 else None
    else:
        call, waiting = majority[0].sample.operation, majority
        odd = [view for views in by_call.values() if views is not majority for view in views]
    headline = _headline(ranks, waiting, waited, call or "a collective")
    if not (odd or unseen):
        hint = (
            "all are in the same collective, which points to the network or NCCL: rerun with NCCL_DEBUG=INFO, "
            "try NCCL_P2P_DISABLE=1 or NCCL_IB_DISABLE=1, and run `ptlaunch doctor --job`"
        )
        if call in ("send", "recv"):
            hint = f"all are in {call}, so none will get to the matching call"
        return Finding("collective-stalled", headline, hint, tuple(_places(waiting)))
    evidence = [*_places(odd), *_behind(odd, majority[0]), *_places(waiting)]
    return _blaming("collective-stalled", headline, odd, unseen, evidence, hint)


def _needed(waiting: Sequence[RankView]) -> set[int] | None:
    """The members of the groups that are being waited on; None if that is everyone, or is not known."""
    needed: set[int] = set()
    for view in waiting:
        pending = [group.members for group in view.sample.groups if group.pending]
        if not pending or None in pending:
            return None
        needed.update(rank for members in pending for rank in members or ())
    return needed


def _behind(odd: Sequence[RankView], waiter: RankView) -> list[str]:
    groups = waiter.sample.groups
    # Older versions of torch do not say which group gloo waits in, but a rank may have only one.
    only = len(groups) == 1 and waiter.sample.operation not in ("send", "recv")
    ahead = {group.name: group.started for group in groups if group.pending or only}
    return [
        f"rank {view.rank} has started {group.started} operations in process group {group.name}, and rank {waiter.rank}"
        f" has started {ahead[group.name]}"
        for view in odd[:1]
        for group in view.sample.groups
        if ahead.get(group.name, group.started) != group.started
    ][:1]


def _blaming(
    code: str, headline: str, odd: Sequence[RankView], unseen: Sequence[int], evidence: list[str], hint: str
) -> Finding:
    culprits = phrases.numbered("rank", [view.rank for view in odd] or unseen)
    if unseen:
        evidence.append(f"{phrases.numbered('rank', unseen)} cannot be seen from here")
    finding = Finding(code, f"{headline} for {culprits}", hint, tuple(evidence))
    return odd[0].blame(finding) if odd else finding


def _doing(view: RankView) -> str:
    sample = view.sample
    at = f" at {sample.where}" if sample.where else ""
    if view.phase in ("finished", "failed"):
        return "has exited" + " with code 0" * (view.phase == "finished")
    if view.condition:
        seen = ", last seen" if view.condition.startswith(("stopped", "in ")) else ","
        return f"is {view.condition}{seen * bool(at)}{at}"
    if view.phase in ("collective", "init_process_group"):
        return f"is in {sample.operation or 'a collective'}{at}"
    if sample.in_loader:
        return f"is in the data loader{at}"
    return f"is{at}" if at else "runs no Python that the probe can see"


def _places(views: Sequence[RankView], singular: str = "", plural: str = "each ") -> list[str]:
    """One line for each place where ranks stand, the rarest first."""
    places: dict[str, list[RankView]] = defaultdict(list)
    for view in views:
        places[_doing(view)].append(view)
    lines = []
    for doing, found in sorted(places.items(), key=lambda item: len(item[1])):
        numbers = phrases.numbered("rank", (view.rank for view in found))
        if len(found) == 1:
            lines.append(f"{found[0].label} {singular}{doing}")
        elif singular:
            lines.append(f"{numbers} {plural}{doing}")
        else:
            lines.append(f"{numbers} {'are' + doing[2:] if doing.startswith('is ') else plural + doing}")
    return lines[:_MOST_PLACES] + [f"and {len(lines) - _MOST_PLACES} more places"] * (len(lines) > _MOST_PLACES)
