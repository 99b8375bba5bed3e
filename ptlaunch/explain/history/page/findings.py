"""The findings. Where many have one code, the dearest and the latest are in view, and the others a click away."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element

from ptlaunch.explain.history import words
from ptlaunch.explain.history.account import Account
from ptlaunch.explain.history.costs import Costs
from ptlaunch.explain.history.page.markup import notes, tag
from ptlaunch.explain.history.records import Sighting
from ptlaunch.model.finding import Finding
from ptlaunch.model.phrases import counted

_IN_VIEW = 3
_MOST_CARDS = 300
_MOST_CODES = 100


def section(account: Account, costs: Costs) -> Element:
    by_code: dict[str, list[Sighting]] = defaultdict(list)
    for sighting in account.sightings:
        by_code[sighting.finding.code].append(sighting)
    if not by_code:
        return tag("section", tag("h2", "Findings"), tag("p", "None."))
    groups = [sorted(same, key=costs.of) for same in by_code.values()]
    groups = sorted(groups, key=lambda same: -costs.of(same[-1]))[:_MOST_CODES]
    room = _MOST_CARDS // len(groups)
    kept = [same[-room:] for same in groups]
    left_out = len(account.sightings) - sum(map(len, kept))
    left_out += max(launcher.sightings.left_out for launcher in account.launchers)
    caveat = ["Earlier findings of the commonest codes are left out. The files have them."] if left_out else []
    cards = (element for same in kept for element in _of_one_code(same, is_dear=costs.of(same[-1]) > 0))
    return tag("section", tag("h2", "Findings"), *cards, notes(caveat))


def card(finding: Finding, when: str = "", closing_text: str = "") -> Element:
    head = tag("header", tag("code", f"{finding.severity}[{finding.code}]"), " ", tag("small", when))
    evidence = tag("ul", *(tag("li", line) for line in finding.evidence)) if finding.evidence else None
    hint = tag("p", f"Hint: {finding.hint}", css="hint") if finding.hint else None
    ending = tag("p", f"Then: {closing_text}", css="hint") if closing_text else None
    return tag("article", head, tag("p", finding.message), evidence, hint, ending, css=f"finding {finding.severity}")


def _of_one_code(same: Sequence[Sighting], is_dear: bool) -> Iterator[Element]:
    """`same` ends with the dearest, or else with the latest."""
    cards = [card(sighting.finding, _when(sighting), sighting.closing_text) for sighting in same]
    in_view = len(cards) if len(cards) <= _IN_VIEW + 1 else _IN_VIEW
    yield from reversed(cards[-in_view:]) if is_dear else cards[-in_view:]
    if others := cards[:-in_view]:
        yield tag("details", tag("summary", f"{len(others)} more of {same[0].finding.code}"), *others)


def _when(sighting: Sighting) -> str:
    parts = []
    if sighting.periods:
        first, last = sighting.periods[0], sighting.periods[-1]
        parts.append(words.date(first.started_at))
        if sighting.count > 1:
            parts.append(f"{sighting.count} times, last at {words.date(last.started_at)}")
        if last.ended_at is not None:
            parts.append(f"ended after {words.length(last.ended_at - last.started_at)}")
    elif sighting.count > 1:
        parts.append(f"{sighting.count} times")
    if sighting.nodes > 1:
        parts.append(f"reported by {counted(sighting.nodes, 'node')}")
    return " · ".join(parts)
