"""Keeps the promise of no silent wait."""

import asyncio

from ptlaunch.model import phrases
from ptlaunch.model.finding import Finding
from ptlaunch.report.console import Console

QUIET = 5.0
_REPEAT = 25.0
_BETWEEN_CHANGES = 1.0


class Narrator:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._clock = asyncio.get_running_loop().time
        self._reason: Finding | str | None = None
        self._said: Finding | str | None = None
        self._began = self._said_at = 0.0
        self._certain = False

    @property
    def finding(self) -> Finding | None:
        return self._reason if isinstance(self._reason, Finding) else None

    def wait(self, reason: Finding | str, certain: bool = False) -> None:
        """Most waits end within moments, so only a `certain` reason is told at once."""
        if self._reason is None:
            self._began = self._clock()
        self._reason, self._certain = reason, certain
        self.tick()

    def done(self) -> None:
        self._reason = self._said = None

    def tick(self) -> None:
        reason, now = self._reason, self._clock()
        if reason is None or not (self._certain or self._said or now - self._began >= QUIET):
            return
        if reason != self._said and (self._said is None or now - self._said_at >= _BETWEEN_CHANGES):
            self._console.show(reason.as_warning()) if isinstance(reason, Finding) else self._console.say(reason)
        elif now - self._said_at >= _REPEAT:
            text = reason.message if isinstance(reason, Finding) else reason
            self._console.say(f"after {phrases.seconds(now - self._began)}, still: {text}")
        else:
            return
        self._said, self._said_at = reason, now
