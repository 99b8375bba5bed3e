"""Reads from /proc what each rank's processes have used. It asks nothing of them."""

import contextlib
import os
import platform
import re
import struct
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from ptlaunch.host import traffic
from ptlaunch.model.usage import ThreadUsage, Usage

_TICK = 1 / os.sysconf("SC_CLK_TCK")
_RECEIVES = {"x86_64": ("45", "47"), "aarch64": ("207", "212")}.get(platform.machine(), ())
"""The numbers of the system calls recvfrom and recvmsg."""
_CLOCK_NANOSLEEP = {"x86_64": "230", "aarch64": "115"}.get(platform.machine())
_UNTIL_A_MONOTONIC_TIME = ["0x1", "0x1"]
"""Its first arguments in `time.sleep`, from Python 3.11 on. The third points to the time."""
_TIMESPEC = struct.Struct("@ll")


@dataclass(frozen=True)
class _Stat:
    is_zombie: bool
    parent: int
    session: int
    cpu: float
    cpu_of_reaped: float


def of_ranks(leaders: Collection[int], probe_threads: Collection[int], store_port: int) -> dict[int, Usage]:
    """By the process that leads each rank's session. A rank that cannot be read is left out."""
    if not os.path.exists("/proc/self/io"):
        return {}
    stats = _all_stats()
    sockets = traffic.by_socket()
    found = {}
    for leader in leaders:
        family = {pid: stats[pid] for pid in _family(leader, stats) if not stats[pid].is_zombie}
        with contextlib.suppress(OSError):
            found[leader] = _usage(family, probe_threads, sockets, store_port)
    return found


def written_by(leaders: Collection[int], store_port: int) -> dict[int, int]:
    """For each rank, a sum that changes whenever its processes write a file or a pipe, or use a TCP socket."""
    if not os.path.exists("/proc/self/io"):
        return {}
    stats = _all_stats()
    sockets = {inode: one.bytes for inode, one in traffic.by_socket().items() if store_port not in one.ports}
    found = dict.fromkeys(leaders, 0)
    for leader in leaders:
        for pid in _family(leader, stats):
            with contextlib.suppress(OSError):
                found[leader] += _sum(f"/proc/{pid}/io", "wchar|write_bytes")
                found[leader] += sum(sockets.get(inode, 0) for inode in _socket_inodes(pid))
    return found


def _all_stats() -> dict[int, _Stat]:
    stats = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            stats[pid] = _stat(f"/proc/{pid}")
    return stats


def of_threads(pid: int) -> dict[int, ThreadUsage]:
    found = {}
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError):
                folder = f"/proc/{pid}/task/{thread}"
                found[int(thread)] = ThreadUsage(
                    _thread_cpu(folder), _sum(f"{folder}/status", "voluntary_ctxt_switches")
                )
    return found


def _thread_cpu(folder: str) -> float:
    """To the nanosecond, where the kernel keeps that."""
    with contextlib.suppress(FileNotFoundError, IndexError), open(f"{folder}/schedstat") as file:
        return int(file.read().split()[0]) / 1e9
    return _stat(folder).cpu


def _family(leader: int, stats: Mapping[int, _Stat]) -> set[int]:
    """The leader's session, which includes what it left running in the background, and all their descendants."""
    children = defaultdict(list)
    for pid, stat in stats.items():
        children[stat.parent].append(pid)
    family = [pid for pid, stat in stats.items() if leader in (pid, stat.session)]
    for pid in family:
        family += (child for child in children[pid] if stats[child].session != leader)
    return set(family)


def _usage(
    family: Mapping[int, _Stat], probe_threads: Collection[int], sockets: Mapping[int, traffic.Traffic], store_port: int
) -> Usage:
    cpu, file_bytes = 0.0, 0
    threads: dict[int, ThreadUsage] = {}
    inodes: set[int] = set()
    for pid, stat in family.items():
        cpu += stat.cpu + stat.cpu_of_reaped
        file_bytes += _file_bytes(f"/proc/{pid}")
        for thread, used in of_threads(pid).items():
            if thread in probe_threads:
                file_bytes -= _file_bytes(f"/proc/{pid}/task/{thread}")
                threads[thread] = replace(used, role="probe")
            else:
                threads[thread] = _with_system_call(
                    replace(used, role="main" if thread == pid else "other"), pid, thread
                )
        inodes.update(sockets.keys() & _socket_inodes(pid))
    socket_bytes = {inode: sockets[inode].bytes for inode in inodes if store_port not in sockets[inode].ports}
    return Usage(time.monotonic(), cpu, threads, file_bytes, socket_bytes)


def _with_system_call(used: ThreadUsage, pid: int, thread: int) -> ThreadUsage:
    """Adds what the thread is blocked in, if this process may look."""
    with contextlib.suppress(OSError, struct.error), open(f"/proc/{pid}/task/{thread}/syscall") as file:
        number, *arguments = file.read().split() or [""]
        if number in _RECEIVES:
            return replace(used, is_receiving=True)
        if number == _CLOCK_NANOSLEEP and arguments[:2] == _UNTIL_A_MONOTONIC_TIME:
            with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
                until = os.pread(memory.fileno(), _TIMESPEC.size, int(arguments[2], 16))
            seconds, nanoseconds = _TIMESPEC.unpack(until)
            return replace(used, alarm=seconds + nanoseconds / 1e9)
    return used


def _stat(folder: str) -> _Stat:
    with open(f"{folder}/stat", "rb") as file:
        fields = file.read().rpartition(b")")[2].split()  # the name before it can hold anything
    if not fields:
        raise ProcessLookupError
    user, system, reaped_user, reaped_system = (int(ticks) * _TICK for ticks in fields[11:15])
    return _Stat(fields[0] == b"Z", int(fields[1]), int(fields[3]), user + system, reaped_user + reaped_system)


def _file_bytes(folder: str) -> int:
    """`read_bytes` is there for mapped files, which no call reads."""
    return _sum(f"{folder}/io", "rchar|wchar|read_bytes")


def _sum(path: str, names: str) -> int:
    with open(path, "rb") as file:
        return sum(map(int, re.findall(rf"^(?:{names}):\s*(\d+)".encode(), file.read(), re.MULTILINE)))


def _socket_inodes(pid: int) -> Iterator[int]:
    for number in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError):
            if found := re.fullmatch(r"socket:\[(\d+)\]", os.readlink(f"/proc/{pid}/fd/{number}")):
                yield int(found[1])
