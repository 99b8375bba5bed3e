"""Notices that a command does not run as it was decided to, and holds it back until the job has been stopped.

Each probe asks before its process begins a launcher or joins a world, unless the user has said how the command runs.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence

from ptlaunch.diagnosis.failure import contradictions
from ptlaunch.model.events import Awaited, Events, Wait
from ptlaunch.model.frames import Raised
from ptlaunch.model.job import Failure
from ptlaunch.model.plan import Assignment, Plan
from ptlaunch.model.readings import Step
from ptlaunch.probe import readings as questions
from ptlaunch.report.narrator import Narrator
from ptlaunch.workers.worker import Worker

_LONGEST_HOLD = 10.0
"""How long a launcher is held, to see whether the other workers begin one too."""
_POLL = 0.05
_LONGEST_LOOK = 2.0


class Contradictions:
    def __init__(
        self,
        plan: Plan,
        events: Events,
        assignment: Assignment,
        workers: Sequence[Worker],
        on_change: Callable[[], None],
        clock: Callable[[], float],
    ) -> None:
        self._plan = plan
        self._events = events
        self._assignment = assignment
        self._workers = workers
        self._on_change = on_change
        self._clock = clock
        self._launchers: dict[Worker, str] = {}
        """What each worker has begun to start ranks with."""
        self._ranks_joined: dict[Worker, set[int | None]] = defaultdict(set)
        self.expected = 1
        """The number of workers that this node runs."""
        self.is_stopping = False
        self.lone_rank: Failure | None = None

    @property
    def has_seen_a_launcher(self) -> bool:
        return bool(self._launchers)

    @property
    def nested_launcher(self) -> Failure | None:
        """The failure to report if each of this node's workers has begun a launcher, in a job of several workers."""
        has_peers = self.expected > 1 or (self._assignment.nnodes > 1 and self._plan.launching.has_roll_call)
        if self._plan.decision.runs_per_node or not has_peers or len(self._launchers) < self.expected:
            return None
        launcher = self._launchers[self._workers[0]]
        return contradictions.nested_launcher(launcher, has_a_task_per_worker=self._plan.topology.task is not None)

    def forget(self) -> None:
        self._launchers.clear()
        self._ranks_joined.clear()

    async def consider(self, worker: Worker, step: Step) -> None:
        """Returns once the process may take this step, which may be never."""
        if self._plan.decision.runs_per_node:
            await self._consider_per_node(worker, step)
        elif (launcher := self._launcher_in(worker, step)) and not await _has_joined(worker):
            self._launchers.setdefault(worker, launcher)
            self._on_change()
            await self._hold(worker)

    def explain(self, worker: Worker, raised: Raised) -> Failure | None:
        """The failure to report if this exception shows that the command should have run in the other way."""
        decision = self._plan.decision
        if decision.is_an_order or self._launchers:
            return None
        return contradictions.of_exception(raised, worker.view(), decision)

    async def _consider_per_node(self, worker: Worker, step: Step) -> None:
        call = step.joining
        planned = self._assignment.nnodes * self._plan.nproc
        if self._plan.scan.lightning_ranks == 1 and not self._plan.scan.launcher:
            planned = 1
        is_lone = (
            call is not None and step.spawn_index is None and contradictions.is_lone(call, self._assignment, planned)
        )
        if is_lone and not self._launchers:
            self.lone_rank = contradictions.lone_rank(worker.view(), self._plan.decision, planned)
            self._on_change()
            await asyncio.Future()
        elif step.launcher or step.spawn_index is not None or (call and (call.world_size or 1) > 1):
            self._launchers.setdefault(worker, step.launcher or contradictions.OWN_PROCESSES)

    def _launcher_in(self, worker: Worker, step: Step) -> str | None:
        if not (call := step.joining):
            return step.launcher
        if not call.agent_store:  # a helper's own world
            return None
        self._ranks_joined[worker].add(call.rank)
        is_one_of_several = bool(step.spawn_index) or len(self._ranks_joined[worker]) > 1
        waits_in_vain = call.port != worker.view().store_port
        return contradictions.OWN_PROCESSES if waits_in_vain or (is_one_of_several and self.expected > 1) else None

    async def _hold(self, worker: Worker) -> None:
        narrator = Narrator(self._events, self._clock)
        narrator.follow(Wait(Awaited.OTHERS_TO_LAUNCH, self._launchers[worker], (worker.rank,)))
        deadline = self._clock() + _LONGEST_HOLD
        while self._may_be_contradicted() and self._clock() < deadline and not self.is_stopping:
            await asyncio.sleep(_POLL)
            narrator.tick()
        if self.is_stopping and self.nested_launcher:
            await asyncio.Future()

    def _may_be_contradicted(self) -> bool:
        if len(self._launchers) >= self.expected:
            return self.nested_launcher is not None
        others = (worker for worker in self._workers if worker not in self._launchers)
        return not any(other.has_joined or other.sample.inits or not other.alive for other in others)


async def _has_joined(worker: Worker) -> bool:
    """True if the worker has joined a world, after which a launcher that it starts is a side job."""
    if not worker.has_joined and worker.probe and worker.probe.probe_thread:
        await asyncio.wait([worker.probe.ask(questions.LOOK)], timeout=_LONGEST_LOOK)
    return worker.has_joined
