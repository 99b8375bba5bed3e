"""What a launcher remembers of its run, and writes for machines: the lines of `--events`, and the report."""

import functools
import json
import platform
import socket
import time
from collections.abc import Callable, Sequence
from typing import Any

from ptlaunch import __version__
from ptlaunch.model import events as e
from ptlaunch.model import exits
from ptlaunch.model.finding import Finding, Outcome
from ptlaunch.model.job import AttemptRecord
from ptlaunch.model.phrases import moment, printable
from ptlaunch.model.plan import Assignment, Plan
from ptlaunch.model.settings import Settings
from ptlaunch.model.timeline import Timeline
from ptlaunch.model.training import Ledger
from ptlaunch.report import documents, event_fields, wording
from ptlaunch.report.console import Console
from ptlaunch.report.event_file import EventFile
from ptlaunch.report.files import ReportFile
from ptlaunch.report.shown_findings import Shown, ShownFindings

_STANDARD_ERROR = ("-", "/dev/stderr")
_LONGEST_NAME = 253

KeepBooks = Callable[[Sequence[AttemptRecord], float, float, bool], Ledger]
"""As `diagnosis.training.ledger.of`."""


class Journal:
    def __init__(self, console: Console, keep_books: KeepBooks, clock: Callable[[], float] = time.time) -> None:
        self._keep_books = keep_books
        self._console = console
        self._clock = clock
        self.timeline = Timeline(clock())
        self.findings = ShownFindings()
        self.job: str | None = None
        self.versions: dict[str, str | None] = {"ptlaunch": __version__, "python": platform.python_version()}
        self.report_file: ReportFile | None = None
        self._platform: str | None = None
        self._host = socket.gethostname()
        self._node_rank: int | None = None
        self._attempt = 0
        self._last_started = -1
        self._last_ended = -1
        self._began_first_at: float | None = None
        """When this node began the job's first attempt, if it did."""
        self._goes_on = False
        self._is_open = False
        self._events_go_to_the_log = False
        self._event_file: EventFile | None = None

    def describe(self, plan: Plan) -> None:
        self.job = printable(_job_name(plan), _LONGEST_NAME)
        self._platform = plan.topology.claims.platform
        self._host = plan.host.hostname
        self._node_rank = plan.topology.node_rank
        self.versions |= {
            "torch": plan.host.torch.version if plan.host.torch else None,
            "driver": plan.host.gpus.driver,
        }

    def open(self, settings: Settings) -> None:
        """Only the first call counts."""
        if self._is_open:
            return
        self._is_open = True
        if settings.report:
            self.report_file = ReportFile(settings.report, self._console.say)
        self._events_go_to_the_log = settings.events in _STANDARD_ERROR
        if settings.events and not self._events_go_to_the_log:
            self._event_file = EventFile(settings.events, self._console.say, self._tell_of_dropped)
        self._write(self.timeline.started_at, "started", {"platform": self._platform, "versions": self.versions})

    def read(self, stamped: e.Stamped) -> None:
        event, when = stamped.event, stamped.time
        match event:
            case e.Found(finding, once=True) if finding in self.findings:
                return
            case e.TroubleEnded():
                self.findings.end(event, when)
            case e.StageEntered(stage):
                self.timeline.enter(stage, when)
            case e.AttemptStarted(assignment):
                self._started(assignment, when)
        for words in wording.of(event):
            if isinstance(words, Finding):
                self.findings.add(words, when)
        self._write(when, *event_fields.of(event))
        if isinstance(event, e.AttemptEnded):
            self._ended(event.record, event.goes_on)

    def catch_up(self, attempts: Sequence[AttemptRecord], goes_on: bool) -> None:
        """Takes the attempts that have ended. No event tells of one after a signal, a lost lead or a late arrival."""
        for record in attempts:
            if record.attempt <= self._last_ended:
                continue
            if record.attempt == self._last_started:
                self._write(self._clock(), *event_fields.of_ended_attempt(record, goes_on))
            self._ended(record, goes_on)
        if self.report_file:
            self.report_file.write_meanwhile(self.report(None, attempts))

    def close(self, outcome: Outcome, attempts: Sequence[AttemptRecord]) -> None:
        now = self._clock()
        times = {"seconds_by_stage": self.seconds_by_stage()} | documents.ledger(self._ledger(attempts, now)())
        self._write(now, "ended", documents.outcome(outcome) | times)

    def flushed(self, timeout: float) -> bool:
        return self._event_file is None or self._event_file.flushed(timeout)

    def seconds_by_stage(self) -> dict[str, float]:
        return {stage.value: round(total, 3) for stage, total in self.timeline.totals(self._clock()).items()}

    def recovery(self, attempts: Sequence[AttemptRecord], has_succeeded: bool = True) -> str:
        """What a job's restarts have cost. It is the last line, but for a verdict."""
        return wording.recovery(attempts[-1].attempt, self._ledger(attempts, self._clock())(), has_succeeded)

    def _ledger(self, attempts: Sequence[AttemptRecord], now: float) -> Callable[[], Ledger]:
        """A node that came late counts from the first attempt on."""
        began = self.timeline.started_at
        first_at = self._began_first_at or (attempts[0].started_at if attempts else None) or began
        waited, lived = max(0.0, first_at - began), now - min(began, first_at)
        return functools.partial(self._keep_books, attempts, waited, lived, self._goes_on)

    def report(self, outcome: Outcome | None, attempts: Sequence[AttemptRecord]) -> Callable[[], str]:
        """Takes the facts now, and leaves the long work to whoever writes it. Without an outcome the job goes on."""
        now = self._clock()
        found = self.findings.latest
        if outcome and outcome.cause:
            found.append(Shown(outcome.cause, now))
        spans = self.timeline.spans(now)
        about = {
            "job": self.job,
            "platform": self._platform,
            "node": self._node_rank,
            "host": self._host,
            "versions": self.versions,
            "started_at": moment(self.timeline.started_at),
            "ended_at": moment(now) if outcome else None,
            "seconds_by_stage": self.seconds_by_stage(),
        }
        books = self._ledger(attempts, now)
        return lambda: documents.report(outcome, found, attempts, spans, about | documents.ledger(books()))

    def _started(self, assignment: Assignment, when: float) -> None:
        if assignment.attempt == 0 and self._began_first_at is None:
            self._began_first_at = when
        self._goes_on = False
        self._attempt = self._last_started = assignment.attempt
        self._last_ended = assignment.attempt - 1
        self._node_rank = assignment.node_rank

    def _ended(self, record: AttemptRecord, goes_on: bool) -> None:
        self._last_ended = record.attempt
        self._goes_on = goes_on
        self._attempt = record.attempt + 1 if goes_on else record.attempt
        self.findings.attempt_ended()

    def _write(self, when: float, name: str, fields: dict[str, Any]) -> None:
        if self._events_go_to_the_log:
            self._console.stream.write(self._line(when, name, fields))
        elif self._event_file:
            self._event_file.put(self._line(when, name, fields).encode())

    def _line(self, when: float, name: str, fields: dict[str, Any]) -> str:
        place = {"job": self.job, "node": self._node_rank, "host": self._host, "attempt": self._attempt}
        return json.dumps({"schema": documents.SCHEMA, "time": moment(when), "event": name, **place, **fields}) + "\n"

    def _tell_of_dropped(self, number: int) -> bytes:
        return self._line(self._clock(), "dropped", {"events": number}).encode()


def _job_name(plan: Plan) -> str:
    """The same on every node."""
    topology = plan.topology
    if topology.job:
        return topology.job.text
    if topology.nnodes_max > 1:
        return topology.master_addr
    is_missing = plan.fault is not None and plan.fault.exit_code == exits.NOT_FOUND
    return "unnamed" if is_missing else plan.name
