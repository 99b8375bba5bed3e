"""What a node's ranks do while no step comes, by samples of their stacks."""

from collections import defaultdict, deque
from collections.abc import Mapping
from enum import IntEnum

from ptlaunch.diagnosis.slow import stack_samples
from ptlaunch.diagnosis.stall import phases
from ptlaunch.model.frames import users_frame
from ptlaunch.model.pace import StackSample

_LINES_OF_A_LOOP = 3
"""A rank that has lately been awake at so many lines is not stuck at one."""
_LATELY = 12
_JUST_NOW = 4
"""Samples, of which there are four in a second."""
_SHORTEST = 1.0
_STEPS_OF_A_PAUSE = 2.0
"""A step that takes less than both of these longer than usual is just a slow one."""
_LONGEST_UNREPORTED = 60.0
"""A longer stall would have been reported. So the job makes steps that cannot be counted, as in a CUDA graph."""


class Doing(IntEnum):
    """Of what a node's ranks do at one moment, the highest counts."""

    IDLE = 0
    BUSY = 1
    AFTER_A_SAVE = 2
    """It has saved, and has not gone back to training. It may upload the file."""
    WITHOUT_GRADIENTS = 3
    """It is at a line of such a loop. It may evaluate, though it is never seen to move."""
    RUNNING_THE_MODEL = 4
    """In a loop, as an evaluation does that has no function of its own."""
    ENDING = 5
    EVALUATING = 6
    SAVING = 7
    COMPILING = 8


_BY_NAME = {Doing.COMPILING: "compiling", Doing.SAVING: "saving", Doing.EVALUATING: "evaluating"}
_BY_TASK = {"compiling": Doing.COMPILING, "building an extension": Doing.COMPILING, "saving": Doing.SAVING}
_BY_ASIDE = {"saving": Doing.SAVING, "evaluating": Doing.EVALUATING}


class Pause:
    """The time since the last step."""

    def __init__(self) -> None:
        self.seconds: dict[Doing, float] = defaultdict(float)
        self.savers: set[int] = set()
        self.evaluators: set[int] = set()
        """The ranks that are now in a loop without gradients."""
        self.was_reported = False
        """As a stall."""
        self.has_work_aside = False
        """A rank has slept while a thread or a child of its own worked."""
        self._lately: dict[int, deque[StackSample]] = defaultdict(lambda: deque(maxlen=_LATELY))

    def add(self, seconds: float, samples: Mapping[int, StackSample], is_ending: bool) -> bool:
        """`samples` has each rank's latest. True if they show why no step comes."""
        for rank, seen in samples.items():
            self._lately[rank].append(seen)
        highest = max((self._doing(rank, seen) for rank, seen in samples.items()), default=Doing.BUSY)
        self.seconds[max(highest, Doing.ENDING) if is_ending else highest] += seconds
        return highest > Doing.BUSY or any(map(self._is_in_a_loop, samples))

    def _doing(self, rank: int, seen: StackSample) -> Doing:
        named = _BY_TASK.get(phases.task_in(seen.stack) or "") or _BY_ASIDE.get(stack_samples.aside(seen.stack) or "")
        if named:
            return named
        if any(_runs_forward(one) for one in self._lately[rank]) and self._is_in_a_loop(rank):
            return Doing.RUNNING_THE_MODEL
        if rank in self.evaluators and not phases.distributed_call(seen.stack):
            return Doing.WITHOUT_GRADIENTS
        if rank in self.savers and self._is_still_aside(seen):
            return Doing.AFTER_A_SAVE
        moves = len({one.counts for one in self._lately[rank]}) > _LATELY // 2
        return Doing.BUSY if _is_awake(seen) or moves else Doing.IDLE

    def _is_still_aside(self, seen: StackSample) -> bool:
        """For a rank that has saved: it is neither back at training, nor where a rank is that has not saved."""
        of_others = (lately[-1].stack for rank, lately in self._lately.items() if rank not in self.savers)
        is_training = seen.activity != "working" or stack_samples.is_in_the_model(seen.stack)
        return not is_training and seen.stack not in of_others

    def _is_in_a_loop(self, rank: int) -> bool:
        """True if it is awake now and then, and not at one line. Within the model, two lines are enough."""
        lately = list(self._lately[rank])
        awake = [one for one in lately if _is_awake(one)]
        places = {one.stack[0] if _runs_forward(one) else users_frame(one.stack) for one in awake}
        enough = _LINES_OF_A_LOOP - any(map(_runs_forward, awake))
        return len(places) >= enough and any(map(_is_awake, lately[-_JUST_NOW:]))

    def divide(self, length: float, usual: float | None, steps: int) -> dict[str, float]:
        """Shares it out among the fields of `Spent`. `steps` have ended it, and each usually takes `usual` seconds."""
        extra = length if usual is None else max(0.0, length - steps * usual)
        named = {name: self.seconds[doing] for doing, name in _BY_NAME.items()} | {"ending": self.seconds[Doing.ENDING]}
        scale = min(1.0, extra / sum(named.values())) if any(named.values()) else 0.0
        shares = defaultdict(float, {name: seconds * scale for name, seconds in named.items()})
        rest = extra - sum(shares.values())
        is_long = rest > max(_SHORTEST, _STEPS_OF_A_PAUSE * (usual or 0.0))
        if usual is None and steps and not self.was_reported:
            shares["stepping"] += rest
        elif is_long:
            self._share_out(rest, shares, has_ended=steps > 0)
        elif any(named.values()):  # the samples are a moment apart
            shares[max(named, key=named.__getitem__)] += rest
        else:
            shares["saving" if self.savers else "stepping" if steps else "unknown"] += rest
        shares["stepping"] += length - extra
        return shares

    def _share_out(self, rest: float, shares: dict[str, float], has_ended: bool) -> None:
        is_an_evaluation = self.seconds[Doing.RUNNING_THE_MODEL] > rest / 4  # few samples can miss its other lines
        is_a_stall = self.was_reported or (rest < _LONGEST_UNREPORTED and not self.has_work_aside)
        names = {
            Doing.IDLE: "stalled" if is_a_stall else "unknown",
            Doing.BUSY: "stalled" if self.was_reported else "evaluating" if is_an_evaluation else "unknown",
            Doing.AFTER_A_SAVE: "stalled" if self.was_reported else "saving" if has_ended else "unknown",
            Doing.WITHOUT_GRADIENTS: "stalled" if self.was_reported else "evaluating" if has_ended else "unknown",
            Doing.RUNNING_THE_MODEL: "evaluating",
        }
        seen = sum(self.seconds[doing] for doing in names)
        for doing, name in names.items():
            shares[name] += rest * self.seconds[doing] / seen if seen else 0.0
        shares["unknown"] += 0.0 if seen else rest


def _is_awake(seen: StackSample) -> bool:
    return not seen.is_asleep and seen.activity != "waiting"


def _runs_forward(seen: StackSample) -> bool:
    return stack_samples.is_in_the_model(seen.stack) and not stack_samples.is_in_backward(seen.stack)
