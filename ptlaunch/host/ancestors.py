"""What started this process."""

import contextlib
import os
import signal

import psutil

from ptlaunch.host import processes
from ptlaunch.model.finding import Finding
from ptlaunch.plan.scan import programs


def is_slurms_task() -> bool:
    """Whether Slurm's step daemon started it, and no shell with a prompt."""
    with contextlib.suppress(psutil.Error):
        for parent in psutil.Process().parents():
            if _shell_arguments(parent) == []:
                return False
            if parent.name().startswith("slurmstepd"):
                return True
    return False


def _shell_arguments(process: psutil.Process) -> list[str] | None:
    """None if it is no shell, and empty for one with a prompt."""
    words = process.cmdline()
    if not words or os.path.basename(words[0]).removeprefix("-") not in programs.SHELLS:
        return None
    return list(programs.text_or_script(words[1:])[1])


def shell_as_pid_1(host: str) -> Finding | None:
    """The kernel gives PID 1 only the signals that it has a handler for, and a shell passes none on."""
    with contextlib.suppress(psutil.Error):
        parents = psutil.Process().parents()
        if not (parents and parents[-1].pid == 1 and all(map(_shell_arguments, parents))):
            return None
        # With a trap on EXIT bash catches every signal, SIGVTALRM too, and still passes none on.
        if processes.catches(1, signal.SIGTERM) is False or processes.catches(1, signal.SIGVTALRM):
            message = f"PID 1 on {host} is a shell, which will swallow SIGTERM, so the ranks cannot save on a deletion"
            hint = "put `exec` in front of the shell's last command, or start the shell through ptlaunch"
            return Finding("swallowed-sigterm", message, hint, severity="warning", host=host)
    return None
