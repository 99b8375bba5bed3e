"""The lines of a file, however it was saved."""

import contextlib
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from typing import Any

STANDARD_INPUT = "-"
_GZIP = b"\x1f\x8b"
_HEAD = 64
_ENCODINGS = ["utf_8", "utf_16", "utf_32"]
"""With more to choose from, a few stray bytes would have a whole log read as another script."""
_LONGEST_LINE = 2**17
_LINE_ENDS = ("\n", "\r")
_SAMPLE = 4096
_NEVER_IN_TEXT = re.compile(r"[\x01-\x06\x0e-\x1a]")
_SHARE_IN_BINARY = 0.02


class UnreadableError(Exception):
    """Its text is the reason."""


def lines(path: str) -> Iterator[str]:
    """Each with its ending, which may be a progress bar's carriage return."""
    try:
        with contextlib.ExitStack() as stack:
            is_piped = path == STANDARD_INPUT
            raw: Any = stack.enter_context(open(0 if is_piped else path, "rb", closefd=not is_piped))
            if raw.peek(len(_GZIP)).startswith(_GZIP):
                raw = io.BufferedReader(stack.enter_context(gzip.open(raw)))
            text = io.TextIOWrapper(raw, _encoding(raw.peek(_HEAD)[:_HEAD]), errors="replace", newline="")
            yield from _unless_binary(_bounded_lines(text))
    except (OSError, EOFError, zlib.error) as error:
        raise UnreadableError(getattr(error, "strerror", None) or str(error)) from None


def _encoding(head: bytes) -> str:
    import charset_normalizer

    match = charset_normalizer.from_bytes(head, cp_isolation=_ENCODINGS).best()
    return match.encoding if match else "utf_8"


def _bounded_lines(text: io.TextIOWrapper) -> Iterator[str]:
    """A very long line loses its middle. Its start has the labels, and its end the latest words."""
    while start := text.readline(_LONGEST_LINE):
        piece, end = start, ""
        while len(piece) == _LONGEST_LINE and not piece.endswith(_LINE_ENDS):
            piece = text.readline(_LONGEST_LINE)
            end = end[-_SAMPLE:] + piece
        yield start + end


def _unless_binary(lines: Iterator[str]) -> Iterator[str]:
    first: list[str] = []
    length = 0
    while length < _SAMPLE and (line := next(lines, "")):
        first.append(line)
        length += len(line)
    if len(_NEVER_IN_TEXT.findall("".join(first))) > _SHARE_IN_BINARY * length:
        raise UnreadableError("it is binary, not text; of archives, only gzip is unpacked")
    yield from first
    yield from lines
