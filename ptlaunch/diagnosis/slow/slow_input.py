"""`slow-input`: the loaders of most ranks cannot keep up. If only a few cannot, their ranks are stragglers."""

import statistics
from collections import deque

from ptlaunch.diagnosis.slow import evidence, profiles, stack_samples
from ptlaunch.diagnosis.slow.suspicions import LEAST_SAMPLES, TO_END, TO_SUSPECT, JobWindow, Over, Suspicion
from ptlaunch.model.finding import Finding
from ptlaunch.model.pace import Profile, Profiles, Tally

CODE = "slow-input"
_WORTH_A_LOOK = 0.15
_WORTH_A_LOOK_AT_ONE_RANK = 0.25
_SLOW = 0.25
_SURELY_CURED = 0.12
_CURED_IF_HALVED = 0.2
"""A loader in the main thread takes a share of a healthy job's time too."""
_HINT = "raise the DataLoader's num_workers and give the node the CPUs for them, or make that line cheaper"


class SlowInput:
    def __init__(self) -> None:
        self._windows: deque[dict[int, float]] = deque(maxlen=max(TO_SUSPECT, TO_END))
        """Each rank's share of loading."""
        self._reported: Finding | None = None
        self._cured_below = _SURELY_CURED
        self._witness = 0
        """The rank whose wait was reported."""

    def take(self, window: JobWindow) -> Over | None:
        if all(rank.rate is None and rank.loading == 1 for rank in window.ranks.values()):
            return None  # not one batch has come, as while a buffer fills
        self._windows.append({rank.rank: rank.loading for rank in window.ranks.values()})
        if not self._reported:
            return None
        typical = statistics.fmean(statistics.median_low(shares.values()) for shares in self._windows)
        share = max(typical, statistics.fmean(shares.get(self._witness, 0.0) for shares in self._windows))
        if share >= self._cured_below:
            return None
        ended, self._reported = self._reported, None
        return Over(ended, f"the input is no longer slow: waiting for it takes {share:.0%} of the time")

    def suspicions(self) -> list[Suspicion]:
        latest = list(self._windows)[-TO_SUSPECT:]
        if self._reported or len(latest) < TO_SUSPECT:
            return []
        lasting = sorted((min(shares.get(rank, 0.0) for shares in latest), rank) for rank in latest[-1])
        (typical, typical_rank), (most, neediest) = lasting[(len(lasting) - 1) // 2], lasting[-1]
        if typical < _WORTH_A_LOOK and most < _WORTH_A_LOOK_AT_ONE_RANK:
            return []
        return [Suspicion(CODE, None, max(typical, most / 2), (typical_rank, neediest))]

    def judge(self, suspicion: Suspicion, found: Profiles) -> Finding | None:
        typical, neediest = map(found.of, suspicion.ranks)
        if not (typical and neediest):
            return None
        profile = neediest if profiles.loaders_are_as_busy(typical, neediest) else typical
        if profiles.samples(profile) < LEAST_SAMPLES or evidence.gpu_is_kept_busy(profile):
            return None
        loading = _loading(found, profile)
        share = sum(tally.samples for tally in loading) / profiles.samples(profile)
        if share < _SLOW:
            return None
        lines = evidence.of_the_dataset(found, profile)
        if profile.loader_stacks and (top := profiles.top_line(found, loading)):
            lines.append(f"{profile.label} waits for them at {top[0]}")
        lines += evidence.of_throttling(one for one in found.throttling if one.host == profile.host)
        who = f"{profile.label} waits for its" if len(self._windows[-1]) == 1 else "the ranks wait for their"
        message = f"{who} data loader {share:.0%} of the time"
        self._reported = Finding(CODE, message, _HINT, tuple(lines), "warning", cost=round(share, 3))
        self._witness = profile.rank
        self._cured_below = max(_SURELY_CURED, min(_CURED_IF_HALVED, share / 2))
        return self._reported


def _loading(found: Profiles, profile: Profile) -> list[Tally]:
    return [one for one in profile.stacks if one.activity == "loading" and not stack_samples.is_aside(found.stack(one))]
