"""The checks of `ptlaunch doctor`. They join nothing and change nothing, so they are safe beside a running job."""

import asyncio
import contextlib
import resource
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ptlaunch.agent import master as masters
from ptlaunch.diagnosis import foreign
from ptlaunch.host import cgroups, network
from ptlaunch.model import phrases, values
from ptlaunch.model.claims import Claims
from ptlaunch.model.finding import Finding, LaunchError
from ptlaunch.model.foreign import ForeignProcess, Meeting
from ptlaunch.model.plan import Plan, Topology
from ptlaunch.rollcall import dial, handshake
from ptlaunch.rollcall.timing import within

_NETWORK_TIMEOUT = 2.0
_FEW_FILES = 1024


@dataclass(frozen=True)
class Check:
    name: str
    detail: str
    findings: tuple[Finding, ...] = ()


def of_host(plan: Plan) -> list[Check]:
    host, memory = plan.host, cgroups.memory_state()
    found = [*plan.warnings, *([plan.fault.cause] if plan.fault and plan.fault.cause else [])]

    def check(name: str, detail: str, *codes: str) -> Check:
        return Check(name, detail, tuple(finding for finding in found if finding.code in codes))

    topology, files = plan.topology, resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    place = "one" if topology.node_rank is None else f"node {topology.node_rank}"
    gpus = (
        f"{host.gpus.visible} visible of {host.gpus.present}, driver {host.gpus.driver}"
        if host.gpus.present
        else "none"
    )
    interfaces = "; ".join(
        f"{name} {' '.join(addresses)}" for name, addresses in network.addresses().items() if addresses
    )
    memory_limit = phrases.size(memory.limit) if memory.limit else "unlimited"
    limits = Check("limits", f"{phrases.counted(host.usable_cpus, 'CPU')}, memory {memory_limit}, {files} open files")
    if 0 <= files < _FEW_FILES:
        message = f"only {files} files may be open, and DataLoader workers pass each tensor as one"
        limits = replace(limits, findings=(Finding("bad-setting", message, "raise `ulimit -n`").as_warning(),))
    return [
        check(
            "environment",
            f"{topology.claims.platform}: {place} of {topology.size}, {plan.nproc} per node",
            "bad-setting",
        ),
        check("interfaces", interfaces, "bad-interface"),
        check("gpus", "unknown" if host.gpus.error else gpus, "gpu-driver", "too-few-gpus"),
        check(
            "torch",
            f"{host.torch.version}, for {host.torch.accelerator or 'CPU'}" if host.torch else "not installed",
            "torch-without-cuda",
        ),
        check("shm", phrases.size(host.shm_bytes) if host.shm_bytes else "no limit known", "small-shm"),
        limits,
    ]


async def _try_master(master: dial.Master, token: str | None, expect_lead: bool) -> tuple[list[str], str | Finding]:
    """Its addresses, and who answers there or what is in the way."""
    addresses: list[str] = []

    async def look() -> str:
        addresses.extend(await master.addresses())
        with contextlib.closing(await master.connect(addresses)) as channel:
            if not expect_lead and await handshake.is_torch_store(channel.peer_addr, master.port):
                return "torch's store answers"
            await handshake.as_member(channel, token, master, _NETWORK_TIMEOUT / 2)
        if not expect_lead:
            raise dial.Obstacle(
                Finding(
                    "not-a-lead",
                    f"ptlaunch's roll call, not torch's store, is at {master.where}",
                    "start every node the same way",
                )
            )
        return "the lead answers"

    try:
        return addresses, await within(look(), _NETWORK_TIMEOUT)
    except (dial.Obstacle, LaunchError) as obstacle:
        return addresses, obstacle.finding
    except asyncio.TimeoutError:
        return addresses, master.no_answer()


async def of_network(plan: Plan, job_runs_here: bool) -> list[Check]:
    topology = plan.topology
    if topology.nnodes_max == 1:
        return [Check("master", "not needed on one node")]
    if topology.external:
        return [Check("master", f"left to the {topology.rdzv_backend} backend")]
    master = masters.locate(plan, hold_off=False)
    addresses, answer = await _try_master(master, plan.settings.token, not plan.own_rendezvous)
    is_master = any(map(network.is_local, addresses)) if (known := masters.without_look_up(plan)) is None else known
    if not addresses and isinstance(answer, Finding):
        return [Check("dns", f"{master.name} has no address", (answer.as_warning() if is_master else answer,))]
    dns = Check("dns", f"{master.name} is {', '.join(addresses)}")
    if isinstance(answer, str):
        return [dns, Check("master", f"{answer} at {master.where}")]
    if is_master and not job_runs_here:
        try:
            network.bind(master.port).close()
        except OSError as error:
            return [
                dns,
                Check(
                    "master", "this node", (network.port_in_use(master.port, topology.sources["master_port"], error),)
                ),
            ]
        return [dns, Check("master", f"this node; port {master.port} is free")]
    # A master that has not started yet is no fault of this node.
    return [dns, Check("master", master.where, (answer.as_warning() if answer.code == "master-refused" else answer,))]


async def of_foreign_jobs(found: Sequence[tuple[ForeignProcess, Meeting]], claims: Claims, host: str) -> list[Check]:
    launchers = {process.pid for process, _ in found if process.kind == "torchrun"}
    parents = {process.parent for process, _ in found}
    jobs: dict[tuple[str, int], list[tuple[ForeignProcess, Meeting]]] = {}
    for process, meeting in found:
        if process.kind == "worker":
            jobs.setdefault((meeting.addr, meeting.port), []).append((process, meeting))

    async def look(process: ForeignProcess, meeting: Meeting) -> Check:
        place = f"at {phrases.endpoint(meeting.addr, meeting.port)}" if meeting.port else "on this node"
        where = f"of {meeting.size}, meeting {place}"
        if process.kind == "torchrun":
            detail = f"torchrun, node {'?' if meeting.rank is None else meeting.rank} {where}"
            forming = process.pid not in parents and not any(
                p.kind == "worker" and "TORCHELASTIC_RUN_ID" in p.env and m.port == meeting.port for p, m in found
            )
        else:
            seen = foreign.view(process, meeting, host)
            detail = f"rank {meeting.rank} {where}; {seen.sample.operation or seen.phase}" + (
                f" at {seen.sample.where}" if seen.sample.where else ""
            )
            forming = (
                process.parent not in launchers
                and not foreign.has_met(process, meeting)
                and (seen.phase != "starting" or not process.stack)
            )
        finding = None
        if forming and process.idle and meeting.port:
            topology = Topology(
                1, 1, 0, meeting.addr, meeting.port, "static", None, None, {"master_addr": meeting.source}, claims
            )
            _, answer = await _try_master(dial.Master(topology, 0), None, expect_lead=False)
            finding = foreign.forming(process, meeting, None if isinstance(answer, str) else answer)
        pods = process.env.get("WORLD_SIZE", "1")
        if (
            process.kind == "torchrun"
            and meeting.size == 1
            and pods != "1"
            and not values.is_loopback(process.env.get("MASTER_ADDR", "localhost"))
        ):
            message = f"torchrun (process {process.pid}) trains alone, although WORLD_SIZE is {pods}"
            finding = Finding(
                "size-mismatch", message, "torchrun does not read WORLD_SIZE: pass --nnodes", severity="warning"
            )
        return Check(f"process {process.pid}", detail, (finding,) if finding else ())

    checks = list(await asyncio.gather(*(look(*pair) for pair in found)))
    if not any(finding.severity == "error" for check in checks for finding in check.findings):
        stuck = [finding for workers in jobs.values() if (finding := foreign.running(workers, host))]
        checks += (Check("workers", "waiting", (finding,)) for finding in stuck)
    return checks
