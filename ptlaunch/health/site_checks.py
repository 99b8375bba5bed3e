"""Runs the commands of --health-check. It blocks, so the loop calls it in a thread."""

import contextlib
import functools
import os
import select
import signal
import subprocess
import time
from collections.abc import Mapping

from ptlaunch.diagnosis.failure import stderr_tail
from ptlaunch.model import exits, phrases
from ptlaunch.model.finding import Finding
from ptlaunch.supervisor import kernel, reaper

_STEP = 0.02
"""The time limit is counted in steps, so that a freeze costs only one."""
_LONGEST_STEP = 0.5
_TAIL_BYTES = 2**16
_MOST_LINES = 6
_NOT_FOR_THE_CHECK = "trap '' USR1 USR2; "
"""Slurm sends these to every process of a step."""


class SiteCheck:
    def __init__(self, command: str, timeout: float, environment: Mapping[str, str], host: str) -> None:
        self._command = command
        self._timeout = timeout
        self._environment = environment
        self._host = host
        self._child: subprocess.Popen[bytes] | None = None
        self._tail = b""
        self.label = f"`{phrases.printable(' '.join(command.split()), 120)}`"

    def run(self) -> Finding | None:
        """None if it passes. Raises OSError if no shell can be started, which says nothing of the hardware."""
        started_at = time.monotonic()
        self._tail = b""
        self._child = child = subprocess.Popen(
            ["/bin/sh", "-c", _NOT_FOR_THE_CHECK + self._command],
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=functools.partial(kernel.die_with, os.getpid()),
        )
        assert child.stdout
        with child.stdout:
            has_ended = self._follow(child, child.stdout.fileno())
            self.close()
        if not has_ended:
            child.returncode = -signal.SIGKILL  # one that is stuck in a driver must not be waited for
            return self._failure(f"did not end within {phrases.seconds(self._timeout)} (--health-check-timeout)")
        reaped = reaper.status_of(child.pid, started_at)  # Popen takes a child that it cannot find for a success
        status = child.returncode if reaped is None else reaped
        if status < 0:
            return self._failure(f"was killed by {exits.signal_name(-status)}")
        return self._failure(f"failed with code {status}") if status else None

    def close(self) -> None:
        """Kills it, with all that it has started."""
        child, self._child = self._child, None
        if child:
            with contextlib.suppress(OSError):
                os.killpg(child.pid, signal.SIGKILL)

    def _follow(self, child: "subprocess.Popen[bytes]", output: int) -> bool:
        """False if it took too long. It does not wait for the output's end, which a daemon may keep open."""
        poll = select.poll()
        poll.register(output, select.POLLIN)
        waited = 0.0
        while waited < self._timeout:
            began, has_ended = time.monotonic(), child.poll() is not None
            if poll.poll(0 if has_ended else _STEP * 1000):
                data = os.read(output, _TAIL_BYTES)
                self._tail = (self._tail + data)[-_TAIL_BYTES:]
                if not data:
                    poll.unregister(output)
            if has_ended:
                return True
            waited += min(time.monotonic() - began, _LONGEST_STEP)
        return False

    def _failure(self, how: str) -> Finding:
        message = f"the health check {self.label} on {self._host} {how}"
        hint = "repair or avoid that node; `ptlaunch doctor --health-check COMMAND` runs a check by itself"
        return Finding("health-check", message, hint, stderr_tail.last_lines(self._tail, _MOST_LINES), host=self._host)
