"""The state and resource use of processes."""

import contextlib
import glob
import os
import re
import socket
import struct
import sys
from dataclasses import dataclass

import psutil

from ptlaunch.model.ranks import Condition

_FLAGS = 6
_EXIT_CODE = 49
"""Fields of /proc/PID/stat, counted from the one after the name."""
_PF_EXITING = 4
_LONGEST_STAT = 2048
_CREDENTIALS = struct.Struct("3i")
_CONDITIONS = {
    psutil.STATUS_STOPPED: Condition.STOPPED,
    psutil.STATUS_TRACING_STOP: Condition.DEBUGGED,
    psutil.STATUS_DISK_SLEEP: Condition.IN_THE_KERNEL,
}


def condition(pid: int) -> Condition | None:
    """Why a process cannot run, if it cannot."""
    with contextlib.suppress(psutil.Error):
        return _CONDITIONS.get(psutil.Process(pid).status())
    return None


def is_asleep(pid: int) -> bool:
    """Its main thread waits, and not just for a core."""
    return _read(pid, "stat").rpartition(")")[2].startswith(" S")


def run_time(pid: int) -> str | None:
    """A text that changes whenever its main thread has run. None if the kernel does not tell."""
    text = _read(pid, "schedstat")
    return text if text.strip(" 0\n") else None


def time_without_a_core(pid: int) -> float:
    """Seconds for which its main thread was ready to run and did not; 0 if the kernel does not tell."""
    fields = _read(pid, "schedstat").split()
    return int(fields[1]) / 1e9 if fields[1:] else 0.0


def _read(pid: int, name: str) -> str:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{pid}/{name}", "rb", buffering=0) as file:
        return file.read(_LONGEST_STAT).decode(errors="replace")
    return ""


def usage(pid: int) -> tuple[float, int] | None:
    """CPU seconds so far, and resident bytes."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        return sum(process.cpu_times()[:2]), process.memory_info().rss
    return None


def peer_of(connection: socket.socket, own_pid: int) -> int | None:
    """The process at the other end of a Unix socket, by the kernel's word. `own_pid` is what it calls itself.

    Where the kernel does not say, as under macOS or gVisor, that is believed only of a descendant of this process.
    """
    with contextlib.suppress(AttributeError, OSError):
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        pid: int = _CREDENTIALS.unpack(credentials)[0]
        if pid not in (0, os.getpid()):
            return pid
    return own_pid if os.getpid() in ancestors_of(own_pid) else None


def thread_of(pid: int, own_id: int) -> int | None:
    """The id, here, of the thread that a process knows by that one."""
    for path in (f"/proc/{pid}/task/{own_id}/status", *glob.iglob(f"/proc/{pid}/task/*/status")):
        with contextlib.suppress(OSError), open(path, errors="replace") as status:
            ids = re.findall(r"^(?:NSpid|Pid):(.*)", status.read(), re.MULTILINE)
            if ids and ids[-1].split()[-1] == str(own_id):
                return int(path.split("/")[4])
    return None


def ancestors_of(pid: int) -> list[int]:
    """The nearest first."""
    with contextlib.suppress(psutil.Error):
        return [parent.pid for parent in psutil.Process(pid).parents()]
    return []


def is_python(pid: int) -> bool:
    with contextlib.suppress(psutil.Error, OSError):
        return os.path.basename(psutil.Process(pid).exe()).startswith(("python", "pypy"))
    return False


def catches(pid: int, signal: int) -> bool | None:
    """Whether a process has a handler for a signal; None where the system does not say."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/status", errors="replace") as status:
        if mask := re.search(r"^SigCgt:\s*(\w+)", status.read(), re.MULTILINE):
            return bool(int(mask[1], 16) >> (signal - 1) & 1)
    return None


@dataclass(frozen=True)
class End:
    status: int | None
    """As `subprocess` gives it; None if its parent has already taken it."""


def end_of(pid: int) -> End | None:
    """How a process has ended that is not a child of this one; None while it runs."""
    if sys.platform != "linux":
        return None if psutil.pid_exists(pid) else End(None)
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
    except OSError:
        return End(None)
    if not int(fields[_FLAGS]) & _PF_EXITING:
        return None
    # A process that is being reaped shows 0, as does one of another user's.
    status = int(fields[_EXIT_CODE])
    return End(os.waitstatus_to_exitcode(status) if status else None)


def log_positions(pid: int) -> dict[str, int]:
    """How far torchrun has read each log file that it copies to the console, as it does for --tee."""
    if sys.platform != "linux":
        with contextlib.suppress(psutil.Error):
            return {file.path: 0 for file in psutil.Process(pid).open_files() if file.path.endswith(".log")}
    # psutil leaves out a file that a cleaner has removed, which is still written and read.
    positions = {}
    for link in glob.glob(f"/proc/{pid}/fd/*"):
        with contextlib.suppress(OSError), open(link.replace("/fd/", "/fdinfo/")) as info:
            path = os.readlink(link).removesuffix(" (deleted)")
            position, flags = (info.readline().split()[-1] for _ in range(2))
            if path.endswith(".log") and int(flags, 8) & os.O_ACCMODE == os.O_RDONLY:
                positions[path] = int(position)
    return positions
