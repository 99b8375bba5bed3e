"""The launcher's questions, and the answers to them. Each question is one byte, made of the flags below."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from . import backends, entries, errors, frames, groups, stacks
from .backends.base import Backend
from .backends.gloo import Gloo
from .descriptors import StackFile
from .frames import Place
from .tripwire import Tripwire

if TYPE_CHECKING:
    StoreRule = Callable[[dict[str, Any], bool], bool]
    """Whether a call of `init_process_group` may host a store, by its arguments and whether `mp.spawn` runs it."""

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


class _Recorded:
    """What the recorders' entries show. They are read once in a stall, however often it is looked at."""

    def __init__(self, state: object, in_use: list[Backend], of_gpus_too: bool) -> None:
        self.state = state
        self.unfinished: list[dict[str, Any]] = []
        self.last_numbers: dict[str, int] = {}
        for recorder in backends.recorders(in_use):
            if of_gpus_too or not recorder.is_of_a_gpu:
                found = recorder.entries_in_a_stall([backend for backend in in_use if backend.recorder is recorder])
                self.unfinished += entries.unfinished(found, recorder.last_completed())
                if recorder.numbers_apart:
                    self.last_numbers.update(entries.last_numbers(found))


class Reader:
    def __init__(self, main: int, stack_file: StackFile, may_host_a_store: StoreRule) -> None:
        self._main, self._stack_file = main, stack_file
        self._may_host_a_store = may_host_a_store
        self._tripwire = Tripwire()
        self._last_counts: list[int | None] = []
        self._recorded: dict[bool, _Recorded] = {}
        """What was last read, with the GPUs' recorders and without them."""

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
            reading["recorder"] = _digest(groups.in_use())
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
        stack = stacks.of_traceback(traceback)
        look = {
            "stack": stacks.describe(stack),
            "handling": errors.describe_origin(error.__context__ if error else None),
            **self._with_its_store(stacks.describe_failed_call(traceback), stack),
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
        look = {"stack": stacks.describe(stack), **self._with_its_store(stacks.describe_call(stack), stack)}
        if stack:
            look["instruction"] = stack[0].instruction
        if question & THREADS:
            look["threads"] = stacks.describe_threads(all_stacks, self._main)
        if question & CLOSELY and stack:
            look["callee"] = stacks.callee(stack[0])
            look["may_read_a_prompt"] = stacks.may_read_a_prompt(stack[0])
            look["handling"] = errors.describe_origin(frames.being_handled(self._main))
            look["outside_handler"] = stacks.is_outside_handler(stack)
        return look

    def _with_its_store(self, described: dict[str, Any], stack: list[Place]) -> dict[str, Any]:
        """A call that may host a store does not wait for torchrun's, whatever the environment says."""
        init = described.get("init")
        if init and self._may_host_a_store(init, stacks.is_spawned(stack)):
            return {"init": {**init, "agent_store": False}}
        return described

    def _in_groups(self, question: int) -> dict[str, Any]:
        in_use = groups.in_use()
        described = groups.describe(in_use)
        has_begun = groups.has_ever_initialised() or groups.built_an_optimizer()
        look: dict[str, Any] = {"groups": described, "has_begun": has_begun, "world": groups.world()}
        if question & CLOSELY:
            look["unfinished"] = []
        if not described:
            return look
        look["captured_a_graph"] = groups.captured_a_graph()
        with contextlib.suppress(Exception):  # the recorder's format is torch's own
            look["gloo_is_busy"] = Gloo.recorder.is_busy()
            state = (_digest(in_use), groups.counts())
            if question & CLOSELY:
                look["unfinished"] = self._read_entries(state, in_use, bool(question & NCCL_ENTRIES)).unfinished
            latest = self._recorded.get(True)
            for group in described:
                if latest and latest.state == state and group["name"] in latest.last_numbers:
                    group["started"] = group["last_recorded"] = latest.last_numbers[group["name"]]
        return look

    def _read_entries(self, state: object, in_use: list[Backend], of_gpus_too: bool) -> _Recorded:
        if of_gpus_too not in self._recorded or self._recorded[of_gpus_too].state != state:
            self._recorded[of_gpus_too] = _Recorded(state, in_use, of_gpus_too)
        return self._recorded[of_gpus_too]


def _digest(in_use: list[Backend]) -> int:
    """Changes whenever a recorded operation is queued or ends, transfers included."""
    return hash(b"".join(recorder.dump() for recorder in backends.recorders(in_use)))


def _queued_a_transfer() -> bool:
    """In a job on GPUs, only their backend counts."""
    in_use = groups.in_use()
    recorder = max(backends.recorders(in_use), key=lambda recorder: recorder.is_of_a_gpu)
    return recorder.queued_a_transfer([backend for backend in in_use if backend.recorder is recorder])
