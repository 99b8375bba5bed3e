"""Runs `slow_job.py`, and follows what is said of it."""

import re
from pathlib import Path

from tests.lab.scripts import line_of

JOB = Path(__file__).with_name("slow_job.py")
CODES = ("straggler", "slow-input", "slowdown")
REPORT = 12
"""Seconds of --slow-report, a fifth of the default."""
QUICKLY = {"PTLAUNCH_SLOW_REPORT": REPORT, "PTLAUNCH_WARM": 1, "WARM_UP": 5}
ENDS = {
    "straggler": "is no longer a straggler",
    "slow-input": "the input is no longer slow",
    "slowdown": "the slowdown is over",
}


def line(marker):
    return line_of(JOB, f"# {marker}")


def findings(node):
    return [code for code in node.warnings if code in CODES]


def train_for(node, seconds):
    """By the job's own clock."""
    so_far = len(node.says(r"^second \d+$"))
    node.says(rf"^second {so_far + seconds}$")


def provoke(nodes, trouble, code):
    """Gives the finding's text, once every node has told of it, of its end, and of nothing else."""
    train_for(nodes[0], REPORT // 2 + 2)
    assert not findings(nodes[0]), repr(nodes[0])
    trouble.touch()
    texts = {node.says(rf"^ptlaunch: warning\[{code}\].*\n(?:  .*\n)*?  hint.*")[0] for node in nodes}
    train_for(nodes[0], REPORT // 2)
    assert not re.search(ENDS[code], nodes[0].err), repr(nodes[0])
    trouble.unlink()
    for node in nodes:
        node.says(ENDS[code])
        assert findings(node) == [code] and "internal-error" not in node.warnings, repr(node)
    (text,) = texts
    assert re.search(r"at step \d+, steps take [\d.]+ m?s, of which this costs", text), text
    return text


def is_left_alone(node, trouble):
    """What looks like trouble begins only once the job's usual rate is known."""
    train_for(node, REPORT // 2)
    trouble.touch()
    train_for(node, REPORT + REPORT // 2)
    assert not findings(node) and "internal-error" not in node.warnings, repr(node)
