"""Failures that are alike, one after another."""

import itertools
import re
from collections.abc import Sequence

from ptlaunch.diagnosis.training import resuming
from ptlaunch.diagnosis.training.resuming import Stretch
from ptlaunch.model import phrases
from ptlaunch.model.finding import Finding
from ptlaunch.model.job import AttemptRecord
from ptlaunch.model.training import Training

_PLACE = re.compile(r"\S+:\d+ in \S+")
_WHO = re.compile(r"\(node \d+, [^)]*\)")
_NUMBER = re.compile(r"0x[0-9a-f]+|\d+(\.\d+)?")
_LONGEST_WITHOUT_PROGRESS = 10.0
"""Of a job with no steps. If it has trained for longer, nothing shows that it got nowhere."""


def _kind(record: AttemptRecord) -> object:
    """The same for one fault at one line, on whichever rank, and whatever its sizes and times."""
    cause = record.cause
    if record.ended != "failed" or not cause:
        return None
    place = _PLACE.search("\n".join((cause.message, *cause.evidence)))
    return cause.code, _without_particulars(cause), place and place[0]


def _without_particulars(cause: Finding) -> str:
    message = _WHO.sub("", cause.message)
    if cause.host:
        message = re.sub(rf"\b{re.escape(cause.host)}\b", "", message)
    return _NUMBER.sub("", message)


def _alike(attempts: Sequence[AttemptRecord]) -> list[AttemptRecord]:
    """The latest attempts, as far as they failed like the last."""
    kind = _kind(attempts[-1])
    return list(itertools.takewhile(lambda record: kind and _kind(record) == kind, reversed(attempts)))[::-1]


def without_progress(attempts: Sequence[AttemptRecord]) -> int:
    """How many of the latest attempts failed alike, and are known to have come no further than the one before."""
    stretches = resuming.by_attempt(attempts)
    alike, count = _alike(attempts), 0
    furthest: Stretch | None = None
    for earlier, record in itertools.pairwise([None, *alike]):
        assert record
        stretch = stretches.get(record.attempt)
        if stretch:
            is_stuck = furthest is not None and _is_no_further(stretch, furthest)
        else:
            is_stuck = bool(stretches) or all(map(_has_done_nothing, filter(None, (earlier, record))))
        count = count + 1 if earlier and is_stuck else 1
        furthest = stretch if stretch and not is_stuck else furthest
    return count


def _is_no_further(stretch: Stretch, furthest: Stretch) -> bool:
    """A script that trains one model after another numbers each from 0, but saves each under another name."""
    own, earlier = stretch.training.save, furthest.training.save
    has_saved_elsewhere = own is not None and (earlier is None or own.path != earlier.path)
    return stretch.is_placed and stretch.end <= furthest.end and not has_saved_elsewhere


def _has_done_nothing(record: AttemptRecord) -> bool:
    training = record.training or Training()
    return not training.save and training.spent.preparing < _LONGEST_WITHOUT_PROGRESS


def describe(attempts: Sequence[AttemptRecord]) -> list[str]:
    """Evidence for the verdict, if the last failure was not the first of its kind."""
    alike = _alike(attempts)
    if len(alike) < 2:
        return []
    which = "each of the" if len(alike) == attempts[-1].attempt + 1 else "each of the last"
    return [f"it was the same failure in {which} {len(alike)} attempts{_steps(alike, attempts)}"]


def _steps(alike: Sequence[AttemptRecord], attempts: Sequence[AttemptRecord]) -> str:
    stretches = resuming.by_attempt(attempts)
    own = [stretches[record.attempt] for record in alike if record.attempt in stretches]
    if not own:
        return ", before any step" if stretches else ""
    if not all(stretch.is_placed for stretch in own):
        counts = list(dict.fromkeys(str(stretch.training.steps) for stretch in own))
        return f", after {phrases.listing(counts)} {'step' if counts == ['1'] else 'steps'} of the attempt"
    ends = list(dict.fromkeys(str(stretch.end) for stretch in own))
    return f", after {phrases.plural('step', len(ends))} {phrases.listing(ends)}"
