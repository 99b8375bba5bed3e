"""Collects the lines that sound like a failure, whether or not a rule knows them."""

import re
from dataclasses import dataclass

from ptlaunch.explain.logs.lines import Line
from ptlaunch.explain.logs.moments import Moment, Progress
from ptlaunch.explain.logs.records import quote

_GRAVE = re.compile(
    r"\b(?:FATAL|PANIC)\b|^\[?F\d{3,4} |core dumped|[Ss]egmentation fault|Caught signal \d|BAD TERMINATION|OOMKilled"
    r"|failed \(exitcode|exits with return code|died with <Signals|ChildFailedError|terminate called"
    r"|srun: error: .{0,200}: tasks? \d"
)
_BY_ITS_FORM = re.compile(
    r"\b(?:ERROR|CRITICAL)\b|^\[?E\d{0,4} |NCCL WARN|(?:Error|Exception)(?:\(\w{1,60}\))?: \S|\berror: \S"
    r"|closing signal SIG|Killing subprocess|\bSIG(?:SEGV|ABRT|BUS|KILL|ILL|FPE)\b|\bXid\b|^(?:Error|Terminated)\b."
)
_BY_ITS_WORDS = re.compile(
    r"\b(?:failed|failure|fatal|panicked|killed|aborted|aborting|terminated|crashed|segfault|timed out|out of memory"
    r"|(?:cuda|nccl|hip|bus|unexpected|internal) error|an error|error (?:code|in|while|occurred)|assertion"
    r"|command not found|no such file|no module named|permission denied|no space left|quota exceeded|loss is nan"
    r"|exit(?:ed)?(?: with)?(?: exit)? (?:code|status):? -?[1-9]\d{0,9})\b"
)
_ROUTINE = re.compile(r"\b(?:INFO|DEBUG)\b|^\[?I\d{0,4} |[a-z]Warning: |^\s|^[{'\"]")
"""Chatter, Python's warnings, and dumps of data or settings. Their words prove nothing."""
_HARMLESS = re.compile(
    r"^wandb: |\b(?:instead|ignored|ignoring|skipping|retrying|falling back|non-fatal)\b"
    r"|unable to register cu|not a git repository|pip's dependency resolver|address family not supported"
    r"|failed to shutdown the rendezvous"
    r"|error: +-?\d+\.\d|error:$|\b(?:failed|failure)[:=] ?\d+(?:[\s,]|$)|\b0 failed"
)
"""What a job gets past, what libraries say at every start, and figures."""


@dataclass(frozen=True, slots=True)
class Complaint:
    at: Moment
    text: str
    is_grave: bool
    """It tells of a process's death, so the few steps that other ranks still print do not undo it."""
    is_of_the_script: bool = False
    """It was raised in the user's code, so it is no library's noise at shutdown."""


class Complaints:
    """Keeps the first and the last line of the latest burst, for each gravity."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._bursts: dict[bool, tuple[Complaint, Complaint]] = {}

    @property
    def all(self) -> list[Complaint]:
        return [complaint for burst in self._bursts.values() for complaint in burst]

    def take(self, line: Line) -> None:
        is_grave = bool(_GRAVE.search(line.text))
        if line.text.startswith("ptlaunch: ") or not (is_grave or _sounds_bad(line.text)):
            return
        latest = Complaint(self._progress.now(line.number), quote(line.text.strip()), is_grave)
        first, _ = self._bursts.get(is_grave, (latest, latest))
        if first.at.steps < latest.at.steps:
            first = latest
        self._bursts[is_grave] = first, latest


def _sounds_bad(text: str) -> bool:
    lower = text.lower()
    if _HARMLESS.search(lower):
        return False
    if _BY_ITS_FORM.search(text):
        return "NCCL INFO" not in text
    return bool(_BY_ITS_WORDS.search(lower)) and not _ROUTINE.search(text)
