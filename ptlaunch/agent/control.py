"""The socket through which `ptlaunch status` and `ptlaunch stacks` ask the launcher on their own node."""

import asyncio
import contextlib
import os
import socket
from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar

from ptlaunch.model import codec
from ptlaunch.model.job import JobView
from ptlaunch.model.pace import LONGEST_PROFILE
from ptlaunch.rollcall.messages import ProfileView

NAME = "control"
NAMEPLATE = "launcher.json"
"""A file, so that it can be read even while the launcher is frozen."""
_TIMEOUT = 4.7
_PROFILES_TIMEOUT = 12.0
_BACKLOG = 1024
_SAMPLE = b"sample "
T = TypeVar("T")
Request = Literal["check", "status", "stacks"]
_REQUESTS: dict[bytes, Request] = {b"check\n": "check", b"stacks\n": "stacks"}


@dataclass(frozen=True)
class Launcher:
    pid: int
    job: str
    """The same for launchers of one job."""
    description: str

    @property
    def silence(self) -> str:
        return f"the launcher (process {self.pid}) does not answer; it may be stopped or frozen"

    def nameplate(self) -> bytes:
        return codec.dumps(self)


class Answers(Protocol):
    async def view(self, request: Request) -> JobView: ...
    async def profile(self, seconds: float) -> ProfileView: ...


async def serve(sock: socket.socket, answers: Answers) -> asyncio.AbstractServer:
    async def answer(line: bytes) -> JobView | ProfileView:
        if line.startswith(_SAMPLE):
            return await answers.profile(min(float(line.removeprefix(_SAMPLE)), LONGEST_PROFILE))
        return await answers.view(_REQUESTS.get(line, "status"))

    async def handle(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(writer):
            if line := await reader.readline():
                writer.write(codec.dumps(await answer(line)))
                await writer.drain()

    return await asyncio.start_unix_server(handle, sock=sock, backlog=_BACKLOG)


def _connect(run_dir: str, timeout: float) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(timeout)
        connection.connect(os.path.join(run_dir, NAME))
    except OSError:
        connection.close()
        raise
    return connection


def identify(run_dir: str) -> Launcher | None:
    """None for the folder of a launcher that was killed."""
    with contextlib.suppress(OSError, ValueError), open(os.path.join(run_dir, NAMEPLATE), "rb") as file:
        with contextlib.suppress(BlockingIOError):  # a frozen launcher's queue has filled up
            _connect(run_dir, _TIMEOUT).close()
        return codec.load(Launcher, codec.parse(file.read()))
    return None


def ask(run_dir: str, request: Request, timeout: float = _TIMEOUT) -> JobView | None:
    return _ask(run_dir, request.encode(), JobView, timeout)


def ask_for_a_profile(run_dir: str, seconds: float) -> ProfileView | None:
    return _ask(run_dir, _SAMPLE + str(seconds).encode(), ProfileView, seconds + _PROFILES_TIMEOUT)


def _ask(run_dir: str, request: bytes, kind: type[T], timeout: float) -> T | None:
    with (
        contextlib.suppress(OSError, ValueError),
        _connect(run_dir, timeout) as connection,
        connection.makefile("rb") as answer,
    ):
        connection.sendall(request + b"\n")
        return codec.load(kind, codec.parse(answer.readline()))
    return None
