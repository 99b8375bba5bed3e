"""A node's stages along time, in bounded space."""

import bisect
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ptlaunch.model.timeline import Stage

STAGES = tuple(Stage)
_MOST_PIECES = 300
_GRAINS = 100
"""Coarsening leaves at most twice this many pieces."""

Spans = Sequence[tuple[float, float]]
"""In order, and apart."""


class Piece(NamedTuple):
    start: float
    end: float
    seconds: tuple[float, ...]
    """In each of STAGES. A piece has one stage, unless it was made of several short ones."""

    @classmethod
    def of(cls, stage: Stage, start: float, end: float) -> "Piece":
        return cls(start, end, tuple(end - start if one is stage else 0.0 for one in STAGES))

    @property
    def main_stage(self) -> Stage:
        return STAGES[self.seconds.index(max(self.seconds))]

    def moved(self, by: float) -> "Piece":
        return Piece(self.start + by, self.end + by, self.seconds)


class Track:
    def __init__(self, started_at: float) -> None:
        self.started_at = started_at
        self.now = started_at
        self.stage: Stage | None = None
        self.first_trained_at: float | None = None
        self._since = started_at
        self._pieces: list[Piece] = []

    @property
    def known_from(self) -> float:
        """When the first known stage begins."""
        return next((piece.start for piece in self.pieces(self.now)), self.now)

    def advance(self, now: float) -> None:
        self.now = max(self.now, now)  # the clock may have been set back

    def enter(self, stage: Stage | None, now: float) -> None:
        """None is a stage that is not known."""
        self.advance(now)
        self._pieces.extend(self._open_piece(self.now))
        if len(self._pieces) > _MOST_PIECES:
            self._pieces = coarsened(self._pieces, (self.now - self.started_at) / _GRAINS)
        self.stage = stage
        self._since = self.now
        if stage is Stage.TRAINING and self.first_trained_at is None:
            self.first_trained_at = self.now

    def pieces(self, until: float) -> list[Piece]:
        return [*self._pieces, *self._open_piece(until)]

    def _open_piece(self, until: float) -> list[Piece]:
        return [Piece.of(self.stage, self._since, until)] if self.stage and until > self._since else []


def coarsened(pieces: Iterable[Piece], grain: float) -> list[Piece]:
    """Joins neighbours that fit into `grain` seconds. No stage gains or loses time."""
    joined: list[Piece] = []
    for piece in pieces:
        if joined and piece.end - joined[-1].start <= grain:
            last = joined.pop()
            piece = Piece(last.start, max(last.end, piece.end), tuple(map(operator.add, last.seconds, piece.seconds)))
        joined.append(piece)
    return joined


def totals(pieces: Iterable[Piece]) -> dict[Stage, float]:
    sums = dict.fromkeys(STAGES, 0.0)
    for piece in pieces:
        for stage, seconds in zip(STAGES, piece.seconds, strict=True):
            sums[stage] += seconds
    return sums


def seconds_within(pieces: Iterable[Piece], stage: Stage, spans: Spans) -> float:
    index, total = STAGES.index(stage), 0.0
    for piece in pieces:
        if length := piece.end - piece.start:
            total += piece.seconds[index] * sum(end - start for start, end in within(spans, piece)) / length
    return total


def within(spans: Spans, piece: Piece) -> Spans:
    """The parts of them that lie in the piece."""
    first = bisect.bisect_right(spans, piece.start, key=lambda span: span[1])
    inside = itertools.takewhile(lambda span: span[0] < piece.end, itertools.islice(spans, first, None))
    return [(max(start, piece.start), min(end, piece.end)) for start, end in inside]


def without(piece: Piece, stalls: Spans) -> list[Piece]:
    """What is left of a piece of training beside the stalls."""
    inside = within(stalls, piece)
    if not inside or piece.main_stage is not Stage.TRAINING or sum(map(bool, piece.seconds)) > 1:
        return [piece]
    edges = [piece.start, *itertools.chain.from_iterable(inside), piece.end]
    return [
        Piece.of(Stage.TRAINING, start, end) for start, end in zip(edges[::2], edges[1::2], strict=True) if end > start
    ]


def union(spans: Iterable[tuple[float, float]], gap: float = 0.0) -> list[tuple[float, float]]:
    """The same stretches of time, in order and more than `gap` apart."""
    joined: list[tuple[float, float]] = []
    for start, end in sorted(spans):
        if joined and start <= joined[-1][1] + gap:
            joined[-1] = (joined[-1][0], max(end, joined[-1][1]))
        else:
            joined.append((start, end))
    return joined
