"""What is kept of a log."""

import re
import signal
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TypeVar

from ptlaunch.diagnosis.signatures import Signature
from ptlaunch.explain.logs.moments import Moment
from ptlaunch.model.finding import Finding
from ptlaunch.model.frames import Frame

_LONGEST_QUOTE = 500
_MOST_KEPT = 32
_MAY_FOLLOW_A_DEATH = re.compile(
    r"NCCL [Ee]rror|^(?:EOFError|BrokenPipeError|Connection(?:Reset|Refused)Error)|Connection reset by peer|Broken pipe"
    r"|^nccl\w+Error|Python error: Aborted|without an active exception|DataLoader worker \(pid\(s\)"
    r"|root cause above|BrokenProcessPool|pickle data was truncated"
)
_VIOLENT = (signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)
_Record = TypeVar("_Record")


class Form(Enum):
    """How an error reached the log, which tells how surely it ended its process."""

    UNCAUGHT = auto()
    """A traceback that a launcher quotes, or that has a rank's label and begins in the main module."""
    LABELLED = auto()
    """Any other traceback with a rank's label. That is usually torch's excepthook, but --tee can look the same."""
    ABORTED = auto()
    """Native code's last words."""
    FROM_THE_TOP = auto()
    """A traceback that begins in the main module, as an uncaught one does."""
    PRINTED = auto()
    """Any other traceback. The script may have caught it."""
    USAGE = auto()
    LOGGED = auto()
    """A library's line with a known message."""


@dataclass(slots=True, eq=False)
class Error:
    at: Moment
    form: Form
    text: str
    task: str | None = None
    rank: int | None = None
    local_rank: int | None = None
    host: str | None = None
    signature: Signature | None = None
    where: Frame | None = None
    reason: str = ""
    """NCCL's `Last error:`."""
    first: str = ""
    """The exception with which a chain began."""
    later_lines: list[str] = field(default_factory=list)
    """Of its message."""

    @property
    def is_symptom(self) -> bool:
        return self.signature is not None and self.signature.code is None

    @property
    def is_fatal(self) -> bool:
        return self.form in (Form.UNCAUGHT, Form.LABELLED, Form.ABORTED)

    @property
    def code(self) -> str | None:
        return self.signature.code if self.signature else None

    @property
    def may_be_a_symptom(self) -> bool:
        if self.signature:
            return self.signature.may_be_a_symptom
        return bool(_MAY_FOLLOW_A_DEATH.search(self.text))


@dataclass(slots=True, eq=False)
class Exit:
    """A launcher's account of a process that failed."""

    at: Moment
    status: int
    """An exit code, or minus the signal."""
    task: str | None = None
    rank: int | None = None
    local_rank: int | None = None
    pid: int | None = None
    host: str | None = None
    last_words: str = ""
    is_of_a_task: bool = False
    """Told by srun, mpirun or a shell, whose child may be just another launcher."""
    is_root_cause: bool = False
    """By torchrun's summary."""

    @property
    def is_violent(self) -> bool:
        """No peer's death ends a process in this way."""
        return -self.status in _VIOLENT


@dataclass(frozen=True, slots=True)
class Stop:
    """The job was signalled from outside."""

    at: Moment
    signal: str
    task: str | None = None
    is_told_by_a_launcher: bool = True
    """If not, it is a shell's word or a process's own, which may be about some helper."""


class SlurmReason(Enum):
    OUT_OF_MEMORY = auto()
    NODE_FAILURE = auto()
    TIME_LIMIT = auto()
    PREEMPTION = auto()
    REQUEUE = auto()
    CANCELLED = auto()


@dataclass(frozen=True, slots=True)
class SlurmEnd:
    at: Moment
    reason: SlurmReason
    text: str
    job: str | None = None
    host: str | None = None
    """The node at fault, if the line names it."""


@dataclass(slots=True)
class Verdict:
    """A finding that ptlaunch printed."""

    at: Moment
    finding: Finding
    task: str | None = None


Ending = Exit | Stop | SlurmEnd | Verdict


def keep(records: list[_Record], record: _Record, most: int = _MOST_KEPT) -> None:
    """A long list loses its middle: the first of a burst is the cause, and the latest belongs to the last run."""
    if len(records) >= most:
        del records[most // 2]
    records.append(record)


def quote(text: str) -> str:
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."


def number(text: str | None) -> int | None:
    return None if text is None else int(text)
