"""The socket on which the probes report."""

import asyncio
import contextlib
import itertools
import os
import resource
import socket
from collections.abc import Awaitable
from typing import Protocol

from ptlaunch import probe
from ptlaunch.host import processes
from ptlaunch.model import codec
from ptlaunch.model.readings import Hello, Step, Update
from ptlaunch.net.channel import BROKEN, Channel
from ptlaunch.probe import variables
from ptlaunch.workers.interpreter import Interpreter
from ptlaunch.workers.worker import Worker

NAME = "probe"
BOOT_FOLDER = os.path.join(os.path.dirname(probe.__file__), "boot")
_MOST_BYTES = 2**20
_MOST_CHILDREN = 1024


class Listener(Protocol):
    async def consider(self, worker: Worker, step: Step) -> None: ...

    def connected(self, worker: Worker, python: Interpreter) -> None: ...
    def take(self, worker: Worker, python: Interpreter, update: Update) -> None: ...
    def disconnected(self, worker: Worker, python: Interpreter) -> None: ...


class Probes:
    def __init__(self) -> None:
        self._slots = itertools.count()
        self._workers: dict[int, tuple[Worker, Listener]] = {}
        self.has_asked_for_its_rank = False
        """The command has asked for its rank, in this attempt or an earlier one."""
        self.unknown_backends: set[str] = set()
        """Those that the log has told of."""
        # Each takes a descriptor, and the launcher needs the rest for the job.
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most_children = _MOST_CHILDREN if limit < 0 else min(_MOST_CHILDREN, limit // 4)

    async def serve(self, sock: socket.socket) -> asyncio.AbstractServer:
        return await asyncio.start_unix_server(self._serve, sock=sock, backlog=1024)

    def enrol(self, worker: Worker, env: dict[str, str], listener: Listener) -> None:
        """Adds to the worker's environment what makes Python load the probe."""
        slot = next(self._slots)
        self._workers[slot] = worker, listener
        env[variables.SLOT] = str(slot)
        env[variables.TORCHRUN] = variables.torchruns_mark(env)
        env["PYTHONPATH"] = os.pathsep.join(filter(None, (BOOT_FOLDER, env.get("PYTHONPATH"))))

    def forget_all(self) -> None:
        self._workers.clear()

    def _has_room_for_a_child(self) -> bool:
        return sum(len(worker.children) for worker, _ in self._workers.values()) < self._most_children

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with (
            contextlib.suppress(*BROKEN, asyncio.CancelledError),
            contextlib.closing(Channel(reader, writer)) as connection,
        ):
            hello = codec.load(Hello, codec.parse(await connection.read_line(_MOST_BYTES)))
            if hello.slot not in self._workers:  # of an attempt that is over
                return
            worker, listener = self._workers[hello.slot]
            if hello.step:
                await _until_either(listener.consider(worker, hello.step), reader.read(1))
                return
            pid = processes.peer_of(writer.get_extra_info("socket"), hello.own_pid)
            if pid is None or (hello.is_child and not self._has_room_for_a_child()):
                return
            python = Interpreter(hello, pid, writer, worker.machine)
            try:
                listener.connected(worker, python)
                while True:
                    update = codec.load(Update, codec.parse(await connection.read_line(_MOST_BYTES)))
                    if update.reading and update.reading.stack_sample:  # it is only for whoever asked
                        python.take(update)
                    else:
                        listener.take(worker, python, update)
            finally:
                python.connected = False
                python.step_reader.close()
                listener.disconnected(worker, python)


async def _until_either(*works: Awaitable[object]) -> None:
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        for done in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
            done.result()
    finally:
        for task in tasks:
            task.cancel()
