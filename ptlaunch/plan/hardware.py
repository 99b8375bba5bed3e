"""How many workers and threads this node gets, and what is wrong with it."""

import re
from collections.abc import Iterator, Mapping

from ptlaunch.model import exits, phrases
from ptlaunch.model.finding import Finding, Outcome
from ptlaunch.model.host import DriverTrouble, HostFacts
from ptlaunch.model.plan import Topology
from ptlaunch.model.settings import Settings

_DOCKER_SHM = 64 * 2**20
_GIVEN_GPUS = (
    *("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"),
    *("SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE"),
)
_NO_PARTICULAR_GPU = ("", "all", "none", "void", "nodevfiles")
"""Every CUDA image sets NVIDIA_VISIBLE_DEVICES=all."""
_FIRST_DRIVERS = {11: 450, 12: 525, 13: 580}
"""For each major version of CUDA. Within one, a later minor version runs on an earlier driver."""
_SHM_HINT = "mount an emptyDir with `medium: Memory` at /dev/shm, or give docker --shm-size"


def devices_for_torch_to_count(settings: Settings, topology: Topology, host: HostFacts) -> str | None:
    """The name of torch's module for the devices, if the number of workers is theirs and NVML has not counted them."""
    asked = settings.nproc_per_node
    if topology.task or isinstance(asked, int) or asked == "cpu" or not host.torch:
        return None
    if asked not in (None, "auto", "gpu"):
        return asked
    is_uncounted = host.foreign_accelerator or _has_no_answer(settings, host)
    if host.gpus.visible or not is_uncounted or host.torch.accelerator is None:
        return None
    return "xpu" if host.torch.accelerator == "xpu" else "cuda"  # which ROCm's torch calls AMD's GPUs too


def _has_no_answer(settings: Settings, host: HostFacts) -> bool:
    """True if NVML has failed, and that is no reason to refuse the node."""
    is_excused = settings.gpu_checks != "enforce" and host.gpus.trouble is DriverTrouble.BROKEN
    return host.gpus.error is not None and (host.gpus.trouble is DriverTrouble.UNKNOWN or is_excused)


def worker_count(settings: Settings, topology: Topology, host: HostFacts) -> tuple[int, str]:
    asked = settings.nproc_per_node
    origin = f"{settings.given['nproc_per_node'].source}={asked}: " if asked else ""
    if topology.task:
        return 1, "one task per worker"
    if isinstance(asked, int):
        return asked, settings.given["nproc_per_node"].source
    if asked == "cpu":
        return host.usable_cpus, origin + "CPU quota and affinity"
    if host.counted_by_torch:
        return host.counted_by_torch, origin + "the devices that torch counts"
    if host.gpus.visible:
        return host.gpus.visible, origin + "visible GPUs"
    if asked == "auto" and host.cpu_quota is not None:
        return host.usable_cpus, origin + "CPU quota"
    return 1, origin + "no GPUs"


def default_threads(local_workers: int, host: HostFacts, is_a_pod: bool = False) -> int | None:
    """OMP_NUM_THREADS. One worker with no quota is left to torch, which counts cores and respects affinity."""
    if local_workers > 1:
        cpus = host.usable_cpus
        if is_a_pod and host.cpu_quota is None:  # the host's cores are shared, and only its request is its own
            cpus = min(cpus, round(host.cpu_request or 1))
        return (
            1
            if host.gpus.visible or host.foreign_accelerator or host.counted_by_torch
            else max(1, cpus // local_workers)
        )
    return host.usable_cpus if host.usable_cpus < host.cpus else None


def fault(settings: Settings, host: HostFacts, environ: Mapping[str, str], needs_torch: bool) -> Outcome | None:
    name = host.hostname
    if host.gpus.error and settings.gpu_checks == "enforce" and _driver_matters(settings, host, environ):
        hint = "run nvidia-smi there, then repair or avoid the node; to train on its CPUs, set CUDA_VISIBLE_DEVICES=-1"
        finding = Finding("gpu-driver", f"the GPU driver on {name} does not work", hint, (host.gpus.error,), host=name)
        return Outcome(exits.FAULTY_NODE, finding)
    asked = settings.nproc_per_node
    lacks_named_devices = asked not in (None, "auto") and host.counted_by_torch == 0
    if lacks_named_devices or (
        asked == "gpu" and not (host.gpus.visible or host.foreign_accelerator or host.counted_by_torch)
    ):
        message = f"{settings.given['nproc_per_node']} asks for a worker per GPU, but {name} has no visible GPU"
        hint = "request GPUs for the container (nvidia.com/gpu, --gres, --gpus), or use auto"
        return Outcome(exits.CONFIG, Finding("too-few-gpus", message, hint, _masking(environ), host=name))
    if host.torch is None and needs_torch:
        message = f"torch is not installed for {host.python} on {name}"
        hint = "install ptlaunch beside torch; for a bundle, name that Python in PTLAUNCH_PYTHON"
        return Outcome(exits.CONFIG, Finding("bad-setting", message, hint, host=name))
    return None


def _driver_matters(settings: Settings, host: HostFacts, environ: Mapping[str, str]) -> bool:
    if host.gpus.trouble is not DriverTrouble.ABSENT:
        return host.gpus.trouble is not DriverTrouble.UNKNOWN
    is_given = any(environ.get(name, "").strip().lower() not in _NO_PARTICULAR_GPU for name in _GIVEN_GPUS)
    return not host.foreign_accelerator and (settings.nproc_per_node == "gpu" or is_given or host.gpus.has_device_files)


def old_driver(host: HostFacts) -> Finding | None:
    """It is no error, since the job may not use CUDA, and the image may bring a forward-compatible library."""
    gpus, torch = host.gpus, host.torch
    if not (gpus.visible and torch and (needed := _major(torch.cuda))):
        return None
    if gpus.newest_cuda:
        is_too_old = gpus.newest_cuda // 1000 < needed
    else:
        is_too_old = 0 < _major(gpus.driver) < _FIRST_DRIVERS.get(needed, 0)
    if not is_too_old:
        return None
    message = (
        f"driver {gpus.driver} on {host.hostname} is too old for CUDA {torch.cuda}, which torch {torch.version} needs"
    )
    wanted = f" to {_FIRST_DRIVERS[needed]} or later" if needed in _FIRST_DRIVERS else ""
    hint = (
        f"use a torch that is built for an older CUDA, or update the driver{wanted}; cuda-compat can stand in for that"
    )
    return Finding("cuda-mismatch", message, hint, host=host.hostname)


def _major(version: str | None) -> int:
    digits = re.match(r"[0-9]{1,6}", version or "")
    return int(digits[0]) if digits else 0


def _masking(environ: Mapping[str, str]) -> tuple[str, ...]:
    mask = environ.get("CUDA_VISIBLE_DEVICES")
    return () if mask is None else (f"CUDA_VISIBLE_DEVICES is {mask!r}",)


def warnings(
    nproc: int, settings: Settings, topology: Topology, host: HostFacts, environ: Mapping[str, str]
) -> Iterator[Finding]:
    """What is said of this node at the start. The caller makes each finding a warning."""
    gpus = host.gpus
    needed = topology.task.local_rank + 1 if topology.task else nproc
    if needed > gpus.visible and gpus.present:
        message = (
            f"{phrases.counted(needed, 'worker')} on this node, but {phrases.counted(gpus.visible, 'visible GPU')}"
        )
        hint = "unless they share on purpose, lower --nproc-per-node: NCCL refuses two ranks on one GPU"
        if topology.task:
            hint = (
                f"this task has LOCAL_RANK {needed - 1}; let it see all the node's GPUs (--gpus-per-node), or use"
                " device 0"
            )
        yield Finding("too-few-gpus", message, hint, _masking(environ))
    if gpus.error and _has_no_answer(settings, host) and settings.gpu_checks != "off":
        message = f"the GPUs of {host.hostname} cannot be checked, since the driver does not say"
        yield Finding("gpu-driver", message, "run nvidia-smi there", (gpus.error,), host=host.hostname)
    used = gpus.own[:needed]
    if len({gpu.index for gpu in used}) < len(used):
        message = "several workers get MIG instances of one GPU, which NCCL before 2.30 refuses as duplicates"
        yield Finding("too-few-gpus", message, "use whole GPUs, or one instance of each, or gloo")
    if finding := old_driver(host):
        yield finding
    if gpus.visible and host.torch and host.torch.accelerator is None:
        message = (
            f"this node has {phrases.counted(gpus.visible, 'GPU')}, but torch {host.torch.version} is built for CPU"
            " only"
        )
        yield Finding("torch-without-cuda", message, "install a CUDA build of torch")
    if host.shm_bytes is not None and host.shm_bytes <= _DOCKER_SHM:
        message = f"/dev/shm is only {phrases.size(host.shm_bytes)}, which DataLoader workers and NCCL soon fill"
        yield Finding("small-shm", message, _SHM_HINT)


def bad_interface(host: HostFacts, environ: Mapping[str, str]) -> Finding | None:
    """An error only where the variable is sure to be used: a GPU job may never touch gloo, and any job NCCL."""
    gloo, nccl = environ.get("GLOO_SOCKET_IFNAME", ""), environ.get("NCCL_SOCKET_IFNAME", "")
    on_gpus = bool(host.gpus.visible or host.foreign_accelerator)
    wrong = []
    if gloo and not set(gloo.split(",")) <= set(host.interfaces):
        wrong.append((not on_gpus, "GLOO_SOCKET_IFNAME"))
    if nccl and not nccl_interfaces(nccl, host.interfaces):
        wrong.append((False, "NCCL_SOCKET_IFNAME"))
    if not wrong:
        return None
    fatal, variable = max(wrong)
    return Finding(
        "bad-interface",
        f"{variable}={environ[variable]!r} names an interface that {host.hostname} does not have",
        f"unset {variable}, or name one of those",
        (f"its interfaces are {', '.join(host.interfaces)}",),
        "error" if fatal else "warning",
        host=host.hostname,
    )


def nccl_interfaces(pattern: str, interfaces: tuple[str, ...]) -> list[str]:
    """NCCL's syntax: a list of prefixes, which `=` makes exact and `^` excludes."""
    names = tuple(name.partition(":")[0] for name in pattern.lstrip("^=").split(",") if name)
    exact = pattern.lstrip("^").startswith("=")
    return [i for i in interfaces if (i in names if exact else i.startswith(names)) != pattern.startswith("^")]
