"""Reads the logs of one job, and draws the conclusion."""

from collections.abc import Iterable

from ptlaunch.explain.logs import doubts, rules
from ptlaunch.explain.logs.lines import Line, unwrap
from ptlaunch.explain.logs.log import Log
from ptlaunch.explain.logs.records import Error, Form
from ptlaunch.explain.logs.runs import Run, last_run
from ptlaunch.model import phrases
from ptlaunch.model.finding import Finding

_MOST_PODS = 256
_MOST_RANKS_IN_A_POD = 64
_MOST_RANKS_IN_A_FILE = 16384


class Reader:
    def __init__(self) -> None:
        self._files: dict[str, Log] = {}
        self._pods: dict[str, Log] = {}
        self.is_empty = True

    def read(self, name: str, lines: Iterable[str]) -> None:
        for line in unwrap(lines):
            self.is_empty = False
            self._log_of(name, line).take(line)

    def conclusion(self) -> tuple[Finding | None, list[str]]:
        """The cause if there is one, and a line for each log or task that shows only a symptom.

        Without either, the lines of any trouble that no rule knows stand in for the symptoms.
        """
        runs = self._runs()
        cause = rules.cause(runs)
        symptoms = [symptom for run in runs for symptom in _symptoms(run, cause is not None)]
        if cause and symptoms:
            cause = cause.adding(f"only symptoms: {phrases.listing(symptoms)}")
        if cause or symptoms:
            return cause, symptoms
        return None, doubts.of_job(runs)

    def shows_symptoms(self) -> bool:
        return any(_symptoms(run, is_cause_known=False) for run in self._runs())

    def outlived(self) -> list[str]:
        """Where each log has an error or a failure, and then goes on."""
        return [f"line {run.outlived} of {run.name}" for run in self._runs() if run.outlived]

    def _runs(self) -> list[Run]:
        logs = (*self._pods.values(), *self._files.values())
        latest_attempt = max((log.attempt or 0 for log in logs), default=0)
        runs = map(last_run, logs)
        return [run for run in runs if not run.has_left_before(latest_attempt)]

    def _log_of(self, name: str, line: Line) -> Log:
        if line.pod and (line.pod in self._pods or len(self._pods) < _MOST_PODS):
            return _opened(self._pods, line.pod, _MOST_RANKS_IN_A_POD)
        if line.pod:  # further pods share the file's records, as srun's tasks do
            line.task = line.pod
        return _opened(self._files, name, _MOST_RANKS_IN_A_FILE)


def _opened(logs: dict[str, Log], name: str, most_ranks: int) -> Log:
    if name not in logs:
        logs[name] = Log(name, most_ranks)
    return logs[name]


def _symptoms(run: Run, is_cause_known: bool) -> list[str]:
    if run.verdicts or run.waits:
        return []
    with_causes = {error.task for error in run.errors if not error.is_symptom and error.form is not Form.LOGGED}
    firsts: dict[str | None, Error] = {}
    for error in sorted(run.errors, key=lambda error: error.form is Form.LOGGED):
        if error.is_symptom and not (is_cause_known and error.task in with_causes):
            firsts.setdefault(error.task, error)
    return [_symptom(run, error) for error in firsts.values()]


def _symptom(run: Run, error: Error) -> str:
    assert error.signature
    place = f"{run.name}, task {error.task}" if error.task else run.name
    reason = f" ({error.reason})" if error.reason else ""
    return f"{place} {error.signature.meaning}{reason}"
