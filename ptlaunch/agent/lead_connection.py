"""This node's connection to the lead. Where this node is the lead, it runs that too."""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from dataclasses import replace

from ptlaunch.agent import own_rendezvous
from ptlaunch.agent.store_port import StorePort
from ptlaunch.diagnosis.failure import verdict
from ptlaunch.host import network
from ptlaunch.model.events import Awaited, Found, PortMoved, Wait
from ptlaunch.model.finding import Finding, LaunchError
from ptlaunch.model.plan import Assignment, Topology
from ptlaunch.model.settings import Settings
from ptlaunch.net import dial, interfaces
from ptlaunch.net import master as masters
from ptlaunch.net.channel import BROKEN, Channel
from ptlaunch.rollcall import echo, handshake, listener, wire
from ptlaunch.rollcall.lead.lead import Lead
from ptlaunch.rollcall.lead.server import LeadServer
from ptlaunch.rollcall.member.member import Member
from ptlaunch.rollcall.messages import FromLead, FromMember, Join, Verdict
from ptlaunch.supervisor.nonblocking import within
from ptlaunch.workers.services import Services

_BEFORE_REDIAL = 0.05
_BEFORE_TAKING_BACK = 0.1
_RIVAL_POLL = 1.0
_RIVAL_TIMEOUT = 5.0
_SPARE_DESCRIPTORS = 256
Feed = Callable[[], contextlib.AbstractContextManager[tuple[Member, float]]]
"""Lends the member and the time, and afterwards carries out what it has ordered."""


class LeadConnection:
    def __init__(self, services: Services, master: dial.Master, member: Member, feed: Feed) -> None:
        self._services = services
        self._plan = services.plan
        self._master = master
        self._member = member
        self._introduce = member.introduction
        self._feed = feed
        self._store_port = StorePort(services.plan)
        self._lends_port = False
        self._channel: Channel | None = None
        self.server: LeadServer | None = None
        self.lead_addr = ""

    def send(self, message: FromMember) -> None:
        if self.server:
            self.server.send(message)
        elif self._channel:
            self._channel.write(wire.encode(message))

    def redial(self) -> None:
        if channel := self._channel:
            self._channel = None
            channel.abort()

    def close(self) -> None:
        self._store_port.release()
        if self.server:
            self.server.close()
        if self._channel:
            self._channel.close()

    async def run(self) -> None:
        plan = self._plan
        if not plan.launching.has_roll_call:
            assignment = await own_rendezvous.find_assignment(plan, self._master, self._obstructed)
            self._lead_alone(replace(plan.settings, max_restarts=0), assignment)
        elif plan.topology.nnodes_max == 1:
            self._lead_alone(plan.settings)
        else:
            self._obstructed(Wait(Awaited.MASTER, self._master.where))
            while channel := await dial.persist(self._reach, self._obstructed):
                await self._follow(channel)
                await asyncio.sleep(_BEFORE_REDIAL)
            if plan.topology.node_rank == 0 and not plan.fault:
                self._services.tasks.start_side(self._look_for_rival())

    # As a member

    async def _reach(self) -> Channel | None:
        """A connection to the lead, or None once this node is the lead."""
        topology = self._plan.topology
        if not await masters.is_this_node(self._plan, self._master):
            return await self._call_at_any_port(await self._master.addresses())
        try:
            sock = self._open_port()
        except dial.Obstacle:
            if topology.node_rank is None:  # with no fixed ranks, another launcher on this machine may be the lead
                with contextlib.suppress(dial.Obstacle):
                    return await self._call(["127.0.0.1", "::1"])
            raise
        await self._lead(sock)
        return None

    async def _call_at_any_port(self, addresses: list[str]) -> Channel:
        if self._plan.lends_master_port and (port := self._member.port_while_lent):
            with contextlib.suppress(dial.Obstacle, *BROKEN):
                return await self._greet(await dial.connect(self.lead_addr, port, dial.CONNECT_TIMEOUT))
        try:
            return await self._call(addresses)
        except dial.Obstacle as obstacle:
            if port := self._plan.topology.other_port:
                for address in addresses:
                    with contextlib.suppress(dial.Obstacle, *BROKEN):
                        return await self._greet(await dial.connect(address, port, dial.CONNECT_TIMEOUT))
            if self._plan.lends_master_port and obstacle.finding.code == "not-a-lead":
                raise _lent_to_an_attempt(obstacle.finding) from None
            raise

    async def _call(self, addresses: list[str]) -> Channel:
        return await self._greet(await self._master.connect(addresses))

    async def _greet(self, channel: Channel) -> Channel:
        plan = self._plan
        try:
            await handshake.as_member(channel, plan.settings.token, self._master, nnodes=plan.topology.nnodes_max)
        except BaseException:
            channel.abort()
            raise
        return channel

    async def _follow(self, channel: Channel) -> None:
        self._channel = channel
        self.lead_addr = channel.peer_addr
        with contextlib.suppress(*BROKEN), contextlib.closing(channel):
            with self._feed() as (member, now):
                member.connected(self._own_addr(channel.own_addr), now)
            while self._channel is channel:
                self._deliver(wire.decode_from_lead(await channel.read_line(wire.LEAD_BYTES)))
        by_peer = self._channel is channel
        self._channel = None
        with self._feed() as (member, now):
            member.disconnected(by_peer, now)

    def _deliver(self, message: FromLead) -> None:
        with self._feed() as (member, now):
            member.received(message, now)

    def _obstructed(self, wait: Wait) -> None:
        with self._feed() as (member, _):
            member.obstructed(wait)

    def _own_addr(self, of_connection: str = "") -> str:
        return interfaces.chosen_address(self._plan) or of_connection

    # As the lead

    def _lead_alone(self, settings: Settings, own_assignment: Assignment | None = None) -> None:
        """A job of one node, or one where torchrun holds the rendezvous, still has verdicts and stall reports."""
        topology = replace(self._plan.topology, nnodes_min=1, nnodes_max=1, node_rank=0)
        self._become_lead(replace(self._introduce(self._own_addr()), node_rank=0), topology, settings, own_assignment)

    def _open_port(self) -> socket.socket:
        topology = self._plan.topology
        try:
            return masters.open_port(topology.master_port, topology.sources["master_port"])
        except dial.Obstacle:
            if not topology.other_port:
                raise
        sock = masters.open_port(topology.other_port, "derived from the Slurm job and step")
        self._services.events.emit(PortMoved(topology.master_port, topology.other_port))
        return sock

    async def _lead(self, sock: socket.socket) -> None:
        plan, nnodes = self._plan, self._plan.topology.nnodes_max
        may_be_replaced = plan.fault is not None and plan.fault.is_a_node_fault and plan.settings.max_restarts > 0
        if plan.fault and (plan.topology.resizable or may_be_replaced):  # the members must stay up for a sound lead
            raise LaunchError.of(plan.fault)
        needed = 2 * nnodes + _SPARE_DESCRIPTORS
        limit = self._services.spawner.children.allow_descriptors(needed + 2 * listener.MOST_STRANGERS)
        if limit < needed:
            message = f"the lead of {nnodes} nodes needs about {needed} open files, but the hard limit is {limit}"
            finding = Finding("bad-setting", message, "raise `ulimit -Hn` on node 0")
            self._services.events.emit(Found(finding.as_warning()))
        server = self._become_lead(self._introduce(self._own_addr()), plan.topology, plan.settings)
        await server.listen(sock, nnodes)
        if plan.lends_master_port and sock.getsockname()[1] == plan.topology.master_port:
            self._lends_port = True
            self._services.tasks.start_vital(self._take_port_back(server))

    def _pick_store_port(self) -> int | Finding:
        if self._lends_port and self.server:
            self.server.stop_listening()
            return self._store_port.pick(self._plan.topology.master_port)
        return self._store_port.pick()

    async def _take_port_back(self, server: LeadServer) -> None:
        """Between attempts, for a node that replaces another. The last attempt's store may take a moment to go."""
        topology = self._plan.topology
        while True:
            await asyncio.sleep(_BEFORE_TAKING_BACK)
            if not (server.is_listening or server.lead.membership.attempt):
                self._store_port.release()
                with contextlib.suppress(dial.Obstacle):
                    sock = masters.open_port(topology.master_port, topology.sources["master_port"])
                    await server.listen(sock, topology.nnodes_max)
                    if server.lead.membership.attempt:
                        server.stop_listening()

    async def greet_at_second_port(self, channel: Channel, instance: str) -> Join | None:
        if self._lends_port and self.server and await handshake.is_a_members_call(channel):
            return await self.server.greet(channel)
        await echo.answer(channel, instance)
        return None

    async def serve_at_second_port(self, channel: Channel, join: Join) -> None:
        if self.server:
            await self.server.serve(channel, join)

    def _become_lead(
        self, own: Join, topology: Topology, settings: Settings, own_assignment: Assignment | None = None
    ) -> LeadServer:
        lead = Lead(own, topology, settings, verdict, self._pick_store_port, asyncio.get_running_loop().time())
        self.server = LeadServer(lead, settings.token, self._deliver, self._services.tasks, self._master.fingerprint)
        with self._feed() as (member, now):
            member.became_lead(now, own_assignment)
        return self.server

    async def _look_for_rival(self) -> None:
        """A second node 0 would wait for ever, since nobody calls it. So while it waits, it calls the master."""
        while self.server and self.server.is_uncalled:
            with contextlib.suppress(dial.Obstacle, LaunchError, *BROKEN):
                addresses = await self._master.addresses()
                if any(map(network.is_local, addresses)):
                    return
                if refusal := await self._refusal_as_duplicate(addresses):
                    self._deliver(refusal)
                    return
            await asyncio.sleep(_RIVAL_POLL)

    async def _refusal_as_duplicate(self, addresses: list[str]) -> Verdict | None:
        with contextlib.closing(await self._call(addresses)) as channel:
            channel.write(wire.encode(self._introduce(self._own_addr(channel.own_addr))))
            answer = wire.decode_from_lead(await within(channel.read_line(wire.LEAD_BYTES), _RIVAL_TIMEOUT))
        if isinstance(answer, Verdict) and answer.outcome.cause and answer.outcome.cause.code == "duplicate-rank":
            return answer
        return None


def _lent_to_an_attempt(finding: Finding) -> dial.Obstacle:
    """What a replacement finds until the lead has noticed that its predecessor is gone."""
    hint = "a running attempt has that port, and the lead takes it back when the attempt ends"
    return dial.Obstacle(replace(finding, hint=hint, evidence=()))
