"""The launcher's handle on the template: a process that imports torch once, and forks on request."""

import asyncio
import contextlib
import json
import marshal
import os
import signal
import socket
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from ptlaunch.supervisor.children import Children, Launch, OnExit, send_signal

_PROGRAM = os.path.join(os.path.dirname(__file__), "template_main.py")
_FORK_TIMEOUT = 20.0


class Unavailable(Exception):
    pass


class Template:
    def __init__(self, children: Children, env: Mapping[str, str], modules: Sequence[str]) -> None:
        self._children, self.env = children, env
        self._line, theirs = socket.socketpair()
        self._line.setblocking(False)
        with theirs:
            argv = [sys.executable, "-u", _PROGRAM, str(theirs.fileno()), *modules]
            self.pid = children.spawn(Launch(argv, env, helper=True), self._ended, keep=[theirs.fileno()])
        self._alive = True
        self._turn = asyncio.Lock()
        self._greeting = asyncio.create_task(self._read())

    async def ready(self) -> dict[str, Any]:
        """Waits for the imports. Gives the `variables` that they read, those they `set`, and their `modules`."""
        greeting = await asyncio.shield(self._greeting)
        if "unsafe" in greeting or not self._alive:
            self.close()
            raise Unavailable(greeting.get("unsafe", "it has died"))
        return greeting

    async def fork(self, launch: Launch, on_exit: OnExit, **order: Any) -> int:
        """The new process is the launcher's own child. `order` says what it runs; see `template_main`."""
        await self.ready()
        body = marshal.dumps({"argv": list(launch.argv), "env": dict(launch.env), "cpus": list(launch.cpus), **order})
        async with self._turn:
            self._children.expect_adoption()
            try:
                socket.send_fds(self._line, [len(body).to_bytes(4, "big")], launch.streams)
                await asyncio.get_running_loop().sock_sendall(self._line, body)
                pid = int((await asyncio.wait_for(self._read(), _FORK_TIMEOUT))["pid"])
            except (OSError, KeyError, asyncio.TimeoutError):
                self.close()
                raise Unavailable("it could not fork") from None
            self._children.adopt(pid, on_exit)
        return pid

    def close(self) -> None:
        if self._alive:
            self._alive = False
            send_signal(self.pid, signal.SIGKILL)

    def _ended(self, _status: int) -> None:
        self._alive = False

    async def _read(self) -> dict[str, Any]:
        line = b""
        with contextlib.suppress(OSError):
            while data := await asyncio.get_running_loop().sock_recv(self._line, 65536):
                line += data
                if line.endswith(b"\n"):
                    return dict(json.loads(line))
        return {"unsafe": "it has died"}
