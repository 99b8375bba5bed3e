"""Reads the files of a rank's stack, to tell whether it is in an evaluation."""

import os
import time
from concurrent.futures import Future

from ptlaunch.diagnosis.training import evaluation_loops
from ptlaunch.model.pace import StackSample
from ptlaunch.plan.scan import python_script
from ptlaunch.supervisor import threads

_MOST_BYTES = 2**18
_MOST_FILES = 64


class Sources:
    """Each file is read once, in a thread, since its mount may be what hangs."""

    def __init__(self) -> None:
        self._began_at = time.time()
        self._evaluating: dict[str, Future[frozenset[int]]] = {}

    def is_in_an_evaluation(self, sample: StackSample) -> bool:
        """False until the file has been read."""
        return any(frame.line in self._lines(frame.file) for frame in sample.stack if frame.is_users)

    def _lines(self, file: str) -> frozenset[int]:
        if file not in self._evaluating and len(self._evaluating) < _MOST_FILES:
            self._evaluating[file] = threads.start_thread(_read, file, self._began_at)
        reading = self._evaluating.get(file)
        return reading.result() if reading and reading.done() and not reading.exception() else frozenset()


def _read(file: str, began_at: float) -> frozenset[int]:
    """To read a pipe would take the job's input, and a file that has been edited may have other lines."""
    if not os.path.isfile(file) or os.path.getsize(file) > _MOST_BYTES or os.path.getmtime(file) > began_at:
        return frozenset()
    with open(file, "rb") as source:
        module = python_script.parse(source.read())
    return evaluation_loops.lines(module) if module else frozenset()
