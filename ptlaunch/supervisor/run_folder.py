"""This launcher's private folder, kept whole for weeks while cleaners empty /tmp and others fill it."""

import asyncio
import contextlib
import glob
import os
import shutil
import socket
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Protocol, TypeVar

from ptlaunch.model.events import Events, VariableSet
from ptlaunch.model.plan import RUN_DIR_VARIABLE
from ptlaunch.supervisor import rundir
from ptlaunch.supervisor.nonblocking import in_thread, within

T = TypeVar("T")
_SLOWEST_DISK = 5.0
_BETWEEN_CHECKS = 2.0
_TROUBLE = (OSError, asyncio.TimeoutError)


class Server(Protocol):
    def close(self) -> None: ...


Serve = Callable[[socket.socket], Awaitable[Server]]


class RunFolder:
    def __init__(self, environ: Mapping[str, str], events: Events) -> None:
        self._environ = environ
        self._events = events
        self.path = ""
        self._is_also_tmpdir = False
        self._sockets: Mapping[str, Serve] = {}
        self._files: Mapping[str, bytes] = {}
        self._servers: dict[str, Server] = {}
        self._tries: dict[str, asyncio.Future[dict[str, socket.socket]]] = {}
        self._turn = asyncio.Lock()

    @property
    def variables(self) -> dict[str, str]:
        """The environment variables that tell the job's processes of this folder."""
        return {RUN_DIR_VARIABLE: self.path} | ({"TMPDIR": self.path} if self._is_also_tmpdir else {})

    @property
    def logs(self) -> str:
        return os.path.join(self.path, "logs")

    async def open(self, sockets: Mapping[str, Serve], files: Mapping[str, bytes]) -> None:
        """Makes the folder with these sockets and files, each given by its name."""
        self._sockets = sockets
        self._files = files
        if not await self._move():
            raise rundir.nowhere_to_write(self._environ)

    async def keep_whole(self) -> None:
        while True:
            await asyncio.sleep(_BETWEEN_CHECKS)
            await self.mend(needs_room=False)

    async def mend(self, needs_room: bool) -> None:
        """Makes again whatever a cleaner has removed, or else moves to another temporary folder, if there is one."""
        async with self._turn:
            try:
                await self._furnish(self.path)
                if needs_room:
                    await _on_disk(rundir.require_room, self.path)
            except asyncio.TimeoutError:
                if needs_room:  # while workers run, a slow disk is no reason to move from under them
                    await self._move()
            except OSError:
                await self._move()

    async def clear(self) -> None:
        """Removes what an attempt has left."""
        with contextlib.suppress(*_TROUBLE):
            await _on_disk(self._remove_attempts_files)

    async def close(self) -> None:
        for server in self._servers.values():
            server.close()
        await _remove(self.path)

    async def _move(self) -> bool:
        for parent in rundir.parents(self._environ):
            path = ""
            try:
                path = await _on_disk(rundir.create_in, parent)
                await self._furnish(path)
            except _TROUBLE:
                await _remove(path)
                continue
            old, self.path = self.path, path
            await _remove(old)
            await self._stand_in_for_tmpdir()
            return True
        return False

    async def _stand_in_for_tmpdir(self) -> None:
        try:
            self._is_also_tmpdir = not await _on_disk(rundir.has_temporary_folder, self._environ)
        except asyncio.TimeoutError:
            self._is_also_tmpdir = True
        if self._is_also_tmpdir:
            self._events.emit(VariableSet("TMPDIR", self.path, "torch needs a writable temporary folder"))

    async def _furnish(self, path: str) -> None:
        """Makes the missing sockets and files.

        A try that timed out is resumed, since it holds sockets that it has bound.
        """
        if path not in self._tries:
            self._tries[path] = in_thread(self._make_what_is_missing, path)
        await within(asyncio.wait([self._tries[path]]), _SLOWEST_DISK)
        for name, listening in self._tries.pop(path).result().items():
            if replaced := self._servers.get(name):
                replaced.close()
            self._servers[name] = await self._sockets[name](listening)

    def _make_what_is_missing(self, path: str) -> dict[str, socket.socket]:
        rundir.restore(path)
        present = os.listdir(path)
        for name in self._files.keys() - present:
            with open(os.path.join(path, name), "wb") as file:
                file.write(self._files[name])
        made = {}
        for name in self._sockets.keys() - present:
            made[name] = socket.socket(socket.AF_UNIX)
            made[name].bind(os.path.join(path, name))
            made[name].listen(socket.SOMAXCONN)
        return made

    def _remove_attempts_files(self) -> None:
        shutil.rmtree(self.logs, ignore_errors=True)
        for path in glob.glob(os.path.join(glob.escape(self.path), "stack-*")):
            os.unlink(path)


async def _on_disk(call: Callable[..., T], *args: Any) -> T:
    return await within(in_thread(call, *args), _SLOWEST_DISK)


async def _remove(path: str) -> None:
    if path:
        with contextlib.suppress(*_TROUBLE):
            await _on_disk(rundir.remove, path)
