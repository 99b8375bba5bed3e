"""Decides how often a command runs. That is done once, before it starts, by the five lines of the manual's rule."""

from ptlaunch.model.plan import LIGHTNING, Decision, Rule, Scan, Topology
from ptlaunch.model.settings import Settings
from ptlaunch.plan import launching

ONLY_TOOLS = Decision(Rule.ONLY_TOOLS, "it has only tools that do not train")


def decide(
    settings: Settings, topology: Topology, nproc: int, scan: Scan, is_torchrun: bool, is_entrypoint: bool
) -> Decision:
    """A command of only tools never comes here, since it needs no plan."""
    if told := _as_told(settings, topology, is_torchrun):
        return told
    has_roll_call = not launching.keeps_rendezvous(settings, topology)
    is_left_to_itself = is_entrypoint and nproc == 1 and settings.nproc_per_node in (None, "auto")
    if launcher := scan.launcher or _lightning_if_it_must_spawn(scan, nproc, topology, settings, is_left_to_itself):
        if not has_roll_call and topology.node_rank is None:
            return Decision(Rule.AS_TOLD, "torchrun's own rendezvous gives out the ranks")
        return Decision(Rule.STARTS_RANKS, f"it starts its own ranks with {launcher}", runs_per_node=True)
    can_be_held = has_roll_call and not (settings.no_probe or settings.virtual_local_rank)
    if is_entrypoint and nproc != 1 and can_be_held:
        return _behind_the_entrypoint(settings, scan)
    return Decision(Rule.ANYTHING_ELSE, "no launcher was found in it")


def _behind_the_entrypoint(settings: Settings, scan: Scan) -> Decision:
    if settings.nproc_per_node not in (None, "auto"):  # which Kubeflow sets for every job
        return Decision(Rule.ANYTHING_ELSE, f"{settings.given['nproc_per_node']} gives a count")
    if scan.shows_rank:
        return Decision(Rule.ANYTHING_ELSE, "its text shows that it reads a rank or joins a world")
    if scan.blind_spot:
        reason = f"ptlaunch cannot tell whether it asks for its rank, since {scan.blind_spot}"
        return Decision(Rule.ANYTHING_ELSE, reason, is_for_want_of_knowledge=True)
    return Decision(Rule.UNTIL_IT_ASKS, "no count is given, and its text does not show that it needs a rank")


def _as_told(settings: Settings, topology: Topology, is_torchrun: bool) -> Decision | None:
    for name in ("per_node", "per_worker", "local_rank_arg"):
        if getattr(settings, name):
            reason = f"{settings.given[name].source} is given"
            return Decision(Rule.AS_TOLD, reason, runs_per_node=settings.per_node, is_an_order=True)
    if is_torchrun:
        return Decision(Rule.AS_TOLD, "it is a torchrun command", is_an_order=True)
    return Decision(Rule.AS_TOLD, "the scheduler starts one task per worker") if topology.task else None


def _lightning_if_it_must_spawn(
    scan: Scan, nproc: int, topology: Topology, settings: Settings, is_left_to_itself: bool
) -> str | None:
    """Under torchrun it refuses a world of any other size than its own, or with one device trains in each worker.

    `is_left_to_itself` means one process on the node in either case, so whatever size it wants costs nothing to allow.
    """
    if not scan.has_lightning or topology.resizable:
        return None
    if scan.lightning_ranks is None:
        return LIGHTNING if is_left_to_itself else None
    if scan.lightning_ranks == 1 and (settings.nproc_per_node or topology.nnodes_max > 1):
        return None
    return None if scan.lightning_ranks == nproc * topology.nnodes_max else LIGHTNING
