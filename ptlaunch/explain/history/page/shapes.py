"""What is drawn in the timeline's lanes. However long the run, a lane has a bounded number of shapes."""

from collections.abc import Iterable, Iterator, Sequence
from xml.etree.ElementTree import Element

from ptlaunch.explain.history import track, words
from ptlaunch.explain.history.nodes import Node
from ptlaunch.explain.history.page.axis import Axis
from ptlaunch.explain.history.page.markup import percent, tag
from ptlaunch.explain.history.records import Attempt, Sighting
from ptlaunch.explain.history.track import Piece, Spans
from ptlaunch.model.timeline import Stage

_MOST_BARS = 120
_THINNEST = 0.0015
_ROOM_FOR_A_NUMBER = 0.04
_ROOM_FOR_WORDS = 0.2
_MARKS_ACROSS = 80
_OUTLINES = {
    "error": "M0-6 6 0 0 6-6 0Z",
    "warning": "M0-6 6 5H-6Z",
    "vanished": "M-4-4 4 4M4-4-4 4",
    "exited": "M-4-4H4V4H-4Z",
}
_MAY_STALL = (Stage.TRAINING, Stage.WAITING)
_HARMLESS = ("node-joined", "node-left", "terminated", None)


def mark(kind: str, place: float, hover: str = "") -> Element:
    title = tag("title", hover) if hover else None
    return tag("svg", tag("path", title, d=_OUTLINES[kind]), css=f"mark {kind}", x=percent(place), y="50%")


def tone(attempt: Attempt) -> str:
    if attempt.ending == "succeeded":
        return "good"
    return "neutral" if attempt.ending in _HARMLESS else "bad"


def attempts(shown: Sequence[Attempt], axis: Axis) -> Iterator[Element]:
    if len(shown) > _MOST_BARS:
        yield from _attempts_as_ticks(shown, axis)
        return
    for attempt in shown:
        if attempt.started_at is None:
            continue
        start, end = attempt.started_at, axis.end if attempt.ended_at is None else attempt.ended_at
        ending = attempt.ending or "no recorded end"
        hover = f"attempt {attempt.number}, {words.length(end - start)}: {ending}"
        yield _bar(f"attempt {tone(attempt)}", start, end, axis, hover)
        width = axis.place(end) - axis.place(start)
        if width >= _ROOM_FOR_A_NUMBER:
            more = tag("tspan", f": {ending[:16]}") if width >= _ROOM_FOR_WORDS else None
            middle = percent(axis.place((start + end) / 2))
            yield tag("text", str(attempt.number), more, css="inside", x=middle, y="50%")


def _attempts_as_ticks(shown: Sequence[Attempt], axis: Axis) -> Iterator[Element]:
    """A tick where each ended, as far as they can be told apart."""
    ends = {round(axis.place(one.ended_at) / (2 * _THINNEST)): one for one in shown if one.ended_at is not None}
    for attempt in ends.values():
        assert attempt.ended_at is not None
        yield _bar(f"tick {tone(attempt)}", attempt.ended_at, attempt.ended_at, axis)


def node(drawn: Node, axis: Axis, stalls: Spans) -> Iterator[Element]:
    yield from _membership(drawn.attempts, axis)
    pieces = drawn.pieces
    if len(pieces) > _MOST_BARS:
        pieces = track.coarsened(pieces, axis.seconds / _MOST_BARS)
    for piece in pieces:
        for part in track.without(piece, stalls):
            yield from _piece(part, axis)
    for start, end in _joined(_stalls_of(drawn, stalls), axis):
        yield _bar("stalled", start, end, axis, f"stalled, {words.length(end - start)}")
    marks = [
        (when, "vanished", "the launcher's record stops without an end")
        if code is None
        else (when, "exited", f"exit code {code}")
        for when, code in drawn.exits
        if code != 0
    ]
    yield from _spaced(marks, axis)


def findings(sightings: Iterable[Sighting], axis: Axis) -> Iterator[Element]:
    marks, periods = [], []
    for sighting in sightings:
        finding = sighting.finding
        for period in sighting.periods:
            marks.append((period.started_at, str(finding.severity), finding.message[:200]))
            if period.ended_at is not None:
                periods.append((period.started_at, period.ended_at))
    for start, end in _joined(periods, axis):
        yield _bar("period", start, end, axis, f"lasted {words.length(end - start)}", top=0.35, height=0.3)
    yield from _spaced(sorted(marks, key=lambda one: one[1] == "error"), axis)


def _stalls_of(drawn: Node, stalls: Spans) -> Spans:
    """A spare, which never trained, has had no part in them."""
    if not drawn.totals[Stage.TRAINING]:
        return []
    return [span for piece in drawn.pieces if piece.main_stage in _MAY_STALL for span in track.within(stalls, piece)]


def _piece(piece: Piece, axis: Axis) -> Iterator[Element]:
    """One that holds several stages is stacked, each as high as its share."""
    length = max(piece.end - piece.start, sum(piece.seconds))
    top = 0.0
    for stage, seconds in zip(track.STAGES, piece.seconds, strict=True):
        if seconds:
            is_alone = sum(map(bool, piece.seconds)) == 1
            hover = f"{stage.value}, {words.length(seconds)}" if is_alone else ""
            yield _bar(stage.value, piece.start, piece.end, axis, hover, top, seconds / length)
            top += seconds / length


def _membership(taken_part_in: Sequence[Attempt], axis: Axis) -> Iterator[Element]:
    spans = [(one.started_at, one.ended_at) for one in taken_part_in if one.started_at is not None and one.ended_at]
    for start, end in _joined(spans, axis) if len(spans) > _MOST_BARS else spans:
        yield _bar("member", start, end, axis)


def _joined(spans: Iterable[tuple[float, float]], axis: Axis) -> list[tuple[float, float]]:
    """Closes the gaps that are too narrow to see."""
    return track.union(spans, gap=2 * _THINNEST * axis.seconds)


def in_words(drawn: Iterable[Element], axis: Axis) -> list[str]:
    """What a pointer shows over each shape, with its time, for those who have no pointer."""
    told = sorted((float(shape.get("data-at", 0)), text) for shape in drawn if (text := shape.findtext(".//title")))
    return [f"{words.date(moment)}: {text}" if axis.has_clock else text for moment, text in told]


def _spaced(marks: Iterable[tuple[float, str, str]], axis: Axis) -> Iterator[Element]:
    """Of marks that would hide each other, the last."""
    apart = {round(axis.place(when) * _MARKS_ACROSS): (when, kind, hover) for when, kind, hover in marks}
    for when, kind, hover in apart.values():
        shape = mark(kind, axis.place(when), hover)
        shape.set("data-at", str(round(when)))
        yield shape


def _bar(css: str, start: float, end: float, axis: Axis, hover: str = "", top: float = 0, height: float = 1) -> Element:
    left, right = round(axis.place(start), 4), round(axis.place(end), 4)  # as written, or neighbours leave a gap
    width = max(right - left, _THINNEST)
    box = {"x": min(left, 1 - width), "y": top, "width": width, "height": height}
    title = tag("title", hover) if hover else None
    moment = {"data_at": round(start)} if hover else {}
    return tag("rect", title, css=css, **moment, **{name: percent(value) for name, value in box.items()})
