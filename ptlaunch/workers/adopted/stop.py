"""Stops adopted ranks as the launcher stops its own: each gets the signal once, and all have their time to save.

Whatever started them is held meanwhile. A launcher answers a signal, or the end of one rank, by killing the rest.
"""

import signal

from ptlaunch.host import processes
from ptlaunch.probe.parking import PARK_SIGNAL
from ptlaunch.supervisor.children import send_signal
from ptlaunch.supervisor.hold import Hold
from ptlaunch.workers.adopted.adoption import Adoption


class AdoptedStop:
    def __init__(self, adoption: Adoption, number: int) -> None:
        self._adoption = adoption
        self._number = number
        self._ranks = adoption.living
        pids = {rank.pid for rank in self._ranks}
        above = (pid for rank in self._ranks for pid in _above(rank.pid, adoption.worker.pid))
        self._starters = [pid for pid in dict.fromkeys(above) if pid not in pids]
        self._torchruns = {rank.python.parent for rank in self._ranks if rank.python.hello.of_torchrun}
        self._hold = Hold([*pids, *self._starters])

    @property
    def is_the_scripts_affair(self) -> bool:
        """True if the script that spawned the ranks handles this signal, and so has its own way to stop them."""
        scripts = [pid for pid in self._starters if processes.is_python(pid) and not self._is_a_launcher(pid)]
        has_a_default_handler = self._number == signal.SIGINT
        return not has_a_default_handler and any(processes.catches(pid, self._number) for pid in scripts)

    def begin(self) -> None:
        for pid in self._starters:
            if pid in self._torchruns:
                self._park(pid)
            else:
                self._hold.add([pid])
        self._adoption.worker.note_signal()
        for rank in self._ranks:
            if not rank.leaving:  # it keeps its own exit status, which may be the cause
                rank.note_signal()
                send_signal(rank.pid, self._number)
                send_signal(rank.pid, signal.SIGCONT)

    def tick(self) -> None:
        if not any(rank.alive for rank in self._ranks):
            self._release()
        elif any(rank.status for rank in self._ranks):
            self._hold.add(self._starters)

    def _park(self, torchrun: int) -> None:
        """Holds a torchrun's main thread only, since it hosts the store.

        One that cannot be held runs until a rank fails.
        """
        python = self._adoption.interpreter(torchrun)
        if PARK_SIGNAL and python and python.hello.launcher and processes.catches(torchrun, PARK_SIGNAL):
            self._hold.held.add(torchrun)
            send_signal(torchrun, PARK_SIGNAL)

    def _release(self) -> None:
        starters, self._starters = self._starters, []
        self._hold.release({pid: self._last_signal_for(pid) for pid in reversed(starters)})

    def _last_signal_for(self, pid: int) -> int:
        """A launcher whose ranks have ended is killed, since on any gentler signal it prints a traceback."""
        has_lines_to_copy = bool(processes.log_positions(pid))  # as with --tee
        return signal.SIGKILL if self._is_a_launcher(pid) and not has_lines_to_copy else self._number

    def _is_a_launcher(self, pid: int) -> bool:
        python = self._adoption.interpreter(pid)
        return pid in self._torchruns or bool(python and python.hello.launcher)


def _above(pid: int, command: int) -> list[int]:
    """The processes between it and the command, the command included, innermost first."""
    ancestors = processes.ancestors_of(pid)
    return ancestors[: ancestors.index(command) + 1] if command in ancestors else []
