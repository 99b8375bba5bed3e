"""Stacks and the calls in them, as the launcher is told of them."""

from __future__ import annotations

import bisect
import functools
import os
import signal
import sys
from _thread import get_ident
from types import CodeType, FrameType, TracebackType
from typing import Any

from . import frames
from .frames import Place

_MOST_FRAMES = 60
_MOST_THREADS = 32
_MOST_FUNCTIONS = 1024
_C10D = "torch/distributed/distributed_c10d.py"
_SPAWN = "torch/multiprocessing/spawn.py"
_PEER_ARGUMENT = {"send": "dst", "recv": "src"}


def of_own_frame(frame: FrameType | None) -> list[Place]:
    """For a frame of the calling thread. Innermost first."""
    stack = []
    while frame is not None:
        stack.append(Place(frame.f_code, frame.f_lineno, frame.f_lasti))
        frame = frame.f_back
    return stack


def of_traceback(traceback: TracebackType | None) -> list[Place]:
    stack = []
    while traceback is not None:
        stack.append(Place(traceback.tb_frame.f_code, traceback.tb_lineno, traceback.tb_lasti))
        traceback = traceback.tb_next
    return stack[::-1]


def _kept(stack: list[Place]) -> list[Place]:
    if len(stack) > 1 and stack[-2].code.co_name == "spawn_main":  # it is called by a line that is not the user's
        stack = stack[:-1]
    return stack if len(stack) <= _MOST_FRAMES else stack[: _MOST_FRAMES - 10] + stack[-10:]


def describe(stack: list[Place]) -> list[dict[str, Any]]:
    return [{"file": code.co_filename, "line": line or 0, "function": code.co_name} for code, line, _ in _kept(stack)]


def describe_briefly(stack: list[Place]) -> list[str]:
    """In a form that costs both sides less."""
    return [f"{line or 0} {code.co_name} in {code.co_filename}" for code, line, _ in _kept(stack)]


def describe_threads(stacks: dict[int, list[Place]], main: int) -> list[dict[str, Any]]:
    """The main thread first. Python code also runs in threads that `threading` does not know, such as autograd's."""
    threading = sys.modules.get("threading")
    known = {thread.ident: thread for thread in threading.enumerate()} if threading else {}
    others = [ident for ident in stacks if ident not in (main, get_ident())]
    described: list[dict[str, Any]] = [{"name": "MainThread", "frames": describe(stacks.get(main, []))}]
    for ident in others[::-1][: _MOST_THREADS - 1]:  # the oldest first
        thread = known.get(ident)
        name = thread.name if thread else "unnamed"
        described.append({"name": name, "frames": describe(stacks[ident]), "daemon": not thread or thread.daemon})
    return described


def is_inside(stack: list[Place], path: str) -> bool:
    return any(path in place.code.co_filename for place in stack)


def describe_call(stack: list[Place]) -> dict[str, Any]:
    """The arguments that say whom a call into torch.distributed waits for.

    They are read from the running call's own variables, so that nothing has to wrap it.
    """
    for place in reversed(stack):
        name = place.code.co_name
        if place.code.co_filename.endswith(_C10D) and (name == "init_process_group" or name in _PEER_ARGUMENT):
            return _describe_arguments(name, frames.variables(place.code))
    return {}


def frame_of_init(frame: FrameType | None) -> FrameType | None:
    """That of `init_process_group`, among the callers of a frame of this thread."""
    return caller(frame, _C10D, "init_process_group")


def frame_of_spawn(frame: FrameType | None) -> FrameType | None:
    """Likewise, that in which `mp.spawn` runs its function."""
    return caller(frame, _SPAWN, "_wrap")


def is_spawned(stack: list[Place]) -> bool:
    """True if `mp.spawn` runs the function whose stack this is."""
    return any(code.co_name == "_wrap" and code.co_filename.endswith(_SPAWN) for code, _, _ in stack)


def caller(frame: FrameType | None, path: str, function: str) -> FrameType | None:
    """The innermost call of that function among a frame of this thread and its callers."""
    while frame and not (frame.f_code.co_name == function and frame.f_code.co_filename.endswith(path)):
        frame = frame.f_back
    return frame


def is_outside_handler(stack: list[Place]) -> bool:
    """True only if the main thread, whose stack this is, is sure not to be running the handler of SIGTERM."""
    handler: Any = signal.getsignal(signal.SIGTERM)
    if not callable(handler):
        return True
    while isinstance(handler, functools.partial):
        handler = handler.func
    code = getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)
    return code is not None and all(place.code is not code for place in stack)


def describe_failed_call(traceback: TracebackType | None) -> dict[str, Any]:
    """The same for a call that has raised."""
    while traceback is not None:
        code = traceback.tb_frame.f_code
        if code.co_filename.endswith(_C10D):
            return _describe_arguments(code.co_name, traceback.tb_frame.f_locals)
        traceback = traceback.tb_next
    return {}


def _describe_arguments(function: str, given: dict[str, Any]) -> dict[str, Any]:
    if given and function == "init_process_group":
        return {"init": init_arguments(given)}
    if function in _PEER_ARGUMENT:
        return {"peer": integer(given.get(_PEER_ARGUMENT[function]))}
    return {}


def init_arguments(given: dict[str, Any]) -> dict[str, Any]:
    parse = sys.modules["urllib.parse"]  # torch has imported it
    url = parse.urlparse(given.get("init_method") or "")

    def number(name: str) -> int | None:
        from_env = os.environ.get(name.upper()) if url.scheme == "env" else None
        value = given.get(name)
        return integer(value if integer(value) is not None else parse.parse_qs(url.query).get(name, [from_env])[0])

    addr, port = None, None
    if url.scheme == "env":
        addr, port = os.environ.get("MASTER_ADDR"), integer(os.environ.get("MASTER_PORT"))
    elif url.scheme == "tcp":
        addr, port = url.hostname, url.port
    agent_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return {
        "rank": number("rank"),
        "world_size": number("world_size"),
        "addr": addr,
        "port": port,
        "agent_store": agent_store,
        "has_a_store": given.get("store") is not None,
    }


def integer(value: object) -> int | None:
    """Never of a tensor, whose text could wait for a GPU."""
    return int(value) if isinstance(value, (int, str)) and str(value).isdigit() else None


def callee(place: Place) -> str | None:
    """The name of the C function that an innermost frame is calling, such as `item`, going by its bytecode."""
    if "dis" not in sys.modules:  # torch has imported it
        return None
    offsets, names = _callees(place.code)
    return names[bisect.bisect_right(offsets, place.instruction) - 1] if place.instruction >= 0 else None


def may_read_a_prompt(place: Place) -> bool:
    """Where the call cannot be told, it goes by the names in the whole function."""
    name, names = callee(place), place.code.co_names
    if name is None:
        return "input" in names or "stdin" in names
    return name == "input" or (name in ("read", "readline", "select", "stdin") and "stdin" in names)


@functools.lru_cache(maxsize=_MOST_FUNCTIONS)
def _callees(code: CodeType) -> tuple[list[int], list[str | None]]:
    """The offsets from which each name holds. A call starts where its callee does, unlike its arguments."""
    dis = sys.modules["dis"]
    loaded: dict[tuple[int, int] | None, str] = {}
    offsets: list[int] = []
    names: list[str | None] = []
    for step in dis.get_instructions(code):
        if step.opcode in dis.hasname and step.opname.startswith("LOAD_"):
            loaded[_start(step)] = str(step.argval)
        if names[-1:] != [loaded.get(_start(step))]:
            offsets.append(step.offset)
            names.append(loaded.get(_start(step)))
    return offsets, names


def _start(instruction: Any) -> tuple[int, int] | None:
    """None before Python 3.11."""
    positions = getattr(instruction, "positions", None)
    return (positions.lineno, positions.col_offset) if positions else None
