"""Matches a run's errors with its launchers' accounts: which process it was, and whether the error ended it."""

import re
import signal
from dataclasses import dataclass, replace
from functools import cached_property

from ptlaunch.explain.logs.records import Error, Exit, Form
from ptlaunch.explain.logs.runs import Run
from ptlaunch.model import exits

_ON_THE_GPU = re.compile(r"CUDA|NCCL|GPU|CUBLAS|cuDNN|DataLoader")
_ABORT = -signal.SIGABRT
_CRASHES = (_ABORT, -signal.SIGSEGV, -signal.SIGBUS, -signal.SIGILL, -signal.SIGFPE)


@dataclass(frozen=True)
class Culprit:
    run: Run
    error: Error | None = None
    failure: Exit | None = None
    sign: Error | None = None
    """A library's earlier line that explains the error, such as a kernel's assertion."""

    @property
    def _records(self) -> list[Error | Exit]:
        return [record for record in (self.error, self.failure) if record]

    @property
    def rank(self) -> int | None:
        told = next((record.rank for record in self._records if record.rank is not None), None)
        return int(self.task) if told is None and self.task and self._is_a_task_itself else told

    @property
    def _is_a_task_itself(self) -> bool:
        """True if srun or mpirun started the ranks, with no launcher between, so that its label is the rank."""
        has_a_launcher = self.run.log.has_a_launcher or any(not one.is_of_a_task for one in self.run.failures)
        has_own_labels = self.local_rank is not None or bool(self.run.log.watchdog.heard)
        return bool(self.task and self.task.isdecimal()) and not (has_a_launcher or has_own_labels)

    @property
    def local_rank(self) -> int | None:
        return next((record.local_rank for record in self._records if record.local_rank is not None), None)

    @property
    def task(self) -> str | None:
        return next((record.task for record in self._records if record.task), None)

    @property
    def host(self) -> str | None:
        of_its_task = [failure for failure in self.run.failures if self.task and failure.task == self.task]
        records = (self.failure, self.error, self.sign, *of_its_task)
        return next((record.host for record in records if record and record.host), self.run.log.host)

    @property
    def line(self) -> int:
        return self._records[0].at.line

    @cached_property
    def time(self) -> int | None:
        """A traceback has no time, so that of the next line with one stands in."""
        moments = [record.at for record in self._records]
        moments += [failure.at for failure in self.run.failures if failure.task == self.task]
        moments += [error.at for error in self.run.errors if error.task == self.task]
        timed = [at for at in moments if at.time is not None and at.line >= self.line]
        return min(timed, key=lambda at: at.line).time if timed else None


def with_errors(run: Run) -> list[Culprit]:
    """The errors that are causes and may have ended a process, in order."""
    culprits = [_culprit(run, error) for error in run.errors if not _is_a_consequence(run, error)]
    return [culprit for culprit in culprits if culprit.error and _is_a_cause(run, culprit.error)]


def without_errors(run: Run) -> list[Culprit]:
    """The failures that no symptom explains. What srun or a shell says counts only if no launcher spoke."""
    of_workers = [failure for failure in run.failures if not failure.is_of_a_task]
    by_signal = [failure for failure in run.failures if failure.is_of_a_task and failure.status == -signal.SIGKILL]
    failures = of_workers + by_signal if of_workers else run.failures
    return [Culprit(run, failure=failure) for failure in failures if not _is_a_symptom(run, failure)]


def _culprit(run: Run, error: Error) -> Culprit:
    sign = _sign(run, error)
    if sign and not error.code:
        error = replace(error, signature=sign.signature)
    return Culprit(run, error, _failure(run, error), sign)


def _sign(run: Run, error: Error) -> Error | None:
    may_have_one = error.form is Form.ABORTED or _ON_THE_GPU.search(error.text)
    if error.form is Form.LOGGED or not may_have_one:
        return None
    for sign in run.errors:
        if sign.form is not Form.LOGGED or sign.at.line > error.at.line or not _may_be_one_process(sign, error):
            continue
        if not sign.code or error.code not in (None, sign.code):
            continue
        if not error.is_symptom or sign.may_be_a_symptom:
            return sign
    return None


def _may_be_one_process(one: Error | Exit, other: Error | Exit) -> bool:
    labels = ((one.task, other.task), (one.rank, other.rank), (one.local_rank, other.local_rank))
    return all(first is None or second is None or first == second for first, second in labels)


def _failure(run: Run, error: Error) -> Exit | None:
    """The launcher's account of the error's process, if it is clear which that is."""
    failures = [failure for failure in run.failures if _may_be_one_process(failure, error)]
    if error.rank is not None:
        return next((failure for failure in failures if failure.rank == error.rank), None)
    fitting = [failure for failure in failures if failure.at.line >= error.at.line and _fits(error, failure)]
    fitting = [failure for failure in fitting if not _has_its_own_error(run, failure, error)]
    fitting = [failure for failure in fitting if not failure.is_of_a_task] or fitting
    others = [other for other in run.errors if other.rank is None and other.form is not Form.LOGGED]
    is_ambiguous = len(fitting) > 1 and error.local_rank is None and any(other.is_symptom for other in others)
    return fitting[0] if fitting and not is_ambiguous else None


def _has_its_own_error(run: Run, failure: Exit, error: Error) -> bool:
    if failure.rank is None or error.form is Form.LOGGED:
        return False
    return any(other.rank == failure.rank and other.is_symptom and _fits(other, failure) for other in run.errors)


def _fits(error: Error, failure: Exit) -> bool:
    """Whether a process that prints this error ends in this way."""
    if error.form is Form.LOGGED:
        return failure.status in (exits.FAILED, *_CRASHES)
    if error.form is Form.USAGE:
        return failure.status in (exits.USAGE, exits.FAILED)
    if error.form is Form.ABORTED:
        return failure.status in _CRASHES or failure.is_of_a_task
    # The watchdog may abort a process that is already on its way out.
    may_abort = error.form is not Form.PRINTED or error.signature is not None
    return failure.status == exits.FAILED or (failure.status == _ABORT and may_abort)


def _is_a_cause(run: Run, error: Error) -> bool:
    if error.is_symptom or _yields_to_an_uncaught_one(run, error):
        return False
    if error.is_fatal or not run.has_ended:
        return True
    if not run.failures:  # the job was stopped from outside, so it still ran
        return error.form is Form.FROM_THE_TOP and not run.launchers_stops
    failures = [failure for failure in run.failures if _may_be_one_process(failure, error)]
    failures = [failure for failure in failures if not failure.is_of_a_task] or failures
    if not failures:
        return error.form is not Form.PRINTED
    if error.form is Form.PRINTED and error.signature is None:
        failures = [failure for failure in failures if not _was_outlasted(run, error, failure)]
    return any(_fits(error, failure) for failure in failures)


def _yields_to_an_uncaught_one(run: Run, error: Error) -> bool:
    """Scripts print what they catch, and threads what they die of, and the main thread goes on to its own end."""
    if error.form is not Form.PRINTED or error.signature:
        return False
    for later in run.errors:
        if later.form is not Form.FROM_THE_TOP or later.at.line < error.at.line:
            continue
        if later.is_symptom or later.may_be_a_symptom or not _may_be_one_process(later, error):
            continue
        if later.code or later.at.remarks > error.at.remarks:
            return True
    return False


def _was_outlasted(run: Run, error: Error, failure: Exit) -> bool:
    """The process that failed has a later error of its own, so it cannot be the one that died of this."""
    return any(
        other.is_symptom and other.rank is not None and other.rank == failure.rank and other.at.line > error.at.line
        for other in run.errors
    )


def _is_a_consequence(run: Run, error: Error) -> bool:
    """Whether the process was already being ended: by a signal, by its watchdog, or after an error of its own."""
    line = error.at.line
    if _follows_a_stop(Culprit(run, error)):
        return True
    if error.may_be_a_symptom and not error.code and any(stop.at.steps == error.at.steps for stop in run.stops):
        return True  # a thread may tell of its lost connection before the main thread tells of the signal
    if _follows_a_time_out(run, error):
        return True
    if "CalledProcessError" in error.text and any(failure.at.line <= line for failure in run.failures):
        return True
    return error.signature is None and _follows_own_symptom(run, error)


def _follows_a_stop(culprit: Culprit) -> bool:
    """A stop that stands earlier in the file, but is later by the clock, is another node's."""
    stops = [stop for stop in culprit.run.stops if stop.at.line < culprit.line and stop.task in (culprit.task, None)]
    if not stops:
        return False
    stopped, failed = stops[0].at.time, culprit.time
    return stopped is None or failed is None or stopped <= failed


def _follows_a_time_out(run: Run, error: Error) -> bool:
    """The watchdog aborts the collective, and the script runs on with whatever is in its buffers."""
    if error.rank in run.waits:
        return run.waits[error.rank].at.line < error.at.line
    first = next(iter(run.waits.values()), None)
    if not first or first.at.line > error.at.line:
        return False
    return error.may_be_a_symptom or (error.rank is None and error.signature is None)


def _follows_own_symptom(run: Run, error: Error) -> bool:
    earlier = [other for other in run.errors if other.is_symptom and other.is_fatal and other.at.line < error.at.line]
    if error.rank is None:
        return error.form is Form.ABORTED and any(_may_be_one_process(other, error) for other in earlier)
    return any(other.rank == error.rank for other in earlier)


def _is_a_symptom(run: Run, failure: Exit) -> bool:
    if _follows_a_stop(Culprit(run, failure=failure)):
        return True
    if failure.status not in (exits.FAILED, _ABORT, exits.of_status(_ABORT)):
        return False
    if run.waits and (failure.rank is None or failure.rank in run.waits or failure.status == _ABORT):
        return True
    if run.log.errors.has_dropped_symptoms:
        return True
    symptoms = [error for error in run.errors if error.is_symptom and _may_be_one_process(error, failure)]
    return any(error.form is not Form.LOGGED or failure.status == _ABORT for error in symptoms)
