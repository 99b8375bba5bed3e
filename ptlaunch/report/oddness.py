"""Which of many ranks are worth a row of their own."""

import math
import statistics
from collections.abc import Sequence

from ptlaunch.model.pace import SAMPLES_OF_A_PACE
from ptlaunch.model.ranks import Pace, RankView

_LEAST_DIFFERENCE = 0.1
_SIGMAS = 3.5


def usual_pace(ranks: Sequence[RankView]) -> Pace | None:
    paces = [view.pace for view in ranks if view.pace]
    if not paces:
        return None
    rates = [pace.rate for pace in paces if pace.rate is not None]
    return Pace(
        rate=statistics.median(rates) if rates else None,
        waiting=statistics.median(pace.waiting for pace in paces),
        loading=statistics.median(pace.loading for pace in paces),
    )


def odd_ranks(ranks: Sequence[RankView], usual: Pace) -> list[RankView]:
    """The oddest first."""
    distances = [(_distance(view.pace, usual), view) for view in ranks if view.pace]
    return [view for distance, view in sorted(distances, key=lambda entry: -entry[0]) if distance >= 1]


def _distance(pace: Pace, usual: Pace) -> float:
    """From 1 on, it is more than sampling explains."""
    of_shares = (abs(share - usual.shares[name]) / _leeway(usual.shares[name]) for name, share in pace.shares.items())
    of_rate = abs((pace.rate or 0.0) / usual.rate - 1) / _LEAST_DIFFERENCE if usual.rate else 0.0
    return max(of_rate, *of_shares)


def _leeway(share: float) -> float:
    return max(_LEAST_DIFFERENCE, _SIGMAS * math.sqrt(max(0.0, share * (1 - share)) / SAMPLES_OF_A_PACE))
