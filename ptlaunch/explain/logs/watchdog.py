"""Collects what NCCL's watchdog says about each rank, and which ranks the job has."""

import re
from dataclasses import dataclass

from ptlaunch.explain.logs.lines import Line
from ptlaunch.explain.logs.moments import STEPS_OF_A_RUN, Moment, Progress, time_in

DEFAULT_GROUP = "0"
UNNAMED = "UNNAMED"
"""The operation of a time-out that does not name it. Its number is unknown too."""
_ONE_STALL = 120
_IN_SHARES = ("ALLGATHER", "_ALLGATHER_BASE", "_REDUCE_SCATTER_BASE")
_TIMEOUT = re.compile(
    r"\bRank (?P<rank>\d{1,6})\] Watchdog caught collective operation timeout: WorkNCCL\(SeqNum=(?P<number>\d{1,18}),"
    r" OpType=(?P<operation>\w{1,40})(?=[,)])"  # a name that is cut short is no other operation
    r"(?:, NumelIn=(?P<elements>\d{1,20}), NumelOut=(?P<gathered>\d{1,20}),)?"
    r"(?:.{0,100}?Timeout\(ms\)=(?P<limit>\d{1,12}))?"
)
_TIMEOUT_OF_NCCL2 = re.compile(
    r"\[TC\]\[rank=(?P<rank>\d{1,6})\]\[name=(?P<group>\w{1,64})\] "
    r"(?:Operation timed out after (?P<limit>\d{1,12}) ms|Aborting process on rank \d{1,6} due to timeout)"
)
"""It names no operation."""
_GROUP = re.compile(r"\[PG (?:(?:ID \d+ PG )?GUID )?(?P<group>\w{1,64}) ?(?:\([^)]{0,100}\))? Rank (?P<rank>\d{1,6})\]")
_STATUS = re.compile(r"(?:at work(?: sequence id)?|Timeout at NCCL work): (\d{1,18})")
_DUMP = re.compile(
    r"Received a (?:global )?(?:dump|timeout) signal.{0,200}?"
    r"[Ll]ast enqueued NCCL work: (?P<queued>-?\d{1,18}), last completed NCCL work: (?P<completed>-?\d{1,18})"
)
_SIZE = re.compile(r"\brank (?P<rank>\d{1,6}) n[rR]anks (?P<size>\d{1,6})")
_WORLD_SIZE = re.compile(r"\b(?:dist_)?world[_ ]size[\"':= ]{1,4}(\d{1,6})\b", re.IGNORECASE)
_OWN_TIME_OUT = re.compile(
    r"Watchdog caught|detected by watchdog|Timeout at NCCL work|from this local rank|taking the entire process down"
)
_ANY_RANK = re.compile(r"[Rr]ank ?(\d{1,6})\]")
_FOLDED_BY_RAY = "x across cluster]"
_ABORT = re.compile(r"taking the entire process down|watchdog thread terminated|Aborting process on rank")


@dataclass(slots=True)
class Wait:
    """The first operation in which a rank timed out."""

    at: Moment
    rank_in_group: int
    number: int
    operation: str
    elements: int | None
    seconds: float | None
    group_size: int | None
    group: str | None = None


@dataclass(frozen=True, slots=True)
class Position:
    """Where a rank stood in the default group when it heard of a time-out."""

    at: Moment
    queued: int
    completed: int


class Watchdog:
    def __init__(self, progress: Progress, most_ranks: int) -> None:
        self._progress = progress
        self._most_ranks = most_ranks
        self.waits: dict[int, Wait] = {}
        self.positions: dict[int, Position] = {}
        self.heard: set[int] = set()
        self.alarmed: set[int] = set()
        """Ranks whose watchdog may have fired, even if the line with the operation is lost or garbled."""
        self.world_size: int | None = None
        self.has_aborted = False
        self.is_partial = False
        """Some ranks' time-outs were left out, by Ray or for want of room."""
        self._latest: Moment | None = None

    def hear(self, rank: int) -> None:
        if len(self.heard) < self._most_ranks:
            self.heard.add(rank)

    def take(self, line: Line) -> None:
        if found := _TIMEOUT.search(line.text):
            self._timeout(line, found)
        elif found := _TIMEOUT_OF_NCCL2.search(line.text):
            self._timeout_of_nccl2(line, found)
        if _OWN_TIME_OUT.search(line.text):
            self._alarm(line)
        if found := _GROUP.search(line.text):
            self._of_a_group(line, found["group"], int(found["rank"]))
        if found := _SIZE.search(line.text):
            self._size(int(found["rank"]), int(found["size"]))
        if found := _WORLD_SIZE.search(line.text):
            self.world_size = max(self.world_size or 0, int(found[1]))
        if _ABORT.search(line.text):
            self.has_aborted = True

    def _timeout(self, line: Line, found: re.Match[str]) -> None:
        """The rank in this message is that within the group. Only torch's label has the global one."""
        rank_in_group, number = int(found["rank"]), int(found["number"])
        is_repeated = "terminated with exception" in line.text or "what():" in line.text
        if line.rank is None and is_repeated and self.waits:
            return
        at = self._mark(line)
        rank = rank_in_group if line.rank is None else line.rank
        if rank in self.waits and self.waits[rank].number == number and not is_repeated:
            self.waits[rank].at = at  # the run before this one ended in the same place
        if rank in self.waits or not self._has_room(len(self.waits)):
            return
        elements = int(found["elements"]) if found["elements"] else None
        seconds = int(found["limit"]) / 1000 if found["limit"] else None
        self.waits[rank] = Wait(at, rank_in_group, number, found["operation"], elements, seconds, _group_size(found))

    def _timeout_of_nccl2(self, line: Line, found: re.Match[str]) -> None:
        at = self._mark(line)
        rank = int(found["rank"]) if line.rank is None else line.rank
        if rank not in self.waits and self._has_room(len(self.waits)):
            seconds = int(found["limit"]) / 1000 if found["limit"] else None
            self.waits[rank] = Wait(at, int(found["rank"]), 0, UNNAMED, None, seconds, None, found["group"])

    def _alarm(self, line: Line) -> None:
        if _FOLDED_BY_RAY in line.text:
            self.is_partial = True
        if not self._has_room(len(self.alarmed)):
            return
        self.alarmed.update(int(rank) for rank in _ANY_RANK.findall(line.text))
        if line.rank is not None:
            self.alarmed.add(line.rank)

    def _of_a_group(self, line: Line, group: str, rank_in_group: int) -> None:
        rank = rank_in_group if line.rank is None else line.rank
        wait = self.waits.get(rank)
        status = _STATUS.search(line.text) or _TIMEOUT.search(line.text)
        if wait and status and not wait.group and wait.rank_in_group == rank_in_group:
            wait.group = group
        dump = _DUMP.search(line.text)
        if dump and group == DEFAULT_GROUP and self._has_room(len(self.positions)):
            at = self._mark(line)
            self.positions[rank] = Position(at, int(dump["queued"]), int(dump["completed"]))

    def _size(self, rank: int, size: int) -> None:
        """The largest communicator is the world, and only its ranks are global."""
        if size > (self.world_size or 0):
            self.world_size = size
        if size == self.world_size:
            self.hear(rank)

    def _mark(self, line: Line) -> Moment:
        at = self._progress.mark(line.number, time_in(line.text))
        if self._latest and _is_another_stall(self._latest, at):
            self.waits.clear()
            self.positions.clear()
            self.alarmed.clear()
        self._latest = at
        return at

    def _has_room(self, count: int) -> bool:
        if count >= self._most_ranks:
            self.is_partial = True
        return count < self._most_ranks


def _group_size(timeout: re.Match[str]) -> int | None:
    """An all-gather gives, and a reduce-scatter takes, one share for each rank."""
    if timeout["operation"] not in _IN_SHARES or not timeout["elements"]:
        return None
    share, whole = sorted((int(timeout["elements"]), int(timeout["gathered"])))
    return whole // share if share and whole % share == 0 else None


def _is_another_stall(earlier: Moment, later: Moment) -> bool:
    """Lines of progress alone do not tell, since ranks flush their output as they die."""
    if later.steps - earlier.steps < STEPS_OF_A_RUN:
        return False
    return earlier.time is None or later.time is None or later.time - earlier.time > _ONE_STALL
