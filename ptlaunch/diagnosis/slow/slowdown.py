"""`slowdown`: the job's rate has fallen well below its own earlier rate."""

import math
import statistics
from collections import Counter, deque

from ptlaunch.diagnosis.slow import changes, evidence, profiles
from ptlaunch.diagnosis.slow.suspicions import LEAST_STEPS, TO_END, TO_SUSPECT, JobWindow, Over, Suspicion
from ptlaunch.model import phrases
from ptlaunch.model.finding import Finding
from ptlaunch.model.pace import Profiles

CODE = "slowdown"
_WORTH_A_LOOK = 0.7
"""A window counts whole operations, so its rate is coarse."""
_SLOW = 0.6
_RECOVERED = 0.8
_MOSTLY_ASIDE = 0.3
_BINS_FOR_A_FACTOR_OF_E = 200
_HINT = "start with what has changed; `ptlaunch stacks --sample 10s` shows where every rank's time goes now"


class _Usual:
    """The upper quartile of all rates so far, in memory that does not grow with their number."""

    def __init__(self) -> None:
        self._bins: Counter[int] = Counter()

    def add(self, rate: float) -> None:
        self._bins[round(math.log(rate) * _BINS_FOR_A_FACTOR_OF_E)] += 1

    @property
    def rate(self) -> float:
        """0 while there is none."""
        faster = 0
        for number in sorted(self._bins, reverse=True):
            faster += self._bins[number]
            if faster >= self._bins.total() / 4:
                return math.exp(number / _BINS_FOR_A_FACTOR_OF_E)
        return 0.0


class Slowdown:
    def __init__(self) -> None:
        self._usual = _Usual()
        self._rates: deque[float] = deque(maxlen=max(TO_SUSPECT, TO_END))
        self._first = self._latest = JobWindow()
        self._excused_rate = math.inf
        self._windows_to_excuse = 0
        self._reported: Finding | None = None

    def excuse(self) -> None:
        """Another finding explains the present rate, so only a further fall is news. It may have come early on."""
        self._windows_to_excuse = TO_SUSPECT
        self._excused_rate = self._rates[-1] if self._rates else math.inf

    def take(self, window: JobWindow) -> Over | None:
        rates = [rank.rate for rank in window.ranks.values() if rank.rate]
        if not rates:
            return None
        self._rates.append(statistics.median_low(rates))
        self._first = self._first if self._first.ranks else window
        self._latest = window
        usual = self._usual.rate
        has_recovered = statistics.fmean(self._rates) >= _RECOVERED * usual and min(self._rates) >= _SLOW * usual
        if has_recovered:
            self._excused_rate = math.inf
        if self._windows_to_excuse:
            self._windows_to_excuse -= 1
            self._excused_rate = min(self._excused_rate, self._rates[-1])
        if not self._reported and len(self._rates) >= TO_SUSPECT:
            self._usual.add(statistics.fmean(self._rates))  # the mean evens out steps that are as long as a window
        if not (self._reported and has_recovered):
            return None
        ended, self._reported = self._reported, None
        return Over(ended, f"the slowdown is over: the job makes {phrases.rate(self._rates[-1])} collectives a second")

    @property
    def _expected(self) -> float:
        return min(self._usual.rate, self._excused_rate)

    def suspicions(self) -> list[Suspicion]:
        latest = list(self._rates)[-TO_SUSPECT:]
        if self._reported or len(latest) < TO_SUSPECT or max(latest) >= _WORTH_A_LOOK * self._expected:
            return []
        busiest = min((rank for rank in self._latest.ranks.values() if rank.rate), key=lambda rank: rank.waiting)
        return [Suspicion(CODE, None, self._usual.rate / max(latest), (busiest.rank,), asks_every_node=True)]

    def judge(self, suspicion: Suspicion, found: Profiles) -> Finding | None:
        profile, window = found.of(suspicion.ranks[0]), self._latest.ranks.get(suspicion.ranks[0])
        if not (profile and profile.ordinary_rate and profile.steps >= LEAST_STEPS and window and window.rate):
            return None
        rate = profile.ordinary_rate * self._rates[-1] / window.rate  # a rank may be in more groups than most
        if rate >= _SLOW * self._expected or profiles.aside_share(found, profile) >= _MOSTLY_ASIDE:
            return None
        lines = [*changes.between(self._first, self._latest), *evidence.of_throttling(found.throttling)]
        lines += evidence.of_starving(profile)
        if top := profiles.top_line(found, profile.stacks):
            lines.append(f"{profile.label} now spends {top[1]:.0%} of its time at {top[0]}")
        usual = self._usual.rate
        message = (
            f"the job runs at {rate / usual:.0%} of its earlier rate:"
            f" {phrases.rate(rate)} collectives a second, down from {phrases.rate(usual)}"
        )
        self._reported = Finding(CODE, message, _HINT, tuple(lines), "warning", cost=round(1 - rate / usual, 3))
        return self._reported
