"""With one task for each worker, every torchrun has one worker, and takes it for local rank 0. This puts that right."""

from ptlaunch.model.plan import Assignment, Plan

_MASK = "CUDA_VISIBLE_DEVICES"
SHARED_BINDINGS = ("exclusive", "core-complex")
"""They divide a NUMA node's cores by a GPU's place in the list, and each task has its own first."""


def for_torchrun(plan: Plan, assignment: Assignment) -> dict[str, str]:
    """--virtual-local-rank and --numa-binding both take the first visible GPU, so the task's own goes first."""
    if not (assignment.task and (plan.settings.virtual_local_rank or plan.settings.numa_binding)):
        return {}
    if gpus := _gpus(plan):
        own = assignment.task.local_rank % len(gpus)
        return {_MASK: ",".join(gpus[own:] + gpus[:own])}
    has_no_mask = _MASK not in plan.environment
    return {_MASK: str(assignment.task.local_rank)} if plan.settings.virtual_local_rank and has_no_mask else {}


def for_the_worker(plan: Plan, assignment: Assignment) -> dict[str, str]:
    if not (task := assignment.task):
        return {}
    is_virtual = plan.settings.virtual_local_rank
    known = {
        "LOCAL_RANK": 0 if is_virtual else task.local_rank,
        "LOCAL_WORLD_SIZE": task.local_size,
        "GROUP_RANK": task.machine_rank,
        "GROUP_WORLD_SIZE": task.machines,
        _MASK: ",".join(_gpus(plan)) if for_torchrun(plan, assignment) and not is_virtual else None,
    }
    return {name: str(value) for name, value in known.items() if value is not None}


def numa_binding(plan: Plan, assignment: Assignment) -> str | None:
    mode = plan.settings.numa_binding
    return "node" if assignment.task and mode in SHARED_BINDINGS else mode


def _gpus(plan: Plan) -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them."""
    count = plan.host.gpus.visible
    if _MASK not in plan.environment:
        return list(map(str, range(count)))
    entries = [entry.strip() for entry in plan.environment[_MASK].split(",") if entry.strip()]
    return entries[: count or None]
