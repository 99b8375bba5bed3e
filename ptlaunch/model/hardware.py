"""What a node knows of its GPUs, its fabric and its memory. None always means that the answer is unknown."""

from dataclasses import dataclass

from ptlaunch.model.finding import Finding, Outcome


@dataclass(frozen=True)
class MigInstance:
    uuid: str
    gpu_instance: int | None = None


@dataclass(frozen=True)
class NvSwitchFabric:
    state: int
    status: int = 0
    health: int | None = None
    health_mask: int = 0

    @property
    def is_recovering(self) -> bool:
        """The driver is getting over an NVLink error by itself, which takes it 10 to 30 s."""
        return self.health_mask >> 6 & 0b11 == 1

    @property
    def is_starting(self) -> bool:
        return self.state in (1, 2)


@dataclass(frozen=True)
class Gpu:
    """The numbers are NVML's own."""

    index: int
    """As nvidia-smi shows it."""
    uuid: str | None = None
    model: str | None = None
    error: int | None = None
    """With which NVML said that it cannot reach the GPU."""
    instances: tuple[MigInstance, ...] | None = None
    """None if it is not partitioned."""
    percent: int | None = None
    memory_used: int | None = None
    memory_total: int | None = None
    recovery_action: int | None = None
    remap_failed: bool | None = None
    remap_pending: bool | None = None
    retirement_pending: bool | None = None
    repair_pending: bool | None = None
    ecc_errors: int | None = None
    """Uncorrected, since the driver was loaded."""
    sram_is_worn: bool | None = None
    fabric: NvSwitchFabric | None = None
    active_links: int | None = None
    clock_reasons: int | None = None
    pcie_width: int | None = None
    pcie_full_width: int | None = None
    compute_mode: int | None = None

    @property
    def fabric_in_use(self) -> NvSwitchFabric | None:
        """MIG turns NVLink off, and may leave the fabric starting for ever."""
        return self.fabric if self.instances is None else None

    def is_hit_by(self, xid: "Xid") -> bool:
        """Under MIG, the driver may report the Xids of other jobs' instances too."""
        own = {instance.gpu_instance for instance in self.instances or ()}
        is_of_another = xid.gpu_instance is not None and own and not own & {xid.gpu_instance, None}
        return self.index == xid.gpu_index and not is_of_another

    @property
    def label(self) -> str:
        return f"GPU {self.index} ({self.uuid or 'UUID unknown'})"


@dataclass(frozen=True)
class Xid:
    """The driver's report of an error."""

    number: int
    gpu_index: int
    gpu_instance: int | None = None
    """None if it is of the whole GPU."""


@dataclass(frozen=True)
class Port:
    """Of an InfiniBand, RoCE or EFA adapter."""

    name: str
    """As NCCL writes it: `mlx5_0:1`."""
    is_active: bool
    rate: float | None = None
    """In Gb/s."""
    layer: str = ""
    physical_state: str = ""
    times_down: int | None = None
    recoveries: int | None = None


@dataclass(frozen=True)
class Fabric:
    ports: tuple[Port, ...] = ()
    has_device_files: bool = False
    lockable_bytes: int | None = None
    """None if there is no limit on locked memory."""


@dataclass(frozen=True)
class MemoryUse:
    used: int
    """Without the cached files that the kernel would drop first."""
    limit: int

    @property
    def share(self) -> float:
        return self.used / max(1, self.limit)


@dataclass(frozen=True)
class HealthResult:
    """What a node has found out about itself, before an attempt or after a failure."""

    fault: Outcome | None = None
    may_stay: bool = False
    """The node is used again whatever it or its workers have found: a restart cures that, or the user says so."""
    faulty_gpus: tuple[str, ...] = ()
    """By UUID."""
    remarks: tuple[str, ...] = ()
    """Evidence for a failure that is not the hardware's."""
    broken_link: Finding | None = None
    """A port of its fabric went down during the attempt."""
    ports: tuple[Port, ...] = ()
