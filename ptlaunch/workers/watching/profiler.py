"""Samples some of this node's ranks many times a second, for a while."""

import asyncio
import random
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ptlaunch.diagnosis.slow import profiles
from ptlaunch.diagnosis.stall import phases
from ptlaunch.host import cgroups, gpus, processes
from ptlaunch.model.hardware import Gpu
from ptlaunch.model.host import Gpus
from ptlaunch.model.pace import HeldGpu, Profile, Profiles, StackSample, Throttling
from ptlaunch.model.plan import Plan
from ptlaunch.probe import readings as questions
from ptlaunch.rollcall.messages import TakeProfile
from ptlaunch.supervisor.nonblocking import in_thread
from ptlaunch.workers import gpu_of_rank
from ptlaunch.workers.group import WorkerGroup
from ptlaunch.workers.rank import Rank

_SAMPLES_OF_A_SUSPECT = 500
_SAMPLES_A_SECOND = 50
_MOST_SAMPLES = 3000
_LAST_ANSWERS = 0.05


class _Subject:
    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self.seen: list[StackSample] = []
        self.in_loaders: list[StackSample] = []
        self._turn = 0
        self._starved_before = self._time_starved()

    def _time_starved(self) -> float:
        return processes.time_without_a_core(self.rank.python_pid or self.rank.pid)

    def blank_profile(self, seconds: float, own_gpus: Mapping[int, Gpu]) -> Profile:
        view = self.rank.view()
        percent = own_gpus[view.rank].percent if view.rank in own_gpus else None
        starved = min(1.0, max(0.0, self._time_starved() - self._starved_before) / seconds)
        return Profile(view.rank, view.node_rank, view.host, gpu_percent=percent, starved=round(starved, 3))

    def stack_sample(self) -> None:
        if not (self.rank.probe and self.rank.alive) or self.rank.leaving:
            return
        self.rank.probe.sampler.stack_sample(self.seen.append, questions.CLOSELY)
        children = self.rank.children
        if loaders := [child for child in children if child.hello.is_loader] or children:
            self._turn += 1
            loaders[self._turn % len(loaders)].sampler.stack_sample(self._take_child, questions.WITHOUT_TORCH)

    def _take_child(self, seen: StackSample) -> None:
        worker = phases.loader_worker(seen.stack)
        if worker and phases.busy_loader_worker([worker]):
            self.in_loaders.append(replace(seen, stack=worker.frames, activity="loading"))


async def profile(group: WorkerGroup | None, order: TakeProfile, plan: Plan) -> Profiles:
    ranks = group.ranks.all() if group else ()
    subjects = [_Subject(rank) for rank in ranks if order.ranks is None or rank.rank in order.ranks]
    for_a_person = min(_MOST_SAMPLES, max(1, round(order.seconds * _SAMPLES_A_SECOND)))
    before = cgroups.cpu_throttling()
    await _sample(subjects, order.seconds, for_a_person if order.ranks is None else _SAMPLES_OF_A_SUSPECT)
    throttled = cgroups.cpu_throttling().share_since(before)
    answer = Gpus()
    if plan.host.gpus.visible and order.ranks is not None:
        answer = await in_thread(gpus.usage, plan.environment.get("CUDA_VISIBLE_DEVICES"))
    own_gpus = gpu_of_rank.by_rank(ranks, answer.devices, plan)
    held = tuple(HeldGpu(gpu.label, gpu.clock_reasons) for gpu in answer.own if gpu.clock_reasons)
    packer = profiles.Packer(order.most_bytes // max(1, len(subjects)))
    packed = []
    for subject in subjects:
        packed.append(packer.fill(subject.blank_profile(order.seconds, own_gpus), subject.seen, subject.in_loaders))
        await asyncio.sleep(0)
    throttling = Throttling(plan.host.hostname, throttled, plan.host.cpu_quota, held)
    return Profiles(order.seconds, packer.frames, tuple(packed), (throttling,))


async def _sample(subjects: Sequence[_Subject], seconds: float, samples: int) -> None:
    """Samples the ranks at random moments. A missed moment is skipped, since a burst would see the same stack."""
    clock = asyncio.get_running_loop().time
    began, period = clock(), seconds / samples
    for slot in range(samples if subjects else 0):
        delay = began + (slot + random.random()) * period - clock()
        if delay > -period:
            await asyncio.sleep(delay)
            for subject in subjects:
                subject.stack_sample()
    await asyncio.sleep(max(0.0, began + seconds - clock()) + _LAST_ANSWERS)
