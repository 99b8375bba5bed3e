"""The launcher's questions, and the answers to them. Each question is one byte, made of the flags below."""

from __future__ import annotations

import contextlib
import sys
import time
from typing import Any

from . import errors, frames, groups, recorder, stacks
from .descriptors import StackFile
from .tripwire import Tripwire

PULSE = 0
"""Only counters."""
LOOK = 1
"""Also the main thread's stack, and the groups."""
THREADS = 2
"""Also the other threads."""
CLOSELY = 4
"""Also the call that the main thread is in, the exception or signal that it handles, and gloo's unfinished ones."""
NCCL_ENTRIES = 8
"""Also NCCL's unfinished operations."""
WITHOUT_TORCH = 16
"""Nothing but the threads. A loader's worker has only a fork's copy of its rank's groups, locks and all."""
STACK_SAMPLE = 64
"""Only the counters and the main thread's stack. With CLOSELY, also whether its last operation was a transfer."""
_LONGEST_CODE = 2**15
"""In bytes. Generated code can be longer, and would take too long to read for a sample."""


class Reader:
    def __init__(self, main: int, stack_file: StackFile) -> None:
        self._main, self._stack_file = main, stack_file
        self._tripwire = Tripwire()
        self._last_counts: list[int | None] = []
        self._unfinished: dict[int, tuple[object, list[dict[str, Any]]]] = {}

    def answer(self, question: int) -> dict[str, Any]:
        if question & STACK_SAMPLE:
            return {"only_stacks": True, "stack_sample": self._sample_stack(question)}
        if question & WITHOUT_TORCH:
            return {"only_stacks": True, "look": self._look(THREADS) if question & THREADS else None}
        reading = self.pulse()
        if question != PULSE:
            # What the recorder holds of a moving rank is out of date at once.
            has_moved = reading["counts"] and "recorder" not in reading
            in_groups = self._in_groups(LOOK if has_moved else question)
            reading["look"] = {**self._look(question), **in_groups, "has_run": self._tripwire.has_tripped()}
        return reading

    def pulse(self) -> dict[str, Any]:
        counts = groups.counts()
        reading = {
            "counts": counts,
            "modules": len(sys.modules),
            "has_torch": groups.imported(),
            "main_cpu": self._main_cpu(),
            "takes_signal": self._stack_file.takes_signal(),
        }
        if counts and counts == self._last_counts:
            reading["recorder"] = recorder.digest()
        self._last_counts = counts
        return reading

    def _sample_stack(self, question: int) -> dict[str, Any]:
        stack_sample: dict[str, Any] = {}
        if not question & WITHOUT_TORCH:
            stack_sample["counts"] = groups.counts()
        with contextlib.suppress(frames.Unsafe):
            stack = frames.stacks(self._main).get(self._main, [])
            stack_sample["stack"] = stacks.describe_briefly(stack)
            if stack and stack_sample.get("counts") and len(stack[0].code.co_code) <= _LONGEST_CODE:
                stack_sample["callee"] = stacks.callee(stack[0])
        if question & CLOSELY and stack_sample.get("counts"):
            with contextlib.suppress(Exception):  # the recorder's format is torch's own
                stack_sample["queued_a_transfer"] = _queued_a_transfer()
        return stack_sample

    def last_look(self, error: BaseException | None) -> dict[str, Any]:
        """A reading for a script that is ending, with the exception's traceback as its stack."""
        traceback = error.__traceback__ if error else None
        look = {
            "stack": stacks.describe(stacks.of_traceback(traceback)),
            "handling": errors.describe_origin(error.__context__ if error else None),
            **stacks.describe_failed_call(traceback),
            **self._in_groups(CLOSELY if error else LOOK),
        }
        return {**self.pulse(), "look": look}

    def _main_cpu(self) -> float | None:
        with contextlib.suppress(AttributeError, OSError):
            return time.clock_gettime(time.pthread_getcpuclockid(self._main))
        return None

    def _look(self, question: int) -> dict[str, Any]:
        try:
            return self._from_frames(question)
        except frames.Unsafe:
            return {"dump": self._stack_file.dump().splitlines()} if frames.CAN_DUMP else {}

    def _from_frames(self, question: int) -> dict[str, Any]:
        all_stacks = frames.stacks()
        stack = all_stacks.get(self._main, [])
        look = {"stack": stacks.describe(stack), **stacks.describe_call(stack)}
        if stack:
            look["instruction"] = stack[0].instruction
        if question & THREADS:
            look["threads"] = stacks.describe_threads(all_stacks, self._main)
        if question & CLOSELY and stack:
            look["callee"] = stacks.callee(stack[0])
            look["handling"] = errors.describe_origin(frames.being_handled(self._main))
            look["outside_handler"] = stacks.is_outside_handler(stack)
        return look

    def _in_groups(self, question: int) -> dict[str, Any]:
        described = groups.describe()
        has_begun = groups.has_ever_initialised() or groups.built_an_optimizer()
        look: dict[str, Any] = {"groups": described, "has_begun": has_begun, "world": groups.world()}
        if question & CLOSELY:
            look["unfinished"] = []
        if not described:
            return look
        look["captured_a_graph"] = groups.captured_a_graph()
        with contextlib.suppress(Exception):  # the recorder's format is torch's own
            last_queued, follows_gloo = recorder.last_queued(), recorder.follows_gloo()
            for group in described:
                group["last_recorded"] = last_queued.get(group.get("uid", -1), -1)
                group["recorded"] = group["last_recorded"] >= 0 if group.get("nccl") else follows_gloo
            look["gloo_is_busy"] = recorder.gloo_is_busy()
            if question & CLOSELY:
                look["unfinished"] = self._unfinished_operations(question & NCCL_ENTRIES, described)
        return look

    def _unfinished_operations(self, with_nccl: int, described: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The entries are read once in a stall, however often it is looked at."""
        state = (recorder.digest(), groups.counts())
        if with_nccl not in self._unfinished or self._unfinished[with_nccl][0] != state:
            uids = {group["uid"] for group in described if "uid" in group}
            of_nccl = recorder.unfinished_of_nccl(uids) if with_nccl else []
            self._unfinished[with_nccl] = state, of_nccl + recorder.unfinished_of_gloo()
        return self._unfinished[with_nccl][1]


def _queued_a_transfer() -> bool:
    """NCCL numbers its transfers apart, and records the last number of either kind. gloo counts and never records them.

    A collective is counted a moment before it is recorded, so now and then this is wrong.
    """
    before = groups.counts_of_nccl()
    if not before:
        counted = sum(count or 0 for count in groups.counts())
        return 0 < recorder.queued_on_gloo() < counted
    recorded = recorder.last_queued()
    after = groups.counts_of_nccl() if recorded else {}
    return any(recorded.get(uid, -1) > 0 and not before[uid] - 2 <= recorded[uid] <= after[uid] for uid in after)
