"""Why a job that ptlaunch did not start is stuck, going by its processes' sockets and stacks."""

from collections import Counter
from collections.abc import Sequence

from ptlaunch.diagnosis.stall import phases, stalls
from ptlaunch.doctor.unmanaged.jobs import Meeting, UnmanagedProcess
from ptlaunch.model import phrases, values
from ptlaunch.model.finding import Finding
from ptlaunch.model.frames import users_frame
from ptlaunch.model.ranks import Condition, Phase, RankView, Sample


def _to_store(process: UnmanagedProcess, port: int) -> bool:
    return any(s.state == "ESTABLISHED" and s.remote and s.remote[1] == port for s in process.sockets)


def _hosts_store(process: UnmanagedProcess, port: int) -> bool:
    return any(s.state == "LISTEN" and s.local[1] == port for s in process.sockets)


def has_met(process: UnmanagedProcess, meeting: Meeting) -> bool:
    """A worker listens for its peers once it is through to the store."""
    return any(s.state == "LISTEN" and s.local[1] != meeting.port for s in process.sockets) and _to_store(
        process, meeting.port
    )


def forming(process: UnmanagedProcess, meeting: Meeting, obstacle: Finding | None) -> Finding | None:
    """For a torchrun with no workers yet, or a worker with no torchrun. `obstacle` is what a try at the store met."""
    is_connected = _to_store(process, meeting.port)
    if obstacle and not is_connected:
        return _cannot_reach_store(process, meeting, obstacle)
    if meeting.size < 2:
        return None
    if _hosts_store(process, meeting.port):
        return _waits_for_clients(process, meeting)
    if is_connected:
        message = f"{_who(process)} has reached the store, and waits for the rest of the {_all(process, meeting)}"
        return Finding("missing-nodes", message, "run `ptlaunch doctor` on the master's node, which sees who has come")
    return None


def _who(process: UnmanagedProcess) -> str:
    program = "torchrun" if process.kind == "torchrun" else "python"
    return f"{program} (process {process.pid})"


def _noun(process: UnmanagedProcess) -> str:
    return "node" if process.kind == "torchrun" else "rank"


def _all(process: UnmanagedProcess, meeting: Meeting) -> str:
    return phrases.counted(meeting.size, _noun(process))


def _cannot_reach_store(process: UnmanagedProcess, meeting: Meeting, obstacle: Finding) -> Finding:
    if values.is_loopback(meeting.addr) and meeting.rank:
        supplied = process.env.get("MASTER_ADDR", "localhost")
        hint = "give it the address of node 0"
        if not values.is_loopback(supplied):
            hint = f"torchrun does not read MASTER_ADDR: pass --master-addr={supplied}"
        message = (
            f"{_who(process)} is {_noun(process)} {meeting.rank}, but looks for the master on its own machine, at"
            f" {meeting.addr} (from {meeting.source})"
        )
        return Finding("loopback-master", message, hint)
    if meeting.rank is None and obstacle.code == "master-refused":
        obstacle = obstacle.adding("perhaps no node took itself for the host: give that one --rdzv-conf is_host=1")
    return obstacle.adding(f"{_who(process)} is waiting for it")


def _waits_for_clients(process: UnmanagedProcess, meeting: Meeting) -> Finding | None:
    """Each has one connection, the host's own included."""
    accepted = [s for s in process.sockets if s.state == "ESTABLISHED" and s.local[1] == meeting.port]
    clients = [s.remote[0] for s in accepted if s.remote]
    present = (f"connected from: {phrases.listing(sorted(set(clients))) or 'nowhere'}",)
    if len(clients) < meeting.size:
        absent = meeting.size - max(len(clients), 1)
        message = f"{_who(process)} waits for {absent} of {_all(process, meeting)}"
        return Finding("missing-nodes", message, "run `ptlaunch doctor` on the others", present)
    if meeting.rank is None:
        return None
    message = (
        f"all {_all(process, meeting)} are connected to {_who(process)}, but it has not gone on, so their ranks"
        " probably clash"
    )
    return Finding("duplicate-rank", message, "`ptlaunch doctor` on each node shows its rank", present, "warning")


def view(process: UnmanagedProcess, meeting: Meeting, host: str) -> RankView:
    calls = [frame.function for frame in process.stack if phases.C10D in frame.file]
    phase: Phase = "running" if has_met(process, meeting) else "starting"
    if "init_process_group" in calls or (
        not process.stack and phase == "starting" and _to_store(process, meeting.port)
    ):
        phase = "init_process_group"
    elif calls:
        phase = "collective"
    sample = Sample(phase, calls[-1] if calls else None, users_frame(process.stack))
    rank, group_rank = meeting.rank or 0, process.env.get("GROUP_RANK", "")
    return RankView(
        rank=rank,
        node_rank=int(group_rank) if group_rank.isdigit() else rank,
        host=host,
        pid=process.pid,
        world_size=meeting.size,
        phase=phase,
        sample=sample,
        condition=process.condition,
    )


def running(workers: Sequence[tuple[UnmanagedProcess, Meeting]], host: str) -> Finding | None:
    """For the workers of one job on this node. One look cannot be sure that they are stuck, so most are warnings."""
    views = [view(process, meeting, host) for process, meeting in workers]
    if finding := _doubled_rank(views) or _stopped_rank(views):
        return finding
    if not all(process.idle for process, _ in workers if has_met(process, workers[0][1])):
        return None
    for (process, meeting), seen in zip(workers, views, strict=True):
        if finding := _unanswered_dial(process, seen) or _listens_on_loopback(process, meeting, seen):
            return finding
    finding = _never_connected(workers, views) or stalls.explain(views, None)
    return finding.as_warning() if finding else None


def _doubled_rank(views: Sequence[RankView]) -> Finding | None:
    doubled = [rank for rank, count in Counter(seen.rank for seen in views).items() if count > 1]
    if not doubled:
        return None
    message = f"several processes here are {phrases.numbered('rank', doubled)}"
    return Finding("duplicate-rank", message, "give each its own RANK")


def _stopped_rank(views: Sequence[RankView]) -> Finding | None:
    for seen in views:
        if seen.condition is Condition.STOPPED or seen.condition is Condition.DEBUGGED:
            message = f"{seen.label} is {seen.condition.value}, so the others wait for it"
            return Finding("collective-stalled", message, f"resume it with `kill -CONT {seen.pid}`", rank=seen.rank)
    return None


def _unanswered_dial(process: UnmanagedProcess, seen: RankView) -> Finding | None:
    dialled = [s.remote for s in process.sockets if s.state == "SYN_SENT" and s.remote]
    if not (dialled and process.idle):
        return None
    message = f"{seen.label} gets no answer from {phrases.endpoint(*dialled[0])}"
    return Finding("peer-unreachable", message, "allow all TCP between the nodes", rank=seen.rank)


def _listens_on_loopback(process: UnmanagedProcess, meeting: Meeting, seen: RankView) -> Finding | None:
    listening = [s.local[0] for s in process.sockets if s.state == "LISTEN" and s.local[1] != meeting.port]
    if not listening or not all(address.startswith("127.") for address in listening):
        return None
    has_remote_store = any(
        s.remote and s.remote[1] == meeting.port and s.remote[0] != s.local[0] for s in process.sockets
    )
    if not has_remote_store or values.is_loopback(meeting.addr):
        return None
    message = f"{seen.label} listens for its peers on {listening[0]}, which they cannot reach"
    return Finding("bad-interface", message, "set GLOO_SOCKET_IFNAME, or correct the hosts file", rank=seen.rank)


def _never_connected(workers: Sequence[tuple[UnmanagedProcess, Meeting]], views: Sequence[RankView]) -> Finding | None:
    """For want of stacks, which say more."""
    if any(process.stack for process, _ in workers):
        return None
    absent = [meeting.rank or 0 for process, meeting in workers if not _to_store(process, meeting.port)]
    if len(absent) in (0, len(views)):
        return None
    message = (
        f"{phrases.numbered('rank', absent)} never connected to the store, so the others wait in init_process_group"
    )
    return Finding("init-stalled", message, "with py-spy installed, this shows the line", rank=absent[0])
