"""One file, or one pod's lines in a file: hands each line to the parser that knows it."""

import re

from ptlaunch.diagnosis.failure.exception_text import HEADER
from ptlaunch.explain.logs.complaints import Complaint, Complaints
from ptlaunch.explain.logs.endings import Endings
from ptlaunch.explain.logs.errors import Errors
from ptlaunch.explain.logs.lines import Line
from ptlaunch.explain.logs.moments import Moment, Progress, time_in
from ptlaunch.explain.logs.signs import Signs
from ptlaunch.explain.logs.watchdog import Watchdog

_NOTABLE = re.compile(
    r"error|exception|traceback|fail|warn|assert|signal|kill|exit|terminat|interrupt|abort|fault|rank|what\(\)|\*\*\* "
    r"|time {6}:|host {6}:|ptlaunch: |omp_num|world.size|resum|illegal|free\(\)|malloc|munmap|corrupt|space|quota"
    r"|limit|shutdown|file \"|fatal|panic|critical|dump|crash|xid|not found|no such|no module|denied|timed out|memory"
    r"|is nan|usage: |hangup|sig[a-z]|^\[?[ef]\d"
)
"""A line with none of these is spared the parsers. Most lines have none."""
_START = re.compile(
    r"Setting OMP_NUM_THREADS environment variable|Starting elastic_operator with launch configs"
    r"|ptlaunch: attempt \d+ starts|ptlaunch: [\w -]{1,40}: (?:one node|one of \S+ nodes|(?:node|task) \d+ of)"
    r"|will restart worker group|\[launch\.py:\d+:main\] WORLD INFO DICT"
)
_ATTEMPT = re.compile(r"ptlaunch: attempt (\d{1,9}) starts")
_RESUMING = re.compile(r"\bresum(?:ing|ed) (?:training )?(?:from|at)\b", re.IGNORECASE)
_UNRESOLVED = re.compile(r"network addresses of \((\S{1,253}), \d+\) cannot be retrieved \(gai error")
_A_MONTH = 31 * 24 * 3600


class Log:
    """Holds the records since the last line that clearly began a run."""

    def __init__(self, name: str, most_ranks: int) -> None:
        self.name = name
        self._most_ranks = most_ranks
        self.attempt: int | None = None
        """The last that ptlaunch announced."""
        self.host: str | None = None
        """By the lines' prefix."""
        self._begin_run()

    def _begin_run(self) -> None:
        self.progress = Progress()
        self.errors = Errors(self.progress, self._most_ranks)
        self.endings = Endings(self.progress)
        self.complaints = Complaints(self.progress)
        self.watchdog = Watchdog(self.progress, self._most_ranks)
        self.signs = Signs(self.progress)
        self.has_a_launcher = False
        """One has announced this run."""
        self.unresolved: tuple[str, Moment] | None = None
        """The master's name, and when it last failed to resolve."""
        self.earlier_death: Complaint | None = None
        """How the run before ended. A launcher's first line may be buffered, and come last."""
        self._started_tasks: set[str] = set()

    def take(self, line: Line) -> None:
        if line.rank is not None:
            self.watchdog.hear(line.rank)
        self.host = line.host or self.host
        is_notable = bool(_NOTABLE.search(line.text.lower()))
        self.signs.take(line, is_notable)
        if self.endings.continues(line) or self.errors.continues(line):
            return
        if not (is_notable and self._take_notable(line)):
            self.progress.take(line.number, line.text)
        if is_notable and not self.errors.is_ignoring(line):
            self.complaints.take(line)

    def _take_notable(self, line: Line) -> bool:
        if _START.search(line.text):
            self._start(line)
            return True
        if _RESUMING.search(line.text) and self.endings.all:
            self._begin_run()
            return False
        if unresolved := _UNRESOLVED.search(line.text):
            self.unresolved = unresolved[1], self.progress.mark(line.number, None)
            return True
        if self.endings.begins(line):
            entry = self.endings.entry(line)
            if entry and HEADER in line.text:
                self.errors.expect_quote(line, entry)
            return True
        self.watchdog.take(line)
        return self.errors.begins(line) or "ProcessGroupNCCL.cpp" in line.text

    def _start(self, line: Line) -> None:
        announced = _ATTEMPT.search(line.text)
        if "ptlaunch: " in line.text:
            self.attempt = int(announced[1]) if announced else None
        if not self._is_another_nodes_start(line):
            deaths = (complaint for complaint in self.complaints.all if complaint.is_grave)
            earlier_death = next(deaths, self.earlier_death)
            self._begin_run()
            if "ptlaunch: " not in line.text:  # ptlaunch's lines are never late
                self.earlier_death = earlier_death
        self.has_a_launcher = True
        if line.task and len(self._started_tasks) < self._most_ranks:
            self._started_tasks.add(line.task)

    def _is_another_nodes_start(self, line: Line) -> bool:
        """Nodes' logs may have been joined end to end. Then the clock goes back, or the task is a new one."""
        endings = self.endings.all
        started, ended = time_in(line.text), max((ending.at.time or 0 for ending in endings), default=0)
        if started and ended:
            return 0 < ended - started < _A_MONTH
        tasks_that_ended = {getattr(ending, "task", None) for ending in endings}
        if line.task is None or None in tasks_that_ended:
            return False
        return line.task not in self._started_tasks | tasks_that_ended
