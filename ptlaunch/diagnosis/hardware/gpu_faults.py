"""Weighs the signs on a node's GPUs together with what its workers died of."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ptlaunch.diagnosis.hardware import gpu_health
from ptlaunch.diagnosis.hardware.gpu_health import Kind, Sign
from ptlaunch.model import exits
from ptlaunch.model.finding import Finding, Outcome
from ptlaunch.model.hardware import Gpu, HealthResult
from ptlaunch.model.job import Failure
from ptlaunch.model.ranks import SAMPLING_LAG

_MOST_REMARKS = 3
_OUTLIVED = 2 * SAMPLING_LAG


@dataclass(frozen=True)
class FailedAttempt:
    """Of a failed attempt, on one node."""

    failures: Sequence[Failure] = ()
    gpu_of: Mapping[int, Gpu] = field(default_factory=dict)
    """Each rank's GPU, going by its local rank."""
    communicated_at: float = -math.inf
    """When its ranks were last seen to go on with their collectives."""

    def may_follow_from(self, xid_at: float) -> bool:
        """An Xid that the ranks outlived has no part in their failure, unless that is the GPU's too."""
        return self.communicated_at <= xid_at + _OUTLIVED or any(f.outcome.is_a_node_fault for f in self.failures)


def of_gpus(signs: Sequence[Sign], failed_attempt: FailedAttempt, host: str) -> HealthResult:
    gpu_of = failed_attempt.gpu_of
    causes = [failure.outcome.cause for failure in failed_attempt.failures if failure.outcome.cause]
    met = next((cause for cause in causes if cause.code == "gpu-fault"), None)
    contained = [sign for sign in signs if sign.kind is Kind.CONTAINED or (met and sign.kind is Kind.OF_A_LINK)]
    faulty = [sign for sign in signs if sign.kind is Kind.FAULTY and not _is_part_of(sign, contained)]
    if finding := gpu_health.fault([*faulty, *contained], host):
        first = (faulty or contained)[0].gpu
        user = next((rank for rank, gpu in gpu_of.items() if gpu.index == first.index), None)
        finding = replace(finding, rank=met.rank if met else user)
        if met:
            finding = finding.adding(met.message, *met.evidence)
        return HealthResult(Outcome(exits.FAULTY_NODE, finding), not faulty, _uuids([sign.gpu for sign in faulty]))
    if met and met.rank is not None and met.rank in gpu_of:
        gpu = gpu_of[met.rank]
        finding = met.adding(f"going by its local rank it used {gpu.label}, in which NVML finds no fault")
        return HealthResult(Outcome(exits.FAULTY_NODE, finding), faulty_gpus=_uuids([gpu]))
    return HealthResult(remarks=_remarks(signs, host))


def _is_part_of(sign: Sign, contained: Sequence[Sign]) -> bool:
    """A contained error counts as an uncorrected one too."""
    return sign.is_of_ecc and any(x.gpu.index == sign.gpu.index and x.kind is Kind.CONTAINED for x in contained)


def _uuids(gpus: Sequence[Gpu]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(gpu.uuid for gpu in gpus if gpu.uuid))


def _remarks(signs: Sequence[Sign], host: str) -> tuple[str, ...]:
    of_the_script = [sign for sign in signs if sign.kind is Kind.SCRIPTS][:_MOST_REMARKS]
    return tuple(
        f"on {sign.gpu.label} of {host}, {sign.text}; that is the script's doing, unless it keeps to this GPU"
        for sign in of_the_script
    )


def broken_driver(error: str, host: str) -> Finding:
    hint = "run nvidia-smi there, then repair or avoid the node"
    return Finding("gpu-driver", f"the GPU driver on {host} has stopped working", hint, (error,), host=host)
