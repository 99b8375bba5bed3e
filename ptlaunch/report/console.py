"""ptlaunch's own lines on standard error."""

import contextlib
from collections.abc import Mapping
from typing import TextIO

from ptlaunch.model.finding import Finding
from ptlaunch.model.phrases import printable

_COLOURS = {"error": "\x1b[1;31m", "warning": "\x1b[1;33m"}
_MOST_KEPT = 200


def render(finding: Finding, colour: bool = False) -> str:
    label = f"{finding.severity}[{printable(finding.code)}]"
    if colour:
        label = f"{_COLOURS[finding.severity]}{label}\x1b[0m"
    details = (*finding.evidence, *([f"hint: {finding.hint}"] if finding.hint else []))
    return "\n  ".join((f"ptlaunch: {label}: {printable(finding.message)}", *map(printable, details)))


class Console:
    def __init__(self, stream: TextIO, environ: Mapping[str, str]) -> None:
        self._stream = stream
        self._colour = stream.isatty() and not environ.get("NO_COLOR") and environ.get("TERM") != "dumb"
        self.findings: list[Finding] = []
        """Those shown so far, for the report."""

    def say(self, text: str) -> None:
        self._write(f"ptlaunch: {printable(text)}")

    def show(self, finding: Finding) -> None:
        if finding not in self.findings:
            self.findings = [*self.findings[-_MOST_KEPT:], finding]
        self._write(render(finding, self._colour))

    def show_once(self, finding: Finding) -> None:
        if finding not in self.findings:
            self.show(finding)

    def _write(self, text: str) -> None:
        # One write, so that workers' lines cannot land inside it. A closed log must not end the job.
        with contextlib.suppress(OSError):
            self._stream.write(text + "\n")
            self._stream.flush()
