"""Slurm's own lines about why it ended a job, and their findings."""

import re

from ptlaunch.explain.logs.moments import Moment
from ptlaunch.explain.logs.records import SlurmEnd, SlurmReason, quote
from ptlaunch.model.finding import Finding

_CANCELLED = r"\*\*\* (?:JOB|STEP) (?P<job>\d{1,12})\S{0,20} ON \S{1,100} CANCELLED AT \S{1,40} "
"""The host in this line is the one that wrote it, so it is not the node that failed."""
_LINES = [
    (re.compile(pattern), reason)
    for pattern, reason in (
        (_CANCELLED + "DUE TO TIME LIMIT", SlurmReason.TIME_LIMIT),
        (_CANCELLED + "DUE TO PREEMPTION", SlurmReason.PREEMPTION),
        (_CANCELLED + "DUE TO JOB REQUEUE", SlurmReason.REQUEUE),
        (_CANCELLED + "DUE TO NODE FAILURE", SlurmReason.NODE_FAILURE),
        (_CANCELLED + r"(?:\*\*\*|DUE (?i:to) SIGNAL)", SlurmReason.CANCELLED),
        (r"srun: error: Node failure on (?P<host>\S{1,200})", SlurmReason.NODE_FAILURE),
        (r"Job (?P<job>\d{1,12}) has exceeded its time limit", SlurmReason.TIME_LIMIT),
        (r"Detected \d+ oom[-_]kill event", SlurmReason.OUT_OF_MEMORY),
        (r"srun: error: (?P<host>[^\s:]{1,200}): tasks? [\d,-]+: Out Of Memory", SlurmReason.OUT_OF_MEMORY),
        (r"error: (?:Exceeded (?:job|step) memory limit$|.{1,40} exceeded memory limit)", SlurmReason.OUT_OF_MEMORY),
    )
]
_STOPS = {
    SlurmReason.TIME_LIMIT: (
        "Slurm ended {job}, because it reached its time limit",
        "raise --time, or save a checkpoint before the end: sbatch --signal gives notice",
    ),
    SlurmReason.PREEMPTION: (
        "Slurm preempted {job} to make room for another",
        "nothing is wrong with the job; resume it from a checkpoint, or use a partition or QOS that is not preempted",
    ),
    SlurmReason.REQUEUE: (
        "Slurm stopped {job} to requeue it",
        "`sacct --duplicates` tells whether preemption, a failed node or `scontrol requeue` was behind it",
    ),
    SlurmReason.CANCELLED: (
        "Slurm cancelled {job}, as it does for scancel",
        "`sacct --format=JobID,State%30` shows who asked for it",
    ),
}


def parse(text: str, at: Moment) -> SlurmEnd | None:
    for pattern, reason in _LINES:
        if found := pattern.search(text):
            named = found.groupdict()
            return SlurmEnd(at, reason, quote(text.strip()), named.get("job"), named.get("host"))
    return None


def finding(end: SlurmEnd) -> Finding:
    """For every reason but memory, which is a finding about a rank."""
    job = f"job {end.job}" if end.job else "the job"
    if end.reason is SlurmReason.NODE_FAILURE:
        message = f"Slurm ended {job} after a node failure" + (f" on {end.host}" if end.host else "")
        hint = "`sinfo -R` and slurmctld's log say which node and why; run again without it"
        return Finding("node-lost", message, hint, (end.text,), host=end.host)
    message, hint = _STOPS[end.reason]
    return Finding("terminated", message.format(job=job), hint, (end.text,))
