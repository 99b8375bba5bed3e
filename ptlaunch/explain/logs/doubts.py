"""Where no rule names a cause, tells a job that got past its trouble from one that may have died of it."""

from collections.abc import Sequence

from ptlaunch.explain.logs.complaints import Complaint
from ptlaunch.explain.logs.moments import Progress
from ptlaunch.explain.logs.records import Error, Form
from ptlaunch.explain.logs.runs import Run

_STEPS_IN_A_BUFFER = 100
"""Standard output is written in blocks, so this many steps from before a death may stand after it."""
_REMARKS_OF_AN_EPILOGUE = 60
"""Schedulers and batch scripts print their accounts after a job, however it ended."""
_REMARKS_OF_A_BANNER = 3


def of_job(runs: Sequence[Run]) -> list[str]:
    """A quoted line for each log that ends in trouble. Standard output may tell of the finish in another file."""
    has_trained = any(run.log.progress.training_finish for run in runs)
    lines = []
    for run in runs:
        doubt = of_run(run)
        if doubt and (doubt.is_grave or run.log.progress.steps or not has_trained):
            lines.append(f"line {doubt.at.line} of {run.name}: {doubt.text}")
    return lines


def of_run(run: Run) -> Complaint | None:
    """The first complaint that the job is not seen to get past."""
    log = run.log
    errors = [_of_error(error, log.progress) for error in (*run.survived, *run.errors)]
    complaints = [*errors, *log.errors.cut_short, *log.complaints.all]
    standing = [complaint for complaint in complaints if not _was_got_past(complaint, log.progress)]
    standing = [complaint for complaint in standing if complaint.at.line >= run.began_again_at]
    if standing:
        return min(standing, key=lambda complaint: (not complaint.is_grave, complaint.at.line))
    has_only_begun = not (log.progress.steps or log.progress.finish) and log.progress.remarks < _REMARKS_OF_A_BANNER
    return log.earlier_death if has_only_begun else None


def _of_error(error: Error, progress: Progress) -> Complaint:
    is_grave = error.form in (Form.UNCAUGHT, Form.ABORTED, Form.FROM_THE_TOP)
    return Complaint(
        error.at,
        error.text,
        is_grave=is_grave and not progress.has_recovered_since(error.at),
        is_of_the_script=error.where is not None and error.where.is_users,
    )


def _was_got_past(complaint: Complaint, progress: Progress) -> bool:
    at = complaint.at
    steps = progress.steps - at.steps
    if complaint.is_grave:
        return steps >= _STEPS_IN_A_BUFFER or (steps > 0 and progress.has_finished_since(at))
    if steps or progress.remarks - at.remarks > _REMARKS_OF_AN_EPILOGUE:
        return True
    if progress.training_finish and progress.training_finish.line >= at.line:
        return True
    return progress.had_finished_by(at) and not complaint.is_of_the_script
