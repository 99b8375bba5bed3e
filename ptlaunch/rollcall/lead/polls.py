"""Questions that the lead has put to several members, and whose answers it awaits."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from ptlaunch.rollcall.lead.outbox import Outbox
from ptlaunch.rollcall.lead.roster import MemberRecord

T = TypeVar("T")
Done = Callable[[list[T], set[MemberRecord]], None]
"""Takes the answers, and the members that gave none."""


@dataclass
class _Poll(Generic[T]):
    deadline: float
    silent: set[MemberRecord]
    done: Done[T]
    answers: list[T] = field(default_factory=list)


class Polls(Generic[T]):
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._open: dict[int, _Poll[T]] = {}
        self._last_id = 0

    def __len__(self) -> int:
        return len(self._open)

    def open(self, members: Iterable[MemberRecord], deadline: float, done: Done[T]) -> int:
        """Gives the id that the question and its answers carry."""
        self._last_id += 1
        self._open[self._last_id] = _Poll(deadline, set(members), done)
        return self._last_id

    def record(self, number: int, member: MemberRecord, answer: T) -> None:
        if (poll := self._open.get(number)) and member in poll.silent:
            poll.silent.remove(member)
            poll.answers.append(answer)

    def tick(self, now: float) -> None:
        for number, poll in list(self._open.items()):
            if now >= poll.deadline or all(member.lost for member in poll.silent):
                del self._open[number]
                with self._outbox.side_work():
                    poll.done(poll.answers, poll.silent)
