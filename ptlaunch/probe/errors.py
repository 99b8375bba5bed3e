"""Exceptions, as the launcher is told of them."""

from __future__ import annotations

import contextlib
import re
import sys
from typing import Any

from . import stacks

_HEADER = re.compile(r"^Traceback \(most recent call last\):\n", re.MULTILINE)
_PRINTED_FRAME = re.compile(r'^  File "(.*)", line (\d+), in (.*)\n(?:    .*\n)*', re.MULTILINE)
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_MOST_CHILDREN = 64
_MOST_MEMBERS = 4
_LONGEST_CHAIN = 16
_MOST_LINES = 60
"""Of each end of a message."""


def uncaught() -> BaseException | None:
    """The exception that ended the main program. Python stores it before it calls any excepthook."""
    error: BaseException | None = getattr(sys, "last_value", None)
    traceback = getattr(sys, "last_traceback", None)
    # Test runners and consoles store exceptions that they have handled in the same place.
    from_the_top = traceback is None or traceback.tb_frame.f_globals.get("__name__") in ("__main__", "runpy")
    return error if from_the_top else None


def describe(error: BaseException) -> dict[str, Any]:
    frames = _frames(error)
    if isinstance(error, SyntaxError) and error.filename:
        frames.insert(0, {"file": error.filename, "line": error.lineno or 0, "function": "<module>"})
    chain: list[str] = []
    earlier = error.__cause__ or error.__context__
    while earlier is not None and len(chain) < 4:
        chain.append(f"{_name(earlier)}: {_text(earlier)}")
        earlier = earlier.__cause__ or earlier.__context__
    inner = {"origin": _origin(error), "members": [_inner(member) for member in _members(error)[:_MOST_MEMBERS]]}
    return {"type": _name(error), **_message(_whole_text(error)), "frames": frames, "chain": chain, **inner}


def _origin(error: BaseException) -> dict[str, Any] | None:
    """The first exception of the chain that Python prints."""
    first = error
    for _ in range(_LONGEST_CHAIN):
        first = first.__cause__ or (None if first.__suppress_context__ else first.__context__) or first
    return None if first is error else _inner(first)


def _members(error: BaseException) -> list[BaseException]:
    """The exceptions in a group, and in the groups within it."""
    if not any(kind.__name__ == "BaseExceptionGroup" for kind in type(error).__mro__):
        return []
    return [
        leaf for member in getattr(error, "exceptions", ())[:_MOST_MEMBERS] for leaf in _members(member) or [member]
    ]


def _inner(error: BaseException) -> dict[str, Any]:
    message = _message(_whole_text(error))
    summary = type(error).__name__ + (f": {message['first_line'][:300]}" if message["first_line"] else "")
    return {"summary": summary, "frames": _frames(error), "later_lines": message["later_lines"]}


def describe_printed(traceback: str) -> dict[str, Any]:
    """The same from the text of a traceback."""
    *earlier, last = _HEADER.split(traceback)
    last, quoted, inner = last.partition("Original Traceback")
    frames = [{"file": file, "line": int(line), "function": name} for file, line, name in _PRINTED_FRAME.findall(last)]
    name, _, message = _after_the_frames(last).partition(":")
    message += f"\n{quoted}{inner}"
    chain = [_cut(_after_the_frames(text).partition("\n\n")[0]) for text in earlier[:0:-1]]
    origin = {"summary": chain[-1].partition("\n")[0]} if chain else None
    return {"type": name, **_message(message), "frames": frames[:-61:-1], "chain": chain[:4], "origin": origin}


def _after_the_frames(traceback: str) -> str:
    return _PRINTED_FRAME.split(traceback)[-1].strip()


def failed_children(error: BaseException) -> list[dict[str, int]]:
    """The exit statuses that torchrun or `mp.spawn` has taken, from the exception with which it reports them."""
    failed: Any = error
    with contextlib.suppress(Exception):
        if type(error).__name__ == "ProcessExitedException":
            return [{"own_pid": int(failed.error_pid), "status": int(failed.exit_code)}]
        if type(error).__name__ == "ChildFailedError":
            failures = list(failed.failures.values())[:_MOST_CHILDREN]
            return [{"own_pid": int(failure.pid), "status": int(failure.exitcode)} for failure in failures]
    return []


def describe_origin(error: BaseException | None) -> dict[str, Any] | None:
    """The first exception of a chain. Its own `__str__` is not called, since that could wait for a GPU."""
    for _ in range(8):
        if error is not None and isinstance(error.__context__, Exception):
            error = error.__context__
    if not isinstance(error, Exception):
        return None
    message = " ".join(word for word in error.args if isinstance(word, str))
    return {"type": _name(error), **_message(message[:800]), "frames": _frames(error)}


def _message(whole: str) -> dict[str, Any]:
    whole = _COLOURS.sub("", whole).strip()
    first, *rest = _cut(whole).split("\n")
    later = whole.split("\n")[1:]
    del later[_MOST_LINES:-_MOST_LINES]
    return {
        "message": _cut(whole),
        "first_line": first,
        "last_line": rest[-1].strip() if rest else "",
        "later_lines": [line.replace("\t", "  ")[:400] for line in later],
    }


def _frames(error: BaseException) -> list[dict[str, Any]]:
    return stacks.describe(stacks.of_traceback(error.__traceback__))


def _name(error: BaseException) -> str:
    kind = type(error)
    return kind.__name__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__name__}"


def _text(error: BaseException) -> str:
    return _cut(_whole_text(error))


def _whole_text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<its __str__ failed>"


def _cut(text: str) -> str:
    text = text.strip()
    return text if len(text) <= 800 else f"{text[:500]} ... {text[-300:]}"
