"""Runs the three rules over one attempt: which ranks to profile, when, and what to tell of it."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from ptlaunch.diagnosis.slow import evidence, slow_input, slowdown, straggler
from ptlaunch.diagnosis.slow.suspicions import LEAST_STEPS, JobWindow, Over, Rule, Suspicion
from ptlaunch.model.finding import Finding
from ptlaunch.model.pace import Profiles
from ptlaunch.model.training import Training

_SHORTEST = 1.5
_LONGEST = 24.0
"""A profile's length, in windows."""
_PAUSES = (0, 3, 6, 12, 24, 60)
"""In windows, after each profile in a row that confirms nothing."""
_MUCH_STRONGER = 2.0
_UNEVEN = 0.04
"""A jitter that could hide a rank that is 20% slower."""


@dataclass(frozen=True)
class ProfileOrder:
    suspicions: tuple[Suspicion, ...]
    windows: float

    @property
    def ranks(self) -> set[int]:
        return {rank for suspicion in self.suspicions for rank in suspicion.ranks}


@dataclass(frozen=True)
class _Cleared:
    times: int
    until: int
    strength: float


class SlowJobRules:
    def __init__(self) -> None:
        self._stragglers = straggler.Stragglers()
        self._slowdown = slowdown.Slowdown()
        # A slowdown comes last, since either of the others may explain it.
        self._rules: dict[str, Rule] = {
            straggler.CODE: self._stragglers,
            slow_input.CODE: slow_input.SlowInput(),
            slowdown.CODE: self._slowdown,
        }
        self._windows = 0
        self._length = _SHORTEST
        self._cleared: dict[tuple[str, int | None], _Cleared] = {}
        self.findings: list[Finding] = []
        """Those whose trouble lasts."""
        self.own_gpu_share = 0.0
        """For how much of its time an NCCL rank waits when no other rank holds it up."""

    def take(self, window: JobWindow) -> list[Over]:
        if not window.has_moved:
            return []
        self._windows += 1
        ended = [over for rule in self._rules.values() if (over := rule.take(window))]
        self._remember(ended)
        suspected = {suspicion.key for rule in self._rules.values() for suspicion in rule.suspicions()}
        self._cleared = {key: cleared for key, cleared in self._cleared.items() if key in suspected}
        if not suspected:
            self._length = _SHORTEST
        on_nccl = [rank for rank in window.ranks.values() if rank.nccl]
        stragglers = self._stragglers.ranks
        last = [rank for rank in on_nccl if rank.rank in stragglers] or on_nccl
        self.own_gpu_share = statistics.median_low(rank.waiting for rank in last) if last else 0.0
        return ended

    def due(self) -> ProfileOrder | None:
        firsts = (next(filter(self._is_due, rule.suspicions()), None) for rule in self._rules.values())
        suspicions = tuple(filter(None, firsts))
        return ProfileOrder(suspicions, self._length) if suspicions else None

    def _is_due(self, suspicion: Suspicion) -> bool:
        cleared = self._cleared.get(suspicion.key)
        return not cleared or self._windows >= cleared.until or suspicion.strength >= _MUCH_STRONGER * cleared.strength

    def judge(self, order: ProfileOrder, found: Profiles, training: Training | None = None) -> list[Finding | Over]:
        news = [one for suspicion in order.suspicions if (one := self._judge(suspicion, found))]
        news = [evidence.with_steps(one, training) if isinstance(one, Finding) else one for one in news]
        was_too_short = any(0 < profile.steps < LEAST_STEPS or profile.jitter > _UNEVEN for profile in found.ranks)
        self._length = min(2 * self._length, _LONGEST) if was_too_short else _SHORTEST
        self._remember(news)
        return news

    def _judge(self, suspicion: Suspicion, found: Profiles) -> Finding | Over | None:
        rule = self._rules[suspicion.code]
        if suspicion.key not in {current.key for current in rule.suspicions()}:
            return None
        if rule is self._slowdown and any(map(self._is_due, self._rules[slow_input.CODE].suspicions())):
            return None
        news = rule.judge(suspicion, found)
        if news:
            self._cleared.pop(suspicion.key, None)
        else:
            self._clear(suspicion)
        if isinstance(news, Finding) and rule is not self._slowdown:
            self._slowdown.excuse()
        return news

    def _remember(self, news: Sequence[Finding | Over]) -> None:
        for one in news:
            if isinstance(one, Over):
                ended = (one.finding.code, one.finding.rank)
                self.findings = [known for known in self.findings if (known.code, known.rank) != ended]
            else:
                self.findings.append(one)

    def _clear(self, suspicion: Suspicion) -> None:
        times = self._cleared[suspicion.key].times if suspicion.key in self._cleared else 0
        pause = _PAUSES[min(times, len(_PAUSES) - 1)]
        self._cleared[suspicion.key] = _Cleared(times + 1, self._windows + pause, suspicion.strength)
