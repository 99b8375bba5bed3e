"""torchrun's command line for one attempt."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ptlaunch.model import exits, phrases
from ptlaunch.model.plan import Assignment, Plan
from ptlaunch.model.settings import OPTIONS, spelling
from ptlaunch.plan import tasks

MODULE = "torch.distributed.run"


def planned_assignment(plan: Plan) -> Assignment:
    """The assignment as far as it is known without the network."""
    topology = plan.topology
    run_id = topology.job.text if topology.job else "none"
    port = plan.launching.planned_store_port(plan)
    return Assignment(
        0, topology.node_rank, topology.nnodes_max, topology.master_addr, port, run_id, task=topology.task
    )


def command_line(
    plan: Plan, assignment: Assignment, rendezvous: Mapping[str, str], stand_in: Sequence[str], log_dir: str | None
) -> list[str]:
    """The whole command. Without a `stand_in` in front of each worker, `env` gives it what torchrun cannot."""
    options = {
        "nproc_per_node": "1" if assignment.task else str(plan.nproc),
        **rendezvous,
        "rdzv_id": assignment.run_id,
    }
    if log_dir and not writes_logs(plan):
        options["log_dir"] = log_dir  # otherwise every attempt leaves a folder in /tmp
    words = [f"{spelling(name)}={value}" for name, value in options.items()]
    settings = replace(plan.settings, numa_binding=tasks.numa_binding(plan, assignment))
    for name, option in OPTIONS.items():
        if option.owner == "torchrun" and (value := getattr(settings, name)):
            words.append(spelling(name) if value is True else f"{spelling(name)}={value}")
    if not stand_in and (variables := tasks.for_the_worker(plan, assignment)):
        stand_in = ["env", *(f"{name}={value}" for name, value in variables.items())]
    # After `--` torchrun takes no argument for its own, but it still reads each as a template in which `$$` means `$`.
    # Only the arguments of a torchrun command were written for that.
    worker = [*stand_in, *plan.command.argv]
    literal = len(stand_in) + (plan.command.target or 0) + 1 if plan.is_torchrun else len(worker)
    worker[1:literal] = (word.replace("$", "$$") for word in worker[1:literal])
    if flag := plan.settings.local_rank_arg:
        number = assignment.task.local_rank if assignment.task else "${local_rank}"
        worker.insert(len(stand_in) + (plan.command.target or 0) + 1, f"--{flag.lstrip('-')}={number}")
    return [plan.host.python, "-u", "-m", MODULE, *words, "--no-python", "--", *worker]


def writes_logs(plan: Plan) -> bool:
    settings = plan.settings
    return bool(
        settings.log_dir or settings.redirects or settings.tee or settings.local_ranks_filter or settings.logs_specs
    )


def static_options(assignment: Assignment) -> dict[str, str]:
    return {
        "nnodes": str(assignment.nnodes),
        "node_rank": str(assignment.node_rank or 0),
        "master_addr": f"[{assignment.store_addr}]" if ":" in assignment.store_addr else assignment.store_addr,
        "master_port": str(assignment.store_port),
    }


def rendezvous_options(plan: Plan, assignment: Assignment) -> dict[str, str]:
    settings, topology = plan.settings, plan.topology
    conf = dict(settings.rdzv_conf or {})
    timeout = str(max(1, math.ceil(settings.join_timeout)))
    if is_static(plan):
        options = static_options(assignment)
        conf.setdefault("timeout", timeout)
    else:
        options = {
            "nnodes": f"{topology.nnodes_min}:{topology.nnodes_max}",
            "rdzv_backend": topology.rdzv_backend,
            "rdzv_endpoint": phrases.endpoint(assignment.store_addr, assignment.store_port),
        }
        if topology.rdzv_backend == "c10d":
            conf.setdefault("is_host", str(int(assignment.hosts_store)))  # torchrun guesses once, from names
            conf.setdefault("join_timeout", timeout)
        if address := settings.local_addr or assignment.own_addr:  # peers often cannot resolve a pod's host name
            options["local_addr"] = address
    if conf:
        options["rdzv_conf"] = ",".join(f"{key}={value}" for key, value in conf.items())
    known = plan.host.torch.options if plan.host.torch else frozenset()
    if "--shutdown-timeout" in known:
        options["shutdown_timeout"] = str(math.ceil(settings.shutdown_timeout))
    if settings.exec and settings.signals_to_handle and "--signals-to-handle" in known:
        options["signals_to_handle"] = ",".join(map(exits.signal_name, settings.signals_to_handle))
    return options | {"max_restarts": str(settings.max_restarts)}


def is_static(plan: Plan) -> bool:
    return plan.topology.node_rank is not None and not plan.topology.external
