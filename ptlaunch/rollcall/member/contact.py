"""A member's contact with the lead: whether there is a connection, how long it has been silent, and when to report."""

from enum import Enum, auto

from ptlaunch.diagnosis.hardware import memory
from ptlaunch.model.settings import Settings
from ptlaunch.rollcall.messages import Report


class Link(Enum):
    NONE = auto()
    REMOTE = auto()
    LOCAL = auto()
    """This node is the lead."""


class Contact:
    def __init__(self, settings: Settings, now: float) -> None:
        self._settings = settings
        self.link = Link.NONE
        self._heartbeat = settings.heartbeat
        self._linked_at = now
        self._heard_at = now
        self._reported_at = now
        self._reported = Report()

    def linked(self, link: Link, now: float) -> None:
        self.link = link
        self._linked_at = now

    def heard(self, now: float) -> None:
        self._heard_at = now

    def keep_pace_with(self, leads_heartbeat: float) -> None:
        """Reports at least as often as the lead expects, whose time-outs may be shorter than this node's."""
        self._heartbeat = min(self._settings.heartbeat, leads_heartbeat)

    def silence(self, now: float) -> float:
        return now - self._heard_at

    def is_stale(self, now: float) -> bool:
        """True if the connection has been silent so long that a new one should be tried, while TCP backs off."""
        limit = self._settings.node_timeout / 2
        return self.link is Link.REMOTE and self.silence(now) > limit and now - self._linked_at > limit

    def is_worth_sending(self, report: Report, now: float) -> bool:
        last = self._reported
        if self.link is Link.LOCAL or report.differs_from(last) or memory.is_news(report.memory_use, last.memory_use):
            return True
        has_resumed = report.still < last.still and last.still > self._settings.patience / 2
        return has_resumed or now - self._reported_at >= self._heartbeat

    def reported(self, report: Report, now: float) -> None:
        self._reported = report
        self._reported_at = now
