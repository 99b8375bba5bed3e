"""The launcher's handle on the template: a process that imports torch once, and forks on request."""

import asyncio
import contextlib
import json
import marshal
import os
import signal
import socket
import sys
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ptlaunch.supervisor.children import Children, Launch, OnExit, send_signal
from ptlaunch.supervisor.nonblocking import within

_PROGRAM = os.path.join(os.path.dirname(__file__), "template_main.py")
_FORK_TIMEOUT = 20.0


class Unavailable(Exception):
    """The template is of no more use."""


class ForkLost(Exception):
    """This one fork did not come about. The template may well make the next."""


@dataclass(frozen=True)
class Contents:
    variables: dict[str, str]
    """Those that its imports have read, each with the package that did."""
    set_by_imports: dict[str, str]
    modules: list[str]
    """Only their top-level names."""
    missing: list[str]
    """Named by the user, and not to be imported."""
    left_out: dict[str, str]
    """Learnt, and found unsafe for this reason."""


class Template:
    def __init__(self, children: Children, env: Mapping[str, str], modules: Sequence[str]) -> None:
        self._children = children
        self.env = env
        self._connection, theirs = socket.socketpair()
        self._connection.setblocking(False)
        with theirs:
            argv = [sys.executable, "-u", _PROGRAM, str(theirs.fileno()), *modules]
            self.pid = children.spawn_helper(Launch(argv, env, helper=True), self._ended, keep=[theirs.fileno()])
        self._alive = True
        self._turn = asyncio.Lock()
        self._greeting = asyncio.create_task(_read(self._connection))

    async def ready(self) -> Contents:
        """Waits for the imports."""
        greeting = await asyncio.shield(self._greeting)
        if greeting is None or not self._alive:
            self.close()
            raise Unavailable("it has died")
        if "unsafe" in greeting:
            self.close()
            raise Unavailable(greeting["unsafe"])
        return Contents(**greeting)

    def import_more(self, order: Callable[[], Awaitable[dict[str, Any]]]) -> None:
        """`ready` waits for these too. See `template_main` for the order."""
        self._greeting = asyncio.create_task(self._import_more(self._greeting, order))

    async def _import_more(
        self, earlier: Awaitable[dict[str, Any] | None], order: Callable[[], Awaitable[dict[str, Any]]]
    ) -> dict[str, Any] | None:
        greeting = await earlier
        if greeting is None or "unsafe" in greeting:
            return greeting
        try:
            await self._order(marshal.dumps(await order()), ())
        except OSError:
            return None
        return await _read(self._connection)

    async def fork(self, launch: Launch, on_exit: OnExit, **order: Any) -> int:
        """The new process is the launcher's own child. `order` says what it runs; see `template_main`.

        Each fork has a connection of its own, which closes if it dies. The fork runs nothing until it is told to
        there, so one that was given up on can never run beside its replacement.
        """
        await self.ready()
        body = marshal.dumps({"argv": list(launch.argv), "env": dict(launch.env), "cpus": list(launch.cpus), **order})
        started_at = time.monotonic()
        own_connection, theirs = socket.socketpair()
        with own_connection, theirs:
            own_connection.setblocking(False)
            try:
                await within(self._order(body, [*launch.streams, theirs.fileno()]), _FORK_TIMEOUT)
                theirs.close()
                answer = await within(_read(own_connection), _FORK_TIMEOUT)
            except (OSError, asyncio.TimeoutError):
                self.close()
                raise Unavailable("it could not fork") from None
            if answer is None:
                raise ForkLost
            try:
                own_connection.send(b"go")
            except OSError:
                raise ForkLost from None
        pid = int(answer["pid"])
        self._children.adopt(pid, on_exit, started_at)
        return pid

    def close(self) -> None:
        if self._alive:
            self._alive = False
            send_signal(self.pid, signal.SIGKILL, group=True)

    async def _order(self, body: bytes, descriptors: Sequence[int]) -> None:
        async with self._turn:
            # The descriptors go with the first bytes, in a call that cannot wait for room.
            while not _try_to_send(self._connection, len(body).to_bytes(4, "big"), descriptors):
                await asyncio.sleep(0.005)
            await asyncio.get_running_loop().sock_sendall(self._connection, body)

    def _ended(self, _status: int) -> None:
        self._alive = False


def _try_to_send(connection: socket.socket, data: bytes, descriptors: Sequence[int]) -> bool:
    try:
        socket.send_fds(connection, [data], descriptors)
    except BlockingIOError:
        return False
    return True


async def _read(connection: socket.socket) -> dict[str, Any] | None:
    """Reads one line of JSON. Returns None if the connection closes first."""
    heard = b""
    with contextlib.suppress(OSError):
        while data := await asyncio.get_running_loop().sock_recv(connection, 65536):
            heard += data
            if heard.endswith(b"\n"):
                return dict(json.loads(heard))
    return None
