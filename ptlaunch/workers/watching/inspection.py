"""Takes a fresh look at this node's ranks, for the lead's survey."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from ptlaunch.diagnosis.stall import phases
from ptlaunch.host import gpus, processes
from ptlaunch.model.frames import Thread
from ptlaunch.model.hardware import Gpu
from ptlaunch.model.plan import Plan
from ptlaunch.model.ranks import Condition, RankView
from ptlaunch.probe import readings as questions
from ptlaunch.rollcall.messages import Detail
from ptlaunch.supervisor.nonblocking import in_thread
from ptlaunch.workers import gpu_of_rank
from ptlaunch.workers.group import WorkerGroup
from ptlaunch.workers.interpreter import Sighting
from ptlaunch.workers.rank import Rank

_STILL = 1.0
_LONG_STALL = 30.0
_CPU_WINDOW = 0.25
_MOST_FRAMES = 3000
"""Keeps a node's answer within the roll call's message size."""


async def views(group: WorkerGroup | None, detail: Detail, plan: Plan, in_stall: bool = False) -> tuple[RankView, ...]:
    if group is None:
        return ()
    workers = group.ranks.all()  # more may start while this waits
    inspections = asyncio.gather(*(_inspect(worker, in_stall, with_stacks=detail == "stacks") for worker in workers))
    if in_stall and not group.failures:
        await group.meter.refresh(workers)
    found = [worker.with_idle_time(view) for worker, view in zip(workers, await inspections, strict=True)]
    if plan.is_meant_to_train:
        found = [_as_begun(view) if worker.has_torch else view for worker, view in zip(workers, found, strict=True)]
    if sum(len(thread.frames) for view in found for thread in view.sample.threads) > _MOST_FRAMES:
        found = [_with_main_thread_only(view, _MOST_FRAMES // len(found)) for view in found]
    return await _with_usage(found, workers, plan) if detail == "usage" else tuple(found)


def _as_begun(view: RankView) -> RankView:
    """So that a hang before the first process group counts too."""
    return replace(view, sample=replace(view.sample, trains=True))


async def _inspect(worker: Rank, in_stall: bool, with_stacks: bool) -> RankView:
    if not (worker.alive and worker.pid):
        return worker.view()
    pid = worker.probe.pid if worker.probe else worker.pid
    condition = processes.condition(pid)
    sighting, loaders = await asyncio.gather(_sight(worker, in_stall), _see_loaders(worker, in_stall, with_stacks))
    if condition:  # a moment of disk sleep is normal
        await asyncio.sleep(0.2)
        if condition != processes.condition(pid):
            condition = None
    if condition is Condition.DEBUGGED or phases.at_a_prompt([thread.frames for thread in sighting.threads]):
        worker.progress.move(asyncio.get_running_loop().time())
    view = _with_sighting(worker.view(), sighting, loaders, with_stacks)
    if condition:
        return replace(view, condition=condition)
    if worker.probe and worker.exiting_since is not None and not worker.raised:
        return replace(view, condition=Condition.EXITING)
    if sighting.result == "answered" or not worker.alive or worker.leaving:
        return view
    condition = Condition.HOLDS_THE_GIL if sighting.result == "gil-held" else None
    return replace(view, condition=condition, stillness=replace(view.stillness, unanswered=True))


async def _sight(worker: Rank, in_stall: bool) -> Sighting:
    if not worker.probe or worker.raised:
        return Sighting("silent")
    question = questions.LOOK | questions.THREADS
    if in_stall or worker.still >= _STILL:
        question |= questions.CLOSELY
    already_read = any(operation.nccl for operation in worker.sample.unfinished)
    if already_read or worker.still >= (_STILL if in_stall else _LONG_STALL):
        question |= questions.CLOSELY | questions.NCCL_ENTRIES
    return await worker.probe.inspect(question)


async def _see_loaders(worker: Rank, in_stall: bool, with_stacks: bool) -> list[Thread]:
    if not (with_stacks or (in_stall and worker.still >= _STILL)):
        return []
    question = questions.THREADS | questions.WITHOUT_TORCH
    sightings = await asyncio.gather(*(child.inspect(question) for child in worker.children))
    loaders = [phases.loader_worker(sighting.threads[0].frames) for sighting in sightings if sighting.threads]
    return [loader for loader in loaders if loader]


def _with_sighting(view: RankView, sighting: Sighting, loaders: list[Thread], with_stacks: bool) -> RankView:
    sample = view.sample
    if sighting.threads and (sighting.result == "gil-held" or sample.doing == "exit"):
        sample = phases.with_new_stack(sample, sighting.threads[0].frames)
    if sighting.result == "gil-held":  # it can no longer be asked whether it has begun
        sample = replace(sample, trains=True)
    held_up_by = phases.busy_loader_worker(loaders) if sample.in_loader else phases.thread_in_the_way(sighting.threads)
    sample = replace(sample, held_up_by=held_up_by, checkpoint_thread=phases.checkpoint_thread(sighting.threads))
    if with_stacks:
        sample = replace(sample, threads=(*sighting.threads, *dict.fromkeys(loaders)))
    return replace(view, sample=sample)


def _with_main_thread_only(view: RankView, most_frames: int) -> RankView:
    main = tuple(replace(thread, frames=thread.frames[:most_frames]) for thread in view.sample.threads[:1])
    return replace(view, sample=replace(view.sample, threads=main))


async def _with_usage(found: Sequence[RankView], workers: Sequence[Rank], plan: Plan) -> tuple[RankView, ...]:
    clock = asyncio.get_running_loop().time
    began = clock()
    before = [processes.usage(view.pid) if worker.alive else None for view, worker in zip(found, workers, strict=True)]
    own_gpus: dict[int, Gpu] = {}
    if plan.host.gpus.visible:
        answer = await in_thread(gpus.usage, plan.environment.get("CUDA_VISIBLE_DEVICES"))
        own_gpus = gpu_of_rank.by_rank(workers, answer.devices, plan)
    await asyncio.sleep(max(0.0, began + _CPU_WINDOW - clock()))
    result = []
    for view, worker, earlier in zip(found, workers, before, strict=True):
        view = replace(view, pace=worker.pace(plan.settings.patience), steps=worker.steps)
        if earlier and (later := processes.usage(view.pid)):
            cpu_share = (later[0] - earlier[0]) / (clock() - began)
            view = replace(view, cpu_percent=round(100 * cpu_share, 1), memory_bytes=later[1])
        if device := own_gpus.get(view.rank):
            view = replace(view, gpu_percent=device.percent, gpu_memory_bytes=device.memory_used)
        result.append(view)
    return tuple(result)
