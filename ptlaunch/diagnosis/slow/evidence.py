"""Lines that more than one of the findings has."""

from collections.abc import Iterable
from dataclasses import replace

from ptlaunch.diagnosis.hardware import gpu_health
from ptlaunch.diagnosis.slow import profiles
from ptlaunch.model import phrases
from ptlaunch.model.finding import Finding
from ptlaunch.model.pace import Profile, Profiles, Throttling
from ptlaunch.model.training import Training

_THROTTLED = 0.1
_STARVED = 0.2
_MOST_NODES = 3
_BUSY_GPU = 98


def with_steps(finding: Finding, training: Training | None) -> Finding:
    if not (training and training.step_seconds and finding.cost):
        return finding
    now, lost = training.step_seconds, training.step_seconds * finding.cost
    line = (
        f"at step {training.number}, steps take {phrases.step_time(now)}, of which this costs {phrases.step_time(lost)}"
    )
    return replace(finding, evidence=(line, *finding.evidence))


def of_throttling(throttling: Iterable[Throttling]) -> list[str]:
    braked = [lines for lines in map(_of_one_node, throttling) if lines]
    more = [f"and so on for {phrases.counted(len(braked) - _MOST_NODES, 'more node')}"] if braked[_MOST_NODES:] else []
    return [line for lines in braked[:_MOST_NODES] for line in lines] + more


def _of_one_node(throttling: Throttling) -> list[str]:
    held = [(gpu, reasons) for gpu in throttling.gpus if (reasons := gpu_health.slowdowns(gpu.clock_reasons))]
    lines = [f"the clock of {gpu.label} on {throttling.host} is held down by {reasons}" for gpu, reasons in held[:2]]
    if throttling.cpu_throttled >= _THROTTLED:
        limit = f" of {throttling.cpu_quota:g} cores" if throttling.cpu_quota else ""
        lines.append(
            f"{throttling.host} was throttled at its CPU limit{limit} in {throttling.cpu_throttled:.0%} of periods"
        )
    return lines


def of_starving(profile: Profile) -> list[str]:
    if profile.starved < _STARVED:
        return []
    return [f"rank {profile.rank} waits for a CPU core {profile.starved:.0%} of the time"]


def of_the_dataset(found: Profiles, profile: Profile) -> list[str]:
    if top := profiles.top_line(found, profile.loader_stacks):
        return [f"the loader's workers spend {top[1]:.0%} of their time at {top[0]}"]
    if top := profiles.top_line(found, (tally for tally in profile.stacks if tally.activity == "loading")):
        return [f"{top[1]:.0%} of that is at {top[0]}"]
    return []


def gpu_is_kept_busy(profile: Profile) -> bool:
    """Then whatever its main thread does overlaps the GPU's work, and costs nothing."""
    return (profile.gpu_percent or 0) >= _BUSY_GPU
