"""The lead's one view of the ranks, which all who ask share. However many ask, one survey of each kind is open."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ptlaunch.model.ranks import RankView
from ptlaunch.rollcall.lead.roster import MemberRecord
from ptlaunch.rollcall.lead.surveys import Done
from ptlaunch.rollcall.messages import Ask, Detail

_FRESH = 1.0
_FRESH_FOR_EACH_RANK = 0.005
"""Seconds, for each rank, for which a survey is reused. That bounds the lead's share of a core."""
_MOST_ASKS_OF_A_MEMBER = 256
Askers = dict[MemberRecord, list[int]]
"""The ids of each member's asks."""


@dataclass(frozen=True)
class Snapshot:
    ranks: list[RankView] = field(default_factory=list)
    silent: set[MemberRecord] = field(default_factory=set)


@dataclass
class _Entry:
    snapshot: Snapshot = field(default_factory=Snapshot)
    stale_at: float = 0.0
    askers: Askers = field(default_factory=dict)
    """Who waits for the survey that is open."""


class SharedView:
    def __init__(
        self,
        survey: Callable[[Detail, Done], None],
        show: Callable[[Askers, Snapshot], None],
        clock: Callable[[], float],
    ) -> None:
        self._survey = survey
        self._show = show
        self._clock = clock
        self._entries: dict[Detail, _Entry] = {"usage": _Entry(), "stacks": _Entry()}

    def ask(self, member: MemberRecord, ask: Ask) -> None:
        detail: Detail = "stacks" if ask.stacks else "usage"
        entry = self._entries[detail]
        if ask.only_state:  # the heartbeats keep that fresh
            self._show({member: [ask.id]}, Snapshot())
        elif self._clock() < entry.stale_at:
            self._show({member: [ask.id]}, entry.snapshot)
        else:
            if not entry.askers:
                self._survey(detail, lambda ranks, silent: self._surveyed(entry, Snapshot(ranks, silent)))
            ids = entry.askers.setdefault(member, [])
            if len(ids) < _MOST_ASKS_OF_A_MEMBER:
                ids.append(ask.id)

    def forget(self) -> None:
        """Drops the cached views, when an attempt begins or ends."""
        self._entries = {detail: _Entry() for detail in self._entries}

    def _surveyed(self, entry: _Entry, snapshot: Snapshot) -> None:
        askers, entry.askers = entry.askers, {}
        entry.snapshot = snapshot
        entry.stale_at = self._clock() + _FRESH + len(snapshot.ranks) * _FRESH_FOR_EACH_RANK
        self._show(askers, snapshot)
