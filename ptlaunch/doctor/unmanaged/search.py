"""Finds the processes of a job that plain torchrun or plain python started. It only reads."""

import contextlib
import json
import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import psutil

from ptlaunch.doctor.unmanaged.jobs import Socket, UnmanagedProcess
from ptlaunch.host import processes
from ptlaunch.model.frames import Frame
from ptlaunch.model.plan import RUN_DIR_VARIABLE
from ptlaunch.supervisor import commands

_WATCH = 0.5
_IDLE_SHARE = 0.1
_LAUNCHERS = ("torchrun", "torch.distributed.run", "torch.distributed.launch")


def py_spy() -> str | None:
    return shutil.which("py-spy") or shutil.which("py-spy", path=os.path.dirname(sys.executable))


def _kind(process: psutil.Process) -> Literal["torchrun", "worker"] | None:
    names = [os.path.basename(word) for word in process.cmdline()[:4]]
    if (
        not names
        or not names[0].startswith("python")
        or "ptlaunch" in names
        or _network(process.pid) != _network("self")
    ):
        return None
    env = process.environ()
    if RUN_DIR_VARIABLE in env:
        return None
    if any(name in _LAUNCHERS for name in names):
        return "torchrun"
    # In an operator's pod every process has these variables, so it must have loaded torch as well.
    ranked = {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= env.keys()
    return "worker" if ranked and ("TORCHELASTIC_RUN_ID" in env or _has_torch(process.pid)) else None


def _network(pid: int | str) -> str | None:
    """What this process can reach says nothing about one in another network namespace."""
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/ns/net")
    return None


def _has_torch(pid: int) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/maps", errors="replace") as maps:
        return any("libtorch" in line for line in maps)
    return sys.platform != "linux"


def _stack(pid: int) -> tuple[Frame, ...]:
    if program := py_spy():
        with contextlib.suppress(OSError, ValueError, LookupError):
            dump = commands.run([program, "dump", "--json", "--nonblocking", "--pid", str(pid)], timeout=1.5)
            threads = json.loads(dump.output) if dump else []
            main = next((thread for thread in threads if thread["thread_name"] == "MainThread"), threads[-1])
            return tuple(Frame(frame["filename"], frame["line"], frame["name"]) for frame in main["frames"])
    return ()


def _sockets(process: psutil.Process) -> tuple[Socket, ...]:
    def place(address: tuple[str, int]) -> tuple[str, int]:
        return address[0].removeprefix("::ffff:"), address[1]

    connections = getattr(process, "net_connections", None) or process.connections  # renamed in psutil 6
    return tuple(Socket(c.status, place(c.laddr), place(c.raddr) if c.raddr else None) for c in connections("tcp"))


def find() -> list[UnmanagedProcess]:
    kinds = {}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.pid != os.getpid() and (kind := _kind(process)):
                kinds[process] = kind, process.ppid(), sum(process.cpu_times()[:2])
    workers = {process.pid for process, (kind, _, _) in kinds.items() if kind == "worker"}
    kinds = {process: known for process, known in kinds.items() if known[1] not in workers}  # not DataLoader workers
    if not kinds:
        return []
    with ThreadPoolExecutor(16) as pool:
        stacks = {process: pool.submit(_stack, process.pid) for process in kinds if process.pid in workers}
        time.sleep(_WATCH)
    found = []
    for process, (kind, parent, cpu_before) in kinds.items():
        with contextlib.suppress(psutil.Error):
            idle = sum(process.cpu_times()[:2]) - cpu_before < _IDLE_SHARE * _WATCH
            stack = stacks[process].result() if process in stacks else ()
            argv, condition = tuple(process.cmdline()), processes.condition(process.pid)
            found.append(
                UnmanagedProcess(
                    process.pid, parent, kind, argv, process.environ(), _sockets(process), idle, condition, stack
                )
            )
    return found
