"""The state and resource use of processes."""

import contextlib
import re

import psutil

DEBUGGED = "stopped by a debugger"
_CONDITIONS = {
    psutil.STATUS_STOPPED: "stopped (SIGSTOP)",
    psutil.STATUS_TRACING_STOP: DEBUGGED,
    psutil.STATUS_DISK_SLEEP: "in uninterruptible sleep (a disk, a network file system or a driver)",
}


def condition(pid: int) -> str | None:
    """Why a process cannot run, if it cannot."""
    with contextlib.suppress(psutil.Error):
        return _CONDITIONS.get(psutil.Process(pid).status())
    return None


def usage(pid: int) -> tuple[float, int] | None:
    """CPU seconds so far, and resident bytes."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        return sum(process.cpu_times()[:2]), process.memory_info().rss
    return None


def catches(pid: int, signal: int) -> bool | None:
    """Whether a process has a handler for a signal; None where the system does not say."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/status", errors="replace") as status:
        if mask := re.search(r"^SigCgt:\s*(\w+)", status.read(), re.MULTILINE):
            return bool(int(mask[1], 16) >> (signal - 1) & 1)
    return None
