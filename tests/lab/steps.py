"""Runs `steps_job.py`, and compares ptlaunch's account with the job's own."""

import re
from datetime import datetime
from pathlib import Path

JOB = Path(__file__).with_name("steps_job.py")
USES = ["useful", "redone", "starting", "compiling", "saving", "stalled", "recovering", "waiting", "unknown"]


def warning(node, code):
    return node.says(rf"^ptlaunch: warning\[{code}\].*\n(?:  .*\n)*?  hint.*")[0]


def lifetime(report):
    began, ended = (datetime.fromisoformat(report[key].replace("Z", "+00:00")) for key in ("started_at", "ended_at"))
    return (ended - began).total_seconds()


def truth(output):
    """Of a step that was made twice, the first time was lost."""
    seconds, steps = {"redone": 0.0, "saving": 0.0}, {}
    for what, took in re.findall(r"^took (\S+) (\S+)$", output, re.MULTILINE):
        if what == "saving":
            seconds["saving"] += float(took)
        else:
            seconds["redone"] += steps.get(what, 0.0)
            steps[what] = float(took)
    return seconds | {"useful": sum(steps.values())}


def assert_adds_up(report, **true_seconds):
    """To the job's time, with each use that is given within 5% of that."""
    seconds, whole = report["seconds_by_use"], lifetime(report)
    assert list(seconds) == USES and abs(sum(seconds.values()) - whole) < 0.01 * whole, (seconds, whole)
    for use, true in true_seconds.items():
        assert abs(seconds[use] - true) <= 0.05 * whole, (use, true, seconds)
