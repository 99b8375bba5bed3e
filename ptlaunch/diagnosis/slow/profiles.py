"""Turns samples into profiles of a bounded size, joins those of many nodes, and reads lines from them."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ptlaunch.diagnosis.slow import stack_samples, steps
from ptlaunch.model.frames import Frame, users_frame
from ptlaunch.model.pace import Activity, Profile, Profiles, StackSample, Tally

_BYTES_OF_A_TALLY = 70
_BYTES_OF_AN_INDEX = 5
_WITH_TRANSFERS = 0.01
"""Of the samples, of which a few are mistaken."""
_BUSY_LOADERS = 0.5
_AS_BUSY = 0.7
Stack = tuple[Frame, ...]
Place = tuple[Frame | None, Activity]


class Packer:
    """Once half of a rank's bytes are used its rarer stacks keep only their line, and at the end not even that."""

    def __init__(self, bytes_for_each_rank: int) -> None:
        self._budget = bytes_for_each_rank
        self._used = 0
        self._indexes: dict[Frame, int] = {}

    @property
    def frames(self) -> tuple[Frame, ...]:
        return tuple(self._indexes)

    def fill(self, blank: Profile, seen: Sequence[StackSample], in_loaders: Sequence[StackSample]) -> Profile:
        self._used = 0
        divided = steps.divide(seen)
        return replace(
            blank,
            loader_stacks=self._tallies(in_loaders, [True] * len(in_loaders), self._budget // 4),
            stacks=self._tallies(seen, divided.is_ordinary, self._budget),
            steps=divided.count,
            ordinary_rate=divided.ordinary_rate,
            jitter=divided.jitter,
            transfers=sum(one.transfers for one in seen) >= max(1, _WITH_TRANSFERS * len(seen)),
        )

    def _tallies(self, seen: Sequence[StackSample], is_ordinary: Sequence[bool], budget: int) -> tuple[Tally, ...]:
        keys = [(one.stack, one.activity) for one in seen]
        ordinary = Counter(key for key, counts in zip(keys, is_ordinary, strict=True) if counts)
        tallies: dict[tuple[tuple[int, ...], Activity], Tally] = {}
        for (stack, activity), samples in Counter(keys).most_common():
            frames = self._index(self._shortened(stack, budget))
            if (frames, activity) not in tallies:
                self._used += _BYTES_OF_A_TALLY + _BYTES_OF_AN_INDEX * len(frames)
            known = tallies.get((frames, activity), Tally(frames, activity, 0, 0))
            total = replace(known, samples=known.samples + samples, ordinary=known.ordinary + ordinary[stack, activity])
            tallies[frames, activity] = total
        return tuple(tallies.values())

    def _shortened(self, stack: Stack, budget: int) -> Stack:
        if self._used + sum(map(self._cost, stack)) <= budget / 2:
            return stack
        line = users_frame(stack)
        return (line,) if line and self._used < budget else ()

    def _cost(self, frame: Frame) -> int:
        return 0 if frame in self._indexes else len(json.dumps(vars(frame)))

    def _index(self, stack: Stack) -> tuple[int, ...]:
        for frame in stack:
            self._used += self._cost(frame)
            self._indexes.setdefault(frame, len(self._indexes))
        return tuple(self._indexes[frame] for frame in stack)


def join(parts: Sequence[Profiles], seconds: float, silent: Iterable[str]) -> Profiles:
    indexes: dict[Frame, int] = {}
    ranks = []
    for part in parts:
        new = {old: indexes.setdefault(frame, len(indexes)) for old, frame in enumerate(part.frames)}
        for profile in part.ranks:
            stacks, in_loaders = _renumbered(profile.stacks, new), _renumbered(profile.loader_stacks, new)
            ranks.append(replace(profile, stacks=stacks, loader_stacks=in_loaders))
    ranks.sort(key=lambda profile: profile.rank)
    throttling = tuple(one for part in parts for one in part.throttling)
    return Profiles(seconds, tuple(indexes), tuple(ranks), throttling, tuple(silent))


def _renumbered(tallies: Sequence[Tally], new: dict[int, int]) -> tuple[Tally, ...]:
    return tuple(replace(tally, frames=tuple(new[old] for old in tally.frames if old in new)) for tally in tallies)


def samples(profile: Profile) -> int:
    return sum(tally.samples for tally in profile.stacks)


def loaders_are_as_busy(profile: Profile, as_those_of: Profile) -> bool:
    """With equally slow workers, only the rank that is least ahead waits for them. The rest wait for that rank."""
    own, others = (sum(t.samples for t in x.loader_stacks) / max(1, samples(x)) for x in (profile, as_those_of))
    return others >= _BUSY_LOADERS and own >= _AS_BUSY * others


def ordinary_samples(profile: Profile) -> int:
    return sum(tally.ordinary for tally in profile.stacks)


def ordinary_places(found: Profiles, profile: Profile) -> dict[Place, float]:
    """The share of its ordinary steps at each line."""
    total = ordinary_samples(profile)
    places: dict[Place, float] = {}
    for tally in profile.stacks:
        if tally.ordinary:
            place = found.line(tally), tally.activity
            places[place] = places.get(place, 0.0) + tally.ordinary / total
    return places


def aside_share(found: Profiles, profile: Profile) -> float:
    """Of its ordinary steps."""
    aside = sum(tally.ordinary for tally in profile.stacks if stack_samples.is_aside(found.stack(tally)))
    return aside / max(1, ordinary_samples(profile))


def top_line(found: Profiles, tallies: Iterable[Tally]) -> tuple[Frame, float] | None:
    """With its share of those tallies."""
    lines: Counter[Frame | None] = Counter()
    for tally in tallies:
        lines[found.line(tally)] += tally.samples
    return next(((line, number / lines.total()) for line, number in lines.most_common() if line and number), None)
