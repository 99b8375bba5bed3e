"""Whether this node is the master, and the wait for the master where there is no roll call."""

import asyncio
import contextlib
import functools
import socket
from dataclasses import replace

from ptlaunch.agent.narrator import Narrator
from ptlaunch.host import network
from ptlaunch.model import values
from ptlaunch.model.finding import LaunchError
from ptlaunch.model.plan import Plan, Seat
from ptlaunch.plan import torchrun
from ptlaunch.rollcall import dial, forming
from ptlaunch.rollcall.timing import within


def locate(plan: Plan, hold_off: bool = True) -> dial.Master:
    topology, now = plan.topology, asyncio.get_running_loop().time()
    name = topology.master_addr
    hold = hold_off and topology.claims.kubernetes and not values.is_ip(name) and not network.in_hosts_file(name)
    alias = (
        functools.partial(network.slurm_address, name) if topology.sources["master_addr"].startswith("SLURM_") else None
    )
    return dial.Master(topology, now + min(forming.DNS_HOLD_OFF, plan.settings.join_timeout / 2) * hold, alias)


def without_look_up(plan: Plan) -> bool | None:
    """Whether this node is the master, if that can be told without DNS. The master must not wait for its own name."""
    topology, name = plan.topology, plan.topology.master_addr
    if topology.node_rank is not None:
        return topology.node_rank == 0
    if said := (plan.settings.rdzv_conf or {}).get("is_host"):
        return values.flag(values.clean(said))
    if not values.is_ip(name) and name.partition(".")[0] == plan.host.hostname.lower().partition(".")[0]:
        return True
    return None


async def is_this_node(plan: Plan, master: dial.Master) -> bool:
    known = without_look_up(plan)
    return any(map(network.is_local, await master.addresses())) if known is None else known


def open_port(port: int, source: str) -> socket.socket:
    try:
        sock = network.bind(port)
        sock.listen()  # of two sockets that share a port through SO_REUSEADDR, only one can do this
    except OSError as error:
        raise dial.Obstacle(network.port_in_use(port, source, error), certain=True) from None
    return sock


async def wait(plan: Plan, narrator: Narrator) -> Seat:
    """This node's seat in torchrun's own rendezvous, once the master can be reached."""
    master, topology = locate(plan), plan.topology
    seat = torchrun.planned_seat(plan)
    external = topology.external

    async def look() -> Seat:
        if not external and await is_this_node(plan, master):
            with contextlib.closing(open_port(topology.master_port, topology.sources["master_port"])) as sock:
                port = sock.getsockname()[1]
            name = topology.master_addr
            if topology.nnodes_max == 1 or (
                values.is_loopback(name) and topology.claims.platform in ("local", "plain")
            ):
                return replace(seat, store_port=port, hosts_store=True, own_addr=None)
            own = name if network.interface_of(name) and not values.is_loopback(name) else network.outward_address()
            return replace(seat, store_addr=own, store_port=port, hosts_store=True, own_addr=own)
        addresses = await master.addresses()
        if plan.settings.per_node:  # it is the script that opens the port, if it does at all
            return replace(
                seat,
                store_addr=addresses[0],
                own_addr=None if network.is_local(addresses[0]) else network.outward_address(),
            )
        with contextlib.closing(await master.connect(addresses)) as channel:
            address = topology.master_addr if external else channel.peer_addr
            return replace(
                seat, store_addr=address, own_addr=None if values.is_loopback(channel.own_addr) else channel.own_addr
            )

    narrator.wait(f"waiting for the master at {master.where}")
    try:
        found = await within(
            dial.persist(look, lambda obstacle: narrator.wait(obstacle.finding, obstacle.certain)),
            max(plan.settings.join_timeout, 1),
        )
    except asyncio.TimeoutError:
        raise LaunchError.of(
            forming.timed_out(narrator.finding or master.no_answer(), plan.settings.join_timeout)
        ) from None
    narrator.done()
    return found
