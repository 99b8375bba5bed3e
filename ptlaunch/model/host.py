"""Facts about this node."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from ptlaunch.model.hardware import Gpu


class DriverTrouble(Enum):
    BROKEN = auto()
    ABSENT = auto()
    """It is not loaded or has no GPUs, which is also what a CPU node and the toolkit's stub say."""
    UNKNOWN = auto()
    """It will not tell this process, or the process that asks could not start or died."""


@dataclass(frozen=True)
class Gpus:
    visible: int = 0
    present: int = 0
    driver: str | None = None
    error: str | None = None
    trouble: DriverTrouble = DriverTrouble.BROKEN
    """The kind of `error`, if there is one."""
    own: tuple[Gpu, ...] = ()
    """The visible ones, in CUDA's order."""
    devices: tuple[Gpu, ...] = ()
    """Those that are present."""
    listed: int = 0
    """By NVML, with those that the container is denied."""
    newest_cuda: int | None = None
    """That the driver supports: 12080 for 12.8."""
    has_device_files: bool = False


@dataclass(frozen=True)
class TorchBuild:
    version: str
    accelerator: str | None
    """`cuda`, `hip` or `xpu`."""
    options: frozenset[str]
    """The options that its torchrun knows."""
    cuda: str | None = None
    """The version that it was built for."""


@dataclass(frozen=True)
class HostFacts:
    hostname: str
    python: str
    torch: TorchBuild | None
    gpus: Gpus
    cpus: int
    """CPUs in the affinity mask."""
    cpu_quota: float | None
    shm_bytes: int | None
    interfaces: tuple[str, ...]
    foreign_accelerator: bool = False
    """There is a device that torch can use and NVML cannot see."""
    counted_by_torch: int | None = None
    """Such devices, if their number was needed."""
    cpu_request: float | None = None
    """What its cgroup's weight stands for, if Kubernetes set it."""
    nccl_settings: Mapping[str, str] = field(default_factory=dict)
    """From the environment and from NCCL's files."""

    @property
    def usable_cpus(self) -> int:
        """The whole CPUs that both the affinity and the quota allow."""
        return self.cpus if self.cpu_quota is None else max(1, min(self.cpus, int(self.cpu_quota)))


@dataclass(frozen=True)
class MemoryState:
    oom_kills: int | None = None
    limit: int | None = None
    shm_total: int | None = None
    shm_free: int | None = None
