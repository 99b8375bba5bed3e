"""Adds to the plan what the first look at the hardware has shown."""

from dataclasses import replace

from ptlaunch.diagnosis.hardware import fabric, gpu_health
from ptlaunch.diagnosis.hardware.gpu_health import Kind
from ptlaunch.host import fabric as host_fabric
from ptlaunch.model import exits
from ptlaunch.model.finding import Outcome
from ptlaunch.model.hardware import Fabric
from ptlaunch.model.plan import Plan


def add_to(plan: Plan) -> Plan:
    gpus, host = plan.host.gpus, plan.host.hostname
    are_shared = plan.nproc > gpus.visible
    signs = [*gpu_health.standing(gpus, has_several_ranks(plan)), *gpu_health.at_the_start(gpus, are_shared)]
    if plan.settings.gpu_checks != "enforce":
        signs = gpu_health.as_warnings(signs) if plan.settings.gpu_checks == "warn" else []
    warnings = [gpu_health.warning(sign, host) for sign in signs if sign.kind is not Kind.FAULTY]
    plan = replace(plan, warnings=(*plan.warnings, *warnings, *fabric.of_one_node(fabric_in_use(plan), host)))
    if fault := gpu_health.fault([sign for sign in signs if sign.kind is Kind.FAULTY], host):
        return replace(plan, fault=Outcome(exits.FAULTY_NODE, replace(fault, node_rank=plan.topology.node_rank)))
    return plan


def has_several_ranks(plan: Plan) -> bool:
    return plan.topology.nnodes_max > 1 or plan.nproc != 1


def fabric_in_use(plan: Plan) -> Fabric:
    """With only the ports that the job may use."""
    if plan.topology.nnodes_max == 1 or not (plan.host.gpus.visible or plan.host.foreign_accelerator):
        return Fabric()
    found = host_fabric.read()
    return replace(found, ports=fabric.for_nccl(found.ports, plan.host.nccl_settings))
