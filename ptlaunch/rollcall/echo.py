"""Tests the path between two nodes on a port picked at run time, as gloo's and NCCL's are."""

import asyncio
import contextlib

from ptlaunch.net import dial
from ptlaunch.net.channel import BROKEN, Channel
from ptlaunch.rollcall.messages import CheckPath, PathChecked
from ptlaunch.supervisor.nonblocking import within

PAYLOAD = 20_000
"""More than two jumbo frames."""


async def answer(channel: Channel, instance: str) -> None:
    """Echoes the caller's payload, if it first gives `instance`: this launcher's random id, which the lead told it."""
    if await channel.read_line(64) == instance.encode():
        channel.write(b"\n")
        channel.write(await channel.read_line(PAYLOAD) + b"\n")


async def check(order: CheckPath) -> PathChecked:
    small_passed = False
    try:
        addresses = await within(dial.look_up(order.addr), order.timeout)
        if not addresses:
            return PathChecked(order.target, "unreachable", "the name does not resolve")
        with contextlib.closing(await dial.connect(addresses[0], order.port, order.timeout)) as channel:
            channel.write(order.target.encode() + b"\n")
            await within(channel.read_line(1), 2 * order.timeout)
            small_passed = True
            channel.write(b"." * PAYLOAD + b"\n")
            await within(channel.read_line(PAYLOAD), order.timeout)
    except (*BROKEN, OverflowError) as error:
        if small_passed and isinstance(error, asyncio.TimeoutError):
            return PathChecked(order.target, "mtu", f"a few bytes came back, but {PAYLOAD:,} did not")
        return PathChecked(order.target, "unreachable", dial.reason(error))
    return PathChecked(order.target)
