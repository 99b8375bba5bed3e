"""What a worker's stack says about its phase."""

from __future__ import annotations

import os
import sys
import threading
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    Stack = list[tuple[FrameType, int]]

_MOST_FRAMES = 60
_MOST_THREADS = 32
_BLOCKING = ("all_", "barrier", "monitored_barrier", "broadcast", "reduce", "gather", "scatter", "send", "recv", "new_")


def of_frame(frame: FrameType | None) -> Stack:
    """Innermost first."""
    stack = []
    while frame is not None:
        stack.append((frame, frame.f_lineno or 0))
        frame = frame.f_back
    return stack


def of_traceback(traceback: TracebackType | None) -> Stack:
    stack = []
    while traceback is not None:
        stack.append((traceback.tb_frame, traceback.tb_lineno or 0))
        traceback = traceback.tb_next
    return stack[::-1]


def describe(stack: Stack) -> list[dict[str, Any]]:
    kept = stack if len(stack) <= _MOST_FRAMES else stack[: _MOST_FRAMES - 10] + stack[-10:]
    return [{"file": f.f_code.co_filename, "line": line, "function": f.f_code.co_name} for f, line in kept]


def threads(frames: dict[int, FrameType]) -> list[dict[str, Any]]:
    known = [thread for thread in threading.enumerate() if thread.ident in frames][:_MOST_THREADS]
    return [{"name": thread.name, "frames": describe(of_frame(frames[thread.ident or 0]))} for thread in known]


def inside(stack: Stack, path: str) -> list[FrameType]:
    return [frame for frame, _ in stack if path in frame.f_code.co_filename]


def distributed_call(stack: Stack) -> FrameType | None:
    """The outermost call into torch.distributed that can wait for other ranks."""
    for frame in reversed(inside(stack, "torch/distributed/distributed_c10d.py")):
        if frame.f_code.co_name.startswith(("init_process_group", *_BLOCKING)):
            return frame
    return None


def init_arguments(frame: FrameType) -> dict[str, Any]:
    """Read from the running call's own variables, so that nothing has to wrap it."""
    from urllib.parse import parse_qs, urlparse  # torch has imported it

    given = frame.f_locals
    url = urlparse(given.get("init_method") or "")

    def number(name: str) -> int | None:
        from_env = os.environ.get(name.upper()) if url.scheme == "env" else None
        value = given.get(name)
        return _integer(value if _integer(value) is not None else parse_qs(url.query).get(name, [from_env])[0])

    addr, port = None, None
    if url.scheme == "env":
        addr, port = os.environ.get("MASTER_ADDR"), _integer(os.environ.get("MASTER_PORT"))
    elif url.scheme == "tcp":
        addr, port = url.hostname, url.port
    agent_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return {
        "rank": number("rank"),
        "world_size": number("world_size"),
        "addr": addr,
        "port": port,
        "agent_store": agent_store,
    }


def _integer(value: object) -> int | None:
    return int(str(value)) if str(value).isdigit() else None


def uncaught() -> BaseException | None:
    """The exception that ended the main program. Python stores it before it calls any excepthook."""
    error: BaseException | None = getattr(sys, "last_value", None)
    traceback = getattr(sys, "last_traceback", None)
    # Test runners and consoles store exceptions that they have handled in the same place.
    from_the_top = traceback is None or traceback.tb_frame.f_globals.get("__name__") in ("__main__", "runpy")
    return error if from_the_top else None


def describe_exception(error: BaseException) -> dict[str, Any]:
    frames = describe(of_traceback(error.__traceback__))
    if isinstance(error, SyntaxError) and error.filename:
        frames.insert(0, {"file": error.filename, "line": error.lineno or 0, "function": "<module>"})
    chain: list[str] = []
    earlier = error.__cause__ or error.__context__
    while earlier is not None and len(chain) < 4:
        chain.append(f"{_name(earlier)}: {_text(earlier)}")
        earlier = earlier.__cause__ or earlier.__context__
    return {"type": _name(error), "message": _text(error), "frames": frames, "chain": chain}


def being_handled(thread: int) -> BaseException | None:
    if not hasattr(sys, "_current_exceptions"):  # before Python 3.10
        return None
    found: Any = sys._current_exceptions().get(thread)  # a triple until 3.12
    error: BaseException | None = found[1] if isinstance(found, tuple) else found
    return error


def describe_origin(error: BaseException | None) -> dict[str, Any] | None:
    """The first exception of a chain. Its own `__str__` is not called, since that could wait for a GPU."""
    for _ in range(8):
        if error is not None and isinstance(error.__context__, Exception):
            error = error.__context__
    if not isinstance(error, Exception):
        return None
    message = " ".join(word for word in error.args if isinstance(word, str))
    return {"type": _name(error), "message": message[:800], "frames": describe(of_traceback(error.__traceback__))}


def _name(error: BaseException) -> str:
    kind = type(error)
    return kind.__name__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__name__}"


def _text(error: BaseException) -> str:
    try:
        text = str(error).strip()
    except Exception:
        return "<its __str__ failed>"
    return text if len(text) <= 800 else f"{text[:500]} ... {text[-300:]}"
