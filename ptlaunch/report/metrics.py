"""A node's state as Prometheus metrics."""

import typing
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric

from ptlaunch.model.vitals import NodeState, Vitals


@dataclass(frozen=True)
class Snapshot:
    vitals: Vitals
    about: Mapping[str, str]
    seconds_by_stage: Mapping[str, float]
    finding_counts: Mapping[str, int]
    slowness: Mapping[str, bool]
    """For each finding about a slow job, whether it holds now."""

    def collect(self) -> Iterator[Metric]:
        """As prometheus_client expects of a collector."""
        yield InfoMetricFamily("ptlaunch", "The job's name, and this node's versions.", dict(self.about))
        yield from _of_the_job(self.vitals)
        yield _counter("stage_seconds", "Where this node's time has gone.", "stage", self.seconds_by_stage)
        yield _counter("findings", "Findings that this node has shown.", "code", self.finding_counts)
        yield _slowness(self.slowness)
        yield from _of_the_ranks(self.vitals)
        yield from _of_the_steps(self.vitals)


def _counter(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    family = CounterMetricFamily(f"ptlaunch_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


def _slowness(slowness: Mapping[str, bool]) -> Metric:
    family = GaugeMetricFamily("ptlaunch_slow", "1 while the job is slow in this way.", labels=["code"])
    for code, holds in slowness.items():
        family.add_metric([code], holds)
    return family


def _of_the_job(vitals: Vitals) -> Iterator[Metric]:
    states = GaugeMetricFamily("ptlaunch_state", "1 for the state that this node is in.", labels=["state"])
    for state in typing.get_args(NodeState):
        states.add_metric([state], state == vitals.state)
    yield states
    yield GaugeMetricFamily("ptlaunch_nodes", "Nodes in this node's attempt; 0 if it is in none.", vitals.nnodes)
    yield CounterMetricFamily("ptlaunch_attempts", "Attempts that the job has begun.", vitals.attempts)
    yield CounterMetricFamily("ptlaunch_restarts", "Restarts used, of --max-restarts.", vitals.restarts)
    yield GaugeMetricFamily("ptlaunch_restarts_left", "Restarts that are left.", vitals.restarts_left)
    meaning = "Time since any rank of this node moved on, as by a collective."
    yield GaugeMetricFamily("ptlaunch_since_progress_seconds", meaning, vitals.still)


def _of_the_ranks(vitals: Vitals) -> Iterator[Metric]:
    rates = GaugeMetricFamily("ptlaunch_rank_collectives_per_second", "A rank's recent rate.", labels=["rank"])
    shares = GaugeMetricFamily(
        "ptlaunch_rank_time_ratio", "A rank's recent shares of time.", labels=["rank", "activity"]
    )
    for rank, pace in vitals.paces:
        if pace.rate is not None:
            rates.add_metric([str(rank)], pace.rate)
        for activity, share in pace.shares.items():
            shares.add_metric([str(rank), activity], share)
    yield rates
    yield shares


def _of_the_steps(vitals: Vitals) -> Iterator[Metric]:
    gauges = (
        ("steps", "The job's own step number on a rank, or else its steps in this attempt.", "number"),
        ("step_seconds", "The time for a usual step.", "seconds"),
        ("save_age_seconds", "Time since a rank last saved.", "save_age"),
    )
    for name, meaning, field in gauges:
        family = GaugeMetricFamily(f"ptlaunch_rank_{name}", meaning, labels=["rank"])
        for rank, steps in vitals.steps:
            if (value := getattr(steps, field)) is not None:
                family.add_metric([str(rank)], value)
        yield family
