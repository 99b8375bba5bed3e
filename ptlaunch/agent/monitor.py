"""Follows the node for those who watch from outside: its stage, its report so far, and its metrics."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from ptlaunch.host import network
from ptlaunch.model.events import Events, Found, StageEntered
from ptlaunch.model.finding import STALLS, Finding
from ptlaunch.model.plan import Plan
from ptlaunch.model.timeline import Stage
from ptlaunch.model.vitals import NodeState, Vitals
from ptlaunch.report.journal import Journal
from ptlaunch.rollcall.member.member import Member
from ptlaunch.rollcall.member.states import State
from ptlaunch.workers.group import WorkerGroup

if TYPE_CHECKING:
    from ptlaunch.agent.metrics_server import MetricsServer
    from ptlaunch.report.metrics import Snapshot

_STATES: dict[State, NodeState] = {State.JOINING: "forming", State.SPARE: "spare", State.RUNNING: "running"}
_BETWEEN_ATTEMPTS = (State.CUT_OFF, State.CLEARING, State.JOINING, State.SPARE)


class Monitor:
    def __init__(
        self, plan: Plan, events: Events, journal: Journal, member: Member, group: Callable[[], WorkerGroup | None]
    ) -> None:
        self._plan = plan
        self._events = events
        self._journal = journal
        self._member = member
        self._group = group
        self._server: MetricsServer | None = None
        self._attempts_ended = 0
        self._attempts_begun = 0
        self._has_had_workers = False
        self._has_trained = False

    def serve_metrics(self) -> None:
        """Nothing that goes wrong here is worth a job."""
        settings, topology = self._plan.settings, self._plan.topology
        if not settings.metrics_port:
            return
        if settings.metrics_port in (topology.master_port, topology.other_port, settings.store_port):
            self._cannot_serve("the job itself needs that port", "choose another")
            return
        try:
            from ptlaunch.agent.metrics_server import MetricsServer

            self._server = MetricsServer(network.bind(settings.metrics_port), self._snapshot())
        except ImportError:
            self._cannot_serve("prometheus-client is not installed", "pip install prometheus-client")
        except OSError as error:
            self._cannot_serve(str(error.strerror), "give each launcher on a host a free port of its own")

    def _cannot_serve(self, why: str, hint: str) -> None:
        host, given = self._plan.host.hostname, self._plan.settings.given["metrics_port"]
        message = f"{host} serves no metrics at {given}: {why}; the job goes on"
        self._events.emit(Found(Finding("bad-setting", message, hint, severity="warning", host=host)))

    def follow(self) -> None:
        member, group = self._member, self._group()
        if member.job_history.next_attempt != self._attempts_ended:
            self._attempts_ended = member.job_history.next_attempt
            self._journal.catch_up(member.job_history.attempts, goes_on=member.state in _BETWEEN_ATTEMPTS)
        self._attempts_begun = max(self._attempts_begun, self._attempts_ended)
        if group:
            self._attempts_begun = max(self._attempts_begun, group.assignment.attempt + 1)
            self._has_had_workers = True
            self._has_trained |= group.has_trained
            group.watcher.stall_is_reported = not self._journal.findings.troubles.isdisjoint(STALLS)
        stage = self._stage()
        if stage is not self._journal.timeline.stage:
            self._events.emit(StageEntered(stage))

    def tick(self) -> None:
        self.follow()
        if self._server:
            self._server.publish(self._snapshot())

    def _stage(self) -> Stage:
        member, group, current = self._member, self._group(), self._journal.timeline.stage
        if member.state is State.SPARE or not self._has_had_workers:
            return Stage.WAITING
        if member.state is State.RUNNING and group:
            return self._stage_of(group)
        if member.state in _BETWEEN_ATTEMPTS and member.job_history.attempts:
            return Stage.RECOVERING
        if member.state is State.STOPPING and self._may_go_on():
            return Stage.RECOVERING
        return current

    def _stage_of(self, group: WorkerGroup) -> Stage:
        if self._member.job_is_stalled:
            return Stage.WAITING
        if group.has_trained:
            return Stage.TRAINING
        is_a_restart = group.assignment.attempt > 0 or self._has_trained  # torchrun's own restarts keep the assignment
        return Stage.RECOVERING if is_a_restart else Stage.STARTING

    def _may_go_on(self) -> bool:
        return self._restarts_left() > 0 or self._plan.topology.resizable or self._plan.settings.survive_eviction

    def _restarts_left(self) -> int:
        group = self._group()
        budget = group.assignment.max_restarts if group else self._plan.settings.max_restarts
        counted = self._member.job_history.restarts_counted(self._plan.settings.restart_window, time.time())
        return max(0, budget - counted)

    def _snapshot(self) -> "Snapshot":
        from ptlaunch.diagnosis.catalogue import PAGES, SLOW
        from ptlaunch.report.metrics import Snapshot

        journal = self._journal
        about = {"name": journal.job or ""} | {name: version or "" for name, version in journal.versions.items()}
        counts = dict.fromkeys(PAGES, 0) | journal.findings.counts  # a counter's first step shows only from a 0
        slowness = {code: code in journal.findings.troubles for code in SLOW}
        return Snapshot(self._vitals(), about, journal.seconds_by_stage(), counts, slowness)

    def _vitals(self) -> Vitals:
        member, group = self._member, self._group()
        state = _STATES.get(member.state, "stopping")
        is_probed = not self._plan.settings.no_probe
        ranks = [rank for rank in group.ranks.all() if rank.alive] if group and is_probed else []
        return Vitals(
            state="stalled" if state == "running" and member.job_is_stalled else state,
            nnodes=group.assignment.nnodes if group else 0,
            attempts=self._attempts_begun,
            restarts=member.job_history.restarts,
            restarts_left=self._restarts_left(),
            still=min((rank.still for rank in ranks), default=None),
            paces=tuple((rank.rank, pace) for rank in ranks if (pace := rank.pace(self._plan.settings.patience))),
            steps=tuple((rank.rank, steps) for rank in ranks if (steps := rank.steps)),
        )
