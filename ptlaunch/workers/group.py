"""This node's share of one attempt: starts its workers, follows them, and stops them in good order."""

import asyncio
import math
import signal
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from ptlaunch.host import processes
from ptlaunch.model import exits
from ptlaunch.model.events import RanOnce, SignalNotPassed
from ptlaunch.model.plan import Assignment
from ptlaunch.net import dial
from ptlaunch.plan import torchrun
from ptlaunch.rollcall.member.orders import WorkersStatus
from ptlaunch.rollcall.messages import Report
from ptlaunch.supervisor.children import Launch, send_signal
from ptlaunch.supervisor.standin_socket import StandIn
from ptlaunch.supervisor.threads import start_thread
from ptlaunch.workers.adopted.adoption import AdoptedRank
from ptlaunch.workers.clean_up import CleanUp
from ptlaunch.workers.failures import Failures
from ptlaunch.workers.rank import Rank
from ptlaunch.workers.ranks_here import RanksHere
from ptlaunch.workers.services import Services
from ptlaunch.workers.stopping import Stopping
from ptlaunch.workers.torchrun_process import TorchrunProcess
from ptlaunch.workers.watching.training import TrainingWatcher
from ptlaunch.workers.watching.work_meter import WorkMeter
from ptlaunch.workers.worker import Worker

_WAIT_FOR_EXIT_REPORT = 0.2
_LONGEST_SHORTAGE = 3.0
_BEFORE_LEARNING = 10.0
"""Seconds of training before `--preload auto` learns, since frameworks import much after they join a group."""


class WorkerGroup:
    def __init__(self, services: Services, assignment: Assignment, on_change: Callable[[], None]) -> None:
        self._services = services
        self._plan = services.plan
        self._launching = services.plan.launching
        self._on_change = on_change
        self._clock = services.machine.clock
        self.assignment = assignment
        self.workers: list[Worker] = []
        self.ranks = RanksHere(services, assignment, self.workers, self._probe_has_news, on_change, self._take_on)
        self._contradictions = self.ranks.contradictions
        self.failures = Failures(
            self._plan, services.events, self._contradictions, services.machine, services.log_folders
        )
        self._stopping = Stopping(services, self.workers, self.ranks, self.failures)
        self.meter = WorkMeter(self._plan, services.tasks)
        self.watcher = TrainingWatcher(self._plan.settings.check_numerics, is_the_leads=not assignment.node_rank)
        self.torchrun = TorchrunProcess(services, assignment, self._torchrun_exited, self._torchrun_not_started)
        self.clean_up = CleanUp(services, assignment, self.workers, self.ranks, self.torchrun, on_change)
        self._is_cleared = False
        self._next_sample = self._clock()
        self._learn_at: float | None = None
        self._short_since: float | None = None
        self._looked_up: set[str] = set()
        self._torchrun_may_restart = self._launching.torchrun_supervises and self._plan.settings.max_restarts > 0

    # What the member is told

    def status(self) -> WorkersStatus:
        ranks, now = self.ranks.all(), self._clock()
        waiting = [rank for rank in ranks if rank.waiting]
        collectives = [at for rank in ranks if (at := rank.progress.collective_at) is not None]
        failures_are_final = not self._torchrun_may_restart or self.torchrun.has_ended
        state = self.state
        report = Report(
            attempt=self.assignment.attempt,
            state=state,
            failures=self.failures.all() if failures_are_final or self._contradictions.lone_rank else (),
            hidden_failures=self.failures.hidden() if failures_are_final else (),
            still=now - max((rank.moved_at for rank in ranks), default=now),
            since_collective=now - max(collectives) if collectives else None,
            waiting=bool(waiting),
            odd_init=any(map(self._has_odd_init, waiting)),
            long_waits=sum(rank.progress.long_waits for rank in ranks),
            unsaved=tuple(self.failures.unsaved),
            unkillable=self.clean_up.unkillable,
            nested_launcher=self._contradictions.nested_launcher,
            joined=self.ranks.joined() if state == "done" and self._launching.has_roll_call else None,
            training=None if self._plan.settings.no_probe else self.watcher.training,
            numerics=self.watcher.numerics,
        )
        alive = [rank for rank in ranks if rank.alive] or [worker for worker in self.workers if worker.alive]
        return WorkersStatus(
            report, bool(self.workers), tuple(rank.rank for rank in alive), self.ranks.is_command_alone
        )

    @property
    def state(self) -> Literal["running", "done", "stopped"]:
        if self._stop and self._all_have_stopped():
            return "stopped"
        finished = self._all_have_started and all(w.status == 0 and w.is_judged for w in self.workers)
        if finished and (self.torchrun.has_ended or not self._launching.torchrun_supervises):
            return "done"
        return "running"

    @property
    def _stop(self) -> bool:
        """The workers have been told to stop, or the attempt is over."""
        return self._stopping.order is not None or self._is_cleared

    @property
    def _all_have_started(self) -> bool:
        return len(self.workers) >= self._contradictions.expected

    @property
    def has_trained(self) -> bool:
        """True once a worker has trained. With no probe, true once the workers have started."""
        if self._plan.settings.no_probe:
            return bool(self.workers)
        return any(worker.has_trained for worker in self.workers)

    def _all_have_stopped(self) -> bool:
        if self._stopping.order and any(rank.alive and rank.killed_at is None for rank in self.ranks.adopted):
            return False
        return all(worker.is_judged or worker.is_unkillable or not worker.pid for worker in self.workers)

    def _has_odd_init(self, worker: Rank) -> bool:
        """True if a rank waits in `init_process_group` with another store, rank or size than it was given."""
        if self._launching.script_starts_ranks or worker.phase == "collective":
            return False
        return bool(worker.view().odd_inits)

    # Orders

    def stop(self, number: int, grace: float, after_a_failure: bool = False) -> None:
        """Stops the workers. Only the first call sends a signal; a later one can bring the SIGKILL forward."""
        if not grace:
            self.clean_up.limit_wait(0)
        self._order_stop(number, grace, after_a_failure)

    def _order_stop(self, number: int, grace: float, after_a_failure: bool) -> None:
        if not (self._stop or self.workers):
            self._services.tasks.start_vital(self.torchrun.kill())
        self._contradictions.is_stopping = True
        self.ranks.first_copy.dismiss()
        self._stopping.stop(number, grace, after_a_failure)
        self.tick()

    async def clear(self, job_is_over: bool) -> None:
        """Returns once no process of the attempt is left, which may be never."""
        if self.state == "done":  # any ranks that the command has left running are leftovers like the rest
            self._is_cleared = True
            self.ranks.first_copy.dismiss()
        else:
            self._order_stop(signal.SIGKILL, 0, after_a_failure=False)
        while self.state != "stopped":
            await asyncio.sleep(0.01)
            self.tick()
        await self.clean_up.run(job_is_over)

    def pass_on(self, number: int) -> None:
        takers = [rank for rank in self.ranks.adopted if rank.alive and processes.catches(rank.pid, number)]
        for rank in takers:
            send_signal(rank.pid, number)
        if takers or any(rank.alive and rank.python.hello.of_torchrun for rank in self.ranks.adopted):
            skipped = tuple(rank.rank for rank in self.ranks.adopted if rank.alive and rank not in takers)
        else:
            running = [worker for worker in self.workers if worker.alive and worker.pid]
            skipped = tuple(worker.rank for worker in running if not worker.pass_on(number))
        if skipped:
            self._services.events.emit(SignalNotPassed(number, skipped))

    def tick(self) -> None:
        with self._services.tasks.side():
            self._sample()
        self._stopping.tick()
        self.clean_up.tick()
        self._on_change()

    def _sample(self) -> None:
        now, settings = self._clock(), self._plan.settings
        if now >= self._next_sample:
            self._next_sample = now + min(1.0, settings.node_timeout / 10, settings.patience / 4) - 0.05
            self.ranks.poll()
        self.meter.tick(self.ranks.all())
        self.watch_training()
        if self._learn_at is None and self.has_trained:
            self._learn_at = now + _BEFORE_LEARNING
        if self._learn_at is not None and now >= self._learn_at and not self._stop:
            self._learn_at = math.inf
            self._services.spawner.learn()

    def watch_training(self) -> None:
        ranks = self.ranks.all()
        is_ending = self._stop or bool(self.failures) or any(rank.phase == "failed" for rank in ranks)
        self.watcher.look(ranks, self.has_trained, is_ending)

    # Starting

    def arrived(self, stand_in: StandIn) -> None:
        self._short_since = None
        if self._stop:
            stand_in.dismiss()
            return
        if self.ranks.first_copy.keeps_back(stand_in):
            return
        if self.workers and self._all_have_started:  # torchrun has restarted them
            self.workers.clear()
            self.failures.forget()
            self._contradictions.forget()
        env = stand_in.launch.env
        if not self.ranks.first_copy.is_holding:
            self._contradictions.expected = int(env.get("LOCAL_WORLD_SIZE", 1))
        if not self.workers and self._launching.has_roll_call and torchrun.writes_logs(self._plan):
            start_thread(
                self._services.log_folders.link, env.get("TORCHELASTIC_ERROR_FILE", ""), self.assignment.attempt
            )
        self._take_on(stand_in)

    def _take_on(self, stand_in: StandIn) -> None:
        env = dict(stand_in.launch.env)
        node_rank = int(env.get("GROUP_RANK", self.assignment.node_rank or 0))
        is_once_per_node = self._launching.script_starts_ranks
        worker = Worker(stand_in, node_rank, self._plan.host.hostname, is_once_per_node, self._services.machine)
        self.workers.append(worker)
        env |= self._launching.worker_variables(self._plan, self.assignment)
        worker.local_rank = int(env["LOCAL_RANK"]) if "LOCAL_RANK" in env else None
        if not self._plan.settings.no_probe:
            self.ranks.enrol(worker, env, self._adopted_ended)
        self._services.tasks.start_vital(self._start(worker, replace(stand_in.launch, env=env)))

    def cannot_take_stand_ins(self, error: OSError, has_lost_one: bool) -> None:
        now = self._clock()
        self._short_since = self._short_since or now
        if not self._stop and (has_lost_one or now - self._short_since >= _LONGEST_SHORTAGE):
            self.failures.not_started(error, "the workers")
            self._torchrun_may_restart = False
            self._on_change()

    async def _start(self, worker: Worker, launch: Launch) -> None:
        try:
            worker.pid = await self._services.spawner.start_worker(launch, lambda status: self._exited(worker, status))
        except OSError as error:
            failure = self.failures.not_started(error, launch.argv[0], worker.rank)
            worker.ended(failure.outcome.exit_code)
            worker.is_judged = True
            self._torchrun_may_restart = False
        else:
            worker.stand_in.guard(worker.pid, lambda: self._torchrun_stops(worker), lambda: self._abandoned(worker))
            if self._stop:
                worker.kill()
        finally:
            worker.stand_in.close_streams()
        self._on_change()

    def _torchrun_not_started(self, error: OSError) -> None:
        self.failures.not_started(error, "torchrun")
        self._torchrun_may_restart = False
        self._on_change()

    # News of the processes

    def _adopted_ended(self, rank: AdoptedRank) -> None:
        self.workers[-1].stand_in.forget(rank.pid)
        if self._stopping.adopted_stop:
            self._stopping.adopted_stop.tick()
        if rank.signalled:
            self.failures.adopted_exited_after_signal(rank)

    def _probe_has_news(self, worker: Worker) -> None:
        if not worker.alive:
            worker.check_if_heard_out()
        if worker.phase == "init_process_group":
            for call in worker.view().odd_inits:
                if call.addr and call.addr not in self._looked_up:
                    self._looked_up.add(call.addr)
                    self._services.tasks.start_side(self._look_up(call.addr))
        self._on_change()

    async def _look_up(self, name: str) -> None:
        """Marks a store's name as unresolvable after three misses, since one could be DNS that lags."""
        for _ in range(3):
            if await dial.look_up(name):
                return
            await asyncio.sleep(0.5)
        for worker in self.workers:
            worker.unresolvable.add(name)

    def _exited(self, worker: Worker, status: int) -> None:
        worker.ended(status)
        self._services.tasks.start_vital(self._judge(worker, status))

    async def _judge(self, worker: Worker, status: int) -> None:
        # The probe's last words may still be in the socket, or its whole connection in the queue.
        await worker.hear_out(_WAIT_FOR_EXIT_REPORT if worker.probe else 0.02)
        with self._services.tasks.side():
            if self.ranks.adoption:
                self.ranks.adoption.command_ended(status)
            for rank in (worker, *self.ranks.adopted):
                await rank.read_crash()
            may_say_why = self._plan.host.gpus.visible or not worker.signalled or worker.raised or self.ranks.adopted
            if (status and may_say_why) or worker.hidden_signal:
                inodes = [other.stand_in.stderr_inode for other in self.workers]
                await worker.read_stderr_tail(self.ranks.adopted, inodes.count(worker.stand_in.stderr_inode) > 1)
        self.failures.exited(worker, status, self._stop, self.ranks.adopted, self._stopping.adopted_stop is not None)
        self.ranks.start_the_others_if_blind()
        if self.ranks.first_copy.is_holding and not (status or self._stop):
            self._services.events.emit(RanOnce())
        with self._services.tasks.side():
            self.watch_training()
        worker.is_judged = True
        self._torchrun_may_restart &= not self.failures.forbid_a_restart_here
        is_for_torchrun = self._torchrun_may_restart or not self.failures
        if self._launching.torchrun_supervises and is_for_torchrun and not self._stop:
            worker.stand_in.release(exits.of_status(status))
        self._on_change()

    def _torchrun_exited(self, status: int) -> None:
        with self._services.tasks.vital():
            if not self._stop and not self.failures and self.state != "done":
                self.failures.torchrun_exited(
                    status, self.assignment.node_rank or 0, started_workers=bool(self.workers)
                )
            self._on_change()

    def _torchrun_stops(self, worker: Worker) -> None:
        if self._launching.torchrun_supervises:
            worker.stop(signal.SIGTERM)

    def _abandoned(self, worker: Worker) -> None:
        """Kills a worker whose stand-in has gone, which happens when torchrun dies."""
        if worker.alive:
            send_signal(worker.pid, signal.SIGKILL, group=True)
