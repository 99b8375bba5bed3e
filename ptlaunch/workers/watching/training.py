"""Gives the meter of an attempt what it needs from this node's ranks."""

import time
from collections.abc import Sequence

from ptlaunch.diagnosis.training import numerics
from ptlaunch.diagnosis.training.meter import Meter, Moment, Sight
from ptlaunch.model.numerics import Numerics
from ptlaunch.model.training import Training
from ptlaunch.workers.rank import Rank
from ptlaunch.workers.watching.sources import Sources


class TrainingWatcher:
    def __init__(self, checks_numerics: bool, is_the_leads: bool) -> None:
        self._checks_numerics = checks_numerics
        self._is_the_leads = is_the_leads
        self._meter = Meter(time.monotonic())
        self._sources = Sources()
        self.training = Training()
        self.numerics: Numerics | None = None
        self.stall_is_reported = False

    def look(self, ranks: Sequence[Rank], trains: bool, is_ending: bool) -> None:
        sights = []
        for rank in ranks:
            if steps := rank.step_reader:
                steps.read()
                sample = rank.recent_stack(self._meter.awaits_a_step)
                evaluates = bool(sample and self._meter.lacks_a_step and self._sources.is_in_an_evaluation(sample))
                sights.append(Sight(rank.rank, steps.times, sample, rank.works_without_moving, evaluates))
        still = min((rank.still for rank in ranks if rank.alive), default=0.0)
        stalled_for = still if self.stall_is_reported else None
        self._meter.take(Moment(time.monotonic(), time.time(), sights, trains, is_ending, stalled_for))
        self.training = self._meter.training
        if self._checks_numerics:
            self.numerics = numerics.of_a_node(((one.rank, one.times.count) for one in sights), self._is_the_leads)
