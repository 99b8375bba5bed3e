"""Arguments to `init_process_group` that cannot work. Odd ones that can, such as a permutation of ranks, pass."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from ptlaunch.model import phrases, values
from ptlaunch.model.finding import Finding
from ptlaunch.model.ranks import InitCall, RankView

Call = tuple[RankView, InitCall]
_ENV_HINT = (
    "call init_process_group without rank, world_size and init_method, and leave RANK, WORLD_SIZE and MASTER_* as"
    " they are"
)
_SPAWN_HINT = "the script spawns its own workers: add --per-node, so that it runs once per node"


def find(ranks: Sequence[RankView]) -> Finding | None:
    calls = [(view, call) for view in ranks if view.phase == "init_process_group" for call in view.sample.inits]
    meetings: dict[tuple[object, ...], list[Call]] = defaultdict(list)
    for view, call in calls:
        if call.addr is not None:
            # Where scripts host their own stores, each machine's loopback is a place of its own.
            is_the_scripts = not call.agent_store or call.port != view.store_port
            private = values.is_loopback(call.addr) and is_the_scripts
            meetings[call.addr, call.port, view.host if private else None].append((view, call))
    everyone = bool(ranks) and len({view.rank for view, _ in calls}) == ranks[0].world_size
    for meeting in meetings.values():
        with_peers = [(view, call) for view, call in meeting if call.world_size != 1]
        is_whole_job = everyone and len(with_peers) == len(calls)
        if finding := _wrong_place(meeting, ranks, everyone) or _wrong_numbers(with_peers, is_whole_job):
            return finding
    return None


def _finding(calls: Sequence[Call], what: str, *evidence: str) -> Finding:
    view = calls[0][0]
    spawned = any(call.in_child for _, call in calls)
    who = phrases.numbered("rank", (caller.rank for caller, _ in calls))
    if spawned:
        who = f"processes spawned by {who}"
    at = (f"{view.label} is at {view.sample.where}",) if view.sample.where else ()
    message = f"{who} called init_process_group with {what}"
    hint = _SPAWN_HINT if spawned else _ENV_HINT
    return view.blame(Finding("init-mismatch", message, hint, (*evidence, *at)))


def _wrong_place(meeting: Sequence[Call], ranks: Sequence[RankView], everyone: bool) -> Finding | None:
    view, call = meeting[0]
    place = phrases.endpoint(call.addr or "", call.port or 0)
    store = f"the job's store is at {phrases.endpoint(view.store_addr, view.store_port)}"
    if not call.resolves:
        return _finding(meeting, f"the address {call.addr}, which does not resolve", store)
    if not call.agent_store:
        return None
    # A script may start a store by itself, on any rank that has not come to the call yet.
    all_have_come = everyone or len(meeting) >= (call.world_size or 1)
    if call.port != view.store_port and all_have_come and not any(other.has_a_store for _, other in meeting):
        return _finding(
            meeting,
            f"{place}, where no store will start",
            store,
            "under torchrun, rank 0 does not host a store of its own; --store-port moves the job's",
        )
    store_hosts = {other.host for other in ranks if other.rank == 0}
    waiting = [(v, c) for v, c in meeting if not c.has_a_store and c.port == v.store_port]
    away = [(v, c) for v, c in waiting if v.host not in store_hosts and not values.is_loopback(v.store_addr)]
    if away and store_hosts and values.is_loopback(call.addr or ""):
        return _finding(away, f"{place}, which is not the master on their nodes", store)
    return None


def _wrong_numbers(meeting: Sequence[Call], everyone: bool) -> Finding | None:
    sizes = Counter(call.world_size for _, call in meeting if call.world_size is not None)
    claimed = Counter(call.rank for _, call in meeting if call.rank is not None)
    if len(sizes) > 1:
        odd = [(view, call) for view, call in meeting if call.world_size != view.world_size] or meeting
        return _finding(
            odd,
            f"a world size of {odd[0][1].world_size}",
            f"the sizes given are {phrases.ranges(sizes)}; the job has {odd[0][0].world_size} ranks",
        )
    size = min(next(iter(sizes), 0), 10**6)
    absent = [rank for rank in range(size) if rank not in claimed]
    gaps = [f"no process is {phrases.numbered('rank', absent)}"] if absent else []
    if doubled := [rank for rank, count in claimed.items() if count > 1]:
        odd = [(view, call) for view, call in meeting if call.rank != view.rank] or meeting
        twice = f"{phrases.numbered('rank', doubled)} {'are' if doubled[1:] else 'is'} doubled"
        return _finding(odd, "ranks that other processes have too (the local rank, perhaps)", twice, *gaps)
    # More children may be on their way, but a rank makes one call.
    if everyone and absent and not any(call.in_child for _, call in meeting):
        return _finding(
            meeting, f"a world size of {size} that they do not fill", f"the job has {len(meeting)} ranks", *gaps
        )
    return None
