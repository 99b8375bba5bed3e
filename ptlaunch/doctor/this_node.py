"""The checks of `ptlaunch doctor`. They join nothing and change nothing, so they are safe beside a running job."""

import asyncio
import contextlib
import resource
from dataclasses import replace

from ptlaunch.diagnosis.hardware import fabric
from ptlaunch.diagnosis.hardware import memory as memory_rules
from ptlaunch.doctor.check import Check
from ptlaunch.doctor.master import try_master
from ptlaunch.health.checker import narrated
from ptlaunch.health.site_checks import SiteCheck
from ptlaunch.host import cgroups, network
from ptlaunch.host import fabric as host_fabric
from ptlaunch.model import phrases
from ptlaunch.model.events import Awaited, Events, Wait
from ptlaunch.model.finding import Finding
from ptlaunch.model.hardware import Port
from ptlaunch.model.host import DriverTrouble, Gpus, TorchBuild
from ptlaunch.model.plan import Plan
from ptlaunch.net import master as masters
from ptlaunch.net.interfaces import nccl_address
from ptlaunch.report.narrator import Narrator

_FEW_FILES = 1024


def of_host(plan: Plan) -> list[Check]:
    host, memory = plan.host, cgroups.memory_state()
    warnings = (found.as_error() if found.code == "cuda-mismatch" else found for found in plan.warnings)
    found = [*warnings, *([plan.fault.cause] if plan.fault and plan.fault.cause else [])]

    def check(name: str, detail: str, *codes: str) -> Check:
        return Check(name, detail, tuple(finding for finding in found if finding.code in codes))

    topology, files = plan.topology, resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    place = "one" if topology.node_rank is None else f"node {topology.node_rank}"
    interfaces = "; ".join(
        f"{name} {' '.join(addresses)}" for name, addresses in network.addresses().items() if addresses
    )
    if address := nccl_address(plan):
        interfaces += f"; NCCL will use {network.interface_of(address)}"
    memory_limit = phrases.size(memory.limit) if memory.limit else "unlimited"
    limits = Check("limits", f"{phrases.counted(host.usable_cpus, 'CPU')}, memory {memory_limit}, {files} open files")
    if (use := cgroups.MemoryMeter().read()) and use.share >= memory_rules.LOW:
        limits = replace(limits, findings=(memory_rules.low(use, host.hostname),))
    if 0 <= files < _FEW_FILES:
        message = f"only {files} files may be open, and DataLoader workers pass each tensor as one"
        limits = replace(
            limits, findings=(*limits.findings, Finding("bad-setting", message, "raise `ulimit -n`").as_warning())
        )
    checks = [
        check(
            "environment",
            f"{topology.claims.platform}: {place} of {topology.size}, {plan.nproc} per node",
            "bad-setting",
        ),
        check("interfaces", interfaces, "bad-interface"),
        check("gpus", _gpus(host.gpus), "gpu-driver", "gpu-fault", "gpu-busy", "too-few-gpus"),
        check("torch", _torch(host.torch), "torch-without-cuda", "cuda-mismatch"),
        check("shm", phrases.size(host.shm_bytes) if host.shm_bytes else "no limit known", "small-shm"),
        limits,
    ]
    others = tuple(finding for finding in found if not any(finding in one.findings for one in checks))
    return [*checks, Check("other", phrases.counted(len(others), "finding"), others)] if others else checks


def _gpus(gpus: Gpus) -> str:
    if gpus.error:
        return "none: no driver is loaded" if gpus.trouble is DriverTrouble.ABSENT else "unknown"
    return f"{gpus.visible} visible of {gpus.present}, driver {gpus.driver}" if gpus.present else "none"


def _torch(torch: TorchBuild | None) -> str:
    if not torch:
        return "not installed"
    return f"{torch.version}, for {torch.accelerator or 'CPU'}" + (f" {torch.cuda}" if torch.cuda else "")


def of_fabric(plan: Plan) -> list[Check]:
    """Whatever the job's size, since a doctor is often run with no job around it."""
    found = host_fabric.read()
    if not found.ports:
        return []
    ports = [f"{port.name} {_port(port)}" for port in found.ports]
    return [Check("fabric", "; ".join(ports), tuple(fabric.of_one_node(found, plan.host.hostname)))]


def _port(port: Port) -> str:
    if not port.is_active:
        return "down"
    return " ".join(filter(None, (port.layer, f"{port.rate:g} Gb/s" if port.rate else "active")))


async def of_health_checks(plan: Plan, job_runs_here: bool, events: Events) -> list[Check]:
    """A site's test may take the whole GPU, so it does not run beside a job."""
    checks, narrator = [], Narrator(events, asyncio.get_running_loop().time)
    for command in plan.settings.health_check:
        check = SiteCheck(command, plan.settings.health_check_timeout, plan.environment, plan.host.hostname)
        if job_runs_here:
            checks.append(Check("health check", f"{check.label} was not run, since a job runs here"))
            continue
        with contextlib.closing(check):
            failure = await narrated(narrator, Wait(Awaited.HEALTH_CHECK, check.label), check.run)
        detail = f"{check.label} {'fails' if failure else 'passes'}"
        checks.append(Check("health check", detail, (failure,) if failure else ()))
    return checks


async def of_network(plan: Plan, job_runs_here: bool) -> list[Check]:
    topology = plan.topology
    if topology.nnodes_max == 1:
        return [Check("master", "not needed on one node")]
    if topology.external:
        return [Check("master", f"left to the {topology.rdzv_backend} backend")]
    master = masters.locate(plan, hold_off=False)
    addresses, answer = await try_master(master, plan.settings.token, plan.launching.has_roll_call)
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
