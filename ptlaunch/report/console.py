"""ptlaunch's own lines on standard error."""

from collections.abc import Mapping
from dataclasses import replace

from ptlaunch.model.events import Found, Stamped
from ptlaunch.model.finding import Finding
from ptlaunch.model.phrases import clock_time, printable
from ptlaunch.report import wording
from ptlaunch.report.log_stream import LogStream

_COLOURS = {"error": "\x1b[1;31m", "warning": "\x1b[1;33m"}
_MOST_KEPT = 200


def render(finding: Finding, colour: bool = False) -> str:
    label = f"{finding.severity}[{printable(finding.code)}]"
    if colour:
        label = f"{_COLOURS[finding.severity]}{label}\x1b[0m"
    began = [f"it began at {clock_time(finding.began_at)}"] if finding.began_at else []
    details = (*finding.evidence, *began, *([f"hint: {finding.hint}"] if finding.hint else []))
    return "\n  ".join((f"ptlaunch: {label}: {printable(finding.message)}", *map(printable, details)))


class Console:
    def __init__(self, stream: LogStream, environ: Mapping[str, str]) -> None:
        self.stream = stream
        self._colour = stream.isatty() and not environ.get("NO_COLOR") and environ.get("TERM") != "dumb"
        self.findings: list[Finding] = []
        """The latest that were shown."""
        self.only_host: str | None = None
        """Set in a job of one node, where a hint need not point to that host's log."""

    def read(self, stamped: Stamped) -> None:
        event = stamped.event
        if isinstance(event, Found) and event.once and event.finding in self.findings:
            return
        for words in wording.of(event):
            if isinstance(words, Finding):
                self.show(words)
            else:
                self.say(words)

    def say(self, text: str) -> None:
        self.stream.write(f"ptlaunch: {printable(text)}\n")

    def show(self, finding: Finding) -> None:
        if finding not in self.findings:
            self.findings = [*self.findings[-_MOST_KEPT:], finding]
        if self.only_host:
            finding = replace(finding, hint=finding.hint.replace(f"in the log of {self.only_host}", "above"))
        self.stream.write(render(finding, self._colour) + "\n")  # one write, so that no worker's line lands inside it
