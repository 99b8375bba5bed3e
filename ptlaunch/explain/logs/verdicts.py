"""Reads back the findings that ptlaunch printed."""

import re
from dataclasses import replace

from ptlaunch.explain.logs.records import number
from ptlaunch.model.finding import Finding

_HEADLINE = re.compile(r"ptlaunch: (error|warning)\[([a-z-]{1,40})\]: (.*)")
_SUBJECT = re.compile(r"(?:rank (?P<rank>\d{1,6}) \(node|node) (?P<node>\d{1,6})(?:, | \()(?P<host>[^\s)]{1,253})\)")
_INDENT = "  "
_HINT = "hint: "
_MOST_EVIDENCE = 20
_LONGEST_LINE = 1010
"""ptlaunch prints none longer."""


def headline(text: str) -> Finding | None:
    found = _HEADLINE.search(text)
    if not found:
        return None
    finding = Finding(found[2], found[3][:_LONGEST_LINE], hint="")
    if subject := _SUBJECT.match(finding.message):
        finding = replace(finding, rank=number(subject["rank"]), node_rank=int(subject["node"]), host=subject["host"])
    return finding if found[1] == "error" else finding.as_warning()


def continued(finding: Finding, text: str) -> Finding | None:
    """The finding with one more of its lines, or None if the line is not one of them. The hint is the last."""
    if finding.hint or not text.startswith(_INDENT):
        return None
    detail = text.removeprefix(_INDENT)[:_LONGEST_LINE]
    if detail.startswith(_HINT):
        return replace(finding, hint=detail.removeprefix(_HINT))
    return finding.adding(detail) if len(finding.evidence) < _MOST_EVIDENCE else finding
