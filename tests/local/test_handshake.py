"""A member calls a lead that is slow to answer, over loopback."""

import asyncio
import contextlib
import socket
from types import SimpleNamespace

import pytest

from ptlaunch.net import dial
from ptlaunch.rollcall import handshake, listener

SLOW = 6.0
"""Longer than any limit of a small job's. Here the seconds are the workload."""


async def call_a_slow_lead(nnodes):
    """Gives the connections that the lead had to take."""
    connections = []

    async def greet(channel):
        connections.append(channel)
        await asyncio.sleep(SLOW)
        await handshake.as_lead(channel, None)

    sock = socket.create_server(("127.0.0.1", 0))
    master = SimpleNamespace(where="here", port=sock.getsockname()[1], fingerprint="")
    server = await listener.listen(sock, nnodes, greet)
    channel = await dial.connect("127.0.0.1", master.port, SLOW)
    with contextlib.closing(server), contextlib.closing(channel):
        await handshake.as_member(channel, None, master, nnodes=nnodes)
    return connections


def test_in_a_large_job_it_waits_its_turn_on_one_connection():
    assert len(asyncio.run(call_a_slow_lead(4096))) == 1


@pytest.mark.quick
def test_in_a_small_job_it_says_that_nobody_answers():
    with pytest.raises(dial.Obstacle) as raised:
        asyncio.run(call_a_slow_lead(2))
    assert raised.value.finding.evidence == ("it accepts connections and then says nothing",)
