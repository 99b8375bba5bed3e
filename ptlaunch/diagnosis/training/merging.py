"""One attempt as the whole job has seen it, from what each node has."""

from collections.abc import Iterable
from dataclasses import replace

from ptlaunch.diagnosis.training.step_times import made_by_all
from ptlaunch.model.training import Spent, Training

_TAKES_FROM = {
    "first_compiling": ("preparing",),
    "compiling": ("stalled", "unknown", "stepping"),
    "saving": ("stalled", "unknown", "stepping"),
    "evaluating": ("stalled", "unknown"),
    "ending": ("stalled", "unknown", "preparing"),
    "unknown": ("stalled",),
}
"""A node that waits for another does not see why. So what that one has seen takes the place of its lesser claims."""
_AS_RECENT = 1.0


def merged(of_nodes: Iterable[Training | None]) -> Training | None:
    seen = [training for training in of_nodes if training]
    if not seen:
        return None
    stepping = [training for training in seen if training.steps] or seen
    latest = max(training.spent.total for training in stepping)
    recent = [training for training in stepping if training.spent.total >= latest - _AS_RECENT]
    witness = recent[0]
    numbers = [training.steps_before for training in stepping if training.steps_before is not None]
    return replace(
        witness,
        steps=made_by_all([training.steps for training in recent]),
        steps_before=max(numbers, default=None),
        had_state=any(training.had_state for training in seen),
        changed_optimizer=any(training.changed_optimizer for training in seen),
        loaded_from=max((one.loaded_from for one in seen if one.loaded_from is not None), default=None),
        save=max((one.save for one in seen if one.save), key=lambda save: save.steps, default=None),
        spent=_spent(witness.spent, [training.spent for training in stepping]),
    )


def _spent(of_the_witness: Spent, of_all: list[Spent]) -> Spent:
    seconds = dict(vars(of_the_witness))
    for name, lesser in _TAKES_FROM.items():
        wanted = max(getattr(spent, name) for spent in of_all) - getattr(of_the_witness, name)
        for other in lesser:
            taken = min(wanted, seconds[other])
            seconds[other] -= taken
            seconds[name] += taken
            wanted -= taken
    return Spent(**{name: round(value, 3) for name, value in seconds.items()})
