"""What one sample of a main thread says, and what a run of them does."""

import functools
import re
import statistics
from collections.abc import Sequence
from typing import Literal

from ptlaunch.diagnosis.stall import phases
from ptlaunch.model.frames import Frame
from ptlaunch.model.pace import Activity, RankWindow, StackSample
from ptlaunch.model.ranks import Group, Pace
from ptlaunch.model.readings import RawStackSample

_AUTOGRAD = "torch/autograd/"
_FORWARD = "torch/nn/modules/module.py"
_TRANSFERS = ("send", "recv", "isend", "irecv", "batch_isend_irecv")
_PIPELINES = ("torch/distributed/pipelining/", "/pipeline_parallel/p2p_communication.py", "deepspeed/runtime/pipe/")
_ASIDE = re.compile(r"(^|_)(save|eval|evaluate|evaluation|validate|validation)(_|$)|^(write_|do_)?(checkpoint|ckpt)$")


@functools.lru_cache(maxsize=4096)
def _frame(text: str) -> Frame:
    line, _, rest = text.partition(" ")
    function, _, file = rest.partition(" in ")
    return Frame(file, int(line) if line.isdecimal() else 0, function)


def read(stack_sample: RawStackSample, groups: Sequence[Group], was_asleep: bool, now: float) -> StackSample:
    stack = tuple(map(_frame, stack_sample.stack))
    call = phases.distributed_call(stack)
    activity: Activity = "working"
    if phases.is_loading(stack):
        activity = "loading"
    elif call or _waits_in_c(stack, stack_sample.callee, groups, was_asleep):
        activity = "waiting"
    counts = tuple(count or 0 for count in stack_sample.counts)
    transfers = stack_sample.queued_a_transfer or any(map(_is_of_a_pipeline, stack))
    return StackSample(now, counts, stack, activity, transfers, is_asleep=was_asleep and not is_in_backward(stack))


def _waits_in_c(stack: Sequence[Frame], callee: str | None, groups: Sequence[Group], was_asleep: bool) -> bool:
    if not (stack and groups):
        return False
    if any(group.nccl for group in groups):
        return callee in phases.GPU_WAITS
    # On gloo, DDP waits at the end of the backward pass, which on a CPU runs in the main thread.
    return callee == "wait" or (was_asleep and _AUTOGRAD in stack[0].file)


def _is_of_a_pipeline(frame: Frame) -> bool:
    is_a_transfer = frame.function in _TRANSFERS and frame.file.endswith(phases.C10D)
    return is_a_transfer or any(path in frame.file for path in _PIPELINES)


def is_in_backward(stack: Sequence[Frame]) -> bool:
    return any(frame.function == "backward" and _AUTOGRAD in frame.file for frame in stack)


def is_in_the_model(stack: Sequence[Frame]) -> bool:
    return is_in_backward(stack) or any(frame.file.endswith(_FORWARD) for frame in stack)


def is_aside(stack: Sequence[Frame]) -> bool:
    return aside(stack) is not None


def aside(stack: Sequence[Frame]) -> Literal["saving", "evaluating"] | None:
    """By the name of its innermost such function. In libraries, `checkpoint` recomputes activations."""
    for frame in stack:
        is_of_training = "train" in frame.function or "activation" in frame.file
        if _ASIDE.search(frame.function) and not is_of_training and (frame.is_users or frame.function != "checkpoint"):
            return "evaluating" if "eval" in frame.function or "valid" in frame.function else "saving"
    return None


def rate(seen: Sequence[StackSample]) -> float | None:
    first, last = seen[0], seen[-1]
    if not any(last.counts) or last.time <= first.time:
        return None
    return round(max(0, sum(last.counts) - sum(first.counts)) / (last.time - first.time), 4)


def _share(seen: Sequence[StackSample], activity: Activity) -> float:
    return round(sum(one.activity == activity for one in seen) / len(seen), 3)


def pace(seen: Sequence[StackSample], own_gpu_share: float, stands_still: bool = False) -> Pace:
    """`own_gpu_share` is what an NCCL rank would wait even if it were the last."""
    waiting = max(0.0, _share(seen, "waiting") - own_gpu_share)
    if not stands_still:
        return Pace(rate(seen), round(waiting, 3), _share(seen, "loading"))
    asleep = sum(one.is_asleep and one.activity == "working" for one in seen) / len(seen)
    return Pace(None, _share(seen, "waiting"), _share(seen, "loading"), round(asleep, 3))


def window(rank: int, groups: Sequence[Group], seen: Sequence[StackSample], memory_bytes: int | None) -> RankWindow:
    """`seen` has one sample for each slot."""
    moved: dict[str, list[int]] = {}
    if all(len(one.counts) == len(groups) for one in seen):
        for index, group in enumerate(groups):
            counts = [one.counts[index] for one in seen]
            if group.size != 1 and counts[-1] > counts[0]:
                moved[f"{group.name}/{group.first}/{group.size}"] = counts
    return RankWindow(
        rank=rank,
        rate=rate(seen),
        waiting=_share(seen, "waiting"),
        loading=_share(seen, "loading"),
        nccl=any(group.nccl for group in groups),
        memory_bytes=memory_bytes,
        groups=tuple(moved),
        mean_counts=tuple(round(statistics.fmean(counts), 3) for counts in moved.values()),
        operations=tuple(counts[-1] - counts[0] for counts in moved.values()),
    )
