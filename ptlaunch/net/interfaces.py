"""Makes the workers use a network on which the other nodes can be reached."""

import asyncio

from ptlaunch.host import network
from ptlaunch.model import values
from ptlaunch.model.events import Events, Found, VariableSet
from ptlaunch.model.finding import Finding
from ptlaunch.model.plan import Assignment, Plan
from ptlaunch.net import dial
from ptlaunch.plan.hardware import nccl_interfaces

_OWN_NAME_TIMEOUT = 1.0
_NCCLS_CHOICES = ("ib", "^docker,lo,virbr", "docker", "lo", "virbr")


def _pinned(plan: Plan) -> dict[str, list[str]]:
    """The interfaces to which each of the user's variables ties its backend. NCCL's comes first, and only on GPUs."""
    env, pinned = plan.environment, {}
    if plan.host.gpus.visible and (pattern := env.get("NCCL_SOCKET_IFNAME")):
        pinned["NCCL_SOCKET_IFNAME"] = nccl_interfaces(pattern, plan.host.interfaces)
    if names := env.get("GLOO_SOCKET_IFNAME"):
        pinned["GLOO_SOCKET_IFNAME"] = names.split(",")
    return pinned


def chosen_address(plan: Plan) -> str:
    """The address that the user has chosen for the workers' traffic, if there is exactly one."""
    if plan.settings.local_addr:
        return plan.settings.local_addr
    names = next(iter(_pinned(plan).values()), [])
    return next(iter(network.addresses().get(names[0], ())), "") if len(names) == 1 else ""


def nccl_address(plan: Plan) -> str:
    """Of the interface that NCCL will pick; empty if it finds none."""
    if not plan.host.gpus.visible or plan.settings.local_addr:
        return ""
    settings = plan.host.nccl_settings
    family = settings.get("NCCL_SOCKET_FAMILY")
    running = network.running_addresses(family if family in ("AF_INET", "AF_INET6") else None)
    names = tuple(name for name, _ in running)
    for pattern in [given] if (given := settings.get("NCCL_SOCKET_IFNAME")) else _NCCLS_CHOICES:
        if matching := nccl_interfaces(pattern, names):
            address = next(address for name, address in running if name == matching[0])
            return "" if values.is_loopback(address) else address
    return ""


async def repairs(plan: Plan, assignment: Assignment, events: Events) -> dict[str, str]:
    if assignment.own_addr is None:
        return {}
    known = network.addresses()
    for variable, names in _pinned(plan).items():
        if all(values.is_loopback(address) for name in names for address in known.get(name, ())):
            message = f"{variable} names no interface that other nodes can reach"
            hint = (
                f"unset it, or name {network.interface_of(assignment.own_addr) or 'the interface that leads to them'}"
            )
            finding = Finding("bad-interface", message, hint, severity="warning", host=plan.host.hostname)
            events.emit(Found(finding, once=True))
    if plan.environment.get("GLOO_SOCKET_IFNAME"):
        return {}
    named = dial.look_up(plan.host.hostname)
    await asyncio.wait([named], timeout=_OWN_NAME_TIMEOUT)
    if not (repair := network.gloo_repair(assignment.own_addr, named.result() if named.done() else [])):
        return {}
    interface, because = repair
    events.emit(VariableSet("GLOO_SOCKET_IFNAME", interface, because))
    return {"GLOO_SOCKET_IFNAME": interface}
