"""When a run stood still, and what each trouble has cost it."""

import bisect
import re
from collections import defaultdict
from collections.abc import Iterator

from ptlaunch.diagnosis.catalogue import SLOW
from ptlaunch.explain.history import track
from ptlaunch.explain.history.account import Account
from ptlaunch.explain.history.records import Period, Sighting
from ptlaunch.model.finding import STALLS
from ptlaunch.model.training import Loss

_WAITED = re.compile(r"(?:waited|worked for) (\d{1,9}) s")
_SHARE = re.compile(r"(\d{1,2})% of (?:its|the) time")
"""Files of 0.2.0 have a stall's start and a slowness's cost only in the finding's words."""
_SLOW_AT_LEAST = 0.09


class Costs:
    def __init__(self, account: Account) -> None:
        self._account = account
        ends = (attempt.ended_at for attempt in account.attempts) if account.has_clock else ()
        self._ends = [*sorted(end for end in ends if end is not None), account.end]
        self.stalls = track.union(self._stalls())
        """From the last sign of progress on, by the lead's clock."""
        self.losses = sorted([*self._of_restarts(), *self._of_slowness()], key=lambda loss: -loss.seconds)
        self.by_host: dict[str | None, float] = defaultdict(float)
        for loss in self.losses:
            self.by_host[loss.host] += loss.seconds

    def of(self, sighting: Sighting) -> float:
        """The seconds that a stall or a slowness has taken."""
        finding = sighting.finding
        if finding.code in STALLS:
            return sum(end - start for start, end in track.union(self._spans_of_a_stall(sighting)))
        if finding.code not in SLOW:
            return 0.0
        stated = _SHARE.search(finding.message)
        share = finding.cost or (int(stated[1]) / 100 if stated else _SLOW_AT_LEAST)
        return share * sum(self._end_of(period, period.started_at) - period.started_at for period in sighting.periods)

    def _end_of(self, period: Period, start: float) -> float:
        """A trouble with no end of its own has lasted as long as its attempt."""
        end_of_the_attempt = self._ends[min(bisect.bisect_left(self._ends, start), len(self._ends) - 1)]
        return max(start, period.ended_at or end_of_the_attempt)

    def _stalls(self) -> Iterator[tuple[float, float]]:
        for sighting in self._account.sightings:
            if sighting.finding.code in STALLS:
                yield from self._spans_of_a_stall(sighting)

    def _spans_of_a_stall(self, sighting: Sighting) -> Iterator[tuple[float, float]]:
        waited = _WAITED.search(sighting.finding.message)
        for period in sighting.periods:
            if period.began_at or waited:
                start = period.began_at or period.started_at - int(waited[1] if waited else 0)
                yield start, self._end_of(period, start)

    def _of_restarts(self) -> list[Loss]:
        """Without a launcher's own account, only the hang and the time between two attempts are known."""
        if recorder := self._account.recorder:
            return list(recorder.losses)
        attempts, by_cause = self._account.attempts, defaultdict(list)
        hangs = {end: end - start for start, end in self.stalls}
        for attempt, later in zip(attempts, [*attempts[1:], None], strict=False):
            if attempt.ending not in ("succeeded", None) and attempt.ended_at is not None:
                between = (later.started_at or 0.0) - attempt.ended_at if later else 0.0
                cause = (attempt.cause.code, attempt.cause.host) if attempt.cause else (attempt.ending or "", None)
                by_cause[cause].append(max(0.0, between) + hangs.get(attempt.ended_at, 0.0))
        return [Loss(code, host, len(each), sum(each)) for (code, host), each in by_cause.items()]

    def _of_slowness(self) -> list[Loss]:
        """And of stalls that passed."""
        by_cause: dict[tuple[str, str | None], list[tuple[int, float]]] = defaultdict(list)
        for sighting in self._account.sightings:
            has_passed = any(period.ended_at for period in sighting.periods)
            if (sighting.finding.code in SLOW or has_passed) and (seconds := self.of(sighting)):
                by_cause[sighting.finding.code, sighting.finding.host].append((sighting.count, seconds))
        return [
            Loss(code, host, sum(times for times, _ in each), sum(seconds for _, seconds in each))
            for (code, host), each in by_cause.items()
        ]
