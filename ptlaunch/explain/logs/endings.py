"""Collects what launchers and schedulers say about how a job ended."""

import re
import signal
from collections.abc import Callable
from dataclasses import replace

from ptlaunch.explain.logs import slurm, verdicts
from ptlaunch.explain.logs.lines import Line
from ptlaunch.explain.logs.moments import STEPS_OF_A_RUN, Moment, Progress, time_in
from ptlaunch.explain.logs.records import Ending, Exit, Stop, Verdict, keep, number, quote
from ptlaunch.model import exits

PYTHON_COMMAND = r"CalledProcessError: Command '\['[^']{0,300}(?:python[\d.]{0,5}|torchrun|deepspeed)(?:\.exe)?'"
"""A launcher raises that for its worker. Any other command is the script's own affair."""
_STATUS = r"(?P<status>-?\d{1,10})"
_SIGNALS = {
    "Killed": signal.SIGKILL,
    "Segmentation fault": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Illegal instruction": signal.SIGILL,
    "Floating point exception": signal.SIGFPE,
}
_SIGNAL_IN_WORDS = f"(?P<words>{'|'.join(_SIGNALS)})"
_OF_A_WORKER = [
    re.compile(pattern)
    for pattern in (
        rf"failed \(exitcode: {_STATUS}\) local_rank: (?P<local>\d{{1,6}})(?: \(pid: (?P<pid>\d{{1,10}}))?",  # torchrun
        rf"process (?P<local>\d{{1,6}}) terminated with (?:signal (?P<name>SIG\w+)|exit code {_STATUS})",  # mp.spawn
        rf"\[rank: (?P<rank>\d{{1,6}})\] Child process with PID \d+ terminated with code {_STATUS}",  # Lightning
        rf"exits with return code = {_STATUS}",  # DeepSpeed, which shows its last rank's command whichever failed
    )
]
_OF_A_TASK = [
    re.compile(pattern)
    for pattern in (
        r"srun: error: (?P<host>[^\s:]{1,200}): (?:task (?P<task>\d{1,6})|tasks [\d,-]+): "
        rf"(?:Exited with exit code {_STATUS}|{_SIGNAL_IN_WORDS})",
        r"noticed that process rank (?P<rank>\d{1,6}) with PID \d+ on node (?P<host>\S{1,200}) exited on"
        r" signal (?P<signal>\d\d?)",
        r"Primary job +terminated normally, but \d+ process",
        rf"^(?:\S{{1,300}}: line \d+: +\d+ )?{_SIGNAL_IN_WORDS}(?: \(core dumped\)|$| {{2}})",  # a shell
        r"died with <Signals\.(?P<name>SIG\w+)",  # subprocess.run, as in Accelerate
        rf"{PYTHON_COMMAND}.* returned non-zero exit status {_STATUS}",
    )
]
_CLOSING = re.compile(r"Sending process \d+ closing signal")
_KILLS_THE_REST = re.compile(r"srun: (?:Terminating|Force Terminated)|Forcefully terminating all other processes")
_FORCED = re.compile(r"Unable to shutdown process (\d{1,10}) via")
_STOP = re.compile(
    r"Received (?:Signals\.)?(\w{1,10}) death signal|SignalException: Process \d+ got signal: (\d\d?)"
    r"|^ptlaunch: (SIG\w{1,10}): the workers have|Main process received (SIG\w{1,10}), exiting"  # DeepSpeed
)
_SUMMARY_HOST = re.compile(r"  host {6}: (\S{1,253})")
_SUMMARY_RANK = re.compile(r"rank +: (\d{1,6}) \(local_rank: (\d{1,6})\)")
_SUMMARY_STATUS = re.compile(rf"exitcode +: {_STATUS} \(pid: (?P<pid>\d{{1,10}})")
_SUMMARY_TIME = re.compile(r"  time {6}: ")
_SUMMARY_ROOT = "Root Cause (first observed"
_SUMMARY_OTHER = re.compile(r"  traceback : |  error_file: ")
_LINES_OF_A_SUMMARY = 2000
_MOST_OPEN = 256


class Endings:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._kept: dict[tuple[type, bool], list[Ending]] = {}
        self._entries: dict[str | None, Exit] = {}
        """For each task, the entry of torchrun's summary that is being read."""
        self._open_verdicts: dict[str | None, Verdict] = {}
        self._has_read_the_root_heading = False
        self._forced: list[int] = []
        self._killing_since: Moment | None = None
        self.closed_others = 0
        """How many workers torchrun has ended."""

    @property
    def all(self) -> list[Ending]:
        return sorted((ending for kept in self._kept.values() for ending in kept), key=_place)

    def entry(self, line: Line) -> Exit | None:
        return self._entries.get(line.task)

    def continues(self, line: Line) -> bool:
        verdict = self._open_verdicts.get(line.task)
        if not verdict:
            return False
        if longer := verdicts.continued(verdict.finding, line.text):
            verdict.finding = longer
            return True
        del self._open_verdicts[line.task]
        return False

    def begins(self, line: Line) -> bool:
        if _KILLS_THE_REST.search(line.text):
            self._killing_since = self._progress.now(line.number)
        parsers: tuple[Callable[[Line], bool], ...] = (
            self._verdict,
            self._slurm,
            self._exit,
            self._stop,
            self._clean_up,
            self._summary,
        )
        return any(parse(line) for parse in parsers)

    def _verdict(self, line: Line) -> bool:
        """A warning is read to its end too, so that the errors that it quotes are not taken for new ones."""
        finding = verdicts.headline(line.text)
        if not finding:
            return False
        verdict = Verdict(self._now(line, None), finding, line.task)
        if len(self._open_verdicts) < _MOST_OPEN:
            self._open_verdicts[line.task] = verdict
        if finding.severity == "error":
            self._add(verdict)
        return True

    def _slurm(self, line: Line) -> bool:
        if not ("error: " in line.text or "*** " in line.text or "salloc: " in line.text):
            return False
        end = slurm.parse(line.text, self._now(line, time_in(line.text)))
        if end:
            self._add(end)
        return end is not None

    def _exit(self, line: Line) -> bool:
        for pattern in (*_OF_A_WORKER, *_OF_A_TASK):
            if found := pattern.search(line.text):
                named = found.groupdict()
                failure = Exit(
                    self._now(line, time_in(line.text)),
                    _status(named),
                    task=named.get("task") or line.task,
                    rank=number(named.get("rank")),
                    local_rank=number(named.get("local")),
                    pid=number(named.get("pid")),
                    host=named.get("host"),
                    last_words=quote(self._progress.last_remark),
                    is_of_a_task=pattern in _OF_A_TASK,
                )
                if not self._is_of_the_clean_up(failure):
                    self._add(failure)
                return True
        return False

    def _is_of_the_clean_up(self, failure: Exit) -> bool:
        """After one task's failure, srun and Lightning kill the rest."""
        if not (self._killing_since and failure.is_of_a_task and failure.status == -signal.SIGKILL):
            return False
        return failure.at.steps - self._killing_since.steps < STEPS_OF_A_RUN

    def _stop(self, line: Line) -> bool:
        found = _STOP.search(line.text)
        if not found:
            return False
        told = found[found.lastindex or 0]
        name = exits.signal_name(int(told)) if told.isdecimal() else told
        self._add(Stop(self._now(line, time_in(line.text)), name, line.task))
        return True

    def _clean_up(self, line: Line) -> bool:
        if forced := _FORCED.search(line.text):
            keep(self._forced, int(forced[1]))
            return True
        if _CLOSING.search(line.text):
            self.closed_others += 1
            return True
        return "Killing subprocess " in line.text

    def _summary(self, line: Line) -> bool:
        if _SUMMARY_TIME.search(line.text):
            self._entries.pop(line.task, None)
            self._entry(line).at = self._now(line, time_in(line.text))
        elif _SUMMARY_ROOT in line.text:
            self._has_read_the_root_heading = True
        elif host := _SUMMARY_HOST.search(line.text):
            self._entry(line).host = host[1]
        elif ranks := _SUMMARY_RANK.search(line.text):
            entry = self._entry(line)
            entry.rank = int(ranks[1])
            entry.local_rank = int(ranks[2])
            self._complete_failure(entry)
        elif status := _SUMMARY_STATUS.search(line.text):
            entry = self._entry(line)
            entry.status = int(status["status"])
            entry.pid = int(status["pid"])
            self._add_entry(entry)
            self._has_read_the_root_heading = False
        else:
            return bool(_SUMMARY_OTHER.search(line.text))
        return True

    def _entry(self, line: Line) -> Exit:
        if line.task not in self._entries:
            if len(self._entries) >= _MOST_OPEN:
                del self._entries[next(iter(self._entries))]
            self._entries[line.task] = Exit(self._now(line, None), exits.FAILED, line.task)
        return self._entries[line.task]

    def _announced(self, entry: Exit) -> list[Exit]:
        """The failures that this summary may be about, the latest first."""
        return [
            failure
            for failure in reversed(self.all)
            if isinstance(failure, Exit)
            and not failure.is_of_a_task
            and failure.task == entry.task
            and entry.at.line - failure.at.line < _LINES_OF_A_SUMMARY
            and entry.at.steps - failure.at.steps < STEPS_OF_A_RUN
        ]

    def _complete_failure(self, entry: Exit) -> None:
        """Several nodes may share the file. Then only the process id, on the next line, tells whose entry it is."""
        unnamed = [failure for failure in self._announced(entry) if failure.rank is None]
        if len(unnamed) == 1 and unnamed[0].local_rank == entry.local_rank:
            unnamed[0].rank = entry.rank
            unnamed[0].host = entry.host

    def _add_entry(self, entry: Exit) -> None:
        announced = self._announced(entry)
        for failure in announced:
            same_process = failure.pid in (None, entry.pid) and failure.local_rank == entry.local_rank
            if same_process and failure.rank in (None, entry.rank):
                failure.rank = entry.rank
                failure.host = entry.host
                entry.at = failure.at
                return
        if announced:
            entry.at = announced[0].at
        was_ended_by_torchrun = entry.status == -signal.SIGTERM or entry.pid in self._forced
        if not was_ended_by_torchrun:
            self._add(replace(entry, is_root_cause=self._has_read_the_root_heading))

    def _now(self, line: Line, time: int | None) -> Moment:
        return self._progress.mark(line.number, time)

    def _add(self, ending: Ending) -> None:
        """Each kind has a list of its own, so that many nodes' plain exits cannot push out one crash."""
        kind = type(ending), isinstance(ending, Exit) and ending.is_violent
        keep(self._kept.setdefault(kind, []), ending)


def _place(ending: Ending) -> tuple[int, bool]:
    """A summary's entries share a line. It lists the first failure last."""
    return ending.at.line, not (isinstance(ending, Exit) and ending.is_root_cause)


def _status(named: dict[str, str | None]) -> int:
    if status := named.get("status"):
        return int(status)
    if signal_number := named.get("signal"):
        return -int(signal_number)
    if words := named.get("words"):
        return -_SIGNALS[words]
    if name := named.get("name"):
        return -signal.Signals.__members__.get(name, signal.SIGKILL)
    return exits.FAILED
