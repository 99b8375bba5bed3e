"""Exceptions, as the launcher is told of them."""

from __future__ import annotations

import sys
from typing import Any

from . import stacks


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
    return {"type": _name(error), **_message(_text(error)), "frames": frames, "chain": chain}


def describe_origin(error: BaseException | None) -> dict[str, Any] | None:
    """The first exception of a chain. Its own `__str__` is not called, since that could wait for a GPU."""
    for _ in range(8):
        if error is not None and isinstance(error.__context__, Exception):
            error = error.__context__
    if not isinstance(error, Exception):
        return None
    message = " ".join(word for word in error.args if isinstance(word, str))
    return {"type": _name(error), **_message(message[:800]), "frames": _frames(error)}


def _message(text: str) -> dict[str, str]:
    first, *rest = text.strip().split("\n")
    return {"message": text, "first_line": first, "last_line": rest[-1].strip() if rest else ""}


def _frames(error: BaseException) -> list[dict[str, Any]]:
    return stacks.describe(stacks.of_traceback(error.__traceback__))


def _name(error: BaseException) -> str:
    kind = type(error)
    return kind.__name__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__name__}"


def _text(error: BaseException) -> str:
    try:
        text = str(error).strip()
    except Exception:
        return "<its __str__ failed>"
    return text if len(text) <= 800 else f"{text[:500]} ... {text[-300:]}"
