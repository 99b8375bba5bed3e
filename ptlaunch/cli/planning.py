"""Reads the environment and this node, and makes the plan."""

import contextlib
import os
import shutil
import socket
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ptlaunch import platforms
from ptlaunch.cli.parsing import NOTHING_ABSORBED, Absorbed
from ptlaunch.health import at_the_start
from ptlaunch.host import facts, gpus, pythons, torch_devices
from ptlaunch.model.finding import Finding, LaunchError
from ptlaunch.model.host import Gpus, HostFacts
from ptlaunch.model.plan import ENTRYPOINT_VARIABLE, SHIM_VARIABLE, Plan, Scan, Topology
from ptlaunch.model.settings import Settings
from ptlaunch.plan import build, command, hardware, topology
from ptlaunch.plan.scan import commands as scanning
from ptlaunch.platforms.environment import Environment
from ptlaunch.probe import launchers
from ptlaunch.report.console import Console
from ptlaunch.supervisor.threads import has_finished, start_thread

_LONGEST_QUIET_READING = 3.0
_BETWEEN_REMARKS = 30.0


class _Files:
    def __init__(self) -> None:
        try:
            self.cwd = os.getcwd()
        except OSError:
            self.cwd = "a folder that no longer exists"

    def which(self, name: str) -> str | None:
        return shutil.which(name)

    def exists(self, path: str) -> bool:
        return os.path.exists(path)


def _read_script(name: str) -> bytes | None:
    path = name if "/" in name else shutil.which(name)
    with contextlib.suppress(OSError, ValueError):
        if path and os.path.isfile(path) and os.path.getsize(path) <= scanning.LARGEST_SCRIPT:  # never a pipe
            return Path(path).read_bytes()
    return None


def _scan(argv: Sequence[str], environ: Mapping[str, str], console: Console, is_needed: bool) -> Scan:
    """In a thread, since a script may lie on a hung mount. How the command runs must not depend on the disk's speed."""
    reading = start_thread(scanning.scan, argv, environ, _read_script)
    patience = _LONGEST_QUIET_READING
    while not has_finished(reading, patience):
        if not is_needed:
            return Scan(words=tuple(argv))
        console.say("waiting to read the command's scripts, which say how often it runs; is a mount hung?")
        patience = _BETWEEN_REMARKS
    return reading.result()


def is_only_tools(argv: Sequence[str], environ: Mapping[str, str], console: Console) -> bool:
    """True for a command such as `sleep infinity` behind the image's ENTRYPOINT."""
    return ENTRYPOINT_VARIABLE in environ and _scan(argv, environ, console, is_needed=True).is_only_tools


def as_executed(argv: Sequence[str], settings: Settings, python: str = sys.executable) -> Sequence[str]:
    return command.resolve(argv, settings, python, _Files())[0].argv


class NoPlaceInAJob(LaunchError):
    """The platform does not say enough, but the command has a launcher of its own, which may be told more."""

    @property
    def remark(self) -> str:
        return f"{self.finding.message}; the command starts its own ranks, so it runs as it is"


def make_plan(
    settings: Settings,
    argv: Sequence[str],
    environ: Mapping[str, str],
    console: Console,
    absorbed: Absorbed = NOTHING_ABSORBED,
) -> Plan:
    python = environ.get("PYTHON_EXEC") or (absorbed.python and shutil.which(absorbed.python)) or sys.executable
    is_told = settings.per_node or settings.per_worker or absorbed.is_torchrun
    scanned = _scan(as_executed(argv, settings, python), environ, console, is_needed=not is_told)
    shape = _shape(settings, environ, absorbed, scanned)
    host = _host(settings, shape, environ, console)
    plan = build.build(settings, shape, host, argv, environ, _Files(), python, scanned, absorbed.is_torchrun)
    plan = at_the_start.add_to(plan)
    if warning := scanned.python and pythons.other_python(scanned.python, host.hostname):
        return replace(plan, warnings=(*plan.warnings, warning))
    return plan


def _host(settings: Settings, shape: Topology, environ: Mapping[str, str], console: Console) -> HostFacts:
    mask = environ.get("CUDA_VISIBLE_DEVICES")
    if settings.nproc_per_node == "cpu" or gpus.hidden_on_purpose(mask):
        host = facts.gather(Gpus())
    else:
        host = facts.gather(gpus.count(mask, settings.gpu_timeout, console.say, settings.gpu_checks != "off"))
    if kind := hardware.devices_for_torch_to_count(settings, shape, host):
        return replace(host, counted_by_torch=torch_devices.count(kind, settings.gpu_timeout, console.say))
    return host


def _is_slurms_task() -> bool:
    from ptlaunch.host import ancestors  # psutil would slow down `plan`

    return ancestors.is_slurms_task()


def _shape(settings: Settings, environ: Mapping[str, str], absorbed: Absorbed, scanned: Scan) -> Topology:
    is_slurms_task = "SLURM_PTY_PORT" in environ and _is_slurms_task()
    claims = platforms.detect(Environment(environ, socket.gethostname(), is_slurms_task=is_slurms_task))
    if absorbed.is_torchrun:
        return topology.resolve_for_torchrun(settings, claims, is_shim=SHIM_VARIABLE in environ)
    if not scanned.launcher or settings.per_node or settings.per_worker:
        return topology.resolve(settings, claims)
    try:
        shape = topology.resolve(settings, claims)
    except LaunchError as error:
        if settings.nnodes or claims.nnodes:
            raise
        raise NoPlaceInAJob(error.finding) from None
    if shape.sources["nnodes_max"] == "default" and claims.index_only:
        message = f"this pod has index {claims.node_rank}, but no job size is set"
        raise NoPlaceInAJob(Finding("bad-setting", message, "set PET_NNODES for a roll call"))
    if shape.nnodes_max == 1 and scanned.launcher in launchers.OF_WHOLE_JOBS:
        message = f"{scanned.launcher} places the ranks on the nodes itself"
        raise NoPlaceInAJob(Finding("bad-setting", message, "put ptlaunch after it, in front of the script"))
    return shape
