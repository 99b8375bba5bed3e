"""Orders to profile ranks, which the lead has given and whose answers it awaits."""

from collections.abc import Callable, Sequence

from ptlaunch.diagnosis.slow import profiles
from ptlaunch.model.pace import LONGEST_PROFILE, Profiles
from ptlaunch.rollcall.lead.outbox import Outbox
from ptlaunch.rollcall.lead.polls import Polls
from ptlaunch.rollcall.lead.roster import MemberRecord
from ptlaunch.rollcall.messages import AskProfile, Profiled, ProfileView, TakeProfile

MARGIN = 6.0
"""Seconds to wait for a profile beyond its own length. A node asks its GPU driver at the end."""
BYTES_OF_A_NODE = 2**19
_BYTES_OF_THE_JOB = 2**23
_MOST_OPEN = 4


class Profiling:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._polls = Polls[Profiles](outbox)

    def open_for(self, asker: MemberRecord, ask: AskProfile, members: Sequence[MemberRecord], now: float) -> None:
        def answer(found: Profiles | None) -> None:
            self._outbox.tell([asker], ProfileView(ask.id, found))

        if len(self._polls) < _MOST_OPEN and 0 < ask.seconds <= LONGEST_PROFILE:
            self.open(members, ask.seconds, None, now, answer)
        else:
            answer(None)

    def open(
        self,
        members: Sequence[MemberRecord],
        seconds: float,
        ranks: tuple[int, ...] | None,
        now: float,
        done: Callable[[Profiles], None],
    ) -> None:
        """Orders a profile of these ranks from these members, or of all their ranks if `ranks` is None."""

        def close(parts: list[Profiles], silent: set[MemberRecord]) -> None:
            done(profiles.join(parts, seconds, sorted(member.host for member in silent)))

        number = self._polls.open(members, now + seconds + MARGIN, close)
        most_bytes = BYTES_OF_A_NODE if ranks else min(BYTES_OF_A_NODE, _BYTES_OF_THE_JOB // max(1, len(members)))
        self._outbox.tell(members, TakeProfile(number, seconds, ranks, most_bytes))

    def record(self, member: MemberRecord, answer: Profiled) -> None:
        self._polls.record(answer.id, member, answer.profiles)

    def tick(self, now: float) -> None:
        self._polls.tick(now)
