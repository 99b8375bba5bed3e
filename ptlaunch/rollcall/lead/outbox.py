"""What the lead's state machine wants done. It has no sockets and no clock of its own."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from ptlaunch.model.finding import Finding, Outcome
from ptlaunch.model.job import Failure
from ptlaunch.model.ranks import RankView
from ptlaunch.rollcall.lead.roster import MemberRecord
from ptlaunch.rollcall.messages import FromLead

LOCAL = 0
"""The link of the lead's own node, which is a member like any other."""


@dataclass(frozen=True)
class Send:
    links: tuple[int, ...]
    message: FromLead


@dataclass(frozen=True)
class Close:
    link: int


@dataclass(frozen=True)
class CheckPort:
    """See whether a silent launcher still exists, and call `Membership.port_checked`."""

    instance: str
    addr: str
    port: int


@dataclass(frozen=True)
class Mishap:
    """Side work has failed. It is to be logged, and the job goes on."""

    error: Exception


class Outbox(list[Send | Close | CheckPort | Mishap]):
    def tell(self, members: Iterable[MemberRecord], message: FromLead) -> None:
        if links := tuple(member.link for member in members if member.link is not None):
            self.append(Send(links, message))

    @contextlib.contextmanager
    def side_work(self) -> Iterator[None]:
        """Logs an exception of the enclosed code and goes on, since a bug in a diagnosis must not end a job."""
        try:
            yield
        except Exception as error:
            self.append(Mishap(error))


class Judge(Protocol):
    """The diagnosis that the lead needs."""

    def verdict(self, failures: Sequence[Failure], ranks: Sequence[RankView]) -> Outcome: ...
    def stall(self, ranks: Sequence[RankView], waited: float) -> Finding | None: ...
    def no_progress(self, ranks: Sequence[RankView], limit: float) -> Finding | None: ...
    def mismatch(self, ranks: Sequence[RankView]) -> Finding | None: ...
