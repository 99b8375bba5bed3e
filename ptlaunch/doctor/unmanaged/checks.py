"""Checks the processes of jobs that plain torchrun or plain python started."""

import asyncio
from collections.abc import Sequence

from ptlaunch.doctor.check import Check
from ptlaunch.doctor.master import try_master
from ptlaunch.doctor.unmanaged import rules
from ptlaunch.doctor.unmanaged.jobs import Meeting, UnmanagedProcess
from ptlaunch.model import phrases, values
from ptlaunch.model.claims import Claims
from ptlaunch.model.finding import Finding
from ptlaunch.model.plan import Topology
from ptlaunch.net import dial

Found = tuple[UnmanagedProcess, Meeting]


async def check(found: Sequence[Found], claims: Claims, host: str) -> list[Check]:
    checks = list(await asyncio.gather(*(_check_process(one, found, claims, host) for one in found)))
    if any(finding.severity == "error" for check in checks for finding in check.findings):
        return checks
    jobs: dict[tuple[str, int], list[Found]] = {}
    for process, meeting in found:
        if process.kind == "worker":
            jobs.setdefault((meeting.addr, meeting.port), []).append((process, meeting))
    for workers in jobs.values():
        if finding := rules.running(workers, host):
            checks.append(Check("workers", "waiting", (finding,)))
    return checks


async def _check_process(one: Found, found: Sequence[Found], claims: Claims, host: str) -> Check:
    process, meeting = one
    finding = _trains_alone(process, meeting)
    if not finding and process.idle and meeting.port and _is_forming(one, found, host):
        finding = rules.forming(process, meeting, await _obstacle(meeting, claims))
    return Check(f"process {process.pid}", _describe(process, meeting, host), (finding,) if finding else ())


def _describe(process: UnmanagedProcess, meeting: Meeting, host: str) -> str:
    place = f"at {phrases.endpoint(meeting.addr, meeting.port)}" if meeting.port else "on this node"
    where = f"of {meeting.size}, meeting {place}"
    if process.kind == "torchrun":
        return f"torchrun, node {'?' if meeting.rank is None else meeting.rank} {where}"
    seen = rules.view(process, meeting, host)
    at = f" at {seen.sample.where}" if seen.sample.where else ""
    return f"rank {meeting.rank} {where}; {seen.sample.operation or seen.phase}{at}"


def _is_forming(one: Found, found: Sequence[Found], host: str) -> bool:
    process, meeting = one
    if process.kind == "torchrun":
        return not any(_is_worker_of(other, one) for other in found)
    has_torchrun = any(other.kind == "torchrun" and other.pid == process.parent for other, _ in found)
    if has_torchrun or rules.has_met(process, meeting):
        return False
    return not process.stack or rules.view(process, meeting, host).phase != "starting"


def _is_worker_of(candidate: Found, torchrun: Found) -> bool:
    """Under a wrapper it is no child of torchrun's."""
    process, meeting = candidate
    if process.parent == torchrun[0].pid:
        return True
    return process.kind == "worker" and "TORCHELASTIC_RUN_ID" in process.env and meeting.port == torchrun[1].port


async def _obstacle(meeting: Meeting, claims: Claims) -> Finding | None:
    topology = Topology(
        nnodes_min=1,
        nnodes_max=1,
        node_rank=0,
        master_addr=meeting.addr,
        master_port=meeting.port,
        rdzv_backend="static",
        task=None,
        job=None,
        sources={"master_addr": meeting.source},
        claims=claims,
    )
    _, answer = await try_master(dial.Master(topology, 0), None, expect_lead=False)
    return answer if isinstance(answer, Finding) else None


def _trains_alone(process: UnmanagedProcess, meeting: Meeting) -> Finding | None:
    pods, master = process.env.get("WORLD_SIZE", "1"), process.env.get("MASTER_ADDR", "localhost")
    if process.kind != "torchrun" or meeting.size != 1 or pods == "1" or values.is_loopback(master):
        return None
    message = f"torchrun (process {process.pid}) trains alone, although WORLD_SIZE is {pods}"
    return Finding("size-mismatch", message, "torchrun does not read WORLD_SIZE: pass --nnodes", severity="warning")
