"""`straggler`: the rank that the others wait for, step after step."""

import statistics
from collections import deque
from dataclasses import dataclass

from ptlaunch.diagnosis.slow import evidence, lags
from ptlaunch.diagnosis.slow.comparison import Comparison
from ptlaunch.diagnosis.slow.lags import Lag
from ptlaunch.diagnosis.slow.lateness import Lateness
from ptlaunch.diagnosis.slow.suspicions import TO_SUSPECT, JobWindow, Over, Suspicion
from ptlaunch.model import phrases
from ptlaunch.model.finding import Finding
from ptlaunch.model.pace import Profiles

CODE = "straggler"
_LEAST_COST = 0.09
_BEYOND_LUCK = 0.2
_SIGMAS_BY_ITSELF = 4.0
_SIGMAS_TO_CONFIRM = 1.5
"""For a profile that is the only evidence, and for one that confirms what the windows or an earlier one have shown."""
_MANY_STEPS = 25
"""A profile with fewer is no evidence by itself."""
_ABOUT_AS_LATE = 0.6
_MAY_HAVE_CAUGHT_UP = 0.6
"""Of the lag at which it was reported."""
_MOST_SUSPECTS = 8
_SURE = 4
_HINT = "if only this rank runs that line, or it has more data, even out the work; if not, check or replace its node"


@dataclass(frozen=True)
class _Reported:
    finding: Finding
    peer: int
    alike: frozenset[int]
    """The ranks that were about as late, the suspect among them."""
    lag: float
    peers_run_ahead: bool
    has_quick_steps: bool


class Stragglers:
    def __init__(self) -> None:
        self._window = JobWindow()
        self._lags: deque[dict[int, Lag]] = deque(maxlen=TO_SUSPECT)
        self._lateness = Lateness()
        self._reported: dict[int, _Reported] = {}

    @property
    def ranks(self) -> set[int]:
        return {rank for reported in self._reported.values() for rank in reported.alike}

    def take(self, window: JobWindow) -> Over | None:
        """A window is too coarse to end a finding, so that takes a profile too."""
        self._window = window
        self._lags.append(lags.find(window))
        self._lateness.take(window)
        return None

    def suspicions(self) -> list[Suspicion]:
        return [*self._new(), *self._recovered()] if len(self._lags) == TO_SUSPECT else []

    def _new(self) -> list[Suspicion]:
        latest, known = self._lags[-1], self.ranks
        sure = self._lateness.beyond_chance
        late = [rank for rank in latest if rank not in known and (rank in sure or min(self._of(rank)) > 0)]
        late.sort(key=lambda rank: (rank not in sure, not latest[rank].is_last, -latest[rank].operations))
        return [
            Suspicion(CODE, rank, self._strength(rank), (rank, latest[rank].peer)) for rank in late[:_MOST_SUSPECTS]
        ]

    def _strength(self, rank: int) -> float:
        """One that has come beyond chance is worth a new profile at once."""
        return statistics.fmean(self._of(rank)) * (_SURE if rank in self._lateness.beyond_chance else 1)

    def _recovered(self) -> list[Suspicion]:
        return [
            Suspicion(CODE, rank, 1.0, (rank, reported.peer))
            for rank, reported in self._reported.items()
            if self._lag(rank, reported.peers_run_ahead) < _MAY_HAVE_CAUGHT_UP * reported.lag
            and (reported.has_quick_steps or reported.peers_run_ahead or rank not in self._lateness.beyond_chance)
        ]

    def _of(self, rank: int) -> list[float]:
        return [window[rank].operations if rank in window else 0.0 for window in self._lags]

    def _lag(self, rank: int, peers_run_ahead: bool) -> float:
        """Peers that never wait run far ahead, and that distance stays. Then only its growth is trouble."""
        latest = self._of(rank)
        return latest[-1] - latest[0] if peers_run_ahead else statistics.fmean(latest)

    def judge(self, suspicion: Suspicion, found: Profiles) -> Finding | Over | None:
        suspect, peer = map(found.of, suspicion.ranks)
        if not (suspect and peer):
            return None
        is_reported = suspect.rank in self._reported
        has_many_steps = min(suspect.steps, peer.steps) >= _MANY_STEPS
        is_shown = is_reported or suspect.rank in self._lateness.beyond_chance
        pair = Comparison(found, suspect, peer, _SIGMAS_TO_CONFIRM if is_shown else _SIGMAS_BY_ITSELF)
        if not (pair.is_sound and (is_shown or has_many_steps)):
            return None
        return self._judge_recovery(pair) if is_reported else self._judge_new(pair, found)

    def _judge_recovery(self, pair: Comparison) -> Over | None:
        rank = pair.suspect.rank
        cost = pair.lower_rate() if self._reported[rank].peers_run_ahead else self._cost(pair, is_surely_later=True)
        if cost >= _LEAST_COST / 2:
            return None
        return Over(self._reported.pop(rank).finding, f"rank {rank} is no longer a straggler: it keeps up again")

    def _judge_new(self, pair: Comparison, found: Profiles) -> Finding | None:
        suspect = pair.suspect
        throttling = evidence.of_throttling(one for one in found.throttling if one.host == suspect.host)
        cost = self._cost(pair, self._is_surely_later(suspect.rank))
        is_harmless = evidence.gpu_is_kept_busy(suspect) or _is_the_schedulers_luck(pair, cost)
        if cost < _LEAST_COST or (is_harmless and not throttling):
            return None
        runs_ahead, alike = self._falling_behind(pair) >= _LEAST_COST, self._about_as_late(suspect.rank)
        lines = [*pair.where_it_spends_more(), *([] if runs_ahead else pair.where_the_peer_waits()), *throttling]
        lines += evidence.of_starving(suspect)
        if others := alike - {suspect.rank}:
            lines.append(f"about as late: {phrases.numbered('rank', others)}")
        message = f"the other ranks wait for {suspect.label}, which costs the job about {cost:.0%} of its time"
        place = (suspect.rank, suspect.node_rank, suspect.host)
        finding = Finding(CODE, message, _HINT, tuple(lines), "warning", *place, cost=round(cost, 3))
        lag = self._lag(suspect.rank, runs_ahead)
        self._reported[suspect.rank] = _Reported(
            finding, pair.peer.rank, alike, lag, runs_ahead, suspect.steps >= _MANY_STEPS
        )
        return finding

    def _cost(self, pair: Comparison, is_surely_later: bool) -> float:
        """The share of the job's time that it would save."""
        cost = pair.extra_wait()
        window = self._window.ranks.get(pair.suspect.rank)
        if window and window.nccl and is_surely_later and not pair.suspect_waits_more:
            cost = max(cost, pair.extra_at_one_line(), self._falling_behind(pair))
        return 0.0 if pair.in_a_loader_like_the_peers() >= cost / 2 else cost - pair.aside

    def _is_surely_later(self, rank: int) -> bool:
        """By more than the nodes' moments can be apart."""
        window, lag = self._window, self._lags[-1][rank]
        if window.hosts[rank] == window.hosts[lag.peer]:
            return True
        error = window.errors[rank] + window.errors[lag.peer]
        return lag.operations > 2 * error * (window.ranks[lag.peer].rate or 0.0)

    def _falling_behind(self, pair: Comparison) -> float:
        """For a peer that never reads a result, and so runs ahead."""
        lag = self._lags[-1].get(pair.suspect.rank)
        if not (lag and lag.peers_operations):
            return 0.0
        return min(self._lag(pair.suspect.rank, peers_run_ahead=True) / lag.peers_operations, pair.lower_rate())

    def _about_as_late(self, rank: int) -> frozenset[int]:
        least, group = _ABOUT_AS_LATE * statistics.fmean(self._of(rank)), self._lags[-1][rank].group
        in_its_group = (other for other, lag in self._lags[-1].items() if lag.group == group)
        return frozenset(other for other in in_its_group if other == rank or min(self._of(other)) >= least)


def _is_the_schedulers_luck(pair: Comparison, cost: float) -> bool:
    """On a busy machine, one rank can share its core with a neighbour for most of a minute."""
    unexplained = cost - max(0.0, pair.suspect.starved - pair.peer.starved)
    return cost < _BEYOND_LUCK and unexplained < _LEAST_COST / 2
