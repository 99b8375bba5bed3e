"""A launcher's last acts: the report, the scheduler's file and the verdict. None can hold up the exit for long."""

import os
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ptlaunch.agent.signals import Signals
from ptlaunch.model.finding import Outcome, side_work_failed
from ptlaunch.model.job import AttemptRecord
from ptlaunch.model.settings import Settings
from ptlaunch.report import files
from ptlaunch.report.console import Console
from ptlaunch.report.journal import Journal
from ptlaunch.supervisor.threads import has_finished, start_thread

POLL = 0.05
FOR_EVENTS = 1.0
_FOR_FILES = 5.0
_FOR_THE_LOG = 2.0
"""Each is all that there is after a signal, since the scheduler's SIGKILL is on its way."""


@dataclass(frozen=True)
class Result:
    outcome: Outcome
    attempts: Sequence[AttemptRecord]
    settings: Settings
    leaves_job_running: bool = False


def conclude(result: Result, console: Console, journal: Journal, signals: Signals) -> None:
    settings, cause = result.settings, result.outcome.cause
    journal.open(settings)
    journal.close(result.outcome, result.attempts)
    writing = start_thread(_write_files, result, journal)
    if not has_finished(writing, _FOR_FILES):
        destination = settings.report or settings.termination_log
        console.say(f"waiting for {destination} to be written")
        if not _wait(lambda seconds: has_finished(writing, seconds), 0, settings, signals):
            console.say(f"the report could not be written to {destination}: the write does not end")
    if writing.done() and (error := writing.exception()):
        console.show(side_work_failed(error, os.uname().nodename))
    if not journal.flushed(FOR_EVENTS):
        console.say(f"the last events could not be written to {settings.events} (--events): the write does not end")
    if result.attempts and result.attempts[-1].attempt:
        console.say(journal.recovery(result.attempts, has_succeeded=cause is None))
    if cause and cause.code == "terminated" and signals.stop == signal.SIGINT and not cause.evidence:
        console.say("interrupted")  # by the user's own Ctrl-C, which needs no explaining
    elif cause:
        console.show(cause)
    flush_log(console, settings, signals)


def flush_log(console: Console, settings: Settings, signals: Signals) -> None:
    _wait(console.stream.flushed, _FOR_THE_LOG, settings, signals)


def _write_files(result: Result, journal: Journal) -> None:
    settings, cause = result.settings, result.outcome.cause
    if cause:
        sagemaker = "TRAINING_JOB_NAME" in os.environ or os.path.isdir("/opt/ml/input/config")
        files.tell_scheduler(cause, settings.termination_log, sagemaker)
    if journal.report_file:
        journal.report_file.write_final(journal.report(result.outcome, result.attempts))


def _wait(is_done_within: Callable[[float], bool], least: float, settings: Settings, signals: Signals) -> bool:
    """Up to --shutdown-timeout, or `least` once a signal has come. It counts polls, so a freeze costs only one."""
    waited = 0.0
    while not is_done_within(POLL):
        waited += POLL
        if waited >= least and (signals.stop is not None or waited >= settings.shutdown_timeout):
            return False
    return True
