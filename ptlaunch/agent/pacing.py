"""Samples this node's ranks a few times a second, at the job's common moments, and sends the lead each window."""

import asyncio
import random
from collections import defaultdict
from collections.abc import Callable

from ptlaunch.diagnosis.slow import stack_samples
from ptlaunch.host import cgroups, processes
from ptlaunch.model.pace import SLOTS_IN_A_WINDOW, NodeWindow, RankWindow, StackSample
from ptlaunch.rollcall.member.common_time import CommonTime
from ptlaunch.rollcall.messages import AskTime, Paced, PaceNews
from ptlaunch.workers.group import WorkerGroup
from ptlaunch.workers.rank import Rank

_FIRST_ROUND_TRIPS = 3
_SOONER_AT_FIRST = 5
_ASKS_IN_A_WINDOW = 200
"""By all nodes together, for the lead's time."""
_SHORTEST_WINDOW = 1.0
_SENDING_SLOTS = range(2, SLOTS_IN_A_WINDOW // 3)
"""Of the next window. Each node picks one, so that a thousand do not speak at once."""


class _Window:
    def __init__(self, number: int) -> None:
        self.number = number
        self.seen: dict[Rank, list[StackSample]] = defaultdict(list)
        self.lateness = 0.0
        """Of all its slots together."""


class Pacing:
    def __init__(self, group: WorkerGroup, window: float, tell_lead: Callable[[Paced | AskTime], None]) -> None:
        self._group = group
        self._tell_lead = tell_lead
        self._clock = asyncio.get_running_loop().time
        self._time = CommonTime(window)
        self._own_window = window
        """The lead's may be longer, but clocks drift no more slowly for that."""
        self._memory = cgroups.MemoryMeter()
        self._sending_slot = random.choice(_SENDING_SLOTS)
        self._current = self._previous = _Window(-1)
        self._round_trips = 0
        self._is_stopped = False

    def stop(self) -> None:
        self._is_stopped = True

    def lead_answered(self, news: PaceNews) -> None:
        self._round_trips += 1
        self._time.window = max(news.window, _SHORTEST_WINDOW)
        self._time.measured(news.sent_at, news.time, self._clock())
        for rank in self._group.ranks.all():
            rank.own_gpu_share = news.own_gpu_share

    async def run(self) -> None:
        await asyncio.gather(self._keep_common_time(), self._keep_sampling())

    async def _keep_sampling(self) -> None:
        slot = self._time.slot_after(self._clock())
        while True:
            delay = self._time.moment_of(slot) - self._clock()
            if abs(delay) > self._time.window / 4:  # the lead's clock has been learnt, or this node was frozen
                slot = self._time.slot_after(self._clock())
                continue
            await asyncio.sleep(delay)
            if self._is_stopped:
                return
            self._sample_stack(slot)
            is_due = slot % SLOTS_IN_A_WINDOW == self._sending_slot and self._round_trips > 0
            if is_due and (summary := self._summary(self._previous)):
                self._tell_lead(Paced(summary))
            slot += 1

    def _sample_stack(self, slot: int) -> None:
        if slot // SLOTS_IN_A_WINDOW != self._current.number:
            self._previous, self._current = self._current, _Window(slot // SLOTS_IN_A_WINDOW)
        self._current.lateness += abs(self._clock() - self._time.moment_of(slot))
        for rank in self._group.ranks.all():
            if rank.probe and rank.sample.trains and not rank.leaving:
                rank.probe.sampler.stack_sample(_taker(rank, self._current.seen[rank]))

    async def _keep_common_time(self) -> None:
        """At moments of its own, so that the lead is not busy with the other nodes."""
        while not self._is_stopped:
            self._tell_lead(AskTime(self._clock()))
            windows = max(1.0, self._group.assignment.nnodes / _ASKS_IN_A_WINDOW)
            if self._round_trips < _FIRST_ROUND_TRIPS:
                windows /= _SOONER_AT_FIRST
            await asyncio.sleep(random.uniform(0.5, 1.5) * windows * min(self._own_window, self._time.window))

    def _summary(self, window: _Window) -> NodeWindow | None:
        ranks = tuple(_of_rank(rank, seen) for rank, seen in window.seen.items() if len(seen) == SLOTS_IN_A_WINDOW)
        if not ranks:
            return None
        error = round(self._time.error + window.lateness / SLOTS_IN_A_WINDOW, 5)
        return NodeWindow(self._group.assignment.attempt, window.number, ranks, error, self._memory.read())


def _taker(rank: Rank, of_the_window: list[StackSample]) -> Callable[[StackSample], None]:
    def take(seen: StackSample) -> None:
        of_the_window.append(seen)
        rank.lately.append(seen)

    return take


def _of_rank(rank: Rank, seen: list[StackSample]) -> RankWindow:
    usage = processes.usage(rank.python_pid or rank.pid)
    return stack_samples.window(rank.rank, rank.sample.groups, seen, usage[1] if usage else None)
