"""Picks ptlaunch's JSON out of a file that may hold anything else too."""

import io
import json
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

_MARK = re.compile(r'schema\\?" ?:')
_TORN_START = re.compile(r'\{\\?"schema\\?": \d+, \\?"(?:time|exit_code)')
_OPENING = re.compile(r'\{\s*"')
_MOST_TRIES = 20
_UNCUT_LINE = 2**17
"""A longer line may have lost its middle in reading, and still be JSON."""
_LARGEST_BLOCK = 2**29
_HEAD = 200


@dataclass(frozen=True)
class Document:
    line: int
    content: dict[str, Any]

    @property
    def is_an_event(self) -> bool:
        return self.content.keys() >= {"schema", "event", "time", "host"}

    @property
    def is_a_report(self) -> bool:
        return self.content.keys() >= {"schema", "exit_code", "attempts"}

    @property
    def is_ours(self) -> bool:
        return self.is_an_event or self.is_a_report


@dataclass(frozen=True)
class Damage:
    line: int
    reason: str


def extract(lines: Iterable[str]) -> Iterator[Document | Damage | str]:
    """Each line comes back too, for the log's reader: blank if it was ptlaunch's JSON, so that numbers stay right."""
    block: _Block | None = None
    for number, line in enumerate(lines, 1):
        line = line.removeprefix("\ufeff")  # files that were joined have one each
        if block and block.takes(line):
            if block.is_closed:
                yield from block.contents()
                block = None
            continue
        if block:
            yield from block.contents()
            block = None
        if line.strip() in ("{", "["):
            block = _Block(number, line)
        else:
            yield from _in_line(number, line)
    if block:
        yield from block.contents()


class _Block:
    """JSON that is spread over lines, as a report is. It ends at the bracket that is no further in than its first."""

    def __init__(self, number: int, line: str) -> None:
        self._number = number
        self._depth = _depth(line)
        self._text = io.StringIO(newline="")
        self._text.write(line)
        self.is_closed = False

    def takes(self, line: str) -> bool:
        is_inside = _depth(line) > self._depth or not line.strip()
        self.is_closed = not is_inside and line.strip() in ("}", "]")
        if not (is_inside or self.is_closed) or self._text.tell() > _LARGEST_BLOCK:
            return False
        self._text.write(line)
        return True

    def contents(self) -> Iterator[Document | Damage | str]:
        text = self._text.getvalue()
        self._text.close()
        found: list[Document | Damage]
        try:
            found = list(_documents(self._number, _DECODER.decode(text.strip())))
        except (ValueError, RecursionError) as error:
            found = [self._damage(error)] if _MARK.search(text[:_HEAD]) and '"exit_code"' in text[:_HEAD] else []
        yield from found
        if any(isinstance(one, Damage) or one.is_ours for one in found):
            yield from ("\n" for _ in range(text.count("\n")))
        else:
            yield from io.StringIO(text, newline="")

    def _damage(self, error: Exception) -> Damage:
        if not self.is_closed:
            return Damage(self._number, "the report is cut short")
        if isinstance(error, json.JSONDecodeError):
            return Damage(self._number + error.lineno - 1, f"the report is not valid JSON ({error.msg})")
        return Damage(self._number, "the report is not valid JSON")


def _in_line(number: int, line: str) -> Iterator[Document | Damage | str]:
    if not _MARK.search(line):
        yield line
        return
    found = list(_objects(number, line))
    ours = [document for document in found if document.is_ours]
    if len(line) > _UNCUT_LINE and not (len(ours) == 1 and ours[0].is_an_event):
        yield Damage(number, "the line is too long; spread its JSON over lines with `python -m json.tool`")
        yield "\n"
        return
    is_torn = len(_TORN_START.findall(line)) > len(ours)
    if is_torn:
        yield Damage(number, "the line is torn")
    yield from found
    yield "\n" if ours or is_torn else line


def _objects(number: int, line: str) -> Iterator[Document]:
    """Whatever stands before one is passed over: a prefix, a progress bar, or the start of a torn line."""
    position, failures = 0, 0
    while failures < _MOST_TRIES and (opening := _OPENING.search(line, position)):
        try:
            value, position = _DECODER.raw_decode(line, opening.start())
        except (ValueError, RecursionError):
            position = opening.start() + 1
            failures += 1
            continue
        if "schema" not in value and isinstance(value.get("log"), str):  # docker's json-file driver
            yield from _objects(number, value["log"])
        else:
            yield from _documents(number, value)


def _documents(number: int, value: object) -> Iterator[Document]:
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, dict) and "schema" in item:
            yield Document(number, item)


def _depth(line: str) -> int:
    return len(line) - len(line.lstrip(" \t\xa0"))


def _sharing_hosts(values: dict[str, Any]) -> dict[str, Any]:
    """A report names every host in every attempt."""
    members = values.get("members")
    if isinstance(members, list) and set(map(type, members)) == {str}:
        values["members"] = list(map(sys.intern, members))
    return values


_DECODER = json.JSONDecoder(object_hook=_sharing_hosts)
