"""Picks the lines that matter from the end of a worker's standard error."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from ptlaunch.model.phrases import printable

_LONGEST_LINE = 2000
_SHOWN_LENGTH = 400
_MOST_SHOWN = 3
_MOST_CONTINUED = 8
_MOST_USAGE_LINES = 400
_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_PREFIX = re.compile(r"(?:\[default\d+\]: ?)?(?:\[rank(\d+)\]: ?)?")
_GROUPS_RANK = re.compile(r"\[PG (?:ID )?0 [^\]]{0,60}Rank (\d+)\]")
_WATCHDOGS = "watchdog thread terminated with exception:"
_GAVE_UP = re.compile(
    r"found async exception when checking for NCCL errors:|raised the following async exception:|"
    r"Aborting process on rank \d+ due to (?:timeout|error) -|CUDA error during \w+ event query:|" + _WATCHDOGS
)
_WHAT = "what():"
_BEFORE_ROCMS_ABORT = re.compile(r"(?:Memory access fault|HW Exception) by GPU node|HSA_STATUS_ERROR_")
_LAST_ERROR = "Last error:"
_TRACEBACK = "Traceback (most recent call last)"
_ASSERTION = re.compile(r"Assertion [`'].*[`'] failed")
_THREAD_OF_A_KERNEL = re.compile(r" ?block: \[[\d,]+\], thread: \[[\d,]+\]")
_COMPLAINT = re.compile(r"(?:\S+(?: \S+){0,3}: error|Error|ERROR): \S")
_EXCEPTION = re.compile(r"[A-Za-z_][\w.]*(?:Error|Exception|Interrupt)\b(?::|$)")
_CONTINUATION = re.compile(
    r"(?:CUDA|HIP) kernel errors|For debugging|Compile with|Search for|Device-side|nccl\w+:|Last error:"
)
_NOISE = re.compile(
    r"\[[IW]\d+ |[IWE]\d{4} \d\d:|frame #\d+|File \"|\W*$|.*\bNCCL INFO |.*\w+Warning: |warnings\.warn\(|.*\d+%\|"
    r"|Exception raised from |terminate called|Traceback \(most"
    r"|Fatal Python error: |(?:Current t|T)hread 0x|Extension modules: |ptlaunch: |Set the environment variable HYDRA_"
)


class Stream(Enum):
    """Who else writes to a rank's standard error."""

    OWN = auto()
    SHARED = auto()
    """Other ranks do, so a line with no label may be anyone's."""
    SHARED_UNTIL_ITS_END = auto()
    """They do, but the tail stops where this rank's script ended."""
    OF_A_LAUNCHER = auto()
    """They do, and the last lines are those of the launcher that started them."""


@dataclass(frozen=True)
class StderrTail:
    native_error: str = ""
    """What C++ code died of, or NCCL's watchdog gave up for, with the lines that continue it."""
    is_the_watchdogs: bool = False
    native_came_first: bool = False
    """No traceback of the script's was being reported before it."""
    assertion: str = ""
    nccl_reason: str = ""
    """The line after NCCL's `Last error:`."""
    complaint: str = ""
    """What argparse or click said after its usage."""
    exception: str = ""
    """The last line of a traceback with which the output ends."""
    last_lines: tuple[str, ...] = ()
    is_shared: bool = False

    @property
    def native_summary(self) -> str:
        first = self.native_error.partition("\n")[0]
        return printable(_GAVE_UP.split(first)[-1].strip(), _SHOWN_LENGTH)


def read(tail: bytes, rank: int, stream: Stream = Stream.OWN) -> StderrTail:
    text = tail.decode(errors="replace")
    lines = _lines_of(text, None if stream is Stream.OWN else rank)
    native_at = _native_error_at(lines)
    shown = _worth_showing(lines)
    own = lines
    if stream in (Stream.SHARED, Stream.OF_A_LAUNCHER):
        own = _lines_of("\n".join(line for line in text.split("\n") if f"[rank{rank}]:" in line), rank)
    return StderrTail(
        native_error="" if native_at is None else _native_error(lines[native_at:]),
        is_the_watchdogs=native_at is not None and bool(_GAVE_UP.search(lines[native_at])),
        native_came_first=native_at is not None and not any(_TRACEBACK in line for line in lines[:native_at]),
        assertion=_assertion(lines),
        nccl_reason=_nccl_reason(lines),
        complaint=_complaint(shown),
        exception=_exception(own, _worth_showing(own)),
        last_lines=() if stream is Stream.OF_A_LAUNCHER else tuple(_shown(line) for line in shown[-_MOST_SHOWN:]),
        is_shared=stream is not Stream.OWN,
    )


def _lines_of(text: str, rank: int | None) -> list[str]:
    """Given a rank, it leaves out the lines that name another."""
    lines = []
    for raw in _COLOURS.sub("", text).split("\n"):
        line = raw.rstrip().rpartition("\r")[2][:_LONGEST_LINE]  # a progress bar overwrites itself
        prefix = _PREFIX.match(line)
        assert prefix
        named = prefix if prefix[1] else _GROUPS_RANK.search(line)
        if rank is None or not named or named[1] == str(rank):
            lines.append(line[prefix.end() :])
    return lines


def _worth_showing(lines: Sequence[str]) -> list[str]:
    return [line for line in _without_frames(lines[-_MOST_USAGE_LINES:]) if not _NOISE.match(line.lstrip())]


def _without_frames(lines: Sequence[str]) -> Iterator[str]:
    """Python shows a line of source under each frame of a traceback, and under a warning.

    A finding of ptlaunch's own, in a log that it shares, has lines under it too.
    """
    is_under_a_frame = False
    for line in lines:
        is_source = is_under_a_frame and line.startswith(" ")
        is_under_a_frame = is_source or line.lstrip().startswith(('File "', "ptlaunch: ")) or "Warning: " in line
        if not is_source:
            yield line


def _shown(line: str) -> str:
    return printable(line.strip(), _SHOWN_LENGTH)


def _native_error_at(lines: Sequence[str]) -> int | None:
    """The watchdog's first word, since the rest follow from it. A `what():` of a child's may come earlier."""
    for at, line in enumerate(lines):
        if _GAVE_UP.search(line):
            return at
    for at in reversed(range(len(lines))):
        if lines[at].lstrip().startswith(_WHAT) or _BEFORE_ROCMS_ABORT.search(lines[at]):
            return at
    return None


def _native_error(lines: Sequence[str]) -> str:
    error = [lines[0].strip().removeprefix(_WHAT).strip()]
    for line in lines[1:_MOST_CONTINUED]:
        if _NOISE.match(line):
            break
        error.append(line)
    return "\n".join(error)


def _assertion(lines: Sequence[str]) -> str:
    line = next((line for line in reversed(lines) if "Assertion " in line and _ASSERTION.search(line)), "")
    place, colon, rest = _THREAD_OF_A_KERNEL.sub("", line).partition(":")
    return _shown(place.rpartition("/")[2] + colon + rest)


def _nccl_reason(lines: Sequence[str]) -> str:
    for at in reversed(range(len(lines) - 1)):
        if lines[at].strip() == _LAST_ERROR and not _NOISE.match(lines[at + 1]):
            return _shown(lines[at + 1])
    return ""


def _complaint(shown: Sequence[str]) -> str:
    usage_at = max((at for at, line in enumerate(shown) if line.lower().startswith("usage: ")), default=len(shown))
    return next((_shown(line) for line in reversed(shown[usage_at:]) if _COMPLAINT.match(line)), "")


def _exception(lines: Sequence[str], shown: Sequence[str]) -> str:
    """CUDA's and NCCL's messages run to several lines. One that more output follows was survived."""
    if not any(_TRACEBACK in line for line in lines):
        return ""
    end = shown[-_MOST_CONTINUED:]
    at = max((at for at, line in enumerate(end) if _EXCEPTION.match(line)), default=None)
    if at is None:
        return ""
    for before, line in itertools.pairwise(end[at:]):
        if before.strip() != _LAST_ERROR and not _CONTINUATION.match(line):
            return ""
    return "\n".join(end[at:])


def last_lines(tail: bytes, most: int) -> tuple[str, ...]:
    """Of a command that is no worker, so none is taken for noise."""
    lines = [line for line in _lines_of(tail.decode(errors="replace"), None) if line.strip()]
    return tuple(f"it printed: {_shown(line)}" for line in lines[-most:])
