"""Answers `ptlaunch status` and `ptlaunch stacks` on this node. Requests that come together share one answer."""

import asyncio
import itertools
from collections.abc import Callable
from dataclasses import replace

from ptlaunch.agent.control import Request
from ptlaunch.model.job import JobView, NodeView
from ptlaunch.model.pace import Profiles
from ptlaunch.model.plan import Plan
from ptlaunch.model.ranks import RankView
from ptlaunch.rollcall.lead import overview, profiling, surveys
from ptlaunch.rollcall.member.contact import Link
from ptlaunch.rollcall.member.member import Member
from ptlaunch.rollcall.messages import Ask, AskProfile, ProfileView, TakeProfile, View
from ptlaunch.workers.group import WorkerGroup
from ptlaunch.workers.watching import inspection, profiler

_BEFORE_OWN_LOOK = 2.0
_LEADS_TIME = surveys.DEADLINE + 0.7


class Status:
    def __init__(
        self,
        plan: Plan,
        member: Member,
        group: Callable[[], WorkerGroup | None],
        ask_lead: Callable[[Ask | AskProfile], None],
    ) -> None:
        self._plan = plan
        self._member = member
        self._group = group
        self._ask_lead = ask_lead
        self._in_hand: dict[Request, asyncio.Task[JobView]] = {}
        self._asks: dict[int, asyncio.Future[JobView]] = {}
        self._profile_asks: dict[int, asyncio.Future[ProfileView]] = {}
        self._ask_ids = itertools.count()

    async def view(self, request: Request) -> JobView:
        """The whole job, or this node alone if the lead does not answer."""
        if request not in self._in_hand or self._in_hand[request].done():
            self._in_hand[request] = asyncio.create_task(self._make_view(request))
        return await asyncio.shield(self._in_hand[request])

    async def profile(self, seconds: float) -> ProfileView:
        """Of the whole job, or of this node alone if its lead cannot be asked."""
        lead, number = self._member.lead, next(self._ask_ids)
        if self._member.contact.link is Link.NONE or not lead:
            order = TakeProfile(number, seconds, None, profiling.BYTES_OF_A_NODE)
            own = await profiler.profile(self._group(), order, self._plan)
            return ProfileView(number, replace(own, silent=("the other nodes",)))
        answer = self._profile_asks[number] = asyncio.get_running_loop().create_future()
        try:
            self._ask_lead(AskProfile(number, seconds))
            await asyncio.wait([answer], timeout=seconds + profiling.MARGIN + _BEFORE_OWN_LOOK)
            return answer.result() if answer.done() else ProfileView(number, Profiles(silent=(lead.host,)))
        finally:
            self._profile_asks.pop(number, None)

    def lead_answered(self, view: View | ProfileView) -> None:
        if isinstance(view, ProfileView):
            if asked := self._profile_asks.pop(view.id, None):
                asked.set_result(view)
        elif answer := self._asks.pop(view.id, None):
            answer.set_result(view.job)

    async def _make_view(self, request: Request) -> JobView:
        if self._member.contact.link is Link.NONE:
            return self._of_this_node(await self._own_ranks(request))
        number = next(self._ask_ids)
        answer: asyncio.Future[JobView] = asyncio.get_running_loop().create_future()
        self._asks[number] = answer
        try:
            self._ask_lead(Ask(number, stacks=request == "stacks", only_state=request == "check"))
            await asyncio.wait([answer], timeout=_BEFORE_OWN_LOOK)
            if answer.done():
                return answer.result()
            own_ranks = asyncio.create_task(self._own_ranks(request))
            await asyncio.wait([answer], timeout=_LEADS_TIME - _BEFORE_OWN_LOOK)
            return answer.result() if answer.done() else self._of_this_node(await own_ranks)
        finally:
            self._asks.pop(number, None)

    async def _own_ranks(self, request: Request) -> tuple[RankView, ...]:
        if request == "check":
            return ()
        return await inspection.views(self._group(), "stacks" if request == "stacks" else "usage", self._plan)

    def _of_this_node(self, ranks: tuple[RankView, ...]) -> JobView:
        member, group, topology = self._member, self._group(), self._plan.topology
        if group:
            own = NodeView(group.assignment.node_rank, self._plan.host.hostname, group.state)
            state, attempt = "running", group.assignment.attempt
        else:
            own = NodeView(topology.node_rank, self._plan.host.hostname, "waiting")
            state, attempt = "forming", member.job_history.next_attempt
        lead = NodeView(0, member.lead.host if member.lead else topology.master_addr, "no answer")
        nodes = (own,) if own.node_rank == 0 else (lead, own)
        findings = (member.obstacle.as_warning(),) if member.obstacle else ()
        view = overview.with_ranks(JobView(state, attempt, nodes, findings=findings), ranks)
        return overview.with_past(view, member.job_history, self._plan.settings)
