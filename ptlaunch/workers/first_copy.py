"""Keeps back all workers but the first until that one asks for its rank, so that a plain program runs once."""

from collections.abc import Callable

from ptlaunch.supervisor import wrappers
from ptlaunch.supervisor.standin_socket import StandIn
from ptlaunch.workers.worker import Worker

_TO_LOAD_THE_PROBE = 5.0


class FirstCopy:
    def __init__(
        self, is_holding: bool, has_python: bool, start: Callable[[StandIn], None], clock: Callable[[], float]
    ) -> None:
        """`has_python`: the command's text shows a Python, whose probe should be heard from."""
        self.is_holding = is_holding
        self._has_python = has_python
        self._start = start
        self._clock = clock
        self._held: list[StandIn] = []
        self.stand_ins: list[int] = []
        """The process ids of all stand-ins that have been kept back."""
        self._unheard_since: float | None = None

    def keeps_back(self, stand_in: StandIn) -> bool:
        if not self.is_holding or stand_in.launch.env["LOCAL_RANK"] == "0":
            return False
        stand_in.set_aside()
        self._held.append(stand_in)
        self.stand_ins.append(stand_in.pid)
        return True

    def release(self) -> None:
        self.is_holding = False
        while self._held:
            self._start(self._held.pop(0))

    def dismiss(self) -> None:
        while self._held:
            self._held.pop().dismiss()

    def is_blind_to(self, first: Worker) -> bool:
        """True if the first worker's Python has no probe, so that nobody would hear it ask for its rank."""
        if not (self.is_holding and self._has_python and first.pid) or first.python_pid:
            return False
        if not first.alive:
            return first.status == 0
        if not wrappers.runs_python(first.pid):
            self._unheard_since = None
            return False
        self._unheard_since = self._unheard_since or self._clock()
        return self._clock() - self._unheard_since >= _TO_LOAD_THE_PROBE
