"""Looks up the master and connects to it, afresh each time, and says which stage fails."""

import asyncio
import errno
import os
import socket
from collections.abc import Awaitable, Callable
from typing import TypeVar

import tenacity

from ptlaunch.model import phrases, values
from ptlaunch.model.events import Wait
from ptlaunch.model.finding import Finding
from ptlaunch.model.plan import PortState, Topology
from ptlaunch.net.channel import BROKEN, Channel
from ptlaunch.supervisor.nonblocking import in_thread, within

T = TypeVar("T")
CONNECT_TIMEOUT = 0.9
_SLOW_CONNECT_TIMEOUT = 3.0
_LOOK_UP_TIMEOUT = 4.0
_PORT_CHECK_TIMEOUT = 2.0


class Obstacle(Exception):
    """Something in the way that may clear."""

    def __init__(self, finding: Finding, certain: bool = False) -> None:
        super().__init__(finding.message)
        self.finding = finding
        self.certain = certain


async def persist(action: Callable[[], Awaitable[T]], on_wait: Callable[[Wait], None]) -> T:
    """Tries until it works, with jitter so that a thousand nodes do not check_port together."""

    def report(state: tenacity.RetryCallState) -> None:
        if state.outcome and isinstance(error := state.outcome.exception(), Obstacle):
            on_wait(Wait.because_of(error.finding, error.certain))

    wait = tenacity.wait_exponential(multiplier=0.01, max=0.1) + tenacity.wait_random(0, 0.3)
    async for attempt in tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(Obstacle), wait=wait, before_sleep=report
    ):
        with attempt:
            result = await action()
    return result


def look_up(name: str) -> "asyncio.Future[list[str]]":
    """A name's addresses; none if it has none."""
    if not values.is_ip(name):
        return in_thread(_resolve, name)
    known: asyncio.Future[list[str]] = asyncio.get_running_loop().create_future()
    known.set_result([name])
    return known


def _resolve(name: str) -> list[str]:
    try:
        found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return list(dict.fromkeys(str(info[4][0]) for info in found))


async def connect(address: str, port: int, timeout: float) -> Channel:
    channel = Channel(*await within(asyncio.open_connection(address, port), timeout))
    if channel.is_to_itself:  # TCP allows that when nothing listens on a local port of the ephemeral range
        channel.abort()
        raise ConnectionRefusedError(errno.ECONNREFUSED, "")
    return channel


async def check_port(address: str, port: int) -> PortState:
    """A paused launcher's kernel still accepts for it. Only a refusal proves that it is gone."""
    try:
        (await connect(address, port, _PORT_CHECK_TIMEOUT)).close()
    except ConnectionRefusedError:
        return "refused"
    except (*BROKEN, OverflowError):
        return "silent"
    return "open"


def reason(error: BaseException) -> str:
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno).lower()
    return "the connection was closed" if isinstance(error, EOFError) else "no answer"


class Master:
    """The way to the job's master."""

    def __init__(
        self,
        topology: Topology,
        first_look_up: float,
        alias: Callable[[], str | None] | None = None,
        scout: Callable[[], list[str] | None] | None = None,
    ) -> None:
        """No name is looked up before `first_look_up`, on the loop's clock.

        After a miss, `alias` may know another name to try, and `scout` may find addresses that the resolver does not.
        """
        self.name = topology.master_addr
        self.port = topology.master_port
        self._topology = topology
        self.where = f"{phrases.endpoint(self.name, self.port)} (from {topology.sources['master_addr']})"
        self.fingerprint = topology.fingerprint if topology.other_port else ""
        """Set if another job's lead at the master port is no mistake."""
        self._first_look_up = first_look_up
        self._alias = alias
        self._scout = scout
        self._scouting: asyncio.Future[list[str] | None] | None = None
        self._asked_name = self.name
        self._pending: asyncio.Future[list[str]] | None = None
        self._known: list[str] = []
        self._timeouts = 0
        self._accepted = False

    async def addresses(self) -> list[str]:
        """When the name stops resolving, its last addresses still serve: a restarted container keeps its pod's."""
        await asyncio.sleep(max(0.0, self._first_look_up - asyncio.get_running_loop().time()))
        self._pending = self._pending or look_up(self._asked_name)
        await asyncio.wait([self._pending], timeout=CONNECT_TIMEOUT if self._known else _LOOK_UP_TIMEOUT)
        if self._pending.done():
            self._known = self._pending.result() or self._known
            self._pending = None
        if not self._known and not self._pending and self._alias:
            ask, self._alias = self._alias, None
            if other := await in_thread(ask):
                self._asked_name = other
                return await self.addresses()
        self._known = self._known or self._scouted()
        if not self._known:
            raise Obstacle(self.no_answer())
        return self._known

    def _scouted(self) -> list[str]:
        """Never waits. The scout is sent out again as long as it can run."""
        if not self._scout:
            return []
        self._scouting = self._scouting or in_thread(self._scout)
        if not self._scouting.done():
            return []
        found = self._scouting.result()
        self._scouting = None
        if found is None:
            self._scout = None
        return found or []

    async def connect(self, addresses: list[str]) -> Channel:
        # Mostly short, so that a path that opens is found at once; sometimes long, for a distant master.
        timeout = _SLOW_CONNECT_TIMEOUT if self._timeouts % 5 == 4 else CONNECT_TIMEOUT
        errors: dict[str, Exception] = {}
        for address in sorted(addresses, key=lambda address: ":" in address):
            try:
                channel, self._accepted = await connect(address, self.port, timeout), True
                return channel
            except (OSError, asyncio.TimeoutError) as error:
                errors[address] = error
        self._accepted = False
        if any(getattr(error, "errno", None) == errno.ECONNREFUSED for error in errors.values()):
            hint = "the master may still be starting; if not, read its log, and check that all nodes have the same port"
            if all(map(values.is_loopback, errors)):
                hint = "this is a loopback address: if node 0 runs on another machine, give that machine's address"
            raise Obstacle(
                Finding("master-refused", f"nothing listens at {self.where}", hint, (f"tried {', '.join(errors)}",))
            )
        self._timeouts += 1
        raise Obstacle(self.no_answer())

    def held_by_another_job(self) -> Finding:
        other_port = self._topology.other_port
        message = f"another job holds {self.where}, and this job's lead is not yet at port {other_port}"
        return Finding("master-refused", message, "the master may still be starting; if not, read its log")

    def no_answer(self) -> Finding:
        """The stage that has not been passed, for when a try was cut short or met only silence."""
        if not self._known:
            message = f"the master's name, {self.name} (from {self._topology.sources['master_addr']}), does not resolve"
            evidence = ("the DNS server does not answer",) if self._pending else ()
            return Finding("master-unresolvable", message, self._topology.claims.dns_hint, evidence)
        if self._accepted:
            hint = "another program may hold the port, or the lead may be frozen"
            return Finding("not-a-lead", f"{self.where} accepts connections, but no lead has answered", hint)
        hint = "check that the master runs at that address, and that no firewall or NetworkPolicy drops the port"
        return Finding(
            "master-unreachable", f"{self.where} cannot be reached", hint, (f"tried {', '.join(self._known)}",)
        )
