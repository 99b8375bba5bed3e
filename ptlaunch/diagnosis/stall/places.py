"""Where ranks stand, in words."""

from collections import defaultdict
from collections.abc import Sequence

from ptlaunch.model import phrases
from ptlaunch.model.frames import LOADER_WORKER
from ptlaunch.model.ranks import WAITING_PHASES, Condition, RankView

_MOST_PLACES = 5
_TASKS = {"compiling": "compiling (torch.compile)", "saving": "saving a checkpoint", "at a prompt": "reading a prompt"}


def doing(view: RankView) -> str:
    """Follows the rank's name, as in `rank 3 is in the data loader at train.py:7 in main`."""
    at = f" at {view.sample.where}" if view.sample.where else ""
    return _out_of_sight(view, at) or _in_its_code(view, at)


def _out_of_sight(view: RankView, at: str) -> str | None:
    """For a rank that has ended, cannot answer, or is known only from a dump."""
    sample = view.sample
    if view.has_an_unknown_end:
        return "has exited, but its wrapper hides how"
    if view.phase == "finished":
        return "has exited with code 0"
    if view.phase == "failed":
        return "has exited"
    if view.is_from_a_dump and not sample.unfinished:
        return "has no unfinished operation" + (f"; the last was queued{at}" if at else "")
    if sample.busy_with == "awaiting a child" and view.condition in (None, Condition.EXITING):
        return "has finished its script, and waits at its exit for a child process"
    if view.condition:
        return f"is {view.condition.value}{_last_seen(view)}"
    if view.stillness.unanswered:
        return f"does not answer{_last_seen(view)}" if at else "runs no Python that the probe can see"
    return None


def _in_its_code(view: RankView, at: str) -> str:
    sample = view.sample
    if sample.in_loader:
        return f"is in the data loader{at}{_held_up_by(view)}"
    if sample.busy_with and view.phase not in WAITING_PHASES:
        return f"is {_TASKS.get(sample.busy_with, sample.busy_with)}{at}"
    if sample.held_up_by and sample.doing == "exit":
        return f"cannot exit{_held_up_by(view)}"
    if sample.unfinished and sample.unfinished[0].nccl and sample.doing != "call":
        return f"is waiting on {sample.unfinished[0].name}{at}"
    if view.phase in WAITING_PHASES:
        return f"is in {sample.operation or 'a collective'}{at}"
    if sample.doing == "gpu-wait":
        return f"is waiting for the GPU{at}"
    if sample.doing == "destroy":
        return f"is in destroy_process_group{at}"
    return f"is{at}{_held_up_by(view)}" if at else "runs no Python that the probe can see"


def _last_seen(view: RankView) -> str:
    if not view.sample.where:
        return ""
    was_dumped = view.condition and view.stillness.unanswered
    return f", at {view.sample.where}" if was_dumped else f", last seen at {view.sample.where}"


def _held_up_by(view: RankView) -> str:
    thread = view.sample.held_up_by
    if not (thread and thread.frames):
        return ""
    if thread.name == LOADER_WORKER:
        return f", whose worker is at {thread.frames[0]}"
    link = "because" if view.sample.doing == "exit" else "while"
    return f", {link} its thread {thread.name} is at {thread.frames[0]}"


def lines(views: Sequence[RankView]) -> list[str]:
    """One line for each place, the rarest first."""
    return _shortened([f"{subject(found)} {_agreeing(words, found)}" for words, found in _by_place(views)])


def lines_of_absentees(views: Sequence[RankView]) -> list[str]:
    """The same, for ranks that have not made a call."""
    described = []
    for words, found in _by_place(views):
        absence = "has not called it; it" if len(found) == 1 else "have not called it; each"
        described.append(f"{subject(found)} {absence} {words}")
    return _shortened(described)


def _by_place(views: Sequence[RankView]) -> list[tuple[str, list[RankView]]]:
    places: dict[str, list[RankView]] = defaultdict(list)
    for view in views:
        places[doing(view)].append(view)
    return sorted(places.items(), key=lambda place: len(place[1]))


def subject(views: Sequence[RankView]) -> str:
    return views[0].label if len(views) == 1 else phrases.numbered("rank", (view.rank for view in views))


def _agreeing(words: str, views: Sequence[RankView]) -> str:
    if len(views) == 1:
        return words
    if words.startswith("is "):
        return "are " + words.removeprefix("is ")
    if words.startswith("has "):
        return "have " + words.removeprefix("has ")
    return f"each {words}"


def _shortened(described: list[str]) -> list[str]:
    if len(described) <= _MOST_PLACES:
        return described
    return [*described[:_MOST_PLACES], f"and {len(described) - _MOST_PLACES} more places"]


def headline(ranks: Sequence[RankView], waiting: int, waited: float | None, call: str) -> str:
    """`waited` is None after the fact."""
    world = max(len(ranks), ranks[0].world_size)
    if waited is None:
        return f"{waiting} of {world} ranks waited in {call}"
    return f"{waiting} of {world} ranks {'has' if waiting == 1 else 'have'} waited {phrases.seconds(waited)} in {call}"


def unseen(ranks: Sequence[RankView]) -> list[int]:
    return sorted(set(range(min(ranks[0].world_size, 10**6))) - {view.rank for view in ranks})


def lines_of_unseen(numbers: Sequence[int]) -> list[str]:
    return [f"{phrases.numbered('rank', numbers)} cannot be seen from here"] if numbers else []


def lines_on_the_recorder(views: Sequence[RankView]) -> list[str]:
    if not any(view.sample.hides_operations and not view.sample.replays_graphs for view in views):
        return []
    return ["torch's flight recorder has no entries, so it is not known what the ranks have queued"]
