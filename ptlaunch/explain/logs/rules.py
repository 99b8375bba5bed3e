"""Names the cause: one function for each rule, tried in order."""

import re
import signal
from collections.abc import Callable, Sequence
from dataclasses import replace

from ptlaunch.diagnosis import signatures
from ptlaunch.explain.logs import culprits, messages, slurm, timeouts, wording
from ptlaunch.explain.logs.culprits import Culprit
from ptlaunch.explain.logs.records import Error, Form, SlurmEnd, SlurmReason
from ptlaunch.explain.logs.runs import Run
from ptlaunch.model import phrases
from ptlaunch.model.finding import Finding

_ABOUT_OTHERS = (
    "collective-stalled",
    "init-stalled",
    "node-lost",
    "terminated",
    "missing-nodes",
    "master-unresolvable",
    "master-refused",
    "master-unreachable",
)
"""Verdicts that the log of the node in question, or Slurm, may improve on."""
_OF_A_GPU = re.compile(r"CUDA|CUBLAS|cuDNN|CUDNN|NCCL|Cuda failure")
_PYTHON_WARNING = re.compile(r"\.py:\d+: \w{0,60}Warning: ")
_MONITORED_BARRIER = re.compile(r"Ranks? (\d{1,6}(?:, \d{1,6})*) failed to pass monitoredBarrier")


class _Job:
    """The last runs of all logs, and their suspects."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.runs = runs
        self.slurm = [end for run in runs for end in run.slurm]
        unjudged = [run for run in runs if not run.verdicts]
        self.all_with_errors = [culprit for run in unjudged for culprit in culprits.with_errors(run)]
        self.all_without_errors = [culprit for run in unjudged for culprit in culprits.without_errors(run)]
        times = [wait.at.time for run in runs for wait in run.waits.values()]
        times += [stop.at.time for run in runs for stop in run.stops]
        self._first_end = min(filter(None, times), default=None)
        self.with_errors = [
            culprit
            for culprit in self.all_with_errors
            if not (self._follows_slurm(culprit) or self._follows_a_peers_end(culprit))
        ]
        self.without_errors = [culprit for culprit in self.all_without_errors if not self._follows_slurm(culprit)]

    def ended_for(self, *reasons: SlurmReason) -> list[SlurmEnd]:
        return [end for reason in reasons for end in self.slurm if end.reason is reason]

    def _follows_a_peers_end(self, culprit: Culprit) -> bool:
        """A node that times out or is stopped takes its connections with it."""
        if not (culprit.error and culprit.error.may_be_a_symptom and culprit.time and self._first_end):
            return False
        return self._first_end < culprit.time

    def _follows_slurm(self, culprit: Culprit) -> bool:
        """Whether Slurm was already ending the job. It tells of kills for memory only afterwards."""
        in_its_log = [end for end in culprit.run.slurm if end.reason is not SlurmReason.OUT_OF_MEMORY]
        if in_its_log:
            return in_its_log[0].at.line < culprit.line
        times = [end.at.time for end in self.slurm if end.at.time and end.reason is not SlurmReason.OUT_OF_MEMORY]
        return bool(times and culprit.time and min(times) <= culprit.time)


def cause(runs: Sequence[Run]) -> Finding | None:
    job = _Job(runs)
    for rule in _RULES:
        if finding := rule(job):
            return finding
    return None


def _own_verdict(job: _Job) -> Finding | None:
    return next((finding for finding in _verdicts(job) if finding.code not in _ABOUT_OTHERS), None)


def _verdicts(job: _Job) -> list[Finding]:
    """The last of each launcher. A finding that was cut short by another node's lines comes after whole ones."""
    latest = {(run.name, verdict.task): verdict.finding for run in job.runs for verdict in run.verdicts}
    return sorted(latest.values(), key=lambda finding: not finding.hint)


def _broken_gpu(job: _Job) -> Finding | None:
    """It makes its peers fail in many ways, and they may be quicker to say so."""
    faults = [culprit for culprit in job.with_errors if culprit.error and culprit.error.code == "gpu-fault"]
    return _xid(job) or _best_error(faults)


def _xid(job: _Job) -> Finding | None:
    """The kernel's word on a GPU outranks the errors of CUDA and NCCL, which it causes. But it may be old."""
    xid = next((xid for run in job.runs for xid in run.log.signs.xids if xid.at.line >= run.began_again_at), None)
    errors = [error for run in job.runs for error in run.errors if error.form is not Form.LOGGED]
    on_a_gpu = [one for one in job.with_errors if one.error and _OF_A_GPU.search(one.error.text)]
    has_timed_out = any(run.waits for run in job.runs)
    if not xid or not (on_a_gpu or has_timed_out) or any(_is_unrelated(error) for error in errors):
        return None
    culprit = _earliest(on_a_gpu)
    host = xid.host or (culprit.host if culprit else None)
    then = [wording.of_error(culprit, culprit.error).message] if culprit and culprit.error else []
    message = f"a GPU{f' on {host}' if host else ''} is faulty: {xid.meaning}"
    rank = culprit.rank if culprit and culprit.host in (None, host) else None
    return Finding("gpu-fault", message, signatures.GPU_HINT, (xid.text, *then), rank=rank, host=host)


def _is_unrelated(error: Error) -> bool:
    is_of_a_gpu = _OF_A_GPU.search(error.text) and error.code != "out-of-memory"
    return error.is_fatal and not (is_of_a_gpu or error.is_symptom or error.may_be_a_symptom)


def _oom_kill(job: _Job) -> Finding | None:
    ends = job.ended_for(SlurmReason.OUT_OF_MEMORY)
    if not ends:
        return None
    killed = [one for one in job.all_without_errors if one.failure and one.failure.status == -signal.SIGKILL]
    loaders = [one for one in job.all_with_errors if one.error and one.error.signature == messages.LOADER_KILLED]
    victim = _earliest(killed or loaders)
    if not victim and _first_error(job.with_errors, lambda error: _is_telling(error) and error.code is not None):
        return None
    return wording.of_oom_kill(victim, ends)


def _fatal_error(job: _Job) -> Finding | None:
    return _first_error(job.with_errors, lambda error: _is_telling(error) and error.is_fatal)


def _node_failure(job: _Job) -> Finding | None:
    """Slurm notices only minutes later, so what the other nodes logged before it is no earlier cause."""
    ends = job.ended_for(SlurmReason.NODE_FAILURE)
    if not ends:
        return None
    named = next((end for end in ends if end.host), ends[0])
    return slurm.finding(replace(named, job=next((end.job for end in ends if end.job), None)))


def _confirmed_error(job: _Job) -> Finding | None:
    """One that the script might have caught, but a launcher saw its process fail."""
    confirmed = [culprit for culprit in job.with_errors if culprit.run.failures]
    return _first_error(confirmed, _is_telling)


def _violent_death(job: _Job) -> Finding | None:
    dead = [one for one in job.without_errors if one.failure and one.failure.is_violent]
    waiting = {rank for run in job.runs for rank in run.waits}
    dead = [one for one in dead if one.rank not in waiting]  # the watchdog's abort can itself crash
    culprit = _earliest([one for one in dead if one.rank is not None or not one.run.waits])
    if not culprit:
        return None
    explained = [one for one in job.with_errors if one.failure is culprit.failure]
    return _first_error(explained, _is_known_cause) or wording.of_failure(culprit)


def _logged_cause(job: _Job) -> Finding | None:
    confirmed = [culprit for culprit in job.with_errors if culprit.run.failures or culprit.run.waits]
    return _first_error(confirmed, lambda error: _is_known_cause(error) and not error.may_be_a_symptom)


def _silent_exit(job: _Job) -> Finding | None:
    explained = {culprit.failure for culprit in job.all_with_errors}
    suspects = [culprit for culprit in job.without_errors if culprit.failure not in explained]
    if job.all_with_errors:  # an exit without a rank may be that of any of them
        ranks = {culprit.rank for culprit in job.all_with_errors}
        suspects = [culprit for culprit in suspects if culprit.rank is not None and culprit.rank not in ranks]
    culprit = _earliest(suspects)
    return wording.of_failure(culprit) if culprit else None


def _error_of_the_network(job: _Job) -> Finding | None:
    """A peer's death could cause it, but no log shows one."""
    ended = [one for one in job.with_errors if one.error and (one.error.is_fatal or one.run.failures or one.run.waits)]
    known = [culprit for culprit in ended if culprit.error and culprit.error.code]
    return _best_error(known or ended)


def _time_out(job: _Job) -> Finding | None:
    """ptlaunch saw every rank while they waited, so its own finding is the better one."""
    if any(run.waits and run.verdicts for run in job.runs):
        return None
    return timeouts.explain(job.runs)


def _monitored_barrier(job: _Job) -> Finding | None:
    for error in (error for run in job.runs for error in run.errors):
        if found := _MONITORED_BARRIER.search(error.text):
            ranks = [int(rank) for rank in found[1].split(", ")]
            message = f"{phrases.numbered('rank', ranks)} did not reach monitored_barrier, which timed out"
            rank = ranks[0] if len(ranks) == 1 else None
            return Finding("collective-stalled", message, "read what it printed last", (error.text,), rank=rank)
    return None


def _stopped_by_slurm(job: _Job) -> Finding | None:
    ends = job.ended_for(SlurmReason.TIME_LIMIT, SlurmReason.PREEMPTION, SlurmReason.REQUEUE)
    if not ends and not any(_failed_before_slurm(run) for run in job.runs):
        ends = job.ended_for(SlurmReason.CANCELLED)
    return slurm.finding(ends[0]) if ends else None


def _failed_before_slurm(run: Run) -> bool:
    """With --kill-on-bad-exit, srun cancels the step in the same words as scancel."""
    lines = [failure.at.line for failure in run.failures]
    lines += [verdict.at.line for verdict in run.verdicts if verdict.finding.code != "terminated"]
    return bool(run.slurm and lines) and min(lines) < run.slurm[0].at.line


def _verdict_about_others(job: _Job) -> Finding | None:
    return min(_verdicts(job), key=lambda finding: finding.code == "terminated", default=None)


def _last_error(job: _Job) -> Finding | None:
    """No launcher tells of a failure, but a log ends with an error. Standard output may be in another file."""
    has_finished = any(_ends_with_a_finish(run) for run in job.runs)
    if has_finished or job.slurm:
        return _first_error(job.with_errors, lambda error: error.form in (Form.FROM_THE_TOP, Form.USAGE))
    return _best_error([one for one in job.with_errors if one.error and not _is_a_python_warning(one.error)])


def _ends_with_a_finish(run: Run) -> bool:
    progress = run.log.progress
    if run.errors:
        return progress.had_finished_by(run.errors[0].at)
    return progress.finish is not None


def _unresolved_master(job: _Job) -> Finding | None:
    """It is normal while the master starts, so it counts only if nothing came of the wait."""
    if any(run.log.progress.steps and not run.log.unresolved for run in job.runs):  # standard output may be apart
        return None
    for run in job.runs:
        if not run.log.unresolved:
            continue
        name, at = run.log.unresolved
        has_gone_on = run.log.progress.remarks > at.remarks
        gave_up = any(error.signature == signatures.STORE_UNREACHED for error in run.errors)
        if run.log.progress.steps == at.steps and (gave_up or not has_gone_on):
            message = f"the master's name, {name}, did not resolve in {run.name}"
            return Finding("master-unresolvable", message, "check the name, and in Kubernetes its headless Service")
    return None


def _signalled(job: _Job) -> Finding | None:
    run = next((run for run in job.runs if run.stops), None)
    if not run:
        return None
    name = run.stops[0].signal
    hints = {
        "SIGHUP": "its terminal was closed; start it under tmux or setsid, since torchrun overrides nohup",
        "SIGINT": "the job was interrupted from the keyboard",
    }
    other = "read the scheduler's events; if it was only cleaning up after another pod, the cause is in that pod's log"
    who = "the launcher" if run.launchers_stops else "the job"
    if not run.launchers_stops:
        hints["SIGHUP"] = "its terminal was closed; start it under tmux, setsid or nohup"
        other = "a user, a scheduler or a time limit sent it; the log does not say which"
    return Finding("terminated", f"{who} in {run.name} was told to stop by {name}", hints.get(name, other))


_RULES = (
    _own_verdict,
    _broken_gpu,
    _oom_kill,
    _fatal_error,
    _node_failure,
    _confirmed_error,
    _violent_death,
    _logged_cause,
    _silent_exit,
    _error_of_the_network,
    _time_out,
    _monitored_barrier,
    _last_error,
    _stopped_by_slurm,
    _verdict_about_others,
    _unresolved_master,
    _signalled,
)


def _is_known_cause(error: Error) -> bool:
    return error.code is not None


def _is_telling(error: Error) -> bool:
    """Whether it is a process's own error, which no other's death can have caused."""
    return error.form is not Form.LOGGED and not error.may_be_a_symptom


def _is_a_python_warning(error: Error) -> bool:
    return error.form is Form.LOGGED and bool(_PYTHON_WARNING.search(error.text))


def _best_error(suspects: Sequence[Culprit]) -> Finding | None:
    """A process's own last words name its rank, which a library's line does not."""
    own = _first_error(suspects, lambda error: error.form is not Form.LOGGED)
    return own or _first_error(suspects, _is_known_cause)


def _first_error(suspects: Sequence[Culprit], is_wanted: Callable[[Error], bool]) -> Finding | None:
    wanted = [suspect for suspect in suspects if suspect.error and is_wanted(suspect.error)]
    culprit = _earliest(wanted)
    if not (culprit and culprit.error):
        return None
    return wording.of_error(culprit, culprit.error).adding(*wording.alike(culprit, wanted))


def _earliest(suspects: Sequence[Culprit]) -> Culprit | None:
    """One launcher's lines are in order. Between launchers only the clock tells, since their lines are buffered."""
    firsts: dict[tuple[str, str | None], Culprit] = {}
    for suspect in suspects:
        firsts.setdefault((suspect.run.name, suspect.task), suspect)
    candidates = list(firsts.values())
    if all(candidate.time for candidate in candidates):
        candidates.sort(key=lambda candidate: candidate.time or 0)
    return candidates[0] if candidates else None
