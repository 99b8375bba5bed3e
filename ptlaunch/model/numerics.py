"""What --check-numerics has seen of a rank's tensors. Steps are counted within the attempt."""

from dataclasses import dataclass
from typing import Literal

DIGITS_OF_A_SUM = 4


@dataclass(frozen=True)
class NonFinite:
    step: int
    clean_at: int
    """The step at which the same check last found nothing."""
    all_clean_at: int
    """The step at which all parameters were last checked."""
    what: Literal["gradients", "weights"]
    parameter: str = ""
    in_own_gradient: bool | None = None
    """It was there before DDP's all-reduce. None if that was not seen."""

    @property
    def is_of_one_step(self) -> bool:
        return self.clean_at >= self.step - 1


@dataclass(frozen=True)
class Mark:
    """The checksums of a model's parameters, one after another, as they were after a step."""

    step: int
    sums: str
    ranks: tuple[int, ...] = ()
    """Those of one node that have these sums."""


@dataclass(frozen=True)
class Replica:
    """A DDP model."""

    key: str
    """The same on all ranks that should have equal weights."""
    size: int
    names: tuple[str, ...] = ()
    """One for each sum. Only the lead's own node reports them, since they are long."""
    marks: tuple[Mark, ...] = ()


@dataclass(frozen=True)
class RankNumerics:
    rank: int
    steps: int
    non_finite: NonFinite | None = None


@dataclass(frozen=True)
class Numerics:
    """One node's."""

    ranks: tuple[RankNumerics, ...] = ()
    replicas: tuple[Replica, ...] = ()
