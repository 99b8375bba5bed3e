"""Samples one Python process's main thread, through its probe."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import replace

from ptlaunch.diagnosis.slow import stack_samples
from ptlaunch.diagnosis.stall.progress import Progress
from ptlaunch.host import processes
from ptlaunch.model.pace import StackSample
from ptlaunch.model.readings import Reading
from ptlaunch.probe import readings as questions

_STILL = 2.0
_LONGEST_HOLD = 10.0
_FRESH = 0.7
Taker = Callable[[StackSample], None]


class StackSampler:
    def __init__(
        self,
        pid: int,
        progress: Progress,
        ask: Callable[[int], "asyncio.Future[Reading] | None"],
        clock: Callable[[], float],
    ) -> None:
        self._pid = pid
        self._progress = progress
        self._ask = ask
        self._clock = clock
        self.question: asyncio.Future[Reading] | None = None
        """The question that the probe has not answered yet."""
        self._asked_at = 0.0
        self._takers: list[Taker] = []
        self._last: StackSample | None = None
        self._run_time: str | None = None

    def stack_sample(self, take: Taker, flags: int = 0) -> None:
        """Gives `take` a sample.

        While one call holds the GIL none comes, and the next then stands for all that time.
        """
        now = self._clock()
        if self.question:
            if now - self._asked_at < _LONGEST_HOLD:
                self._takers.append(take)
        elif self._last and self._has_not_run(now):
            self._last = replace(self._last, time=now)
            take(self._last)
        else:
            self._takers = [take]
            self._asked_at = now
            is_asleep = processes.is_asleep(self._pid)
            self.question = self._ask(questions.STACK_SAMPLE | flags)
            if self.question:
                self.question.add_done_callback(lambda answer: self._answered(answer.result(), is_asleep))

    def recent(self, renews: bool) -> StackSample | None:
        """The latest sample, unless it is old. With `renews`, one is taken if nobody else has asked lately."""
        age = self._clock() - self._last.time if self._last else math.inf
        if renews and age > _FRESH and not self.question:
            self.stack_sample(lambda _: None)
        return self._last if age <= 2 * _FRESH or (renews and self.question) else None

    def _has_not_run(self, now: float) -> bool:
        """True if the process has used no CPU since the last look, so that its probe need not be woken."""
        before = self._run_time
        self._run_time = processes.run_time(self._pid) if now - self._progress.moved_at >= _STILL else None
        return before is not None and before == self._run_time

    def _answered(self, reading: Reading, was_asleep: bool) -> None:
        takers, self._takers, self.question = self._takers, [], None
        if reading.stack_sample:
            self._last = stack_samples.read(
                reading.stack_sample, self._progress.sample.groups, was_asleep, self._clock()
            )
            for take in takers:
                take(self._last)
