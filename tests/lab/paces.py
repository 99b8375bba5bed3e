"""A made-up job for the rules about speed: sample of a model of synchronous steps, and the lead's real watch."""

import pickle
import random
from dataclasses import dataclass, field
from types import SimpleNamespace

from ptlaunch.diagnosis.slow import profiles, stack_samples
from ptlaunch.diagnosis.slow.rules import SlowJobRules
from ptlaunch.diagnosis.slow.suspicions import JobWindow
from ptlaunch.model.frames import Frame
from ptlaunch.model.pace import SLOTS_IN_A_WINDOW, NodeWindow, Profile, Profiles, RankWindow, StackSample
from ptlaunch.model.ranks import Group
from ptlaunch.model.settings import Settings
from ptlaunch.rollcall import messages as m
from ptlaunch.rollcall.lead.outbox import Mishap, Outbox
from ptlaunch.rollcall.lead.pace_watch import PaceWatch
from ptlaunch.rollcall.lead.profiling import Profiling

WINDOW = Settings().pace_window
MAIN = Frame("/job/train.py", 1, "<module>")


def stack(function, line=2):
    return Frame("/job/train.py", line, function), MAIN


WORK, WAIT, LOAD, EXTRA = stack("forward"), stack("sync", 3), stack("load", 4), stack("dawdle", 5)


@dataclass(eq=False)
class Node:
    link: int
    host: str
    lost: str = ""
    join: object = field(default_factory=lambda: SimpleNamespace(paces=True))


class Job:
    """`plan(rank, step, time)` gives what a rank does in a step, as pairs of a stack and seconds. Then all meet."""

    def __init__(self, size, plan, seed=0, nccl=False, gpu_percent=None, starved=None, transfers=False):
        self.transfers = transfers
        self.starved = starved or {}
        self.size, self.plan, self.gpu_percent = size, plan, gpu_percent
        self.random = random.Random(seed)
        self.groups = [Group("0", 0, size=size, first=0, nccl=nccl)]
        self.node, self.outbox = Node(1, "host"), Outbox()
        self.profiling = Profiling(self.outbox)
        self.watch = PaceWatch(0, [self.node], Settings(), self.outbox, self.profiling)
        self.said, self.profiles_taken, self.now = [], 0, 0.0
        self._steps, self._count, self._end = [], 0, 0.0
        self._order = None

    def _step_at(self, time):
        while self._end <= time:
            parts = [self.plan(rank, self._count, self._end) for rank in range(self.size)]
            length = max(sum(seconds for _, seconds in own) for own in parts) + 0.001
            self._steps.append((self._end, self._count, parts))
            self._count, self._end = self._count + 1, self._end + length
        return next(step for step in reversed(self._steps) if step[0] <= time)

    def stack_sample(self, ranks, time):
        began, count, parts = self._step_at(time)
        for rank in ranks:
            left = time - began
            for frames, seconds in parts[rank]:
                if (left := left - seconds) < 0:
                    yield StackSample(time, (count,), frames, "loading" if frames == LOAD else "working")
                    break
            else:
                yield StackSample(time, (count + 1,), WAIT, "waiting", self.transfers)

    def _sample(self, ranks, since, seconds, samples):
        moments = [since + (slot + self.random.random()) * seconds / samples for slot in range(samples)]
        return dict(
            zip(ranks, zip(*(self.stack_sample(ranks, moment) for moment in moments), strict=True), strict=True)
        )

    def run(self, seconds):
        for _ in range(round(seconds / WINDOW)):
            number = round(self.now / WINDOW)
            seen = self._sample(range(self.size), self.now, WINDOW, SLOTS_IN_A_WINDOW)
            ranks = tuple(stack_samples.window(rank, self.groups, own, None) for rank, own in seen.items())
            self.now += WINDOW
            self.watch.heard(self.node, m.Paced(NodeWindow(0, number, ranks)), self.now + 1)
            self.watch.tick(self.now + 4)
            self._follow_orders(self.now + 4)
        return self

    def _follow_orders(self, now):
        for action in self.outbox[:]:
            assert not isinstance(action, Mishap), action
            if isinstance(action.message, m.Notice):
                self.said.append((now, action.message))
            elif isinstance(action.message, m.TakeProfile):
                self.profiles_taken += 1
                self._order = action.message, now
        self.outbox.clear()
        if self._order and (end := self._order[1] + self._order[0].seconds) < now + WINDOW:
            (order, began), self._order = self._order, None
            self.profiling.record(self.node, m.Profiled(order.id, self._profile(order, began)))
            self.profiling.tick(end)
            self._follow_orders(end)
        elif not self._order:
            self._step_at(self.now)
            del self._steps[: sum(step[0] <= self.now for step in self._steps) - 1]

    def _profile(self, order, began):
        packer, seen = profiles.Packer(order.most_bytes), self._sample(order.ranks, began, order.seconds, 500)
        blanks = {
            rank: Profile(rank, 0, "host", gpu_percent=self.gpu_percent, starved=self.starved.get(rank, 0))
            for rank in seen
        }
        packed = tuple(packer.fill(blanks[rank], own, []) for rank, own in seen.items())
        return Profiles(order.seconds, packer.frames, packed)

    @property
    def story(self):
        return [notice.finding.code if notice.finding else f"end of {notice.ends}" for _, notice in self.said]


def memory_after(numbers_of_windows):
    """The bytes that the rules hold after each. Every rank is a suspect now and then, and the rate wanders."""
    rules, chance, sizes = SlowJobRules(), random.Random(0), []
    for number in range(1, max(numbers_of_windows) + 1):
        rate = chance.uniform(5, 10)
        ranks = [RankWindow(n, rate, 0.1, 0.1, False, None, ("0",), (chance.random(),), (50,)) for n in range(4)]
        rules.take(JobWindow({window.rank: window for window in ranks}))
        if order := rules.due():
            rules.judge(order, Profiles())
        if number in numbers_of_windows:
            sizes.append(len(pickle.dumps(rules)))
    return sizes
