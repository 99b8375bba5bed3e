"""The launcher's end of the line to each probe."""

import asyncio
import contextlib
import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass

from ptlaunch import probe
from ptlaunch.agent.worker import Worker
from ptlaunch.model import codec
from ptlaunch.model.ranks import InitCall, Update
from ptlaunch.probe.reporter import OWNER, SLOT
from ptlaunch.rollcall.channel import BROKEN, Channel

BOOT_FOLDER = os.path.join(os.path.dirname(probe.__file__), "boot")
_MOST_BYTES = 2**20


@dataclass(frozen=True)
class _Hello:
    slot: int
    pid: int
    nested: bool = False
    child_init: InitCall | None = None


class Probes:
    def __init__(self) -> None:
        self._slots = itertools.count()
        self._workers: dict[int, tuple[Worker, Callable[[Worker], None]]] = {}

    async def listen(self, run_dir: str) -> asyncio.AbstractServer:
        return await asyncio.start_unix_server(self._serve, os.path.join(run_dir, "probe"), backlog=1024)

    def enrol(self, worker: Worker, env: dict[str, str], on_news: Callable[[Worker], None]) -> None:
        """Adds to the worker's environment what makes Python load the probe."""
        slot = next(self._slots)
        self._workers[slot] = worker, on_news
        env.pop(OWNER, None)
        env[SLOT] = str(slot)
        env["PYTHONPATH"] = os.pathsep.join(filter(None, (BOOT_FOLDER, env.get("PYTHONPATH"))))

    def forget_all(self) -> None:
        self._workers.clear()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with (
            contextlib.suppress(*BROKEN, KeyError, asyncio.CancelledError),
            contextlib.closing(Channel(reader, writer)) as line,
        ):
            hello = codec.load(_Hello, codec.parse(await line.read_line(_MOST_BYTES)))
            worker, on_news = self._workers[hello.slot]
            worker.connected(hello.pid, writer, hello.nested, hello.child_init)
            try:
                while True:
                    on_news(worker)
                    worker.take(hello.pid, codec.load(Update, codec.parse(await line.read_line(_MOST_BYTES))))
            finally:
                worker.disconnected(hello.pid, writer)
                on_news(worker)
