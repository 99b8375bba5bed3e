"""One rank on this node as its probes show it, whoever started its process."""

import asyncio
import contextlib
import os
import time
from abc import ABC, abstractmethod
from collections import deque
from dataclasses import replace

from ptlaunch.diagnosis import dumps
from ptlaunch.diagnosis.failure.stderr_tail import StderrTail
from ptlaunch.diagnosis.slow import stack_samples
from ptlaunch.diagnosis.stall.progress import Progress
from ptlaunch.diagnosis.stall.work import Rest
from ptlaunch.model import exits
from ptlaunch.model.frames import Raised
from ptlaunch.model.pace import SAMPLES_OF_A_PACE, StackSample
from ptlaunch.model.ranks import WAITING_PHASES, InitCall, Pace, Phase, RankView, Sample
from ptlaunch.model.readings import LogEnd, Update
from ptlaunch.model.training import RankSteps
from ptlaunch.supervisor.nonblocking import in_thread, within
from ptlaunch.workers.interpreter import Interpreter
from ptlaunch.workers.machine import Machine
from ptlaunch.workers.watching.step_reader import StepReader

_MOST_CRASH_BYTES = 2**18
_SILENT = 3.0
_LEAST_SAMPLES = 6
_LONGEST_STEP = 15.0
_SLOWEST_DISK = 2.0


class Rank(ABC):
    def __init__(self, base: RankView, run_dir: str, machine: Machine) -> None:
        self.machine = machine
        self._clock = machine.clock
        self._base = base
        self.run_dir = run_dir
        self.pid = 0
        self.local_rank: int | None = None
        self.gpu_mask: str | None = None
        """Its CUDA_VISIBLE_DEVICES, if that is known."""
        self.status: int | None = None
        self.killed_at: float | None = None
        self.signalled_at: float | None = None
        self.crash: dumps.Crash | None = None
        self.stderr_tail = StderrTail()
        self.last_wait = 0.0
        """How long it had stood waiting when it ended."""
        self._ended_in_silence = False
        self._speaker: Interpreter | None = None
        self.children: list[Interpreter] = []
        self.progress = Progress(self._clock())
        """That of the rank's main Python process, once there is one."""
        self.rest = Rest()
        self.measured_at = (0.0, 0.0)
        """When its usage was read the last two times."""
        self.lately: deque[StackSample] = deque(maxlen=SAMPLES_OF_A_PACE)
        self.own_gpu_share = 0.0
        self.unresolvable: set[str] = set()
        self.raised: Raised | None = None
        self.log_end: LogEnd | None = None
        self.exiting_since: float | None = None

    @property
    def rank(self) -> int:
        return self._base.rank

    @property
    def alive(self) -> bool:
        return self.status is None

    @property
    def signalled(self) -> bool:
        return self.signalled_at is not None

    @property
    def lingers(self) -> bool:
        """True if its script has raised by itself, and Python still waits for its threads or is shutting down."""
        return self.alive and self.raised is not None and not self.signalled and self.probe is not None

    @property
    def seconds_since_it_raised(self) -> float:
        return self._clock() - self.exiting_since if self.raised and self.exiting_since is not None else 0.0

    @property
    def has_raised_itself(self) -> bool:
        """True if the rank's own process has raised, with no wrapper around it that could recover."""
        return self.alive and self.raised is not None and not self.signalled and not self.is_wrapped

    @property
    def python_pid(self) -> int | None:
        """The id of the rank's main Python process. Under a wrapper it is not `pid`."""
        return self._speaker.pid if self._speaker else None

    @property
    def has_torch(self) -> bool:
        return self.probe is not None and self.probe.has_torch

    @property
    def is_wrapped(self) -> bool:
        return self.python_pid not in (None, self.pid)

    @property
    def probe(self) -> Interpreter | None:
        return self._speaker if self._speaker and self._speaker.connected else None

    @property
    def interpreters(self) -> list[Interpreter]:
        """The rank's Python processes whose probes are connected."""
        return [*filter(None, [self.probe]), *self.children]

    @property
    def probe_threads(self) -> list[int]:
        return [python.probe_thread for python in self.interpreters if python.probe_thread]

    @property
    def sample(self) -> Sample:
        return self.progress.sample

    def pace(self, patience: float) -> Pace | None:
        """After standing still for `patience`, it has no rate, and only the samples since it last moved count."""
        stands_still = self.still >= min(patience, _LONGEST_STEP)
        seen = [one for one in self.lately if not stands_still or one.time >= self.moved_at]
        if not self.alive or len(seen) < _LEAST_SAMPLES:
            return None
        return stack_samples.pace(seen, self.own_gpu_share if self.sample.uses_nccl else 0.0, stands_still)

    @property
    def step_reader(self) -> StepReader | None:
        return self._speaker.step_reader if self._speaker else None

    @property
    def steps(self) -> RankSteps | None:
        """None until its first."""
        if not (self.step_reader and (count := self.step_reader.times.count).steps):
            return None
        before, saved_at, usual = count.notes.steps_before, count.notes.saved_at, self.step_reader.times.usual
        return RankSteps(
            in_attempt=count.steps,
            own_number=None if before is None else before + count.steps,
            seconds=usual and round(usual, 6),
            save_age=saved_at and round(max(0.0, time.time() - saved_at), 1),
        )

    @property
    def works_without_moving(self) -> bool:
        """Since its last collective and its last step."""
        stepped_at = self.step_reader.times.count.last_at if self.step_reader else 0.0
        return self.rest.has_worked and self.measured_at[0] > max(self.moved_at, stepped_at)

    def recent_stack(self, renews: bool) -> StackSample | None:
        if not (self.probe and self.probe.has_torch) or self.leaving:
            return None
        return self.probe.sampler.recent(renews)

    @property
    def moved_at(self) -> float:
        return self.progress.moved_at

    @property
    def still(self) -> float:
        return self._clock() - self.moved_at

    @property
    def phase(self) -> Phase:
        if self.status is not None:
            return "failed" if self.status or self.hidden_status else "finished"
        if self.raised and self.python_pid == self.pid:
            return "failed"
        return "init_process_group" if self.child_inits() else self.sample.phase

    @property
    def may_hide_a_crash(self) -> bool:
        """True if its wrapper exited with 0, but its Python had trained and then ended with no exit report."""
        return self.status == 0 and self.exiting_since is None and bool(self.sample.groups)

    @property
    def hidden_signal(self) -> int | None:
        return self.crash.signal if self.crash and self.may_hide_a_crash else None

    @property
    def hidden_status(self) -> int | None:
        """How its Python failed, if it had trained and its wrapper has ended well."""
        if self.hidden_signal:
            return -self.hidden_signal
        if self.status == 0 and self.raised and self.sample.phase != "starting":
            return exits.FAILED
        return None

    @property
    def has_an_unknown_end(self) -> bool:
        """True if it ended under a wrapper with no exception. Only the wrapper sees the code of a `sys.exit`."""
        return self.phase == "finished" and self.is_wrapped

    @property
    def waiting(self) -> bool:
        return self.phase in WAITING_PHASES

    @property
    def leaving(self) -> bool:
        return self.exiting_since is not None

    def child_inits(self) -> list[InitCall]:
        return [replace(call, in_child=True) for child in self.children for call in child.progress.sample.inits]

    # Events

    def note_signal(self) -> None:
        if self.signalled_at is None:
            self.signalled_at = self._clock()

    @abstractmethod
    def kill(self) -> None: ...

    def ended(self, status: int) -> None:
        # A rank that holds the GIL while it waits cannot say that it does.
        self._ended_in_silence = bool(self._speaker and self.exiting_since is None and self._speaker.silence >= _SILENT)
        self.last_wait = self._clock() - self.moved_at if self.waiting or self._ended_in_silence else 0.0
        self.status = status
        self._changed_phase()

    def _follow(self, python: Interpreter) -> None:
        self._speaker = python
        self.gpu_mask = python.hello.given.gpu_mask or self.gpu_mask
        self.progress = python.progress
        self.raised = self.log_end = self.exiting_since = None
        self._changed_phase()

    def _take_exit_report(self, python: Interpreter, update: Update) -> None:
        if python is self._speaker and update.exiting:
            self.raised = update.raised
            self.log_end = update.log_end
            self.exiting_since = self._clock()

    def _changed_phase(self) -> None:
        self.progress.moved_at = self.progress.phase_since = self._clock()

    # Views

    def view(self) -> RankView:
        calls = (*(self._speaker.progress.sample.inits if self._speaker else ()), *self.child_inits())
        inits = tuple(replace(call, resolves=call.addr not in self.unresolvable) for call in calls)
        has_ended_well = self.exiting_since is not None and not self.raised
        return replace(
            self._base,
            pid=self.python_pid or self.pid,
            phase=self.phase,
            phase_seconds=round(self._clock() - self.progress.phase_since, 1),
            sample=replace(self.sample, inits=inits, doing="exit" if has_ended_well else self.sample.doing),
            stillness=replace(self.progress.stillness, unanswered=self._ended_in_silence),
            has_an_unknown_end=self.has_an_unknown_end,
            log_file=(self._speaker.log_file if self._speaker else None) or self._base.log_file,
        )

    def with_idle_time(self, view: RankView) -> RankView:
        """Adds to the view for how long the rank has been idle.

        That is at most the time since it last queued an operation, ended a wait for its GPU, or ended its script.
        """
        seen_working_at = max(self.moved_at, self.progress.gpu_worked_at, self.exiting_since or self.moved_at)
        longest = self._clock() - seen_working_at
        idle = round(min(self.rest.idle, longest), 2)
        gpu_idle = None if self.rest.gpu_idle is None else round(min(self.rest.gpu_idle, longest), 2)
        stillness = replace(view.stillness, idle=idle, gpu_idle=gpu_idle, wakes_soon=self.rest.wakes_soon)
        return replace(view, stillness=stillness)

    async def read_crash(self) -> None:
        """Reads the stacks that a fatal signal made it write."""
        if (self.status or self.may_hide_a_crash) and self._speaker and self._speaker.hello.stack_file:
            path = os.path.join(self.run_dir, os.path.basename(self._speaker.hello.stack_file.name))
            with contextlib.suppress(OSError, asyncio.TimeoutError):
                self.crash = dumps.crash(await within(in_thread(_read_end, path), _SLOWEST_DISK))


def _read_end(path: str) -> str:
    with open(path, "rb") as file:
        file.seek(max(0, os.path.getsize(path) - _MOST_CRASH_BYTES))
        return file.read().decode(errors="replace")
