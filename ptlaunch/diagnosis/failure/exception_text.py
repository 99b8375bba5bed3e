"""Picks what matters from the later lines of an exception's message, for the live verdict and for `explain`."""

import itertools
import re
from collections.abc import Sequence

from ptlaunch.model import phrases
from ptlaunch.model.frames import Frame, users_frame

HEADER = "Traceback (most recent call last)"
FRAME = re.compile(r'File "([^"]{1,500})", line (\d{1,9}), in (\S{1,200})')
_OF_A_RANK = re.compile(r"\(RANK (\d{1,6})\)")
_NAMES_AN_ERROR = re.compile(r"\b\w*(?:[Ee]rror|Exception): \S")
_WRAPPER = re.compile(r": Caught \w+ in (?:DataLoader worker|replica|pin memory thread)")
_MOST_LINES = 4
_LONGEST_LINE = 300


def details(first_line: str, later_lines: Sequence[str]) -> list[str]:
    lines = [line for line in later_lines if line.strip()]
    if inner := _inner_exception(lines):
        return [inner]
    if first_line.rstrip().endswith(":"):
        more = [f"and {phrases.counted(len(lines) - _MOST_LINES, 'more line')}"] if lines[_MOST_LINES:] else []
        return [*map(_shown, lines[:_MOST_LINES]), *more]
    return [_shown(line) for line in lines if _NAMES_AN_ERROR.search(line)][:1]


def is_a_wrapper(summary: str) -> bool:
    """True for the line with which torch raises again what a loader's worker, or a replica, has raised."""
    return bool(_WRAPPER.search(summary))


def _inner_exception(lines: Sequence[str]) -> str | None:
    """That of a quoted traceback: a loader's worker's, or the first rank's in a distributed checkpoint."""
    starts = [at for at, line in enumerate(lines) if HEADER in line]
    if not starts:
        return None
    rank = _OF_A_RANK.search(lines[starts[0]])
    block = lines[starts[0 if rank else -1] + 1 :]
    indented = list(itertools.takewhile(lambda line: line.startswith(" "), block))
    if len(indented) == len(block):
        return None
    matches = filter(None, map(FRAME.search, reversed(indented)))
    frame = users_frame(tuple(Frame(found[1], int(found[2]), found[3]) for found in matches))
    place = f"on rank {rank[1]}" if rank else "inside it"
    return f"{place}{f', at {frame}' if frame else ''}: {_shown(block[len(indented)])}"


def _shown(line: str) -> str:
    return phrases.printable(line.strip(), _LONGEST_LINE)
