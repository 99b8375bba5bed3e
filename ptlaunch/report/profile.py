"""The profiles of `stacks --sample`: as text, as JSON, and in speedscope's format."""

import json
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ptlaunch import __version__
from ptlaunch.model import phrases
from ptlaunch.model.frames import Frame
from ptlaunch.model.pace import Activity, Profile, Profiles, Tally
from ptlaunch.report import documents
from ptlaunch.report.tables import table

_MOST_LINES = 15
_MOST_DIFFERENCES = 8
_LEAST_SHARE = 0.005
_LEAST_DIFFERENCE = 0.08
_SIGMAS = 3.5
Place = tuple[Frame | None, Activity]


@dataclass(frozen=True)
class _Line:
    frame: Frame | None
    activity: Activity
    shares: dict[int, float]
    """By rank, for every rank that has samples."""

    @property
    def mean(self) -> float:
        return statistics.fmean(self.shares.values())

    @property
    def where(self) -> str:
        return f"{self.frame.file}:{self.frame.line} in {self.frame.function}" if self.frame else "(no stack)"


def _samples(tallies: Sequence[Tally]) -> int:
    return sum(tally.samples for tally in tallies)


def _lines(found: Profiles, by_rank: dict[int, tuple[Tally, ...]]) -> list[_Line]:
    """The commonest first. A sample counts for the innermost line of the user's own code."""
    totals = {rank: _samples(tallies) for rank, tallies in by_rank.items() if _samples(tallies)}
    counts: dict[Place, Counter[int]] = defaultdict(Counter)
    for rank in totals:
        for tally in by_rank[rank]:
            counts[found.line(tally), tally.activity][rank] += tally.samples
    lines = [_Line(*place, {rank: count[rank] / totals[rank] for rank in totals}) for place, count in counts.items()]
    return sorted(lines, key=lambda line: -line.mean)


def _of_ranks(found: Profiles) -> list[_Line]:
    return _lines(found, {profile.rank: profile.stacks for profile in found.ranks})


def _of_loaders(found: Profiles) -> list[_Line]:
    return _lines(found, {profile.rank: profile.loader_stacks for profile in found.ranks})


def has_samples(found: Profiles) -> bool:
    return any(profile.stacks for profile in found.ranks)


def text(found: Profiles) -> list[str]:
    sampled = [profile for profile in found.ranks if profile.stacks]
    samples = statistics.median_low(_samples(profile.stacks) for profile in sampled)
    lines = _of_ranks(found)
    ranks = phrases.counted(len(sampled), "rank")
    shown = [f"{ranks}, sampled {samples} times in {phrases.seconds(found.seconds)}", "", *_top(lines)]
    if len(sampled) > 1:
        shown += ["", *_differences(lines, samples)]
    if in_loaders := _of_loaders(found):
        busy = sum(_samples(one.loader_stacks) for one in sampled) / sum(_samples(one.stacks) for one in sampled)
        shown += [
            "",
            f"in the loaders' workers, which were busy {min(busy, 1):.0%} of the time:",
            *_top(in_loaders[:5]),
        ]
    if unseen := [profile.rank for profile in found.ranks if not profile.stacks]:
        shown.append(f"no samples of {phrases.numbered('rank', unseen)}; `ptlaunch stacks` says why")
    if found.silent:
        shown.append(f"no answer from {phrases.listing(found.silent)}")
    return shown


def _top(lines: Sequence[_Line]) -> list[str]:
    rows: list[Sequence[object]] = [("TIME", "BY RANK", "DOING", "LINE")]
    for line in lines[:_MOST_LINES]:
        if line.mean >= _LEAST_SHARE:
            rows.append((f"{line.mean:5.1%}", _spread(list(line.shares.values())), line.activity, line.where))
    return table(rows)


def _spread(shares: Sequence[float]) -> str:
    least, most = f"{min(shares):.0%}", f"{max(shares):.0%}"
    return most if least == most else f"{least.removesuffix('%')}-{most}"


def _differences(lines: Sequence[_Line], samples: int) -> list[str]:
    rows: list[tuple[float, Sequence[object]]] = []
    for line in lines:
        usual = statistics.median_low(line.shares.values())
        odd = {rank: share for rank, share in line.shares.items() if _differs(share, usual, samples)}
        above = {rank: share for rank, share in odd.items() if share > usual}
        below = {rank: share for rank, share in odd.items() if share < usual}
        for side in filter(None, (above, below)):
            who, shares = phrases.numbered("rank", side), list(side.values())
            distance = max(abs(share - usual) for share in shares)
            rows.append((distance, (who, _spread(shares), f"{usual:.0%}", line.activity, line.where)))
    if not rows:
        return ["the ranks do not differ by more than chance"]
    rows.sort(key=lambda entry: -entry[0])
    header = ("WHO", "TIME", "OTHERS", "DOING", "LINE")
    return ["how the ranks differ:", *table([header, *(row for _, row in rows[:_MOST_DIFFERENCES])])]


def _differs(share: float, usual: float, samples: int) -> bool:
    chance = math.sqrt((share * (1 - share) + usual * (1 - usual)) / samples)
    return abs(share - usual) >= max(_LEAST_DIFFERENCE, _SIGMAS * chance)


def document(found: Profiles) -> str:
    return documents.dumps(
        seconds=found.seconds,
        ranks=[
            {"rank": one.rank, "node_rank": one.node_rank, "host": one.host, "samples": _samples(one.stacks)}
            for one in found.ranks
        ],
        lines=list(map(_as_json, _of_ranks(found))),
        loader_lines=list(map(_as_json, _of_loaders(found))),
        no_answer=found.silent,
    )


def _as_json(line: _Line) -> dict[str, Any]:
    by_rank = {rank: round(share, 4) for rank, share in line.shares.items() if share}
    where = line.frame and vars(line.frame)
    return {"where": where, "activity": line.activity, "share": round(line.mean, 4), "by_rank": by_rank}


def speedscope(found: Profiles) -> str:
    """Like stacks are merged, so its views by weight apply, and not the one by time."""
    frames = [{"name": str(frame), "file": frame.file, "line": frame.line} for frame in found.frames]
    profiles = [_sampled(one.label, one.stacks, found.seconds) for one in found.ranks if one.stacks]
    profiles += (
        _sampled(_loaders_of(one), one.loader_stacks, found.seconds) for one in found.ranks if one.loader_stacks
    )
    return json.dumps(
        {
            "$schema": "https://www.speedscope.app/file-format-schema.json",
            "exporter": f"ptlaunch@{__version__}",
            "name": "ptlaunch stacks --sample",
            "shared": {"frames": frames},
            "profiles": profiles,
        }
    )


def _loaders_of(profile: Profile) -> str:
    return f"loader workers of {profile.label}"


def _sampled(name: str, tallies: Sequence[Tally], seconds: float) -> dict[str, Any]:
    total = max(1, _samples(tallies))
    return {
        "type": "sampled",
        "name": name,
        "unit": "seconds",
        "startValue": 0,
        "endValue": seconds,
        "samples": [tally.frames[::-1] for tally in tallies],
        "weights": [seconds * tally.samples / total for tally in tallies],
    }
