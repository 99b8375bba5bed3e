"""Collects what a log shows where no launcher speaks: that a run began again, was stopped, or met an Xid."""

import re
from dataclasses import dataclass

from ptlaunch.diagnosis.hardware import gpu_health
from ptlaunch.explain.logs.lines import Line
from ptlaunch.explain.logs.moments import Moment, Progress, is_a_step
from ptlaunch.explain.logs.records import Stop, keep, quote
from ptlaunch.model.hardware import Gpu

_SHELL = r"^(?:\S{1,300}: line \d+: +\d+ )?"
_OF_THE_JOB = r"(?:$| {2}.{0,500}(?:python|torchrun|deepspeed|accelerate|srun|mpirun|\.py\b|\.sh\b|\$))"
"""A shell may go on to name the command, and then it must not be a mere helper."""
_STOPS = {
    "SIGTERM": re.compile(rf"{_SHELL}Terminated{_OF_THE_JOB}"),
    "SIGHUP": re.compile(rf"{_SHELL}Hangup{_OF_THE_JOB}|\(pid \d+\) is killed by signal: Hangup"),
    "SIGINT": re.compile(
        r"^(?:\^C)*KeyboardInterrupt\b|\(pid \d+\) is killed by signal: Interrupt"
        r"|\b[Kk]eyboard [Ii]nterrupt|Detected KeyboardInterrupt"  # a script's word, or Lightning's
    ),
}
_XID = re.compile(
    r"(?:(?P<host>[\w.-]{1,100}) kernel: )?(?:\[[^\]]{1,40}\] )?NVRM: Xid \([^)]{1,40}\): (?P<number>\d{1,4})\b"
)
_NOHUP = "nohup: ignoring input"
_NUMBERS = re.compile(r"\d+")
_FIRST_LINES = 3
_SHORTEST_FIRST_LINE = 8
_OF_NO_RUN = re.compile(r"Traceback|\W*$|\s|\S*(?:Error|Exception)\b|.*%\||\[?[EF]\d|.*Watchdog")


@dataclass(frozen=True, slots=True)
class Xid:
    at: Moment
    text: str
    meaning: str
    host: str | None


class Signs:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._first_lines: list[str] = []
        self._lines_seen = 0
        self.beginnings: list[Moment] = []
        """Where one of the run's first lines comes again. That may be a new run, or only another rank."""
        self.stops: list[Stop] = []
        self.xids: list[Xid] = []
        """Those that show a faulty GPU."""

    def take(self, line: Line, is_notable: bool) -> None:
        self._look_for_a_beginning(line)
        if not is_notable:
            return
        for name, pattern in _STOPS.items():
            if pattern.search(line.text.removeprefix(" ")):
                keep(self.stops, Stop(self._progress.now(line.number), name, line.task, is_told_by_a_launcher=False))
        if "NVRM: Xid" in line.text and (found := _XID.search(line.text)):
            sign = gpu_health.of_xid(int(found["number"]), Gpu(0), has_failed=True)
            if sign and sign.kind is gpu_health.Kind.FAULTY:
                keep(self.xids, Xid(self._progress.now(line.number), quote(line.text), sign.text, found["host"]))

    def _look_for_a_beginning(self, line: Line) -> None:
        self._lines_seen += 1
        is_early = self._lines_seen <= _FIRST_LINES
        if not (is_early or self._first_lines or line.text == _NOHUP):
            return
        shape = _NUMBERS.sub("0", line.text[:200].removeprefix(" "))
        if line.text == _NOHUP or shape in self._first_lines:
            if not (self.beginnings and self.beginnings[-1].line >= line.number - _FIRST_LINES):
                keep(self.beginnings, self._progress.now(line.number))
        elif is_early and len(shape) >= _SHORTEST_FIRST_LINE and not (_OF_NO_RUN.match(shape) or is_a_step(line.text)):
            self._first_lines.append(shape)
