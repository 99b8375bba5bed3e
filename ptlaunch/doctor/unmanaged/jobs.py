"""What can be seen from outside of a job that ptlaunch did not start."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from ptlaunch.model.frames import Frame
from ptlaunch.model.ranks import Condition


@dataclass(frozen=True)
class Socket:
    state: str
    local: tuple[str, int]
    remote: tuple[str, int] | None


@dataclass(frozen=True)
class UnmanagedProcess:
    pid: int
    parent: int
    kind: Literal["torchrun", "worker"]
    argv: tuple[str, ...]
    env: Mapping[str, str]
    sockets: tuple[Socket, ...]
    idle: bool
    """It used next to no CPU while it was watched."""
    condition: Condition | None = None
    stack: tuple[Frame, ...] = ()


@dataclass(frozen=True)
class Meeting:
    """Where a process expects to meet the others, and as whom."""

    addr: str
    port: int
    source: str
    rank: int | None
    size: int
