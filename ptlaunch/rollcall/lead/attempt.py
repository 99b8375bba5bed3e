"""One attempt as the lead sees it: when to stop it, and how it ended."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

from ptlaunch.model import exits
from ptlaunch.model.finding import STALLS, Finding, Outcome, terminated
from ptlaunch.model.job import AttemptRecord, Ending, Failure
from ptlaunch.model.ranks import RankView
from ptlaunch.model.settings import Settings
from ptlaunch.rollcall.lead.outbox import Judge, Outbox
from ptlaunch.rollcall.lead.roster import MemberRecord
from ptlaunch.rollcall.lead.surveys import Done
from ptlaunch.rollcall.lead.training_watch import TrainingWatch
from ptlaunch.rollcall.lead.watch import Watch
from ptlaunch.rollcall.messages import Start, Stop

_Purpose = Literal["failure", "signal", "growth"]
CAUSE_WAIT = 2.0
"""How long to wait for a cause after a symptom. A rank's sockets close before its process ends."""


class Attempt:
    def __init__(
        self,
        number: int,
        starts: dict[MemberRecord, Start],
        settings: Settings,
        resizable: bool,
        judge: Judge,
        outbox: Outbox,
        survey: Callable[[bool, Done], None],
        now: float,
        wall_clock: Callable[[], float],
    ) -> None:
        self._wall_clock = wall_clock
        self._troubled_at: float | None = None
        """When the first failure, signal or loss came, in seconds since the epoch."""
        self._failed_at: dict[int | None, float] = {}
        """By rank. One that has raised may take long to exit."""
        self._still_since: float | None = None
        self.number = number
        self.starts = starts
        self.members = list(starts)
        self._settings = settings
        self._judge = judge
        self._outbox = outbox
        self._survey = survey
        self._began = now
        self.watch = Watch(self.members, settings, judge, outbox, survey, now, wall_clock)
        blank = starts[self.members[0]].record((), 0.0, "succeeded", Outcome(exits.OK), None)
        self.steps = TrainingWatch(self.members, blank)
        self.progress_at = now - settings.node_timeout
        self._resizable = resizable
        self.stop: Stop | None = None
        self._purpose: _Purpose = "failure"
        self._nested_launchers: dict[MemberRecord, Failure] = {}
        self._states: dict[MemberRecord, str] = dict.fromkeys(starts, "running")
        self._failures: dict[tuple[MemberRecord, int | None], Failure] = {}
        self._hidden_failures: dict[MemberRecord, tuple[Failure, ...]] = {}
        self._has_an_ended_node = False
        self._has_a_finished_node = False
        self._unsaved: dict[MemberRecord, tuple[Finding, ...]] = {}
        self._leavers: dict[MemberRecord, int] = {}
        self._symptoms_since: float | None = None
        self._post_mortem: Sequence[RankView] | None = None

    def heard(self, member: MemberRecord, now: float) -> None:
        report = member.report
        if member not in self._states or member.lost:
            return
        if report.signal is not None:
            self._leavers.setdefault(member, report.signal)
        if report.attempt != self.number:
            return
        if self._states[member] != "stopped" and report.state in ("done", "stopped"):
            self._states[member] = report.state
            self._has_an_ended_node = True
            self._has_a_finished_node |= report.state == "done"
        self._count(member, report.failures)
        if self.stop:
            self._count(member, report.hidden_failures)
        elif report.hidden_failures:
            self._hidden_failures[member] = report.hidden_failures
        if report.nested_launcher and member not in self._nested_launchers:
            self._nested_launchers[member] = report.nested_launcher
            if len(self._nested_launchers) == len(self.members):
                self._count(self.members[0], [self._nested_launchers[self.members[0]]])
        if report.unsaved:
            self._unsaved[member] = report.unsaved
        if report.since_collective is not None:
            self.progress_at = max(self.progress_at, now - report.since_collective)
        self.watch.heard(member, now)
        with self._outbox.side_work():
            self.steps.heard(member, now)

    def _count(self, member: MemberRecord, failures: Sequence[Failure]) -> None:
        for failure in failures:
            rank = failure.outcome.cause.rank if failure.outcome.cause else None
            self._failures[member, rank] = failure
            self._failed_at.setdefault(rank, self._wall_clock() - failure.lingered)

    def state_of(self, member: MemberRecord) -> str:
        return "lost" if member.lost else self._states[member]

    @property
    def troubled(self) -> bool:
        return bool(self.stop or self._failures)

    @property
    def undisturbed(self) -> bool:
        """True while no node has failed, finished or been told to stop. Only then is a newcomer worth a restart."""
        return not (self.troubled or self._has_an_ended_node)

    @property
    def is_finishing(self) -> bool:
        return not self.troubled and self._has_a_finished_node

    def make_room(self, why: str) -> None:
        self._halt("growth", why)

    def tick(self, now: float) -> None:
        self._note_the_time(now)
        if self.stop:
            if not self.stop.after_a_failure and self._resizable and self._lost():
                self.stop = replace(self.stop, after_a_failure=True)
                self._outbox.tell(self.members, self.stop)
        elif self._succeeded():
            pass
        elif self._leavers:
            self._halt("signal", "", self._departure())
        elif self.watch.hang or self._lost() or any(f.weight != "symptom" for f in self._failures.values()):
            self._halt("failure", "", self._failure())
        elif self._failures:
            if self._symptoms_since is None:
                self._symptoms_since = now
                self._survey(False, self._keep_post_mortem)
            elif self._post_mortem is not None and now >= self._symptoms_since + CAUSE_WAIT:
                self._halt("failure", "a rank lost its peers", self._failure())
        else:
            self.watch.tick(now)

    def _note_the_time(self, now: float) -> None:
        if self._troubled_at is None and (self._failures or self._leavers or self._lost()):
            last_heard = min((member.heard for member in self.members if member.lost), default=now)
            self._troubled_at = self._wall_clock() - (now - last_heard)
            self._still_since = self.watch.still_since(now)

    def dated(self, outcome: Outcome) -> Outcome:
        """Adds when the trouble began. A stall that torch's own time-out has ended began when the job stood still."""
        if not outcome.cause or outcome.cause.began_at:
            return outcome
        if outcome.cause.code == "internal-error":  # its node prints that by itself, and all must print the same
            return outcome
        began_at = self._still_since if outcome.cause.code in STALLS else self._first_sign(outcome.cause.rank)
        return replace(outcome, cause=replace(outcome.cause, began_at=began_at))

    def _first_sign(self, rank: int | None) -> float | None:
        """The time of the attempt's first trouble, or of this rank's failure if that was earlier."""
        return min(filter(None, (self._troubled_at, self._failed_at.get(rank))), default=None)

    def _has_running_workers(self) -> bool:
        return any(state == "running" and not member.lost for member, state in self._states.items())

    def ending(self, now: float) -> tuple[AttemptRecord, Outcome] | None:
        """None until every node's workers have ended."""
        if self._has_running_workers():
            return None
        if not (self.stop or self._succeeded()):
            return None
        ended, outcome = self._how_it_ended()
        outcome = self.dated(outcome)
        hosts = tuple(member.host for member in self.members)
        duration = round(now - self._began, 3)
        return self.starts[self.members[0]].record(hosts, duration, ended, outcome, self.steps.training), outcome

    def _how_it_ended(self) -> tuple[Ending, Outcome]:
        if not self.stop:
            return "succeeded", Outcome(exits.OK)
        lost = self._lost()
        has_sure_cause = bool(lost or self.watch.hang) or any(f.weight == "cause" for f in self._failures.values())
        failed_first = self._purpose == "failure" and has_sure_cause
        if self._leavers and (self._resizable or self._are_leavers_evicted()):
            return "node-left", self._departure()
        if self._leavers and not failed_first:
            return "terminated", self._departure()
        if lost and (self._resizable or self._purpose == "growth"):
            return "node-lost", lost[0].outcome.with_unsaved(self.cut_short)
        if self._purpose == "growth":
            return "node-joined", Outcome(exits.OK)
        outcome = self._failure()
        was_a_loss = outcome.cause is not None and outcome.cause.code == "node-lost"
        return "node-lost" if was_a_loss else "failed", outcome.with_unsaved(self.cut_short)

    def _are_leavers_evicted(self) -> bool:
        return len(self.members) > 1 and all(map(self._settings.is_an_eviction, self._leavers.values()))

    @property
    def has_leavers(self) -> bool:
        return bool(self._leavers)

    def node_faults(self) -> dict[MemberRecord, Outcome]:
        """The faults of nodes, such as a broken GPU, that the workers' own errors have shown."""
        return {member: f.outcome for (member, _), f in self._failures.items() if f.outcome.is_a_node_fault}

    def is_explained_by(self, outcome: Outcome) -> bool:
        """True if the outcome names a culprit, and false if the ranks only lost each other."""
        cause = outcome.cause
        if cause and cause.code in STALLS:
            return cause.rank is not None
        return any(failure.weight != "symptom" for failure in self._failures.values())

    @property
    def cut_short(self) -> list[Finding]:
        """The ranks that were killed, or that failed, while they were stopping."""
        return [finding for findings in self._unsaved.values() for finding in findings]

    @property
    def unsaved(self) -> list[Finding]:
        """The ranks whose save may be incomplete.

        That includes one that failed in its handler before its launcher told it to stop, since Slurm signals ranks
        itself.
        """
        found = self.cut_short
        if self._purpose != "failure":
            found += (f.outcome.cause for f in self._failures.values() if f.weight == "cause" and f.outcome.cause)
        return found

    def _succeeded(self) -> bool:
        return not self._failures and all(state == "done" for state in self._states.values())

    def _lost(self) -> list[Failure]:
        """A failure for each lost node. One that had finished counts only if other ranks have failed."""
        return [
            Failure(member.loss(), "cause")
            for member, state in self._states.items()
            if member.lost and (state == "running" or (state == "done" and self._failures))
        ]

    def _departure(self) -> Outcome:
        member, number = next(iter(self._leavers.items()))
        lost = [failure.outcome.cause for failure in self._lost() if failure.outcome.cause]
        return terminated(number, member.host, member.assignment).with_unsaved([*self.unsaved, *lost])

    def _failure(self) -> Outcome:
        failed_first = (f for (_, rank), f in self._failures.items() if rank in self.watch.failed_before_the_hang)
        hang = self.watch.hang
        if hang and all(failure.weight == "symptom" for failure in failed_first) and not self._hardware_explains(hang):
            return hang
        failures = [f for (member, _), f in self._failures.items() if not _went_down_with(member, f)]
        failures += self._lost()
        if not failures:
            failures = list(self._failures.values())
        if self.watch.mismatch and all(failure.weight == "symptom" for failure in failures):
            return Outcome(exits.CONFIG, self.watch.mismatch.as_error())
        return self._judge.verdict(failures, self.watch.long_waits.before_the_end(self._post_mortem or ()))

    def _hardware_explains(self, hang: Outcome) -> bool:
        """True if a hardware fault explains the hang.

        Errors of the fabric, which a stop can cause, count only if no rank was absent.
        """
        blames_a_rank = hang.cause is not None and hang.cause.rank is not None
        is_of_the_fabric = any(failure.outcome.exit_code == exits.FAULTY_NODE for failure in self._failures.values())
        return bool(self.node_faults()) or (is_of_the_fabric and not blames_a_rank)

    def _keep_post_mortem(self, ranks: list[RankView], _silent: set[MemberRecord]) -> None:
        self._post_mortem = ranks

    def _halt(self, purpose: _Purpose, why: str, outcome: Outcome | None = None) -> None:
        why = why or (outcome.cause.message if outcome and outcome.cause else "")
        self._purpose = purpose
        self.stop = Stop(self.number, self._settings.shutdown_timeout, why, outcome, purpose == "failure")
        self._outbox.tell(self.members, self.stop)
        for member, failures in self._hidden_failures.items():  # a node that has finished is not waited for
            self._count(member, failures)


def _went_down_with(member: MemberRecord, failure: Failure) -> bool:
    """True if a worker died of a signal on a node that was then lost, so that the loss is the cause."""
    return bool(member.lost) and exits.is_of_signal(failure.outcome.exit_code)
