"""Keeps a picture of the job from each wait that NCCL's watchdog may end.

By the time that the watchdog kills a rank, the evidence is gone: its abort lets the waiting ranks run on, and the
absent one may have come in the meantime.
"""

from collections.abc import Sequence

from ptlaunch.model.ranks import RankView
from ptlaunch.rollcall.lead.roster import MemberRecord

_MOST_PICTURES = 4


class LongWaits:
    def __init__(self) -> None:
        self._reported: dict[MemberRecord, int] = {}
        self._wanted = self._surveying = False
        self._pictures: list[dict[int, RankView]] = []

    def heard(self, member: MemberRecord) -> None:
        self._wanted |= member.report.long_waits > self._reported.get(member, 0)
        self._reported[member] = member.report.long_waits

    def take_turn(self) -> bool:
        """True if a survey is to be made now, and given to `keep`."""
        if self._surveying or not self._wanted:
            return False
        self._wanted = False
        self._surveying = True
        return True

    def keep(self, ranks: list[RankView], _silent: set[MemberRecord]) -> None:
        self._surveying = False
        self._pictures = [*self._pictures[1 - _MOST_PICTURES :], {view.rank: view for view in ranks}]

    def before_the_end(self, post_mortem: Sequence[RankView]) -> Sequence[RankView]:
        """The ranks as they stood during the last long wait of one that has since failed; otherwise as they are now."""
        for failed in (view for view in post_mortem if view.phase == "failed" and view.stillness.waited_long):
            for picture in self._pictures:
                then = picture.get(failed.rank)
                if then and then.stillness.long_waits == failed.stillness.long_waits:
                    return list(picture.values())
        return post_mortem
