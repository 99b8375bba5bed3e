"""A job in which nobody waits for anybody, and nobody works."""

from collections.abc import Sequence
from dataclasses import replace

from ptlaunch.diagnosis.failure import deaths
from ptlaunch.diagnosis.stall import collectives, places, stalls, waits
from ptlaunch.model import phrases
from ptlaunch.model.finding import Finding
from ptlaunch.model.ranks import RankView

_IF_MEANT = "if the job rightly waits, as for a service, raise --stall-report and any --hang-timeout"


def explain(ranks: Sequence[RankView], limit: float) -> Finding | None:
    """A finding if every rank is known to have been idle for `limit` seconds."""
    alive = [view for view in ranks if view.phase not in ("finished", "failed")]
    if not alive or places.unseen(ranks) or not any(view.sample.trains for view in alive):
        return None
    idle = min(map(idle_seconds, alive))
    if idle < limit:
        return None
    suspects = _suspects(ranks, alive)
    message = f"no rank has moved or worked for {phrases.seconds(idle)}"
    if suspects:
        message += f": {places.lines(suspects)[0]}"
    numbers = {view.rank for view in suspects}
    others = [view for view in ranks if view.rank not in numbers]
    on_gpus = [view for view in alive if waits.may_wait_unseen(view)]
    evidence = (*places.lines(others), *places.lines_on_the_recorder(on_gpus))
    finding = Finding("no-progress", message, _hint(suspects, alive), evidence)
    stand_out = len(suspects) < len(ranks) or len(ranks) == 1
    return stalls.with_exceptions(suspects[0].blame(finding) if suspects and stand_out else finding, ranks)


def idle_seconds(view: RankView) -> float:
    """0 where it cannot be told."""
    stillness = view.stillness
    if stillness.unanswered and not view.condition:  # it may be moving unseen
        return 0.0
    if stillness.wakes_soon or view.sample.busy_with == "at a prompt":
        return 0.0
    if view.sample.doing == "gpu-wait" and view.sample.uses_nccl and not waits.has_stayed(view):  # its waits do end
        return 0.0
    if view.sample.doing == "destroy" and view.sample.uses_nccl:  # ProcessGroupNCCL2 spins there, which is no work
        stillness = replace(stillness, idle=max(stillness.idle, stillness.same_place))
    if stillness.gpu_idle is not None:
        return min(stillness.idle, stillness.gpu_idle)
    if waits.may_wait_for_gpu(view) and not view.sample.hides_operations:  # no collective holds it, so a kernel does
        return 0.0
    return stillness.idle


def _suspects(ranks: Sequence[RankView], alive: Sequence[RankView]) -> list[RankView]:
    """The ranks to start with, if they all stand in one place. One that waits for its GPU may wait for them."""
    suspects = [view for view in alive if not waits.may_wait_unseen(view)]
    if not suspects:
        gone = [view for view in ranks if view.phase == "finished"]
        suspects = gone if len(gone) < len(alive) else []
    return suspects if len({places.doing(view) for view in suspects}) == 1 else []


def _hint(suspects: Sequence[RankView], alive: Sequence[RankView]) -> str:
    if any(view.has_an_unknown_end for view in suspects):
        return deaths.WRAPPER_HINT
    if any(view.phase == "finished" or view.sample.doing == "destroy" for view in suspects):
        return collectives.SAME_CALLS_HINT
    if all(map(waits.may_wait_unseen, alive)):
        return "suspect the network or a GPU, or ranks that do not make the same collective calls"
    if any(view.sample.in_loader for view in suspects):
        return f"look at that line, and at the storage behind it; {_IF_MEANT}"
    if any(view.sample.busy_with == "building an extension" for view in suspects):
        return "a job that was killed may have left a file named `lock` in the build folder; remove it"
    if any(view.sample.doing == "exit" for view in suspects):
        return "end threads and child processes before the script ends, or make them daemons, and empty their queues"
    return f"look there for a lock, or a call with no time limit; {_IF_MEANT}"
