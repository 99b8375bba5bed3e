"""The launcher's end of its connection to each stand-in."""

import asyncio
import contextlib
import errno
import marshal
import os
import socket
from collections.abc import Callable

from ptlaunch.supervisor import standin
from ptlaunch.supervisor.children import Launch
from ptlaunch.supervisor.nonblocking import within

NAME = "standin"
_AFTER_AN_ERROR = 0.1
_LONGEST_ANSWER = 2.0
_HEADER = len(standin.TAIL_FOLLOWS) + 4


class StandIn:
    def __init__(self, connection: socket.socket, launch: Launch, pid: int = 0) -> None:
        self._connection = connection
        self._loop = asyncio.get_running_loop()
        self.launch = launch
        self.pid = pid
        self.stderr_inode = os.fstat(launch.streams[2]).st_ino if launch.streams[2:] else None
        self.is_dealt_with = asyncio.Event()
        self.has_gone = asyncio.Event()
        self.wrote_at = 0.0
        """When its reader last took some of the output that was left at the end."""
        self._heard = bytearray()
        self._tail = b""
        self._has_answered = asyncio.Event()
        self._on_term: Callable[[], None] = lambda: None
        self._on_gone: Callable[[], None] = lambda: None

    def guard(self, pid: int, on_term: Callable[[], None], on_gone: Callable[[], None]) -> None:
        """Tells the stand-in which worker to kill if the launcher dies. `on_term` is called when it gets SIGTERM."""
        self._on_term = on_term
        self._on_gone = on_gone
        self._say(f"pid {pid}")
        self._listen()

    async def tail(self, end: int = 0) -> bytes:
        """The end of the worker's standard error, or in a file what comes before `end`. A terminal has none."""
        if not self.has_gone.is_set():
            self._has_answered.clear()
            self._say(f"tail {end}")
            with contextlib.suppress(asyncio.TimeoutError):
                await within(self._has_answered.wait(), _LONGEST_ANSWER)
        tail, self._tail = self._tail, b""
        return tail

    def guard_too(self, pid: int) -> None:
        """Has the stand-in also kill this adopted rank if the launcher dies. It may be in a session of its own."""
        self._say(f"rank {pid}")

    def forget(self, pid: int) -> None:
        self._say(f"gone {pid}")

    def close_streams(self) -> None:
        for stream in self.launch.streams:
            os.close(stream)
        self.is_dealt_with.set()

    def set_aside(self) -> None:
        """Lets the next stand-in be taken, while this one's worker is held back."""
        self.is_dealt_with.set()

    def dismiss(self) -> None:
        """Tells the stand-in to exit with no worker, since its attempt is already over."""
        self.close_streams()
        self._say("exit 0")
        self._close()

    def release(self, exit_code: int) -> None:
        """Tells the stand-in to exit with this code, once it has written the worker's output."""
        self._say(f"exit {exit_code}")
        self._listen()

    def _listen(self) -> None:
        if not self.has_gone.is_set():
            self._loop.add_reader(self._connection, self._read)

    def _read(self) -> None:
        try:
            data = self._connection.recv(2**16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._close()
            self._on_gone()
        self._heard += data
        while size := self._take_message():
            del self._heard[:size]

    def _take_message(self) -> int:
        """Handles the first message that has come. Returns its size, or 0 if none is whole yet."""
        kind = bytes(self._heard[:1])
        if kind == standin.TAIL_FOLLOWS:
            size = _HEADER + int.from_bytes(self._heard[1:_HEADER], "big")
            if len(self._heard) < size:
                return 0
            self._tail = bytes(self._heard[_HEADER:size])
            self._has_answered.set()
            return size
        if kind == standin.GOT_SIGTERM:
            self._on_term()
        elif kind == standin.STILL_WRITING:
            self.wrote_at = self._loop.time()
        return len(kind)

    def _close(self) -> None:
        if not self.has_gone.is_set():
            self._loop.remove_reader(self._connection)
            self._connection.close()
            self.has_gone.set()
            self._has_answered.set()

    def _say(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self._connection.sendall(f"{text}\n".encode())


class Listener:
    """Takes the stand-ins' orders. It uses plain sockets, since asyncio's streams cannot receive descriptors."""

    def __init__(
        self, server: socket.socket, on_arrival: Callable[[StandIn], None], on_error: Callable[[OSError, bool], None]
    ) -> None:
        """`on_error` is also told whether a stand-in was lost by it, or can still be taken."""
        self._server = server
        self._on_arrival = on_arrival
        self._on_error = on_error
        self._loop = asyncio.get_running_loop()
        self._turn = asyncio.Lock()
        self._arrivals: set[asyncio.Task[None]] = set()
        server.setblocking(False)
        self._accepting = asyncio.create_task(self._accept())

    def close(self) -> None:
        self._accepting.cancel()

    async def _accept(self) -> None:
        with self._server:
            while True:
                await _readable(self._server)
                try:
                    connection, _ = self._server.accept()
                except BlockingIOError:
                    continue
                except OSError as error:
                    self._on_error(error, False)
                    await asyncio.sleep(_AFTER_AN_ERROR)
                else:
                    arrival = asyncio.create_task(self._receive(connection))
                    self._arrivals.add(arrival)
                    arrival.add_done_callback(self._arrivals.remove)

    async def _receive(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        await _readable(connection)
        async with self._turn:  # so that the launcher holds the streams of only one at a time
            if stand_in := await self._read_order(connection):
                self._on_arrival(stand_in)
                await stand_in.is_dealt_with.wait()

    async def _read_order(self, connection: socket.socket) -> StandIn | None:
        streams: list[int] = []
        with contextlib.suppress(OSError, EOFError, ValueError, TypeError):  # it was killed on the way
            size, streams, flags, _ = socket.recv_fds(connection, 4, 3)
            if flags & socket.MSG_CTRUNC:
                self._on_error(OSError(errno.EMFILE, os.strerror(errno.EMFILE)), True)
            else:
                argv, env, cpus, pid = marshal.loads(await self._read(connection, int.from_bytes(size, "big")))
                return StandIn(connection, Launch(argv, env, streams, cpus), pid)
        StandIn(connection, Launch((), {}, streams)).dismiss()
        return None

    async def _read(self, connection: socket.socket, size: int) -> bytes:
        body = b""
        while len(body) < size and (data := await self._loop.sock_recv(connection, size - len(body))):
            body += data
        return body


async def _readable(sock: socket.socket) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sock, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(sock)
