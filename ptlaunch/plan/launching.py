"""The ways of launching. `choose` picks one for the plan, and all that differs between them is here."""

import math
from collections.abc import Sequence

from ptlaunch.model import phrases
from ptlaunch.model.plan import Assignment, Launching, Plan, Topology
from ptlaunch.model.settings import OPTIONS, Settings
from ptlaunch.plan import tasks, torchrun

_OF_THE_JOB = (
    *("nproc_per_node", "nnodes", "node_rank", "master_addr", "master_port", "max_restarts"),
    *("rdzv_backend", "rdzv_endpoint"),
)
"""ptlaunch acts on these options for the whole job, so a torchrun inside the command must not do so again."""


def keeps_rendezvous(settings: Settings, topology: Topology) -> bool:
    return settings.exec or topology.external or (settings.no_roll_call and topology.nnodes_max > 1)


def choose(settings: Settings, topology: Topology, runs_per_node: bool) -> Launching:
    meeting = OwnRendezvous() if keeps_rendezvous(settings, topology) else RollCall()
    return PerNode(meeting) if runs_per_node else meeting


class RollCall(Launching):
    """The lead forms each attempt, and a fresh static torchrun starts it."""

    has_roll_call = True
    torchrun_supervises = False
    script_starts_ranks = False

    def planned_store_port(self, plan: Plan) -> int:
        return plan.settings.store_port or plan.topology.master_port

    def command_line(
        self, plan: Plan, assignment: Assignment, stand_in: Sequence[str], log_dir: str | None
    ) -> list[str]:
        rendezvous = torchrun.static_options(assignment) | {"max_restarts": "0"}
        return torchrun.command_line(plan, assignment, rendezvous, stand_in, log_dir)

    def environment(self, plan: Plan, assignment: Assignment) -> dict[str, str]:
        return {**plan.environment, **tasks.for_torchrun(plan, assignment)}

    def worker_variables(self, plan: Plan, assignment: Assignment) -> dict[str, str]:
        restarts = {
            "TORCHELASTIC_RESTART_COUNT": str(assignment.attempt),
            "TORCHELASTIC_MAX_RESTARTS": str(assignment.max_restarts),
        }
        return tasks.for_the_worker(plan, assignment) | restarts


class OwnRendezvous(Launching):
    """One torchrun meets the other nodes and restarts the workers. To the member, that is one long attempt."""

    has_roll_call = False
    torchrun_supervises = True
    script_starts_ranks = False

    def planned_store_port(self, plan: Plan) -> int:
        return plan.topology.master_port

    def command_line(
        self, plan: Plan, assignment: Assignment, stand_in: Sequence[str], log_dir: str | None
    ) -> list[str]:
        return torchrun.command_line(plan, assignment, torchrun.rendezvous_options(plan, assignment), stand_in, log_dir)

    def environment(self, plan: Plan, assignment: Assignment) -> dict[str, str]:
        variables = {**plan.environment, **tasks.for_torchrun(plan, assignment)}
        if not torchrun.is_static(plan):
            variables.setdefault("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")  # with a shared store, a scale-up deadlocks
        return variables

    def worker_variables(self, plan: Plan, assignment: Assignment) -> dict[str, str]:
        return tasks.for_the_worker(plan, assignment)


class PerNode(Launching):
    """The command runs once on each node, with no torchrun. The nodes meet in one of the other two ways."""

    script_starts_ranks = True

    def __init__(self, meeting: Launching) -> None:
        self._meeting = meeting
        self.has_roll_call = meeting.has_roll_call
        self.torchrun_supervises = meeting.torchrun_supervises

    def planned_store_port(self, plan: Plan) -> int:
        return self._meeting.planned_store_port(plan)

    def command_line(
        self, plan: Plan, assignment: Assignment, stand_in: Sequence[str], log_dir: str | None
    ) -> list[str]:
        return [*stand_in, *plan.command.argv]

    def environment(self, plan: Plan, assignment: Assignment) -> dict[str, str]:
        shape = {
            "NNODES": str(assignment.nnodes),
            "NODE_RANK": str(assignment.node_rank),
            "NPROC_PER_NODE": str(plan.nproc),
            "MASTER_ADDR": assignment.store_addr,
            "MASTER_PORT": str(assignment.store_port),
        }
        variables = {
            **plan.environment,
            **shape,
            **_rank_and_size(plan, assignment),
            **_for_a_torchrun(plan, assignment, shape),
        }
        if not plan.settings.nproc_per_node and plan.environment.get("NPROC_PER_NODE"):  # the user's own
            variables["NPROC_PER_NODE"] = plan.environment["NPROC_PER_NODE"]
        return variables

    def worker_variables(self, plan: Plan, assignment: Assignment) -> dict[str, str]:
        return self._meeting.worker_variables(plan, assignment)


def _rank_and_size(plan: Plan, assignment: Assignment) -> dict[str, str]:
    """As an operator gives them, unless the command does without. Many a plain script takes them for a worker's."""
    scan, inherited = plan.scan, plan.inherited
    has_no_known_launcher = not (scan.launcher or scan.has_lightning)
    are_wanted = has_no_known_launcher or scan.needs_rank or (scan.may_read_rank and assignment.nnodes > 1)
    variables = {"RANK": str(assignment.node_rank), "WORLD_SIZE": str(assignment.nnodes)}
    if inherited.get("WORLD_SIZE") == str(assignment.nnodes * plan.nproc):
        variables["WORLD_SIZE"] = inherited["WORLD_SIZE"]  # this operator counts ranks
    return {name: value for name, value in variables.items() if are_wanted or name in inherited}


def _for_a_torchrun(plan: Plan, assignment: Assignment, shape: dict[str, str]) -> dict[str, str]:
    """The job's shape, and the options that are torchrun's own affair."""
    settings = plan.settings
    options = dict(shape)
    if assignment.nnodes > 1 or settings.rdzv_endpoint:  # without one, `tune run` keeps to its own node
        options["RDZV_ENDPOINT"] = phrases.endpoint(assignment.store_addr, assignment.store_port)
    elif not (plan.topology.master_port or settings.store_port):  # two at once could not share one
        del options["MASTER_PORT"]
    for name, option in OPTIONS.items():
        value, inherited = getattr(settings, name), plan.inherited.get(f"PET_{name.upper()}")
        if option.owner == "torchrun" and value:
            options[name.upper()] = "1" if value is True else value
        elif option.owner == "shared" and name not in _OF_THE_JOB and inherited is not None:
            options[name.upper()] = inherited
    if "shutdown_timeout" in settings.given:
        options["SHUTDOWN_TIMEOUT"] = str(math.ceil(settings.shutdown_timeout))
    return {f"PET_{name}": value for name, value in options.items()}
