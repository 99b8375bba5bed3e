"""Asks the NVIDIA driver, and prints its answer as JSON, in the shape of `model/hardware.py`.

This runs as a process of its own, because a sick driver can block a call for ever, beyond the reach of any signal.
Each call may fail by itself, and the bindings may be too old to have it. Either way that one answer is unknown.
"""

import contextlib
import ctypes
import json
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import pynvml

_NO_PERMISSION = 4
_TIMEOUT = 10
_GPU_IS_LOST = 15
_NO_HANDLE = (8, 11, _GPU_IS_LOST, 16, 999)
"""No power, no interrupts, lost, needs a reset, unknown."""
_RECOVERY_ACTION = 230
_UNCORRECTED, _VOLATILE = 1, 0
_MOST_LINKS = 36
_XID_EVENTS = 0x8
_EVENT_WAIT_MS = 60_000
_AFTER_A_TIMEOUT = 0.02
"""The wait may end early."""
_AFTER_AN_ERROR = 1.0
_UNKNOWN = Exception
"""Beside NVML's errors there are the bindings' own, such as for a name that is not UTF-8."""
_WHOLE_GPU = 0xFFFFFFFF
_FABRIC_FIELDS = (
    ("cluster", ctypes.c_char * 16),
    ("status", ctypes.c_int),
    ("clique", ctypes.c_uint),
    ("state", ctypes.c_ubyte),
)
"""As in nvml.h. Most releases of the bindings give the first field 80 bytes."""


class _FabricInfo(ctypes.Structure):
    _fields_ = _FABRIC_FIELDS


class _FabricInfoV3(ctypes.Structure):
    _fields_ = (("version", ctypes.c_uint), *_FABRIC_FIELDS, ("mask", ctypes.c_uint), ("health", ctypes.c_ubyte))


def _text(value: str | bytes) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _if_known(ask: Callable[..., Any], *args: Any) -> Any:
    try:
        return ask(*args)
    except _UNKNOWN:
        return None


def _instances(handle: Any) -> list[dict[str, Any]] | None:
    if pynvml.nvmlDeviceGetMigMode(handle)[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return None
    instances = []
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        with contextlib.suppress(pynvml.NVMLError_NotFound, pynvml.NVMLError_NoPermission):
            instance = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index)
            parent = _if_known(pynvml.nvmlDeviceGetGpuInstanceId, instance)
            instances.append({"uuid": _text(pynvml.nvmlDeviceGetUUID(instance)), "gpu_instance": parent})
    return instances


def _recovery_action(handle: Any) -> int | None:
    (field,) = pynvml.nvmlDeviceGetFieldValues(handle, [_RECOVERY_ACTION])
    return None if field.nvmlReturn else int(field.value.uiVal)


def _sram_is_worn(handle: Any) -> bool:
    status = pynvml.c_nvmlEccSramErrorStatus_v1_t()
    pynvml.nvmlDeviceGetSramEccErrorStatus(handle, ctypes.byref(status))
    return bool(status.bThresholdExceeded)


def _fabric(handle: Any) -> dict[str, int] | None:
    """Only the third version of the call tells the health."""
    library = ctypes.CDLL("libnvidia-ml.so.1")
    info = _FabricInfoV3(version=ctypes.sizeof(_FabricInfoV3) | 3 << 24)
    if _if_known(lambda: library.nvmlDeviceGetGpuFabricInfoV(handle, ctypes.byref(info))) == 0:
        return {"state": info.state, "status": info.status, "health": info.health, "health_mask": info.mask}
    first = _FabricInfo()
    if library.nvmlDeviceGetGpuFabricInfo(handle, ctypes.byref(first)) == 0:
        return {"state": first.state, "status": first.status}
    return None


def _active_links(handle: Any) -> int | None:
    states = [_if_known(pynvml.nvmlDeviceGetNvLinkState, handle, link) for link in range(_MOST_LINKS)]
    return None if set(states) == {None} else states.count(1)


Questions = dict[str, Callable[[Any], Any]]
_USAGE: Questions = {
    "uuid": lambda handle: _text(pynvml.nvmlDeviceGetUUID(handle)),
    "instances": _instances,
    "memory_used": lambda handle: pynvml.nvmlDeviceGetMemoryInfo(handle).used,
    "percent": lambda handle: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu,
    "clock_reasons": lambda handle: pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle),
}
_HEALTH: Questions = _USAGE | {
    "model": lambda handle: _text(pynvml.nvmlDeviceGetName(handle)),
    "memory_total": lambda handle: pynvml.nvmlDeviceGetMemoryInfo(handle).total,
    "recovery_action": _recovery_action,
    "remap_pending": lambda handle: bool(pynvml.nvmlDeviceGetRemappedRows(handle)[2]),
    "remap_failed": lambda handle: bool(pynvml.nvmlDeviceGetRemappedRows(handle)[3]),
    "retirement_pending": lambda handle: bool(pynvml.nvmlDeviceGetRetiredPagesPendingStatus(handle)),
    "repair_pending": lambda handle: any(pynvml.nvmlDeviceGetRepairStatus(handle)),
    "ecc_errors": lambda handle: pynvml.nvmlDeviceGetTotalEccErrors(handle, _UNCORRECTED, _VOLATILE),
    "sram_is_worn": _sram_is_worn,
    "fabric": _fabric,
    "active_links": _active_links,
    "pcie_width": lambda handle: pynvml.nvmlDeviceGetCurrPcieLinkWidth(handle),
    "pcie_full_width": lambda handle: pynvml.nvmlDeviceGetMaxPcieLinkWidth(handle),
    "compute_mode": lambda handle: pynvml.nvmlDeviceGetComputeMode(handle),
}


def _describe(index: int, questions: Questions) -> dict[str, Any] | None:
    """None for a GPU that the device cgroup denies, which NVML counts and CUDA does not."""
    gpu: dict[str, Any] = {"index": index}
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    except pynvml.NVMLError as error:
        if error.value in _NO_HANDLE:
            gpu["error"] = error.value
        return None if error.value == _NO_PERMISSION else gpu
    for name, ask in questions.items():
        try:
            gpu[name] = ask(handle)
        except _UNKNOWN as error:
            if getattr(error, "value", None) == _GPU_IS_LOST:
                gpu["error"] = _GPU_IS_LOST
    return gpu


def survey(questions: Questions) -> dict[str, Any]:
    gpus = [_describe(index, questions) for index in range(pynvml.nvmlDeviceGetCount())]
    return {
        "driver": _if_known(lambda: _text(pynvml.nvmlSystemGetDriverVersion())),
        "cuda": _if_known(lambda: pynvml.nvmlSystemGetCudaDriverVersion()),
        "listed": len(gpus),
        "devices": [gpu for gpu in gpus if gpu],
    }


def xids() -> Iterator[dict[str, int | None]]:
    """For ever, unless no GPU can report any."""
    events = pynvml.nvmlEventSetCreate()
    indexes = {}
    for index in range(pynvml.nvmlDeviceGetCount()):
        with contextlib.suppress(pynvml.NVMLError):
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            pynvml.nvmlDeviceRegisterEvents(handle, _XID_EVENTS, events)
            indexes[_address(handle)] = index  # a lost GPU can no longer be asked for its index
    while indexes:
        try:
            event = pynvml.nvmlEventSetWait(events, _EVENT_WAIT_MS)
        except pynvml.NVMLError as error:
            time.sleep(_AFTER_A_TIMEOUT if error.value == _TIMEOUT else _AFTER_AN_ERROR)
            continue
        if event.eventType == _XID_EVENTS and _address(event.device) in indexes:
            instance = getattr(event, "gpuInstanceId", _WHOLE_GPU)
            yield {
                "number": event.eventData,
                "gpu_index": indexes[_address(event.device)],
                "gpu_instance": None if instance == _WHOLE_GPU else instance,
            }


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


def _answers(question: str) -> Iterator[dict[str, Any]]:
    try:
        pynvml.nvmlInit()
        yield from xids() if question == "xids" else [survey(_USAGE if question == "usage" else _HEALTH)]
    except pynvml.NVMLError_LibraryNotFound:
        yield {}
    except pynvml.NVMLError as error:
        yield {"error": f"NVML error {error.value}: {error}", "error_code": error.value}


if __name__ == "__main__":
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # Slurm sends these to every process of a step
        signal.signal(number, signal.SIG_IGN)
    for answer in _answers(sys.argv[1]):
        print("\n" + json.dumps(answer), flush=True)  # the toolkit's stub prints too
