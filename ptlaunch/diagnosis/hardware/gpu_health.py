"""What NVML's answers and the driver's Xids say of a GPU. An unknown answer says nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from ptlaunch.diagnosis.signatures import GPU_HINT
from ptlaunch.model import phrases
from ptlaunch.model.finding import Finding
from ptlaunch.model.hardware import Gpu
from ptlaunch.model.host import Gpus


class Kind(Enum):
    FAULTY = auto()
    CONTAINED = auto()
    """The hardware's doing, but a restart suffices."""
    OF_A_LINK = auto()
    """An NVLink error for which the driver's recovery action says what is needed. By itself it is only a warning."""
    WARNING = auto()
    BUSY = auto()
    """A setting or another process may be in the job's way."""
    SCRIPTS = auto()
    """Usually the application's doing."""


@dataclass(frozen=True)
class Sign:
    gpu: Gpu
    kind: Kind
    text: str
    is_of_ecc: bool = False


_ERRORS = {
    8: "it lacks power",
    11: "its interrupts do not work",
    15: "the driver has lost it",
    16: "it needs a reset",
}
_RECOVERY_ACTIONS = {
    1: (Kind.FAULTY, "a reset"),
    2: (Kind.FAULTY, "a reboot of the node"),
    3: (Kind.WARNING, "an end to its peer traffic"),
    4: (Kind.FAULTY, "draining and a reset"),
    5: (Kind.WARNING, "recovery of its IMEX domain"),
    6: (Kind.FAULTY, "a bus reset"),
    7: (Kind.FAULTY, "a reboot of the system"),
}
_SLOWDOWNS = {0x8: "a hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "the power brake"}
_FABRIC_COMPLETED, _FABRIC_UNHEALTHY, _FABRIC_LIMITED = 3, 2, 3
_NOT_SUPPORTED = 3
_NO_ACTION = 0
_PROHIBITED, _EXCLUSIVE = 2, 3
_MOST_RESERVED = 0.1
"""The driver's own share of the memory counts as used."""
_LEAST_FOREIGN_BYTES = 2**31

_XIDS_OF_A_FAULT = (46, 48, 62, 64, 79, 95, 110, 119, 120, 136, 140, 143, 155, 156, 158)
_XID_OF_NVLINK = 74
_XIDS_OF_NVLINK5 = range(144, 151)
"""About half of NVIDIA's rules for these say to ignore them. Which rule holds is not in the number."""
_XIDS_OF_THE_SCRIPT = (11, 13, 25, 31, 32, 43, 69, 80)
_XID_CONTAINED = 94
_XID_AFTER_ANOTHER = 45
_XID_OF_A_NEW_RECOVERY_ACTION = 154
XIDS_THAT_MAY_CHANGE_THE_RECOVERY_ACTION = (*_XIDS_OF_NVLINK5, _XID_OF_A_NEW_RECOVERY_ACTION)
_XID_MEANINGS = {
    13: "an exception in a kernel",
    31: "a bad memory access",
    43: "a kernel was stopped",
    48: "a double-bit ECC error",
    63: "a memory row is to be remapped",
    64: "a memory row could not be remapped",
    79: "it has fallen off the bus",
    92: "many corrected ECC errors",
    94: "a contained memory error",
    95: "an uncontained memory error",
    119: "its firmware does not answer",
    120: "its firmware has failed",
    **dict.fromkeys((_XID_OF_NVLINK, *_XIDS_OF_NVLINK5), "an NVLink error"),
}


def standing(gpus: Gpus, needs_every_gpu: bool) -> list[Sign]:
    """What one survey shows. NCCL needs a handle for every GPU, those that the job does not use too."""
    own = _whole(gpus.own)
    signs: list[Sign] = []
    for gpu in own:
        signs += (*_faults(gpu), *_of_its_fabric(gpu, needs_every_gpu), *_weaknesses(gpu))
        signs += _missing_links(gpu, gpus.devices)
    for gpu in gpus.devices:
        if gpu.error and gpu.index not in {known.index for known in own}:
            kind = Kind.FAULTY if needs_every_gpu or not own else Kind.WARNING
            signs += (replace(sign, kind=kind) for sign in _faults(gpu))
    return signs


def _whole(own: Sequence[Gpu]) -> list[Gpu]:
    """The MIG instances of one GPU share its health."""
    return list({gpu.index: gpu for gpu in own}.values())


def _faults(gpu: Gpu) -> Iterator[Sign]:
    if gpu.error:
        yield Sign(gpu, Kind.FAULTY, f"{_ERRORS.get(gpu.error, 'the driver cannot reach it')} (NVML error {gpu.error})")
    if gpu.recovery_action in _RECOVERY_ACTIONS:
        kind, action = _RECOVERY_ACTIONS[gpu.recovery_action]
        yield Sign(gpu, kind, f"the driver's recovery action for it is {action}")
    if gpu.remap_failed:
        yield Sign(gpu, Kind.FAULTY, "a remap of its bad memory rows has failed")
    if gpu.sram_is_worn:
        yield Sign(gpu, Kind.FAULTY, "its SRAM has had more ECC errors than NVIDIA's threshold")


def _of_its_fabric(gpu: Gpu, has_peers: bool) -> Iterator[Sign]:
    """CUDA does not start before the fabric has. Its health matters only to ranks that talk to each other."""
    if not (fabric := gpu.fabric_in_use):
        return
    if fabric.is_recovering:  # if the driver gives up, its recovery action says so
        yield Sign(gpu, Kind.WARNING, "its NVSwitch fabric is still recovering from an error")
    elif fabric.is_starting:
        yield Sign(gpu, Kind.FAULTY, "its NVSwitch fabric did not start within --gpu-timeout")
    elif fabric.state != _FABRIC_COMPLETED:
        return
    elif fabric.status == _NOT_SUPPORTED:
        yield Sign(gpu, Kind.WARNING, "it takes no part in its NVSwitch fabric")
    elif fabric.status:
        yield Sign(gpu, Kind.FAULTY, f"it could not join its NVSwitch fabric (NVML error {fabric.status})")
    elif fabric.health == _FABRIC_UNHEALTHY:
        yield Sign(gpu, Kind.FAULTY if has_peers else Kind.WARNING, "its NVSwitch fabric is unhealthy")
    elif fabric.health == _FABRIC_LIMITED:
        yield Sign(gpu, Kind.WARNING, "its NVSwitch fabric has limited capacity")


def _weaknesses(gpu: Gpu) -> Iterator[Sign]:
    if gpu.remap_pending and not gpu.remap_failed:
        yield Sign(gpu, Kind.WARNING, "a remap of bad memory rows is pending")
    if gpu.retirement_pending or gpu.repair_pending:
        yield Sign(gpu, Kind.WARNING, "a repair or the retirement of bad pages is pending")
    if reasons := slowdowns(gpu.clock_reasons or 0):
        yield Sign(gpu, Kind.WARNING, f"its clock is held down by {reasons}")
    if gpu.pcie_width and gpu.pcie_full_width and gpu.pcie_width < gpu.pcie_full_width:
        yield Sign(gpu, Kind.WARNING, f"its PCIe link has {gpu.pcie_width} of {gpu.pcie_full_width} lanes")


def slowdowns(clock_reasons: int) -> str:
    """Empty if NVML's reasons are all normal ones."""
    return " and ".join(sorted({reason for bit, reason in _SLOWDOWNS.items() if clock_reasons & bit}))


def _missing_links(gpu: Gpu, devices: Sequence[Gpu]) -> Iterator[Sign]:
    most = max((other.active_links or 0 for other in devices if other.model == gpu.model), default=0)
    if gpu.instances is None and gpu.active_links is not None and gpu.active_links < most:
        yield Sign(gpu, Kind.WARNING, f"it has {gpu.active_links} active NVLinks, where a like GPU has {most}")


def at_the_start(gpus: Gpus, are_shared: bool) -> Iterator[Sign]:
    """What is worth saying only before any worker has run. `are_shared`: there are more workers than GPUs."""
    for gpu in _whole(gpus.own):
        if gpu.ecc_errors:
            errors = phrases.counted(gpu.ecc_errors, "uncorrected ECC error")
            yield Sign(gpu, Kind.WARNING, f"it has had {errors} since the driver was loaded")
        if gpu.compute_mode == _PROHIBITED:
            yield Sign(gpu, Kind.BUSY, "its compute mode prohibits all work")
        if gpu.compute_mode == _EXCLUSIVE and are_shared:
            yield Sign(gpu, Kind.BUSY, "its compute mode allows one process, and the workers must share")
        used, total = gpu.memory_used or 0, gpu.memory_total
        if total and not gpu.instances and used > max(_MOST_RESERVED * total, _LEAST_FOREIGN_BYTES):
            yield Sign(gpu, Kind.BUSY, f"{phrases.size(used)} of its {phrases.size(total)} are in use already")


def since(before: Gpus, now: Gpus, has_failed: bool) -> Iterator[Sign]:
    """A GPU that is merely denied to the container is still listed."""
    present = {gpu.uuid: gpu for gpu in now.devices}
    for earlier in _whole(before.own):
        gpu = present.get(earlier.uuid)
        if not gpu and now.listed < before.listed:
            yield Sign(earlier, Kind.FAULTY, "the driver no longer lists it")
        elif gpu and earlier.ecc_errors is not None and (rise := (gpu.ecc_errors or 0) - earlier.ecc_errors) > 0:
            errors = phrases.counted(rise, "new uncorrected ECC error")
            yield Sign(gpu, _kind_of_ecc_errors(gpu, has_failed), f"it has had {errors}", is_of_ecc=True)


def _kind_of_ecc_errors(gpu: Gpu, has_failed: bool) -> Kind:
    """The counter is the whole GPU's, so under MIG the errors may be another job's."""
    if not has_failed or gpu.instances is not None:
        return Kind.WARNING
    return Kind.CONTAINED if gpu.recovery_action == _NO_ACTION else Kind.FAULTY


def as_warnings(signs: Sequence[Sign]) -> list[Sign]:
    """For `--gpu-checks warn`."""
    return [replace(sign, kind=Kind.WARNING) if sign.kind in (Kind.FAULTY, Kind.CONTAINED) else sign for sign in signs]


def of_xid(number: int, gpu: Gpu, has_failed: bool) -> Sign | None:
    meaning = _XID_MEANINGS.get(number)
    text = f"the driver reported Xid {number}" + (f" ({meaning})" if meaning else "")
    if number in (_XID_AFTER_ANOTHER, _XID_OF_A_NEW_RECOVERY_ACTION):
        return None
    if number in _XIDS_OF_THE_SCRIPT:
        return Sign(gpu, Kind.SCRIPTS, text)
    if number in _XIDS_OF_A_FAULT or (has_failed and number == _XID_OF_NVLINK):
        return Sign(gpu, Kind.FAULTY, text)
    if has_failed and number in _XIDS_OF_NVLINK5 and gpu.recovery_action is not None:
        return Sign(gpu, Kind.OF_A_LINK, text)
    return Sign(gpu, Kind.CONTAINED if has_failed and number == _XID_CONTAINED else Kind.WARNING, text)


def with_known_uuids(now: Gpus, before: Gpus) -> Gpus:
    """A lost GPU can no longer be asked for its own, so a mask of UUIDs no longer finds it either."""
    if now.listed != before.listed:
        return now
    uuids = {gpu.index: gpu.uuid for gpu in before.devices}
    devices = {gpu.index: replace(gpu, uuid=gpu.uuid or uuids.get(gpu.index)) for gpu in now.devices}
    own = tuple(devices[gpu.index] for gpu in before.own if gpu.index in devices)
    return replace(now, devices=tuple(devices.values()), own=own)


def fault(signs: Sequence[Sign], host: str) -> Finding | None:
    """The first is the headline."""
    if not signs:
        return None
    first, *others = signs
    evidence = tuple(_told(sign, beside=first) for sign in others[: phrases.MOST_NAMED])
    if first.kind is not Kind.FAULTY:
        hint = "a restart suffices; if this GPU does it again, have it checked"
        return Finding("gpu-fault", f"{first.gpu.label} on {host} failed: {first.text}", hint, evidence, host=host)
    return Finding("gpu-fault", f"{first.gpu.label} on {host} is faulty: {first.text}", GPU_HINT, evidence, host=host)


def _told(sign: Sign, beside: Sign) -> str:
    return sign.text if sign.gpu.index == beside.gpu.index else f"{sign.gpu.label}: {sign.text}"


def warning(sign: Sign, host: str) -> Finding:
    message = f"{sign.gpu.label} on {host}: {sign.text}"
    if sign.kind is Kind.BUSY:
        hint = "unless it is shared on purpose, see `nvidia-smi -q` there for the processes and the compute mode"
        return Finding("gpu-busy", message, hint, severity="warning", host=host)
    hint = "the job goes on; have the GPU checked with `nvidia-smi -q`"
    if sign.kind is Kind.FAULTY:
        hint = "the job goes on for now, but this node will not start another attempt; save a checkpoint if you can"
    return Finding("gpu-fault", message, hint, severity="warning", host=host)
