"""A listening port that stays open to members however many idle connections others make."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable
from typing import TypeVar

from ptlaunch.net.channel import BROKEN, Channel
from ptlaunch.rollcall import handshake
from ptlaunch.supervisor.nonblocking import within

T = TypeVar("T")
MOST_STRANGERS = 256
"""Connections that have not finished their handshake, beyond one for each node of the job."""


async def listen(
    sock: socket.socket,
    nnodes: int,
    greet: Callable[[Channel], Awaitable[T | None]],
    serve: Callable[[Channel, T], Awaitable[None]] | None = None,
) -> asyncio.AbstractServer:
    """`greet` has a time limit. If it gives a result, `serve` takes the connection for as long as it likes."""
    strangers: dict[Channel, None] = {}

    async def handle(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        channel = Channel(reader, writer)
        if len(strangers) >= MOST_STRANGERS + nnodes:  # the oldest goes, so that idle ones cannot lock a member out
            oldest = next(iter(strangers))
            del strangers[oldest]
            oldest.abort()
        strangers[channel] = None
        with contextlib.suppress(*BROKEN, asyncio.CancelledError), contextlib.closing(channel):
            try:
                result = await within(greet(channel), handshake.TIMEOUT + handshake.queueing_time(nnodes))
            finally:
                strangers.pop(channel, None)
            if serve and result is not None:
                await serve(channel, result)

    return await asyncio.start_server(handle, sock=sock, backlog=MOST_STRANGERS + nnodes)
