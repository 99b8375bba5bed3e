"""Which of the nodes' own news the lead passes on to all. A thousand nodes may have the same."""

from collections import Counter

from ptlaunch.diagnosis.hardware import memory
from ptlaunch.model.finding import Finding
from ptlaunch.model.hardware import MemoryUse
from ptlaunch.rollcall.messages import Report

_MOST_OF_A_KIND = 4
"""The most warnings with one code that are passed on in one attempt."""


class HealthNews:
    def __init__(self) -> None:
        self._passed_on: Counter[str] = Counter()
        self._leads_memory_use: MemoryUse | None = None

    def attempt_began(self) -> None:
        self._passed_on.clear()

    def warnings(self, before: Report, now: Report) -> list[Finding]:
        news = []
        for finding in now.warnings:
            if finding not in before.warnings and self._passed_on[finding.code] < _MOST_OF_A_KIND:
                self._passed_on[finding.code] += 1
                news.append(finding)
        return news

    def is_urgent(self, leads_memory_use: MemoryUse | None) -> bool:
        """True if the lead's memory use should be sent to all now, and not with the next heartbeat."""
        is_news = memory.is_news(leads_memory_use, self._leads_memory_use)
        if is_news or (leads_memory_use and leads_memory_use.share < memory.WORTH_A_HINT):
            self._leads_memory_use = leads_memory_use
        return is_news
