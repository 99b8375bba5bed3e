"""Gathers the evidence on each process of an attempt that has failed, for `diagnosis/failure/` to explain."""

import signal
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ptlaunch.diagnosis.failure import deaths, reasons, spawning
from ptlaunch.model import exits
from ptlaunch.model.events import Events, Found
from ptlaunch.model.finding import Finding
from ptlaunch.model.job import Failure
from ptlaunch.model.plan import Plan
from ptlaunch.workers.adopted.adoption import AdoptedRank
from ptlaunch.workers.contradictions import Contradictions
from ptlaunch.workers.log_folders import LogFolders
from ptlaunch.workers.machine import Machine
from ptlaunch.workers.rank import Rank
from ptlaunch.workers.worker import Worker

_ANSWERS_TO_A_SIGNAL = ("KeyboardInterrupt", "SignalException")
_BY_ITS_LAUNCHER = (signal.SIGTERM, signal.SIGINT, signal.SIGKILL)
"""What a launcher sends to the other ranks when one has failed."""
_TORCHRUN = None


class Failures:
    def __init__(
        self, plan: Plan, events: Events, contradictions: Contradictions, machine: Machine, log_folders: LogFolders
    ) -> None:
        self._log_folders = log_folders
        self._memory_state = machine.memory_state
        self._contradictions = contradictions
        self._plan = plan
        self._events = events
        self._host = plan.host.hostname
        self._by_rank: dict[int | None, Failure] = {}
        self._hidden: dict[int, Failure] = {}
        self._oom_kills_before = self._memory_state().oom_kills or 0
        self.unsaved: list[Finding] = []
        """A finding for each rank that was killed, or that failed after it was told to stop."""

    def __bool__(self) -> bool:
        return bool(self.all())

    def all(self) -> tuple[Failure, ...]:
        lone_rank = self._contradictions.lone_rank
        return (lone_rank,) if lone_rank else tuple(self._by_rank.values())

    def hidden(self) -> tuple[Failure, ...]:
        return tuple(self._hidden.values())

    def forget(self) -> None:
        self._by_rank.clear()
        self._hidden.clear()

    @property
    def forbid_a_restart_here(self) -> bool:
        return any(f.outcome.is_final or f.outcome.is_a_node_fault for f in self.all())

    def exited(
        self, worker: Worker, status: int, is_stopping: bool, adopted: Sequence[AdoptedRank], was_held: bool
    ) -> None:
        """An adopted rank's failure counts only once the command has ended badly, since a script may try again.

        `was_held`: the signal to stop went to the adopted ranks, and the command's own end is the launcher's doing.
        """
        if worker.signalled or worker.killed_at is not None:
            self._take_adopted(worker, status, adopted)
            if worker.signalled and not was_held:
                self._exited_after_signal(worker, status)
            self._overhear(adopted or (worker,))
        elif status:
            self.failed(worker, status, adopted)
        elif not (adopted and all(rank.is_handled_by_its_parent for rank in adopted)):
            self._keep_hidden(worker, adopted)
            if not is_stopping:
                self._warn_of_hidden(worker, adopted)

    def _keep_hidden(self, worker: Worker, adopted: Sequence[AdoptedRank]) -> None:
        """Records a failure whose status a wrapper hid, as `| tee` does. The lead decides whether it counts."""
        if adopted:
            for rank, failure in self._of_adopted(worker, exits.OK, adopted):
                if failure.weight == "cause":
                    self._hidden[rank.rank] = failure
        elif worker.hidden_status:
            self._hidden[worker.rank] = self._explain(worker, worker.hidden_status)

    def _warn_of_hidden(self, worker: Worker, adopted: Sequence[AdoptedRank]) -> None:
        if worker.hidden_signal and not adopted:
            if cause := self._hidden[worker.rank].outcome.cause:
                self._events.emit(Found(deaths.hidden_by_a_wrapper(cause)))
            return
        for rank in (*adopted, worker):
            if rank.raised and rank.sample.phase != "starting":
                self._events.emit(Found(deaths.swallowed(rank.view(), rank.raised)))
                break

    def failed(self, worker: Worker, status: int, adopted: Sequence[AdoptedRank]) -> None:
        if not self._take_adopted(worker, status, adopted):
            contradiction = self._contradictions.explain(worker, worker.raised) if worker.raised else None
            self._record(worker, contradiction or self._explain(worker, status))

    def _overhear(self, stopped: Sequence[Rank]) -> None:
        for rank in stopped:
            is_unexplained = rank.rank not in self._by_rank or self._by_rank[rank.rank].weight == "symptom"
            if is_unexplained and (failure := reasons.overheard(rank.view(), rank.stderr_tail)):
                self._record(rank, failure)

    def _record(self, rank: Rank, failure: Failure) -> None:
        self._by_rank[rank.rank] = failure
        if failure.weight == "symptom" and (rank.raised or rank.stderr_tail.exception):
            rank.progress.raised_for_want_of_a_peer()

    def _take_adopted(self, worker: Worker, status: int, adopted: Sequence[AdoptedRank]) -> bool:
        """Records the failures of the adopted ranks. Returns whether there were any."""
        failed = list(self._of_adopted(worker, status, adopted))
        for rank, failure in failed:
            self._record(rank, failure)
        return bool(failed)

    def _of_adopted(
        self, worker: Worker, status: int, adopted: Sequence[AdoptedRank]
    ) -> Iterator[tuple[AdoptedRank, Failure]]:
        """The adopted ranks that failed by themselves, with their failures, earliest first."""
        has_failed = False
        for rank in sorted(adopted, key=lambda rank: (_was_told_to_stop(rank), rank.troubled_at)):
            was_stopped = rank.signalled or (rank.pid == worker.pid and worker.signalled)
            own_status = _own_status(rank, worker)
            if was_stopped or own_status == exits.OK:
                continue
            if has_failed and (own_status is None or -own_status in _BY_ITS_LAUNCHER) and not rank.raised:
                continue
            has_failed = True
            failure = self._explain(rank, own_status)
            is_a_wrappers_own_code = worker.python_pid != worker.pid and exits.FAILED < status < exits.of_signal(0)
            if is_a_wrappers_own_code and failure.outcome.exit_code not in reasons.EXIT_CODES.values():
                failure = replace(failure, outcome=replace(failure.outcome, exit_code=status))
            yield rank, failure

    def adopted_exited_after_signal(self, rank: AdoptedRank) -> None:
        if rank.status and not rank.has_vanished:
            self._exited_after_signal(rank, rank.status)

    def not_started(self, error: OSError, program: str, rank: int | None = _TORCHRUN) -> Failure:
        failure = self._by_rank[rank] = spawning.failure(error, program, self._host, rank)
        return failure

    def torchrun_exited(self, status: int, node_rank: int, started_workers: bool) -> None:
        kills = self._new_oom_kills(self._memory_state().oom_kills)
        self._by_rank[_TORCHRUN] = deaths.torchrun_ended(status, node_rank, self._host, started_workers, kills)

    def _exited_after_signal(self, worker: Rank, status: int) -> None:
        """Records a rank that raised or crashed after a signal to stop.

        An exit code, or death by that signal, is no failure.
        """
        raised = worker.raised and not worker.raised.type.endswith(_ANSWERS_TO_A_SIGNAL)
        was_killed_by_another = status == -signal.SIGKILL and worker.killed_at is None
        if raised or -status in deaths.CRASHES or was_killed_by_another:
            failure = self._explain(worker, exits.FAILED if raised else status)
            if failure.weight != "symptom" and failure.outcome.cause:
                self.unsaved.append(failure.outcome.cause)

    def _explain(self, worker: Rank, status: int | None) -> Failure:
        memory, crash, view = self._memory_state(), worker.crash, worker.view()
        view = replace(view, log_file=view.log_file and self._log_folders.lasting_path(view.log_file))
        if status is None and not self._new_oom_kills(memory.oom_kills):
            return deaths.vanished(view)
        if crash and status:
            status = crash.true_status(status)
        death = deaths.Death(
            view=view,
            status=-signal.SIGKILL if status is None else status,
            raised=worker.raised,
            crash_stack=crash.stack if crash else (),
            memory=memory,
            new_oom_kills=self._new_oom_kills(memory.oom_kills),
            waited=worker.last_wait,
            wrapped=worker.is_wrapped,
            from_native_thread=not crash or crash.in_native_thread,
            timed_out=worker.progress.timed_out,
            words=worker.stderr_tail,
        )
        return replace(deaths.explain(death), lingered=worker.seconds_since_it_raised)

    def _new_oom_kills(self, total: int | None) -> int:
        return (total or 0) - self._oom_kills_before


def _was_told_to_stop(rank: AdoptedRank) -> bool:
    """True if it died of SIGTERM, which follows another rank's failure even if the news of it comes first."""
    return rank.status == -signal.SIGTERM and not rank.raised


def _own_status(rank: AdoptedRank, worker: Worker) -> int | None:
    """The status with which a rank failed by itself: 0 if it did not, and None if it ended and nobody knows how."""
    if rank.raised and (rank.alive or rank.killed_at is not None or -(rank.status or 0) in _BY_ITS_LAUNCHER):
        return exits.FAILED
    if rank.alive or rank.killed_at is not None or (rank.pid == worker.pid and worker.killed_at is not None):
        return exits.OK
    if not rank.has_vanished:
        return rank.status
    return -rank.crash.signal if rank.crash and rank.crash.signal else None
