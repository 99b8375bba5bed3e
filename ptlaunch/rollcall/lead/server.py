"""Connects the lead's state machine to sockets and a clock."""

import asyncio
import gc
import itertools
import socket
from collections.abc import Callable

from ptlaunch.model.codec import DecodeError
from ptlaunch.net import dial
from ptlaunch.net.channel import Channel
from ptlaunch.rollcall import handshake, listener, wire
from ptlaunch.rollcall.lead.lead import Lead
from ptlaunch.rollcall.lead.outbox import LOCAL, CheckPort, Close, Mishap, Send
from ptlaunch.rollcall.messages import Answer, Ask, AskProfile, AskTime, FromLead, FromMember, Join, Paced, Profiled
from ptlaunch.supervisor.tasks import Tasks

_MOST_COMPLAINTS = 8
_MANY_LINKS = 200
_BATCH_DELAY = 0.25
_NEW_OBJECTS_PER_LINK = 10
"""Between two runs of the garbage collector, which would otherwise walk through all connections again and again."""
_TICK_PER_LINK = 20e-6
"""A tick looks at every member, so a burst of events in a large job shares one."""
_ROUTINE_TICK_PER_LINK = 250e-6
_LONGEST_BETWEEN_TICKS = 1.0


class LeadServer:
    def __init__(
        self, lead: Lead, token: str | None, deliver: Callable[[FromLead], None], tasks: Tasks, fingerprint: str
    ) -> None:
        """`deliver` takes the messages for the lead's own node."""
        self.lead = lead
        self._token = token
        self._fingerprint = fingerprint
        self._deliver = deliver
        self._tasks = tasks
        self._loop = asyncio.get_running_loop()
        self._channels: dict[int, Channel] = {}
        self._link_numbers = itertools.count(LOCAL + 1)
        self._dials: set[str] = set()
        self._server: asyncio.AbstractServer | None = None
        self._tick_due = False
        self._ticked_at = self._loop.time()
        self._complaints: set[str] = set()
        self._act(soon=True)

    @property
    def is_uncalled(self) -> bool:
        job = self.lead.membership
        return not (self._channels or job.attempt or job.verdict)

    @property
    def batch_delay(self) -> float:
        """For how long a message may wait. While a large job just runs, nearly all are heartbeats."""
        attempt = self.lead.membership.attempt
        return _BATCH_DELAY if attempt and attempt.undisturbed and len(self._channels) >= _MANY_LINKS else 0.0

    async def listen(self, sock: socket.socket, nnodes: int) -> None:
        if nnodes >= _MANY_LINKS:
            gc.set_threshold(nnodes * _NEW_OBJECTS_PER_LINK)
        self._server = await listener.listen(sock, nnodes, self.greet, self.serve)

    @property
    def is_listening(self) -> bool:
        return self._server is not None

    def stop_listening(self) -> None:
        """Frees the port. The members' connections stay."""
        if self._server:
            self._server.close()
            self._server = None

    def close(self) -> None:
        self.stop_listening()
        for channel in self._channels.values():
            channel.close()

    def send(self, message: FromMember) -> None:
        self._receive(LOCAL, message)

    def _receive(self, link: int, message: FromMember) -> None:
        is_side_work = isinstance(message, Ask | Answer | Paced | AskTime | AskProfile | Profiled)
        with self._tasks.side() if is_side_work else self._tasks.vital():
            self._act(self.lead.received(link, message, self._loop.time()))

    def keep_time(self) -> None:
        """Ticks the lead when no message has, so that its time-outs fire. The larger the job, the less often."""
        pause = min(len(self._channels) * _ROUTINE_TICK_PER_LINK, _LONGEST_BETWEEN_TICKS)
        if self._loop.time() - self._ticked_at >= pause:
            self.tick()

    def tick(self) -> None:
        self._tick_due = False
        self._ticked_at = self._loop.time()
        with self._tasks.vital():
            self.lead.tick(self._ticked_at)
            self._act()

    async def greet(self, channel: Channel) -> Join | None:
        if finding := await handshake.as_lead(channel, self._token, self._fingerprint):
            if len(self._complaints) < _MOST_COMPLAINTS and finding.message not in self._complaints:
                self._complaints.add(finding.message)
                self.lead.membership.warn(finding)
                self._act()
            return None
        join = wire.decode_from_member(await channel.read_line(wire.MEMBER_BYTES))
        if not isinstance(join, Join):
            raise DecodeError("a member must begin with Join")
        return join

    async def serve(self, channel: Channel, join: Join) -> None:
        link = next(self._link_numbers)
        self._channels[link] = channel
        try:
            self.lead.membership.joined(link, join, channel.own_addr, channel.peer_addr, self._loop.time())
            self._act(soon=True)
            while True:
                self._receive(link, wire.decode_from_member(await channel.read_line(wire.MEMBER_BYTES)))
        finally:
            self._channels.pop(link, None)
            self.lead.membership.closed(link)
            self._act(soon=True)

    async def _dial(self, order: CheckPort) -> None:
        try:
            answer = await dial.check_port(order.addr, order.port)
        finally:
            self._dials.remove(order.instance)
        self.lead.membership.port_checked(order.instance, answer, self._loop.time())
        self._act(soon=True)

    def _act(self, soon: bool = False) -> None:
        """Carries out what the lead has decided. With `soon`, it ticks as soon as is fair."""
        actions = self.lead.outbox[:]
        self.lead.outbox.clear()
        for action in actions:
            match action:
                case Send():
                    self._send(action)
                case Close(link) if link in self._channels:
                    self._channels.pop(link).close()
                case CheckPort(instance) if instance not in self._dials:
                    self._dials.add(instance)
                    self._tasks.start_side(self._dial(action))
                case Mishap(error):
                    self._tasks.drop(error)
        if soon and not self._tick_due:
            self._tick_due = True
            self._loop.call_later(len(self._channels) * _TICK_PER_LINK, self.tick)

    def _send(self, send: Send) -> None:
        data = b""
        for link in send.links:
            if link == LOCAL:
                self._loop.call_soon(self._deliver, send.message)
            elif channel := self._channels.get(link):
                data = data or wire.encode(send.message)
                channel.write(data)
