"""Signals one group's ranks, and kills those whose time is up. Every SIGKILL of a rank is sent, and said, here."""

import asyncio
import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

from ptlaunch.diagnosis.failure import deaths, kills
from ptlaunch.diagnosis.failure.kills import Reason
from ptlaunch.host import usage
from ptlaunch.model import exits
from ptlaunch.model.events import CommandKilled, RankKilled, RankLingers
from ptlaunch.probe import readings as questions
from ptlaunch.supervisor.nonblocking import in_thread
from ptlaunch.workers.adopted.stop import AdoptedStop
from ptlaunch.workers.failures import Failures
from ptlaunch.workers.rank import Rank
from ptlaunch.workers.ranks_here import RanksHere
from ptlaunch.workers.services import Services
from ptlaunch.workers.worker import Worker

_BETWEEN_LOOKS = 0.5
_BEFORE_TELLING = 5.0
_BETWEEN_TELLINGS = 25.0


@dataclass
class _Writing:
    """What has been seen of a rank's writes."""

    changed_at: float
    measured_at: float
    total: int | None = None


class Stopping:
    def __init__(self, services: Services, workers: Sequence[Worker], ranks: RanksHere, failures: Failures) -> None:
        self._services = services
        self._timeout = services.plan.settings.shutdown_timeout
        self._workers = workers
        self._ranks = ranks
        self._failures = failures
        self._clock = services.machine.clock
        self.order: kills.Order | None = None
        self.adopted_stop: AdoptedStop | None = None
        self._writing: dict[Rank, _Writing] = {}
        self._outside_handlers: set[Rank] = set()
        self._told_at: dict[Rank, float] = {}
        self._looking: asyncio.Task[None] | None = None

    def stop(self, number: int, grace: float, after_a_failure: bool) -> None:
        """Signals the ranks. Only the first call sends a signal; a later one can bring the SIGKILL forward."""
        if not self.order:
            self.order = kills.Order(self._clock(), grace)
            if not self._stop_adopted(number):
                for worker in self._workers:
                    worker.stop(number)
        self.order.grace = min(self.order.grace, grace)
        if after_a_failure and self.order.failed_at is None:
            self.order.failed_at = self._clock()

    def _stop_adopted(self, number: int) -> bool:
        """Signals the adopted ranks. Returns False if the command itself should get the signal instead."""
        adoption = self._ranks.adoption
        if not adoption or all(rank.pid == adoption.worker.pid for rank in adoption.living):
            return False
        stop = AdoptedStop(adoption, number)
        if stop.is_the_scripts_affair:
            return False
        self.adopted_stop = stop
        stop.begin()
        return True

    def tick(self) -> None:
        for worker in self._workers:
            worker.continue_stopping()
            if self.order and worker.has_raised_itself and not worker.is_known_to_be_doomed:
                worker.is_known_to_be_doomed = True  # its exception may be the cause of what the others have met
                self._failures.failed(worker, exits.FAILED, self._ranks.adopted)
        if self.adopted_stop:
            self.adopted_stop.tick()
        ranks = [rank for rank in self._killable() if self.order or rank.has_raised_itself]
        watched = [rank for rank in ranks if rank.lingers or (self.order and self.order.failed_at is not None)]
        if watched and not (self._looking and not self._looking.done()):
            self._looking = self._services.tasks.start_side(self._look(watched))
        states = [self._state_of(rank) for rank in ranks]
        for rank, reason in zip(ranks, kills.decide(states, self.order, self._timeout, self._clock()), strict=True):
            if reason:
                self._kill(rank, reason)
            elif rank.lingers and not self.order:
                self._tell_of_lingering(rank)
        self._kill_command_if_overdue()

    def _killable(self) -> list[Rank]:
        """The ranks that may be killed. Adopted ones are their script's to end, until the job is stopped."""
        adoption = self._ranks.adoption
        adopted: list[Rank] = [*adoption.killable] if adoption and self.order else []
        workers = [worker for worker in self._workers if worker.alive and worker.pid and worker.killed_at is None]
        return adopted if adopted and self.adopted_stop and not self._command_is_a_rank() else [*adopted, *workers]

    def _command_is_a_rank(self) -> bool:
        return any(rank.alive and rank.pid == self._workers[0].pid for rank in self._ranks.adopted)

    def _kill_command_if_overdue(self) -> None:
        """Kills a command that was held while its ranks ended, once the last of them has had to be killed."""
        adoption = self._ranks.adoption
        if adoption and adoption.worker.alive and adoption.worker.killed_at is None and not adoption.killable:
            is_overdue = self.order and self._clock() >= self.order.given_at + self.order.grace
            if is_overdue and any(rank.killed_at is not None for rank in adoption.ranks):
                adoption.worker.kill()

    def _state_of(self, rank: Rank) -> kills.RankState:
        writing = self._writing.get(rank)
        is_waiting = rank.waiting and rank in self._outside_handlers
        return kills.RankState(
            signalled_at=rank.signalled_at,
            lingers=rank.lingers,
            unwritten=writing.measured_at - writing.changed_at if writing else 0.0,
            stood=min(rank.progress.stillness.same_place, rank.still) if is_waiting else 0.0,
        )

    async def _look(self, ranks: Sequence[Rank]) -> None:
        await asyncio.sleep(_BETWEEN_LOOKS)
        began = self._clock()
        totals = await in_thread(usage.written_by, [rank.pid for rank in ranks], ranks[0].view().store_port)
        for rank in (rank for rank in ranks if rank.pid in totals):
            writing = self._writing.setdefault(rank, _Writing(began, began))
            if writing.total != totals[rank.pid]:
                writing.total = totals[rank.pid]
                writing.changed_at = self._clock()
            writing.measured_at = max(began, writing.changed_at)
        await asyncio.gather(*map(self._look_for_a_handler, ranks))

    async def _look_for_a_handler(self, rank: Rank) -> None:
        look = None
        if rank.probe and rank.alive and not rank.leaving:
            answer = rank.probe.ask(questions.LOOK | questions.CLOSELY | questions.NCCL_ENTRIES)
            await asyncio.wait([answer], timeout=_BETWEEN_LOOKS)
            with contextlib.suppress(asyncio.InvalidStateError):
                look = answer.result().look
        if look and look.outside_handler:
            self._outside_handlers.add(rank)
        else:
            self._outside_handlers.discard(rank)

    def _tell_of_lingering(self, rank: Rank) -> None:
        now = self._clock()
        is_due = now >= self._told_at.get(rank, -math.inf) + _BETWEEN_TELLINGS
        if is_due and rank.raised and now >= (rank.exiting_since or now) + _BEFORE_TELLING:
            self._told_at[rank] = now
            self._services.events.emit(RankLingers(rank.rank, rank.raised.summary, self._timeout))

    def _kill(self, rank: Rank, reason: Reason) -> None:
        why = kills.explain(reason, self.order, self._timeout)
        if isinstance(rank, Worker) and self._ranks.is_command_alone:
            self._services.events.emit(CommandKilled(why))
            is_in_its_launcher = any(python.hello.launcher for python in rank.interpreters)
            unsaved = None if is_in_its_launcher else deaths.command_killed(rank.view(), why)
        else:
            self._services.events.emit(RankKilled(rank.rank, why))
            unsaved = deaths.killed(rank.view(), why)
        if isinstance(rank, Worker) and rank.has_raised_itself and not rank.is_known_to_be_doomed:
            rank.is_known_to_be_doomed = True
            self._failures.failed(rank, exits.FAILED, self._ranks.adopted)
        if unsaved and reason is not Reason.STUCK:
            self._failures.unsaved.append(unsaved)
        rank.kill()
