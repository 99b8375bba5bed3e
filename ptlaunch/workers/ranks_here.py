"""Hands what the probes say to all that follow it, and knows which processes are this node's ranks."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence

from ptlaunch.model.events import BackendUnknown, HostsOwnStore, OtherWorkersStart
from ptlaunch.model.job import Joined
from ptlaunch.model.plan import Assignment, Rule
from ptlaunch.model.readings import Step, Update
from ptlaunch.probe import variables
from ptlaunch.supervisor.standin_socket import StandIn
from ptlaunch.supervisor.threads import start_thread
from ptlaunch.workers.adopted.adoption import AdoptedRank, Adoption
from ptlaunch.workers.census import Census
from ptlaunch.workers.contradictions import Contradictions
from ptlaunch.workers.first_copy import FirstCopy
from ptlaunch.workers.interpreter import Interpreter
from ptlaunch.workers.rank import Rank
from ptlaunch.workers.services import Services
from ptlaunch.workers.worker import Worker


class RanksHere:
    def __init__(
        self,
        services: Services,
        assignment: Assignment,
        workers: Sequence[Worker],
        on_news: Callable[[Worker], None],
        on_change: Callable[[], None],
        start: Callable[[StandIn], None],
    ) -> None:
        plan = services.plan
        self._services = services
        self._assignment = assignment
        self._workers = workers
        self._on_news = on_news
        self.adoption: Adoption | None = None
        self._census = Census(assignment.nnodes, has_torch_preloaded=services.spawner.is_warm)
        self.contradictions = Contradictions(
            plan, services.events, assignment, workers, on_change, services.machine.clock
        )
        holds = plan.decision.rule is Rule.UNTIL_IT_ASKS and not services.probes.has_asked_for_its_rank
        self.first_copy = FirstCopy(holds, plan.scan.has_python, start, services.machine.clock)
        self.loaders: set[int] = set()
        """The living workers of the ranks' DataLoaders."""
        self._has_told_of_own_store = False

    @property
    def adopted(self) -> list[AdoptedRank]:
        return self.adoption.ranks if self.adoption else []

    @property
    def is_command_alone(self) -> bool:
        """The command runs once per node, and the ranks that it started have all ended."""
        return bool(self.adopted) and not any(rank.alive for rank in self.adopted)

    def all(self) -> Sequence[Rank]:
        """The ranks that the command has started, or else the workers."""
        return sorted(self.adopted, key=lambda rank: rank.rank) or tuple(self._workers)

    def joined(self) -> Joined | None:
        """Once the ranks have finished, what they joined, if it surely was not the whole job's world."""
        if self._has_trained_alone():
            return Joined(0, ran_once=True)
        if self.first_copy.is_holding and self._assignment.nnodes == 1:
            return None
        if self.adoption:
            return self._census.of_adopted(len(self.adopted))
        return self._census.of_workers(self._workers[0].view().world_size)

    def _has_trained_alone(self) -> bool:
        plan = self._services.plan
        has_launched = bool(self.adopted) or self.contradictions.has_seen_a_launcher
        is_by_its_text = plan.decision.rule is Rule.STARTS_RANKS and plan.scan.launcher is not None
        return is_by_its_text and plan.nproc != 1 and not has_launched and self._workers[0].has_trained

    def _may_be_a_rank(self, python: Interpreter) -> bool:
        if self.adoption and self.adopted:
            return self.adoption.rank_of(python) is not None
        return not (python.is_child or python.hello.launcher)

    def enrol(self, worker: Worker, env: dict[str, str], on_adopted_end: Callable[[AdoptedRank], None]) -> None:
        if self._services.plan.launching.script_starts_ranks:
            self.adoption = Adoption(worker, self._assignment, on_adopted_end)
        env |= self._orders_for_probes(env)
        self._services.probes.enrol(worker, env, self)

    def _orders_for_probes(self, env: Mapping[str, str]) -> dict[str, str]:
        plan, orders = self._services.plan, {}
        if not plan.decision.is_an_order:
            orders[variables.MUST_ASK] = "1"
        if plan.settings.check_numerics:
            orders[variables.NUMERICS] = "1"
        if self.adoption:
            orders[variables.ADOPTING] = str(self._assignment.attempt)
            return orders | ({variables.GIVES_THE_SIZE: "1"} if plan.scan.gives_the_size else {})
        orders[variables.STORE_PORT] = env["MASTER_PORT"]
        if self.first_copy.is_holding:
            orders[variables.OTHERS_WAIT] = "1"
        if env["WORLD_SIZE"] == "1" or (self.first_copy.is_holding and self._assignment.nnodes == 1):
            orders[variables.ALONE] = "1"
        return orders

    def poll(self) -> None:
        for worker in self._workers:
            worker.poll()
        if self.adoption:
            self.adoption.poll()
        self.start_the_others_if_blind()

    def start_the_others_if_blind(self) -> None:
        if self._workers and self.first_copy.is_blind_to(self._workers[0]):
            self._start_the_others("the first has no probe that could tell whether it needs them")

    def _start_the_others(self, because: str) -> None:
        if self.first_copy.is_holding and not self.contradictions.is_stopping:
            self._services.probes.has_asked_for_its_rank = True
            self._services.events.emit(OtherWorkersStart(because))
            self.contradictions.expected = int(self._workers[0].stand_in.launch.env["LOCAL_WORLD_SIZE"])
            self.first_copy.release()

    async def consider(self, worker: Worker, step: Step) -> None:
        if step.asks_for_its_rank:
            self._start_the_others("the first has asked for its rank")
            return
        call = step.joining
        if call and call.port == worker.view().store_port and (call.world_size or 1) > 1 and step.spawn_index is None:
            self._start_the_others("the first joins a world of several ranks")
        await self.contradictions.consider(worker, step)

    def connected(self, worker: Worker, python: Interpreter) -> None:
        worker.connected(python)
        if python.hello.is_loader:
            self.loaders.add(python.pid)
        if self.adoption:
            self.adoption.connected(python)
        self._on_news(worker)

    def take(self, worker: Worker, python: Interpreter, update: Update) -> None:
        worker.take(python, update)
        if self.adoption:
            self.adoption.take(python, update)
        if update.own_store and not self._has_told_of_own_store:
            self._has_told_of_own_store = True
            self._services.events.emit(HostsOwnStore(update.own_store))
        self._tell_of_unknown_backends(python)
        if update.reading or update.joining:
            self._census.take(python, self._may_be_a_rank(python))
        self._on_news(worker)

    def _tell_of_unknown_backends(self, python: Interpreter) -> None:
        told = self._services.probes.unknown_backends
        for group in python.progress.sample.groups:
            if group.unknown_backend and group.unknown_backend not in told:
                told.add(group.unknown_backend)
                self._services.events.emit(BackendUnknown(group.unknown_backend))

    def disconnected(self, worker: Worker, python: Interpreter) -> None:
        worker.disconnected(python)
        self.loaders.discard(python.pid)
        if self._may_be_a_rank(python) or not self.adoption:
            self._census.left(python)
        if self.adoption:
            self.adoption.disconnected(python)
            if python.is_child and python.hello.stack_file and not self.adoption.rank_of(python):
                start_thread(_remove, os.path.join(worker.run_dir, os.path.basename(python.hello.stack_file.name)))
        self._on_news(worker)


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
