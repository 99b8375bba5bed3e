"""Starts the job's processes as children of this one, and tells when each has ended."""

import asyncio
import contextlib
import errno
import os
import resource
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ptlaunch.supervisor import kernel, reaper
from ptlaunch.supervisor.nonblocking import LastingThread

_SHIELDED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
"""Signals that are blocked in helpers. Slurm signals every process of a step, and only the launcher may act on that."""
OnExit = Callable[[int], None]


@dataclass(frozen=True)
class Launch:
    argv: Sequence[str]
    env: Mapping[str, str]
    streams: Sequence[int] = (0, 1, 2)
    cpus: Sequence[int] = ()
    helper: bool = False
    """torchrun or the template, as opposed to a worker."""
    outlives_launcher: bool = False


class Children:
    def __init__(self, also_shielded: Sequence[int] = ()) -> None:
        self._shielded = (*_SHIELDED, *also_shielded)
        self.adopts_orphans = kernel.adopt_orphans()
        self._descriptor_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._inherited = _inherited_descriptors()
        self._watched: dict[int, OnExit] = {}
        self._parent_thread: LastingThread | None = None
        self._loop = asyncio.get_running_loop()
        self._loop.add_signal_handler(signal.SIGCHLD, self._reap)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        self._loop.call_soon(self._reap)

    def allow_descriptors(self, wanted: int) -> int:
        """Raises this process's own limit as far as it may, and gives the result. Children keep the user's."""
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < wanted:
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return wanted if limit < 0 else limit

    def spawn_helper(self, launch: Launch, on_exit: OnExit, keep: Sequence[int] = ()) -> int:
        """Starts torchrun or the template. That cannot block, since the launcher's interpreter is already in memory."""
        pid = self._spawn(launch, keep)
        self._watched[pid] = on_exit
        return pid

    async def spawn_worker(self, launch: Launch, on_exit: OnExit) -> int:
        """Starts the user's command from a thread, since its program may lie on a hung mount."""
        self._parent_thread = self._parent_thread or LastingThread()
        started_at = time.monotonic()
        pid = await self._parent_thread.call(self._spawn, launch)
        self.adopt(pid, on_exit, started_at)
        return pid

    def adopt(self, pid: int, on_exit: OnExit, started_at: float) -> None:
        """Watches a child that may already have ended. `started_at` is from `time.monotonic`."""
        status = reaper.status_of(pid, started_at)
        if status is None:
            self._watched[pid] = on_exit
        else:
            self._loop.call_soon(on_exit, status)

    def _spawn(self, launch: Launch, keep: Sequence[int] = ()) -> int:
        """Starts a process in a session of its own, as torchrun does, so that Ctrl-C reaches only the launcher."""
        launcher = os.getpid()

        def prepare() -> None:
            signal.pthread_sigmask(signal.SIG_SETMASK, self._shielded if launch.helper else ())
            resource.setrlimit(resource.RLIMIT_NOFILE, self._descriptor_limit)
            kernel.mark_as_job_of(launcher)
            if launch.cpus:
                os.sched_setaffinity(0, launch.cpus)
            if not launch.outlives_launcher:
                kernel.die_with(launcher)

        def start(*argv: str) -> "subprocess.Popen[bytes]":
            stdin, stdout, stderr = launch.streams
            return subprocess.Popen(
                argv,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                env=launch.env,
                pass_fds=(*keep, *self._inherited),
                start_new_session=True,
                preexec_fn=prepare,
            )

        try:
            process = start(*launch.argv)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            process = start("/bin/sh", "-c", '"$0" "$@"', *launch.argv)  # a shell runs a script that has no #! line
        process.returncode = 0  # so that Popen never waits for it
        return process.pid

    def _reap(self) -> None:
        for pid, status in reaper.reap():
            if on_exit := self._watched.pop(pid, None):
                self._loop.call_soon(on_exit, status)


def _inherited_descriptors() -> list[int]:
    """The descriptors that this process inherited beside its three streams, as from `<(...)`."""
    found = []
    with contextlib.suppress(OSError):
        for number in map(int, os.listdir("/dev/fd")):
            with contextlib.suppress(OSError):  # the listing's own
                if number > 2 and os.get_inheritable(number):
                    found.append(number)
    return found


def send_signal(pid: int, number: int, group: bool = False) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        (os.killpg if group else os.kill)(pid, number)
