"""The wait for the master where there is no roll call."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

from ptlaunch.host import network
from ptlaunch.model import values
from ptlaunch.model.events import Awaited, Wait
from ptlaunch.model.plan import Assignment, Plan
from ptlaunch.net import dial
from ptlaunch.net.master import is_this_node, open_port
from ptlaunch.plan import torchrun


async def find_assignment(plan: Plan, master: dial.Master, on_wait: Callable[[Wait], None]) -> Assignment:
    """This node's assignment in torchrun's own rendezvous, once the master can be reached. It has no time limit."""

    async def look() -> Assignment:
        if not plan.topology.external and await is_this_node(plan, master):
            return _masters_assignment(plan)
        return await _assignment_beside(master, plan)

    on_wait(Wait(Awaited.MASTER, master.where))
    return await dial.persist(look, on_wait)


def _masters_assignment(plan: Plan) -> Assignment:
    topology, name = plan.topology, plan.topology.master_addr
    with contextlib.closing(open_port(topology.master_port, topology.sources["master_port"])) as sock:
        assignment = replace(torchrun.planned_assignment(plan), store_port=sock.getsockname()[1], hosts_store=True)
    is_on_one_machine = values.is_loopback(name) and topology.claims.platform in ("local", "plain")
    if topology.nnodes_max == 1 or is_on_one_machine:
        return assignment
    own = name if network.interface_of(name) and not values.is_loopback(name) else network.outward_address()
    return replace(assignment, store_addr=own, own_addr=own)


async def _assignment_beside(master: dial.Master, plan: Plan) -> Assignment:
    assignment, addresses = torchrun.planned_assignment(plan), await master.addresses()
    if plan.launching.script_starts_ranks:  # it is the script that opens the port, if it does at all
        own = None if network.is_local(addresses[0]) else network.outward_address()
        return replace(assignment, store_addr=addresses[0], own_addr=own)
    with contextlib.closing(await master.connect(addresses)) as channel:
        store = plan.topology.master_addr if plan.topology.external else channel.peer_addr
        own = None if values.is_loopback(channel.own_addr) else channel.own_addr
        return replace(assignment, store_addr=store, own_addr=own)
