"""Starts this process's children and reaps them all, orphans included."""

import asyncio
import contextlib
import errno
import os
import resource
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ptlaunch.supervisor import kernel

SHIELDED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
"""Blocked in helpers: Slurm signals every process of a step, and only the launcher may act on that."""
_MOST_UNCLAIMED = 256
OnExit = Callable[[int], None]


@dataclass(frozen=True)
class Launch:
    argv: Sequence[str]
    env: Mapping[str, str]
    streams: Sequence[int] = (0, 1, 2)
    cpus: Sequence[int] = ()
    helper: bool = False
    """torchrun or the template, as opposed to a worker."""


class Children:
    def __init__(self) -> None:
        self.adopts_orphans = kernel.adopt_orphans()
        self._descriptor_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._watched: dict[int, OnExit] = {}
        self._unclaimed: dict[int, int] = {}
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)
        asyncio.get_running_loop().call_soon(self._reap)

    def allow_descriptors(self, wanted: int) -> int:
        """Raises this process's own limit as far as it may, and gives the result. Children keep the user's."""
        soft, hard = self._descriptor_limit
        if 0 <= soft < wanted:
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return wanted if limit < 0 else limit

    def spawn(self, launch: Launch, on_exit: OnExit, keep: Sequence[int] = (), tied: bool = True) -> int:
        """In a session of its own, as under torchrun: it keeps the terminal, but Ctrl-C reaches only the launcher."""
        launcher = os.getpid()

        def prepare() -> None:
            signal.pthread_sigmask(signal.SIG_SETMASK, SHIELDED if launch.helper else ())
            resource.setrlimit(resource.RLIMIT_NOFILE, self._descriptor_limit)
            if launch.cpus:
                os.sched_setaffinity(0, launch.cpus)
            if tied:
                kernel.die_with(launcher)

        def start(*argv: str) -> "subprocess.Popen[bytes]":
            stdin, stdout, stderr = launch.streams
            return subprocess.Popen(
                argv,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                env=launch.env,
                pass_fds=keep,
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
        self._watched[process.pid] = on_exit
        return process.pid

    def expect_adoption(self) -> None:
        self._unclaimed.clear()

    def adopt(self, pid: int, on_exit: OnExit) -> None:
        """Watches a process that became a child after `expect_adoption`, and may already have ended."""
        if pid in self._unclaimed:
            asyncio.get_running_loop().call_soon(on_exit, self._unclaimed.pop(pid))
        else:
            self._watched[pid] = on_exit

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = ended[0], os.waitstatus_to_exitcode(ended[1])
                if on_exit := self._watched.pop(pid, None):
                    asyncio.get_running_loop().call_soon(on_exit, status)
                elif len(self._unclaimed) < _MOST_UNCLAIMED:
                    self._unclaimed[pid] = status


def send_signal(pid: int, number: int, group: bool = False) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        (os.killpg if group else os.kill)(pid, number)
