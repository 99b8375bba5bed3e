"""Steps, saves, and what an attempt's time was used for."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum

from ptlaunch.model.numerics import NonFinite, Replica

STEPS_UNTIL_NUMBERED = 3
"""The probe reads the job's own step number in so many steps."""


class Use(str, Enum):
    """The keys of `seconds_by_use`."""

    USEFUL = "useful"
    REDONE = "redone"
    STARTING = "starting"
    COMPILING = "compiling"
    SAVING = "saving"
    STALLED = "stalled"
    RECOVERING = "recovering"
    WAITING = "waiting"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Notes:
    """What a probe has noted in its step file. Times are seconds since the epoch."""

    steps_before: int | None = None
    """The job's own step number when the process began."""
    had_state: bool = False
    """Its optimizer had some before the first step, so it was restored."""
    changed_optimizer: bool = False
    """A later optimizer has taken the place of the first, or that one was reset."""
    saved_after: int | None = None
    saved_at: float | None = None
    saved_to: int = 0
    """A checksum of the path."""
    loaded_from: float | None = None
    """When the newest file was written that it loaded before its first steps."""
    non_finite: NonFinite | None = None
    replicas: tuple[Replica, ...] = ()


@dataclass(frozen=True)
class Count:
    """One process's step file. Its times are by the monotonic clock."""

    steps: int = 0
    first_at: float = 0.0
    last_at: float = 0.0
    notes: Notes = Notes()


@dataclass(frozen=True)
class RankSteps:
    """For `status` and the metrics."""

    in_attempt: int
    own_number: int | None = None
    seconds: float | None = None
    """Of a usual step."""
    save_age: float | None = None

    @property
    def number(self) -> int:
        return self.in_attempt if self.own_number is None else self.own_number


@dataclass(frozen=True)
class Save:
    steps: int
    """Of its attempt, before it."""
    at: float
    """Seconds since the epoch."""
    until: float
    """By then it was written: the next step had ended, or nothing more was seen."""
    path: int = 0
    """A checksum."""


@dataclass(frozen=True)
class Spent:
    """An attempt's seconds."""

    importing: float = 0.0
    """Until a rank showed that it trains."""
    preparing: float = 0.0
    """From then until the first step, if any came."""
    first_compiling: float = 0.0
    """Before the first step."""
    stepping: float = 0.0
    compiling: float = 0.0
    saving: float = 0.0
    evaluating: float = 0.0
    stalled: float = 0.0
    ending: float = 0.0
    """From a failure, or the order to stop."""
    unknown: float = 0.0

    @property
    def total(self) -> float:
        return float(sum(vars(self).values()))


@dataclass(frozen=True)
class Training:
    """How far an attempt has come, as one node or the whole job has seen it."""

    steps: int = 0
    steps_before: int | None = None
    had_state: bool = False
    loaded_from: float | None = None
    save: Save | None = None
    """The latest."""
    step_seconds: float | None = None
    """Of a usual step."""
    is_regular: bool = False
    unexplained: float = 0.0
    """Seconds without a step, and without a sign that a rank saves, evaluates or compiles."""
    spent: Spent = Spent()
    changed_optimizer: bool = False
    """So an optimizer's step number is not the job's."""

    @property
    def number(self) -> int:
        """Of its last step: the job's own, if that is known."""
        return (self.steps_before or 0) + self.steps


@dataclass(frozen=True)
class Loss:
    """What the attempts cost that ended for one reason on one host."""

    code: str
    host: str | None
    times: int
    seconds: float


@dataclass(frozen=True)
class Ledger:
    seconds: Mapping[Use, float]
    losses: tuple[Loss, ...]
    lost: float
    """To stalls and restarts, with the steps and the compiling that were done again."""
    is_whole: bool
    """No more than that can have been lost."""
