"""Chooses the records that still count: those of the last run, less the errors that the job survived."""

import math
import signal
from dataclasses import dataclass
from itertools import pairwise

from ptlaunch.explain.logs.log import Log
from ptlaunch.explain.logs.moments import STEPS_OF_A_RUN
from ptlaunch.explain.logs.records import Ending, Error, Exit, Form, SlurmEnd, Stop, Verdict
from ptlaunch.explain.logs.watchdog import Position, Wait
from ptlaunch.model import exits
from ptlaunch.model.finding import NODE_FAULTS

_QUICKEST_RESTART = 60
_LONGEST_GRACE = 300
_LONGEST_CONSEQUENCE = 2400
"""Seconds for which other nodes may go on failing because of one failure: gloo's time-out, and then some."""
_REMARKS_AFTER_A_DEATH = 12
_REMARKS_AFTER_A_STOP = 60
_OF_A_WHOLE_PROCESS = (Form.FROM_THE_TOP, Form.USAGE)


@dataclass(frozen=True)
class Run:
    name: str
    errors: list[Error]
    survived: list[Error]
    failures: list[Exit]
    stops: list[Stop]
    slurm: list[SlurmEnd]
    verdicts: list[Verdict]
    waits: dict[int, Wait]
    positions: dict[int, Position]
    log: Log
    began_again_at: int
    """The line at which the run began with no launcher's word, or 0."""
    outlived: int | None
    """The line of the last error or failure after which the log goes on."""

    @property
    def has_ended(self) -> bool:
        return bool(self.failures or self.launchers_stops or self.slurm or self.verdicts)

    @property
    def launchers_stops(self) -> list[Stop]:
        return [stop for stop in self.stops if stop.is_told_by_a_launcher]

    def has_left_before(self, attempt: int) -> bool:
        """Its node was told to stop or found faulty, and the job went on without it."""
        is_earlier = self.log.attempt is not None and self.log.attempt < attempt
        return is_earlier and any(verdict.finding.code in ("terminated", *NODE_FAULTS) for verdict in self.verdicts)


def last_run(log: Log) -> Run:
    began_again_at = _unannounced_start(log)
    start = max(_end_of_earlier_runs(log), began_again_at - 1, 0)
    endings = [ending for ending in log.endings.all if ending.at.line > start]
    errors = [error for error in log.errors.all if error.at.line > start]
    survived = [error for error in errors if _was_survived(error, log, endings)]
    survived += [error for error in errors if error not in survived and not endings and _is_routine(error, survived)]
    stops = [ending for ending in endings if isinstance(ending, Stop)]
    stops = stops or [stop for stop in log.signs.stops if stop.at.line > start and _ended_the_job(stop, log)]
    stopped_at = min((stop.at.line for stop in stops), default=math.inf)
    waits = {rank: wait for rank, wait in log.watchdog.waits.items() if wait.at.line > start}
    if all(wait.at.line > stopped_at for wait in waits.values()):
        waits = {}
    if not endings and waits and all(log.progress.has_finished_since(wait.at) for wait in waits.values()):
        waits = {}
    return Run(
        log.name,
        errors=[error for error in errors if error not in survived],
        survived=survived,
        failures=[ending for ending in endings if isinstance(ending, Exit)],
        stops=stops,
        slurm=[ending for ending in endings if isinstance(ending, SlurmEnd)],
        verdicts=[ending for ending in endings if isinstance(ending, Verdict)],
        waits=waits,
        positions={rank: position for rank, position in log.watchdog.positions.items() if position.at.line > start},
        log=log,
        began_again_at=began_again_at,
        outlived=survived[-1].at.line if survived else start or None,
    )


def _unannounced_start(log: Log) -> int:
    """The line at which the log's first lines come again after a death, as when a run is appended to nohup.out.

    A rank that outlasts the one that died may print its buffered first lines only then, but a symptom follows them.
    """
    if log.has_a_launcher and not log.endings.all:
        return 0
    deaths = [ending.at.line for ending in log.endings.all]
    if not log.has_a_launcher:
        deaths += [error.at.line for error in log.errors.all if error.is_fatal or error.form in _OF_A_WHOLE_PROCESS]
        deaths += [stop.at.line for stop in log.signs.stops]
    start = 0
    for beginning in log.signs.beginnings:
        later = next((error for error in log.errors.all if error.at.line >= beginning.line), None)
        is_a_victims = later is not None and (later.is_symptom or later.may_be_a_symptom)
        has_trained = (later.at.steps if later else log.progress.steps) - beginning.steps >= STEPS_OF_A_RUN
        if any(start < death < beginning.line for death in deaths) and (has_trained or not is_a_victims):
            start = beginning.line
    return start


def _ended_the_job(stop: Stop, log: Log) -> bool:
    progress = log.progress
    has_finished = progress.had_finished_by(stop.at) or progress.has_finished_since(stop.at)
    has_gone_on = progress.steps - stop.at.steps >= STEPS_OF_A_RUN
    return not (has_finished or has_gone_on or progress.remarks - stop.at.remarks > _REMARKS_AFTER_A_STOP)


def _is_routine(error: Error, survived: list[Error]) -> bool:
    """True if the script has printed and survived an exception from the same line before."""
    is_printed = error.form is Form.PRINTED and error.where is not None
    return is_printed and any(other.form is Form.PRINTED and other.where == error.where for other in survived)


def _end_of_earlier_runs(log: Log) -> int:
    """The line of the last ending that another run followed. A restart need not announce itself."""
    endings = log.endings.all
    if endings and _goes_on_after(endings[-1], log):
        return endings[-1].at.line
    ends = [earlier.at.line for earlier, later in pairwise(endings) if _are_of_two_runs(earlier, later, log)]
    return max(ends, default=0)


def _goes_on_after(ending: Ending, log: Log) -> bool:
    steps = log.progress.steps - ending.at.steps
    has_finished = log.progress.has_finished_since(ending.at)
    if isinstance(ending, Stop | SlurmEnd):  # ranks may train and save until their grace period is over
        return has_finished and steps >= STEPS_OF_A_RUN
    if has_finished and steps:
        return True
    return steps >= STEPS_OF_A_RUN and not _shows_symptoms(log, ending.at.line, None)


def _are_of_two_runs(earlier: Ending, later: Ending, log: Log) -> bool:
    if earlier.at.line == later.at.line:
        return False
    if _is_the_same_node_again(later, log):
        return True
    gap = None if earlier.at.time is None or later.at.time is None else later.at.time - earlier.at.time
    has_trained = later.at.steps - earlier.at.steps >= STEPS_OF_A_RUN
    if gap is not None and gap > _LONGEST_CONSEQUENCE:  # without training, it hung until it was stopped
        return has_trained or not isinstance(later, Stop | SlurmEnd)
    if (gap is not None and gap < 0) or _shows_symptoms(log, earlier.at.line, later.at.line):
        return False
    if isinstance(earlier, Stop | SlurmEnd):
        return gap is not None and gap > _LONGEST_GRACE
    if isinstance(later, Exit):
        return _is_a_new_failure(earlier, later, log, has_trained, gap)
    return has_trained and (gap is None or gap > _QUICKEST_RESTART)


def _is_a_new_failure(earlier: Exit | Verdict, later: Exit, log: Log, has_trained: bool, gap: int | None) -> bool:
    if later.is_of_a_task:  # srun reports tasks one by one, while the others' output still comes
        has_failed_anew = any(earlier.at.line < error.at.line < later.at.line for error in log.errors.all)
        is_repeated = isinstance(earlier, Exit) and earlier.is_of_a_task and earlier.task == later.task
        return has_trained and (has_failed_anew or is_repeated)
    if earlier.task != later.task:
        return has_trained and gap is not None and gap > _QUICKEST_RESTART
    return has_trained or (gap is not None and gap > _QUICKEST_RESTART)


def _is_the_same_node_again(later: Ending, log: Log) -> bool:
    """torchrun writes one summary, so a second from the same host is another run's."""
    if not (isinstance(later, Exit) and later.host and later.pid):
        return False
    return any(
        isinstance(earlier, Exit)
        and earlier.pid
        and earlier.at.line < later.at.line
        and (earlier.host, earlier.task) == (later.host, later.task)
        for earlier in log.endings.all
    )


def _shows_symptoms(log: Log, after: int, before: int | None) -> bool:
    """Whether the first error between two lines is a symptom, as on a node that outlasted the one that failed."""
    between = (error for error in log.errors.all if error.at.line > after and (not before or error.at.line < before))
    first = next(between, None)
    return first is not None and first.is_symptom


def _was_survived(error: Error, log: Log, endings: list[Ending]) -> bool:
    ending = next((ending for ending in endings if ending.at.line >= error.at.line), None)
    if ending:
        return _was_survived_until(error, ending)
    steps = log.progress.steps - error.at.steps
    has_finished = log.progress.has_finished_since(error.at)
    if error.is_fatal:  # a launcher may have restarted it without a word
        return (has_finished and steps > 0) or (steps >= STEPS_OF_A_RUN and not log.watchdog.waits)
    if error.form in (Form.FROM_THE_TOP, Form.USAGE):
        return steps >= STEPS_OF_A_RUN or (steps > 0 and (has_finished or log.progress.has_recovered_since(error.at)))
    if steps:
        return True
    is_of_a_finished_job = not endings and (has_finished or log.progress.had_finished_by(error.at))
    return is_of_a_finished_job or log.progress.remarks - error.at.remarks > _REMARKS_AFTER_A_DEATH


def _was_survived_until(error: Error, ending: Ending) -> bool:
    steps = ending.at.steps - error.at.steps
    if error.form in (Form.UNCAUGHT, Form.ABORTED):  # those steps are other ranks'
        return False
    if error.is_fatal or (isinstance(ending, Exit) and ending.status in (exits.FAILED, -signal.SIGABRT)):
        return steps >= STEPS_OF_A_RUN
    return steps > 0 or ending.at.remarks - error.at.remarks > _REMARKS_AFTER_A_DEATH
