"""Asks NVML about the GPUs, and tells which of them CUDA would see, without importing torch."""

import ctypes
import glob
import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ptlaunch.model import codec, phrases
from ptlaunch.model.hardware import Gpu
from ptlaunch.model.host import DriverTrouble, Gpus
from ptlaunch.supervisor import commands

_QUIET_WAIT = 5.0
_BETWEEN_WORDS = 25.0
_BETWEEN_QUESTIONS = 1.0
_FIRST_DRIVER_WITH_MANY_INSTANCES = 570
_TROUBLES = {
    3: DriverTrouble.UNKNOWN,
    4: DriverTrouble.UNKNOWN,
    13: DriverTrouble.UNKNOWN,
    9: DriverTrouble.ABSENT,
    28: DriverTrouble.ABSENT,
}
OnWait = Callable[[float], None]


@dataclass(frozen=True)
class _Answer:
    driver: str | None = None
    cuda: int | None = None
    listed: int = 0
    devices: tuple[Gpu, ...] = ()
    error: str | None = None
    error_code: int = 0


def count(visible_devices: str | None, timeout: float, say: Callable[[str], None], with_health: bool = True) -> Gpus:
    """Waits, within the same time, for an NVSwitch fabric that is still starting or is recovering."""
    next_word, waited_for_fabric = _QUIET_WAIT, 0.0

    def narrate(waited_for_answer: float) -> None:
        nonlocal next_word
        if (waited := waited_for_fabric + waited_for_answer) >= next_word:
            next_word += _BETWEEN_WORDS
            what = "the GPUs' fabric to be ready" if waited_for_fabric else "the GPU driver to answer"
            say(f"waiting for {what} ({phrases.seconds(waited)})")

    while True:
        found = _ask("health" if with_health else "usage", visible_devices, timeout, narrate)
        fabrics = filter(None, (gpu.fabric_in_use for gpu in found.own))
        if waited_for_fabric >= timeout or not any(fabric.is_starting or fabric.is_recovering for fabric in fabrics):
            return found
        time.sleep(_BETWEEN_QUESTIONS)
        waited_for_fabric += _BETWEEN_QUESTIONS
        narrate(0)


def usage(visible_devices: str | None) -> Gpus:
    """The GPUs with their load and memory. It lists none if the driver does not say."""
    return _ask("usage", visible_devices, 2.0)


def hidden_on_purpose(visible_devices: str | None) -> bool:
    return visible_devices is not None and not re.match(r"\s*(\+?[0-9]|GPU-|MIG-)", visible_devices)


def visible(devices: Sequence[Gpu], variable: str | None, driver: str | None) -> list[Gpu]:
    """Applies CUDA_VISIBLE_DEVICES: the list ends at its first invalid entry, and a repeated one empties it."""
    chosen = list(devices)
    if variable is not None:
        chosen = []
        for entry in variable.split(","):
            device = _select(devices, entry.strip())
            if device is None:
                break
            if device in chosen:
                return []
            chosen.append(device)
    usable = _one_for_each_gpu_instance(chosen)
    major = re.match(r"\d+", driver or "")
    if major and int(major[0]) >= _FIRST_DRIVER_WITH_MANY_INSTANCES:
        return usable
    return [gpu for gpu in usable if gpu.instances][:1] or usable  # one MIG instance, and then no other GPU


def _one_for_each_gpu_instance(devices: Sequence[Gpu]) -> list[Gpu]:
    """A partitioned GPU with no instance is unusable."""
    usable: dict[object, Gpu] = {}
    for gpu in devices:
        if gpu.instances is None:
            usable[gpu.index] = gpu
        for instance in gpu.instances or ():
            part = instance.uuid if instance.gpu_instance is None else instance.gpu_instance
            usable.setdefault((gpu.index, part), replace(gpu, instances=(instance,)))
    return list(usable.values())


def _select(devices: Sequence[Gpu], entry: str) -> Gpu | None:
    if entry.startswith("MIG-GPU-"):  # before R470: MIG-<GPU's UUID>/<GPU instance>/<compute instance>
        parent = _select(devices, entry[4:].partition("/")[0])
        return replace(parent, instances=parent.instances[:1]) if parent and parent.instances else parent
    if entry.startswith("GPU-"):
        matches = [gpu for gpu in devices if (gpu.uuid or "").startswith(entry)]
    elif entry.startswith("MIG-"):
        parts = [(gpu, part) for gpu in devices for part in gpu.instances or ()]
        matches = [replace(gpu, instances=(part,)) for gpu, part in parts if part.uuid.startswith(entry)]
    else:
        digits = re.match(r"\+?[0-9]{1,9}", entry)
        matches = list(devices[int(digits[0]) :][:1]) if digits else []
    return matches[0] if len(matches) == 1 else None


def query(question: str) -> list[str]:
    return commands.of_own_file(os.path.join(os.path.dirname(__file__), "nvml.py"), question)


def _ask(question: str, visible_devices: str | None, timeout: float, on_wait: OnWait | None = None) -> Gpus:
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError as error:
        absent = sys.platform != "linux" or re.match(
            r"(Error loading shared library )?libnvidia-ml.so.1: .*No such", str(error)
        )
        return Gpus() if absent else Gpus(error=f"the driver's library does not load: {error}")
    try:
        result = commands.run(query(question), timeout, on_wait)
    except OSError as error:
        return Gpus(error=f"the NVML query could not be started: {error.strerror}", trouble=DriverTrouble.UNKNOWN)
    if result is None:
        return Gpus(error=f"NVML did not answer within {phrases.seconds(timeout)} (--gpu-timeout)")
    if not (lines := [line for line in result.output.splitlines() if line.startswith('{"') or line == "{}"]):
        last_words = "".join(result.errors.strip().splitlines()[-1:])
        crash = f"the NVML query crashed with status {result.status} {last_words}".strip()
        return Gpus(error=crash, trouble=DriverTrouble.UNKNOWN)
    answer = codec.load(_Answer, codec.parse(lines[-1].encode()))
    if answer.error:
        trouble = _TROUBLES.get(answer.error_code, DriverTrouble.BROKEN)
        return Gpus(error=answer.error, trouble=trouble, has_device_files=bool(glob.glob("/dev/nvidia[0-9]*")))
    own = tuple(visible(answer.devices, visible_devices, answer.driver))
    return Gpus(
        visible=len(own),
        present=len(answer.devices),
        driver=answer.driver,
        own=own,
        devices=answer.devices,
        listed=answer.listed,
        newest_cuda=answer.cuda,
    )
