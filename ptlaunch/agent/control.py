"""The socket through which `ptlaunch status` and `ptlaunch stacks` ask the launcher on their own node."""

import asyncio
import contextlib
import json
import os
import socket
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from ptlaunch.model import codec
from ptlaunch.model.ranks import JobView

_TIMEOUT = 4.7


@dataclass(frozen=True)
class Launcher:
    pid: int
    job: str
    """The same for launchers of one job."""
    description: str


async def serve(run_dir: str, launcher: Launcher, view: Callable[[bool], Awaitable[JobView]]) -> asyncio.AbstractServer:
    async def handle(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError, ValueError, asyncio.CancelledError), contextlib.closing(writer):
            if request := await reader.readline():
                writer.write(codec.dumps(await view(request == b"stacks\n")))
                await writer.drain()

    with open(os.path.join(run_dir, "launcher.json"), "w") as file:  # readable even while the launcher is frozen
        json.dump(vars(launcher), file)
    return await asyncio.start_unix_server(handle, os.path.join(run_dir, "control"))


def _connect(run_dir: str, timeout: float) -> socket.socket:
    line = socket.socket(socket.AF_UNIX)
    try:
        line.settimeout(timeout)
        line.connect(os.path.join(run_dir, "control"))
    except OSError:
        line.close()
        raise
    return line


def identify(run_dir: str) -> Launcher | None:
    """None for the folder of a launcher that was killed."""
    with contextlib.suppress(OSError, ValueError), open(os.path.join(run_dir, "launcher.json"), "rb") as file:
        with contextlib.suppress(BlockingIOError):  # a frozen launcher's queue has filled up
            _connect(run_dir, _TIMEOUT).close()
        return codec.load(Launcher, codec.parse(file.read()))
    return None


def ask(run_dir: str, stacks: bool, timeout: float = _TIMEOUT) -> JobView | None:
    with contextlib.suppress(OSError, ValueError), _connect(run_dir, timeout) as line, line.makefile("rb") as answer:
        line.sendall(b"stacks\n" if stacks else b"status\n")
        return codec.load(JobView, codec.parse(answer.readline()))
    return None
