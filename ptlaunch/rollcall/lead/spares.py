"""Puts a spare in the place of a node that has been the cause twice in a row."""

from collections.abc import Sequence

from ptlaunch.model.job import AttemptRecord
from ptlaunch.rollcall.lead.roster import MemberRecord

_TIMES = 2


class Spares:
    def __init__(self) -> None:
        self._culprit: MemberRecord | None = None
        self._times = 0

    def swap(
        self, record: AttemptRecord, members: Sequence[MemberRecord], spares: Sequence[MemberRecord], now: float
    ) -> str:
        """Takes an attempt after which the job goes on. `members` begins with the lead. Returns what to say, if any."""
        cause = record.cause if record.ended == "failed" else None
        culprit = next((one for one in members if cause and one.assignment == cause.node_rank), None)
        self._times = self._times + 1 if culprit is self._culprit else 1
        self._culprit = culprit
        if not (culprit and spares) or culprit.lost or self._times < _TIMES:
            return ""
        said = f"{culprit.host} was the cause {'twice' if self._times == _TIMES else f'{self._times} times'} in a row"
        if culprit is members[0]:
            return f"{said}, but no spare can take the lead's place"
        spare = spares[0]
        spare.assignment, culprit.assignment = culprit.assignment, None
        culprit.arrived = now  # so that it is the last of the spares
        return f"{said}, so {spare.host} takes its place, and it becomes a spare"
