"""Whether the command expects the platform's master port to be its own."""

import itertools
import re
from collections.abc import Mapping, Sequence

from ptlaunch.model.plan import Scan, Topology
from ptlaunch.model.settings import Settings
from ptlaunch.plan.topology import STATIC_PORT
from ptlaunch.probe import launchers

_IGNORE_MASTER_PORT = (launchers.ACCELERATE, launchers.DEEPSPEED)
"""Unless they are given a port they take 29500, whatever the variables say."""


def is_the_scripts(settings: Settings, topology: Topology, scan: Scan, environ: Mapping[str, str]) -> bool:
    """`environ` is what the command inherits."""
    port = topology.master_port
    if topology.nnodes_max == 1 or topology.resizable:
        return False
    if settings.store_port:
        return settings.store_port == port
    if scan.launcher in _IGNORE_MASTER_PORT and port == STATIC_PORT:
        return True
    endpoint = f"{topology.master_addr}:{port}"
    return _names(scan.words, port) or any(endpoint in value.lower() for value in environ.values())


def _names(words: Sequence[str], port: int) -> bool:
    """As `HOST:PORT`, as the value of an option with such a name, or by itself. A seed may be the same number."""
    for before, word in itertools.pairwise(words):
        if re.search(rf"(?i)(:|port\w*['\"]?[=:]\s*){port}\b", word):
            return True
        if word == str(port) and (not before.startswith("-") or before == "-p" or "port" in before.lower()):
            return True
    return False
