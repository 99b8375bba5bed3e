"""Asks the NVIDIA driver, and prints its answer as JSON.

This runs as a process of its own, because a sick driver can block a call for ever, beyond the reach of any signal.
"""

import contextlib
import json
import sys
from typing import Any

import pynvml


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _handles() -> list[Any]:
    handles = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        # NVML counts GPUs that the device cgroup denies. CUDA does not.
        with contextlib.suppress(pynvml.NVMLError_NoPermission):
            handles.append(pynvml.nvmlDeviceGetHandleByIndex(index))
    return handles


def _instances(handle: Any) -> list[str] | None:
    """The MIG instances of a GPU, or None if it is not partitioned."""
    try:
        if pynvml.nvmlDeviceGetMigMode(handle)[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
            return None
    except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_FunctionNotFound, pynvml.NVMLError_NoPermission):
        return None
    uuids = []
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        with contextlib.suppress(pynvml.NVMLError_NotFound, pynvml.NVMLError_NoPermission):
            uuids.append(_text(pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index))))
    return uuids


def devices() -> dict[str, Any]:
    found = [{"uuid": _text(pynvml.nvmlDeviceGetUUID(handle)), "mig": _instances(handle)} for handle in _handles()]
    return {"driver": _text(pynvml.nvmlSystemGetDriverVersion()), "devices": found}


def usage() -> dict[str, Any]:
    gpus = []
    for handle in _handles():
        gpu: dict[str, Any] = {"uuid": _text(pynvml.nvmlDeviceGetUUID(handle))}
        with contextlib.suppress(pynvml.NVMLError):
            gpu["memory"] = pynvml.nvmlDeviceGetMemoryInfo(handle).used
            gpu["percent"] = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu
        gpus.append(gpu)
    return {"devices": gpus}


if __name__ == "__main__":
    try:
        pynvml.nvmlInit()
        answer = usage() if sys.argv[1] == "usage" else devices()
    except pynvml.NVMLError_LibraryNotFound:
        answer = {"devices": []}
    except pynvml.NVMLError as error:
        answer = {"error": f"NVML error {error.value}: {error}"}
    print(json.dumps(answer))
