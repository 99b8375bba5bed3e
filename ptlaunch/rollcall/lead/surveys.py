"""Questions that the lead puts to every node of an attempt."""

from collections.abc import Callable, Sequence

from ptlaunch.model.frames import MAIN_THREAD, Thread
from ptlaunch.model.job import SharedStack
from ptlaunch.model.ranks import RankView
from ptlaunch.rollcall.lead.outbox import Outbox
from ptlaunch.rollcall.lead.polls import Polls
from ptlaunch.rollcall.lead.roster import MemberRecord
from ptlaunch.rollcall.messages import Answer

DEADLINE = 3.5
Done = Callable[[list[RankView], set[MemberRecord]], None]
"""Takes the ranks that were seen, and the members that did not answer."""


class Surveys:
    def __init__(self, outbox: Outbox) -> None:
        self._polls = Polls[Answer](outbox)

    def open(self, members: Sequence[MemberRecord], now: float, done: Done) -> int:
        def close(answers: list[Answer], silent: set[MemberRecord]) -> None:
            views = [view for answer in answers for view in answer.ranks]
            done(sorted(views, key=lambda view: view.rank), silent)

        return self._polls.open(members, now + DEADLINE, close)

    def record(self, member: MemberRecord, answer: Answer) -> None:
        self._polls.record(answer.id, member, answer)

    def tick(self, now: float) -> None:
        self._polls.tick(now)


def merge_stacks(ranks: Sequence[RankView]) -> tuple[SharedStack, ...]:
    """Main threads first, and among them the rarest stack first, since the odd one out is the usual suspect."""
    owners: dict[Thread, dict[int, None]] = {}
    for view in ranks:
        for thread in view.sample.threads:
            owners.setdefault(thread, {})[view.rank] = None
    stacks = [SharedStack(tuple(numbers), thread) for thread, numbers in owners.items()]
    return tuple(sorted(stacks, key=lambda stack: (stack.thread.name != MAIN_THREAD, len(stack.ranks))))
