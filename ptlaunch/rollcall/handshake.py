"""The first lines of a connection: versions, then each side's proof of the token. The member proves first."""

import asyncio
import contextlib
import os
import re
import struct

from ptlaunch import __version__
from ptlaunch.model import codec
from ptlaunch.model.finding import Finding, LaunchError
from ptlaunch.net import dial
from ptlaunch.net.channel import BROKEN, Channel
from ptlaunch.rollcall import wire
from ptlaunch.supervisor.nonblocking import within

TIMEOUT = 5.0
_GREETING_TIMEOUT = 3.0
_SLOW_GREETING = 0.5
_SERVED_AT_ONCE = 100
_SECONDS_FOR_A_CALLER = 0.005
"""About four times what a lead with a core to itself needs."""
STORE_HELLO = struct.pack("=BI", 0, 0x3C85F7CE)
"""How a client of torch's TCPStore begins."""
_STORE_COUNT_KEYS = b"\x07"
_TOKEN_HINT = "give every node the same PTLAUNCH_TOKEN, or none"


def queueing_time(nnodes: int) -> float:
    """The extra seconds that a call to the lead may take when all nodes call at once.

    Without them, callers would give up and call again, and keep a slow lead busy with dead connections.
    """
    return max(0, nnodes - _SERVED_AT_ONCE) * _SECONDS_FOR_A_CALLER


async def _read(channel: Channel, kind: type[codec.T]) -> codec.T:
    return codec.load(kind, codec.parse(await channel.read_line(wire.HANDSHAKE_BYTES)))


def _unlike_versions(peer: str, greeting: wire.Greeting) -> Finding:
    theirs = greeting.release or "0.2.0 or earlier"
    message = f"{peer} runs ptlaunch {theirs}, and this node runs {__version__}; they cannot share a job"
    evidence = f"that one speaks version {greeting.ptlaunch} of the protocol, and this one version {wire.VERSION}"
    return Finding("version-skew", message, "install the same release of ptlaunch on every node", (evidence,))


async def is_a_members_call(channel: Channel) -> bool:
    """True for a member's greeting, and false for a network test. The second port takes both."""
    channel.buffer += await channel.reader.read(wire.HANDSHAKE_BYTES)
    return channel.buffer.startswith(b"{")


async def as_lead(channel: Channel, token: str | None, fingerprint: str = "") -> Finding | None:
    """Greets a caller. Returns None if it may join, or else why not. Raises one of `BROKEN` for a stray client."""
    if not channel.buffer:
        channel.buffer += await channel.reader.read(wire.HANDSHAKE_BYTES)
    peer = f"a node at {channel.peer_addr}"
    if channel.buffer.startswith(STORE_HELLO) and channel.buffer != STORE_HELLO + _STORE_COUNT_KEYS:  # not our own test
        message = (
            f"{peer} expects torch's store on the master port: it runs plain torchrun, or its script fixes the port"
        )
        hint = "start every node with ptlaunch; let a script read MASTER_PORT, or give its port as --store-port"
        return Finding("not-a-lead", message, hint)
    if not channel.buffer.startswith(b"{"):
        raise EOFError
    greeting, nonce = await _read(channel, wire.Greeting), os.urandom(16).hex()
    channel.write(codec.dumps(wire.Greeting(wire.VERSION, nonce, fingerprint, __version__)))
    if greeting.ptlaunch != wire.VERSION:
        return _unlike_versions(peer, greeting)
    if not wire.verify(await _read(channel, wire.Proof), token, "member", greeting.nonce, nonce):
        channel.write(codec.dumps(wire.Proof("", accepted=False)))
        return Finding("bad-token", f"{peer} was refused, because its token is not the lead's", _TOKEN_HINT)
    channel.write(codec.dumps(wire.Proof(wire.prove(token, "lead", greeting.nonce, nonce))))
    return None


async def _first_line(channel: Channel, queueing: float) -> bytes:
    """Reads the lead's greeting. If that is slow, checks whether the port is torch's store, which never answers."""
    with contextlib.suppress(asyncio.TimeoutError):
        return await within(channel.read_line(wire.HANDSHAKE_BYTES), _SLOW_GREETING + queueing)
    if await is_torch_store(channel.peer_addr, channel.peer_port):
        raise EOFError
    return await channel.read_line(wire.HANDSHAKE_BYTES)


async def as_member(
    channel: Channel, token: str | None, master: dial.Master, patience: float = _GREETING_TIMEOUT, nnodes: int = 1
) -> None:
    queueing = queueing_time(nnodes)
    nonce = os.urandom(16).hex()
    channel.write(codec.dumps(wire.Greeting(wire.VERSION, nonce, release=__version__)))
    line = b""
    try:
        line = await within(_first_line(channel, queueing), patience + queueing)
        greeting = codec.load(wire.Greeting, codec.parse(line))
        if master.fingerprint and greeting.job not in ("", master.fingerprint):
            raise dial.Obstacle(master.held_by_another_job())
        if greeting.ptlaunch != wire.VERSION:
            raise LaunchError(_unlike_versions(f"the lead at {master.where}", greeting))
        channel.write(codec.dumps(wire.Proof(wire.prove(token, "member", nonce, greeting.nonce))))
        line = b""
        proof = await within(_read(channel, wire.Proof), TIMEOUT + queueing)
    except BROKEN as error:
        raise await _stranger(channel, line + channel.buffer, error, master) from None
    if not (proof.accepted and wire.verify(proof, token, "lead", nonce, greeting.nonce)):
        mine = f"this node has {'a' if token else 'no'} PTLAUNCH_TOKEN"
        raise LaunchError(
            Finding("bad-token", f"this node and the lead at {master.where} do not share a token", _TOKEN_HINT, (mine,))
        )


async def _stranger(channel: Channel, said: bytes, error: Exception, master: dial.Master) -> dial.Obstacle:
    no_sidecar = 'turn sidecar injection off for the job\'s pods (sidecar.istio.io/inject: "false")'
    certain = True
    if re.search(rb"(?i)envoy|istio", said):
        who, hint = "an Envoy proxy, such as an Istio sidecar, answers", no_sidecar
    elif said:
        who = "an HTTP server answers" if said.startswith(b"HTTP/") else "another program answers"
        hint = "check the master's address, and choose a port that nothing else uses"
    elif await is_torch_store(channel.peer_addr, channel.peer_port):
        who = "torch's own store answers, so that node runs plain torchrun, or ptlaunch with --exec or --no-roll-call"
        hint = "start every node the same way, or add --no-roll-call here"
    elif isinstance(error, asyncio.TimeoutError):
        who, certain = "it accepts connections and then says nothing", False
        hint = "another program may hold the port, or the lead may be frozen"
    else:
        who, certain = "it accepts connections and closes them, as a proxy does when nothing is behind it", False
        hint = f"if the master is up, {no_sidecar}"
    return dial.Obstacle(Finding("not-a-lead", f"no ptlaunch lead is at {master.where}", hint, (who,)), certain)


async def is_torch_store(address: str, port: int) -> bool:
    """Asks for the number of keys, which changes nothing in a store."""
    with contextlib.suppress(*BROKEN):
        channel = await dial.connect(address, port, dial.CONNECT_TIMEOUT)
        with contextlib.closing(channel):
            channel.write(STORE_HELLO + _STORE_COUNT_KEYS)
            (keys,) = struct.unpack("=q", await within(channel.reader.readexactly(8), dial.CONNECT_TIMEOUT))
            return bool(0 <= keys < 2**32)
    return False
