"""Divides a rank's samples into steps, so that a few long ones, such as checkpoints, can be set aside."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from ptlaunch.diagnosis.slow import stack_samples
from ptlaunch.model.pace import StackSample

_LONG = 3
_LONGISH = 1.5
"""Times the median step."""
_STUDENTS_T = 5
"""Roughly by how much three standard errors widen, times the degrees of freedom."""
_RARE = 1 / 9
"""A loader with eight workers that cannot keep up makes every eighth step long."""


@dataclass(frozen=True)
class Steps:
    count: int
    is_ordinary: list[bool]
    """For each sample."""
    ordinary_rate: float | None
    jitter: float
    """See `Profile.jitter`."""


def divide(seen: Sequence[StackSample]) -> Steps:
    """Steps that are shorter than the time between two samples count as one."""
    starts = _starts(seen)
    steps = [range(start, end) for start, end in zip([0, *starts], [*starts, len(seen)], strict=True)]
    is_ordinary = [True] * len(seen)
    for step in (*_few_long(steps), *_doubtful(steps)):
        is_ordinary[step.start : step.stop] = [False] * len(step)
    whole = [step for step in steps[1:-1] if is_ordinary[step.start]]
    operations = sum(sum(seen[step.stop].counts) - sum(seen[step.start].counts) for step in whole)
    seconds = sum(seen[step.stop].time - seen[step.start].time for step in whole)
    jitter = _jitter([seen[step.start : step.stop] for step in whole])
    return Steps(len(starts), is_ordinary, operations / seconds if seconds > 0 else None, jitter)


def _jitter(steps: Sequence[Sequence[StackSample]]) -> float:
    """The samples of one step are not independent, so the share's variance is taken between steps."""
    total = sum(map(len, steps))
    if len(steps) < 2:
        return 0.0
    waits = [sum(one.activity == "waiting" for one in step) for step in steps]
    share = sum(waits) / total
    between_steps = sum((wait - share * len(step)) ** 2 for wait, step in zip(waits, steps, strict=True)) / total**2
    of_sampling = share * (1 - share) / total
    for_few_steps = 1 + _STUDENTS_T / (len(steps) - 1)
    return round(math.sqrt(max(0.0, between_steps - of_sampling)) * for_few_steps, 4)


def _few_long(steps: Sequence[range]) -> list[range]:
    """On a noisy machine many are somewhat long, and then the measure grows."""
    limit = _LONG * max(1, statistics.median(map(len, steps)))
    while len(long := [step for step in steps if len(step) > limit]) > max(2, _RARE * len(steps)):
        limit *= 2
    return long


def _doubtful(steps: Sequence[range]) -> list[range]:
    """The first and last are cut off, so their true length is unknown. And no single step shows a lasting trouble."""
    limit = _LONGISH * max(1, statistics.median(map(len, steps)))
    return [step for step in (steps[0], steps[-1], max(steps, key=len)) if len(step) > limit]


def _starts(seen: Sequence[StackSample]) -> list[int]:
    """A step has begun once the counts have changed, unless by DDP's buckets or FSDP's layers, inside the model."""
    starts: list[int] = []
    counts = seen[0].counts if seen else ()
    was_in_backward = False
    for index, one in enumerate(seen):
        is_in_backward = stack_samples.is_in_backward(one.stack)
        is_between_steps = not stack_samples.is_in_the_model(one.stack) or (was_in_backward and not is_in_backward)
        if one.counts != counts and is_between_steps:
            starts.append(index)
            counts = one.counts
        was_in_backward = is_in_backward
    return starts
