"""The timeline: a lane for the attempts, one for each node or group of nodes, and one for each code of finding."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from xml.etree.ElementTree import Element

from ptlaunch.explain.history import folding, track
from ptlaunch.explain.history.account import Account
from ptlaunch.explain.history.costs import Costs
from ptlaunch.explain.history.folding import Row
from ptlaunch.explain.history.page import shapes
from ptlaunch.explain.history.page.axis import Axis
from ptlaunch.explain.history.page.markup import notes, percent, tag
from ptlaunch.explain.history.records import Sighting
from ptlaunch.model import phrases

_MOST_CODES = 8
_SWATCHES = {stage.value: stage.value for stage in track.STAGES} | {
    "stalled": "stalled",
    "member": "in an attempt; stages not recorded",
}
_MARKS = {"vanished": "vanished", "exited": "exited, not with 0", "warning": "warning", "error": "error"}


def section(account: Account, costs: Costs) -> Element:
    axis = Axis(account.start, account.end, account.has_clock)
    lanes = []
    if account.attempts:
        count = phrases.counted(account.attempt_count, "attempt")
        lanes.append(_lane(count, "", shapes.attempts(account.attempts, axis), axis, css="attempts"))
    lanes += [_nodes_lane(row, axis, costs) for row in folding.rows(account, costs)]
    lanes += _findings_lanes(account.sightings, axis)
    chart = tag("div", _ruler(axis), *lanes, css="timeline")
    return tag("section", tag("h2", "Timeline ", tag("small", "open a row for its details")), chart, _legend(lanes))


def _ruler(axis: Axis) -> Element:
    labels = (tag("text", label, x=percent(place), y="50%") for place, label in axis.ticks())
    unit = "UTC" if axis.has_clock else "attempts, end to end"
    return tag("div", tag("div", tag("small", unit), css="label"), tag("svg", *labels), css="lane ruler")


def _lane(name: str, detail: str, drawn: Iterable[Element], axis: Axis, css: str) -> Element:
    """It opens, by a key or a touch, to a list of what is drawn in it."""
    drawn = list(drawn)
    label = tag("span", tag("b", name), " ", tag("small", detail), css="label")
    grid = (tag("line", x1=percent(place), x2=percent(place), y1="-25%", y2="125%") for place, _ in axis.ticks())
    lane = tag("summary", label, tag("svg", *grid, *drawn, aria_hidden="true"), css=f"lane {css}")
    return tag("details", lane, notes(shapes.in_words(drawn, axis) or ["Nothing more was recorded."]))


def _nodes_lane(row: Row, axis: Axis, costs: Costs) -> Element:
    name, detail = _label(row)
    if not row.is_alike:
        words = tag("text", "too varied to draw as one", x="50%", y="50%")
        return _lane(name, detail, [words], axis, css="nodes")
    return _lane(
        name, detail, shapes.node(row.typical, axis, costs.stalls), axis, css="nodes many" if row.nodes[1:] else "nodes"
    )


def _label(row: Row) -> tuple[str, str]:
    first = row.nodes[0]
    if len(row.nodes) == 1:
        return (first.host, "") if first.rank is None else (f"node {first.rank}", first.host)
    name = f"{len(row.nodes)} nodes alike" if row.is_alike else f"{len(row.nodes)} other nodes"
    ranks = {node.rank for node in row.nodes if node.rank is not None}
    if len(ranks) == len(row.nodes):
        return name, phrases.ranges(ranks)
    return name, phrases.listing([node.host for node in row.nodes])


def _findings_lanes(sightings: Sequence[Sighting], axis: Axis) -> Iterator[Element]:
    by_code: dict[str, list[Sighting]] = defaultdict(list)
    for sighting in sightings:
        if sighting.periods:
            code = sighting.finding.code
            by_code[code if code in by_code or len(by_code) < _MOST_CODES else "other findings"].append(sighting)
    for code, same in by_code.items():
        yield _lane(code, "", shapes.findings(same, axis), axis, css="found")


def _legend(lanes: Sequence[Element]) -> Element:
    """Of what the lanes have."""
    used = {name for lane in lanes for shape in lane.iter() for name in shape.get("class", "").split()}
    keys = [tag("li", swatch(css), text) for css, text in _SWATCHES.items() if css in used]
    keys += [tag("li", tag("svg", shapes.mark(kind, 0.5)), text) for kind, text in _MARKS.items() if kind in used]
    return tag("ul", *keys, css="legend")


def swatch(css: str) -> Element:
    return tag("svg", tag("rect", css=css, width="100%", height="100%", rx=2))
