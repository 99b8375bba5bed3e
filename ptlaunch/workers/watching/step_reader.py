"""Reads one Python process's step file, which stays readable after the process has ended."""

import binascii
import contextlib
import io
import os

from ptlaunch.diagnosis.training.step_times import StepTimes
from ptlaunch.model import codec
from ptlaunch.model.readings import OpenFile
from ptlaunch.model.training import Count, Notes
from ptlaunch.probe.training.step_file import HEAD

_MOST_BYTES = 2**20


class StepReader:
    def __init__(self, pid: int, described: OpenFile | None) -> None:
        self.times = StepTimes()
        self._file: io.FileIO | None = None
        self._crc = 0
        with contextlib.suppress(OSError):
            path = f"/proc/{pid}/fd/{described.number}" if described else ""
            if described and os.stat(path).st_ino == described.inode:
                self._file = io.FileIO(path)

    def read(self) -> None:
        """What is being written just now is left for the next time."""
        if not self._file:
            return
        number = self._file.fileno()
        head = os.pread(number, HEAD.size, 0)
        if len(head) < HEAD.size or head != os.pread(number, HEAD.size, 0):
            return
        steps, first_at, last_at, length, crc = HEAD.unpack(head)
        notes = self.times.count.notes
        if crc != self._crc and binascii.crc32(data := os.pread(number, min(length, _MOST_BYTES), HEAD.size)) == crc:
            self._crc = crc
            notes = codec.load(Notes, codec.parse(data))
        self.times.take(Count(steps, first_at, last_at, notes))

    def close(self) -> None:
        if self._file:
            with contextlib.closing(self._file):
                self.read()
            self._file = None
