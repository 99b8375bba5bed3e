"""Reads the environment and this node, and makes the plan."""

import os
import shutil
import socket
from collections.abc import Mapping, Sequence

from ptlaunch import platforms
from ptlaunch.host import facts, gpus
from ptlaunch.model.host import Gpus
from ptlaunch.model.plan import Plan
from ptlaunch.model.settings import Settings
from ptlaunch.plan import build, topology
from ptlaunch.platforms.environment import Environment
from ptlaunch.report.console import Console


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


def make_plan(
    settings: Settings, argv: Sequence[str], environ: Mapping[str, str], console: Console, python: str | None = None
) -> Plan:
    shape = topology.resolve(settings, platforms.detect(Environment(environ, socket.gethostname())))
    mask = environ.get("CUDA_VISIBLE_DEVICES")
    wants_cpu = settings.nproc_per_node == "cpu" or gpus.hidden_on_purpose(mask)
    host = facts.gather(Gpus() if wants_cpu else gpus.count(mask, settings.gpu_timeout, console.say))
    python = environ.get("PYTHON_EXEC") or (python and shutil.which(python)) or host.python
    return build.build(settings, shape, host, argv, environ, _Files(), python)
