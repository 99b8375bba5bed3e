"""Collects a log's errors: exceptions, native code's last words, and libraries' known messages."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto

from ptlaunch.diagnosis.failure.exception_text import HEADER, is_a_wrapper
from ptlaunch.explain.logs import messages, tracebacks
from ptlaunch.explain.logs.complaints import Complaint
from ptlaunch.explain.logs.endings import PYTHON_COMMAND
from ptlaunch.explain.logs.lines import Line
from ptlaunch.explain.logs.moments import STEPS_OF_A_RUN, Moment, Progress, time_in
from ptlaunch.explain.logs.records import Error, Exit, Form, keep, number, quote
from ptlaunch.explain.logs.tracebacks import Traceback

_LAUNCHERS_OWN = re.compile(
    r"[\w.]{0,200}(?:ChildFailedError|SignalException|ProcessRaisedException|ProcessExitedException)\b"
    r"|(?:subprocess\.)?CalledProcessError: .* died with <Signals"
    rf"|(?:subprocess\.)?{PYTHON_COMMAND}.* returned non-zero exit status \d"
)
_SPAWNED = re.compile(r"-- Process (\d{1,4}) terminated with the following error")
_LAST_WORDS = re.compile(
    r"what\(\): {1,2}(.+)|watchdog thread terminated with exception: (.+)|(Fatal Python error: .+)"
    r"|((?:free|malloc|munmap_chunk)\(\): .+|double free or corruption.*|Memory access fault by GPU.+|LLVM ERROR: .+)"
    r"|(terminate called without an active exception|HW Exception by GPU.+)"
    r"|(?:Aborting process on rank \d{1,6} due to error -|CUDA error during \w{1,20} event query:) (.+)"
)
_WATCHDOGS_PREAMBLE = re.compile(r".{0,200}?watchdog thread terminated with exception: ")
_RANK_IN_GROUP = re.compile(r"\[PG (?:ID )?0[ (][^\]]{0,60}?Rank (\d{1,6})\]")
"""Only in group 0 is that the global rank."""
_USAGE = re.compile(r"[\w./-]{1,200}\.py: error: |Error: (?:No such option|Missing (?:option|argument)|Invalid value)")
_USAGE_BEGINS = re.compile(r"usage: (\S{1,200})")
_NCCL_WARNING = re.compile(r"(?:\[[\d :-]{19}\] )?([\w.-]{1,100}):\d+:\d+ \[\d+\] \S{1,200} NCCL WARN ")
_MILD = re.compile(r"\[W\d{0,4} |NCCL INFO")
_KNOWN_COMPLAINT = re.compile(r"error|fail|warn|assert|stuck|timeout|no space|quota|too old")
_NCCL_SAYS = re.compile(r"nccl[A-Z]\w{1,30}: ")
_FIGURE = re.compile(r"\w{1,60}Error: -?\d+\.[\de-]+")
"""A metric, such as MeanSquaredError."""
_ANOTHER_SUBJECT = re.compile(
    r"Exception raised from|terminate called|Traceback \(|\[|[IWEF]\d{4} \d\d:|srun: |slurmstepd|ptlaunch: "
)
_MOST_LATER_LINES = 60
_MOST_STREAMS = 1024
_MOST_ERRORS = 96
_MOST_OF_A_KIND = 12


class _Expecting(Enum):
    ANYTHING = auto()
    NEXT_IN_CHAIN = auto()
    """The next exception in a chain."""
    REASON = auto()
    """The line after `Last error:`."""
    IGNORED = auto()
    """An exception that Python has said it ignores."""


@dataclass(slots=True)
class _Stream:
    """The lines that have the same labels."""

    expecting: _Expecting = _Expecting.ANYTHING
    traceback: Traceback | None = None
    beginning: Complaint | None = None
    """The line that began the traceback."""
    last_traceback: Traceback | None = None
    error: Error | None = None
    just_raised: bool = False
    is_under_hydra: bool = False
    """Hydra cuts the main module off the traceback with which it ends."""
    spawned_as: int | None = None
    quoted_for: Exit | None = None


_Labels = tuple[str | None, int | None, int | None]


class Errors:
    def __init__(self, progress: Progress, most_ranks: int) -> None:
        self._progress = progress
        self._most_streams = min(most_ranks, _MOST_STREAMS)
        self._streams: dict[_Labels, _Stream] = {}
        self._kept: list[Error] = []
        self.has_dropped_symptoms = False
        self._program: str | None = None
        """Whose usage was printed last."""

    @property
    def all(self) -> list[Error]:
        return sorted(self._kept, key=lambda error: error.at.line)

    @property
    def cut_short(self) -> list[Complaint]:
        """The first lines of the tracebacks that never came to their exception."""
        return [stream.beginning for stream in self._streams.values() if stream.traceback and stream.beginning]

    def is_ignoring(self, line: Line) -> bool:
        stream = self._streams.get(_labels(line))
        return stream is not None and stream.expecting is _Expecting.IGNORED

    def expect_quote(self, line: Line, failure: Exit) -> None:
        """torchrun's summary repeats the traceback of a worker that has `@record`."""
        stream = self._open(line)
        stream.traceback = Traceback(margin="  ")
        stream.quoted_for = failure

    def continues(self, line: Line) -> bool:
        """Takes a line that belongs to an error that has begun."""
        stream = self._streams.get(_labels(line))
        if not stream:
            return False
        traceback = stream.traceback or stream.last_traceback
        text = traceback.without_margin(line.text) if traceback else line.text
        return self._continues_traceback(stream, line, text) or self._continues_message(stream, text)

    def begins(self, line: Line) -> bool:
        parsers: tuple[Callable[[Line], bool], ...] = (
            self._hydra,
            self._death_under_ray,
            self._traceback,
            self._headless_traceback,
            self._last_words,
            self._bare_exception,
            self._usage,
            self._known_message,
        )
        return any(parse(line) for parse in parsers)

    def _continues_traceback(self, stream: _Stream, line: Line, text: str) -> bool:
        if not stream.traceback or HEADER in text:
            return False
        if stream.traceback.take_frame(text):
            return True
        if stream.traceback.ends_with(text):
            self._raised(stream, line, text)
            return not _LAUNCHERS_OWN.match(text)  # that one tells of an exit or a signal
        return text.startswith(("    ", "│", "╰")) and stream.traceback.innermost is not None

    def _continues_message(self, stream: _Stream, text: str) -> bool:
        error, line_text, text = stream.error, quote(text), text.strip()
        if not error:
            return False
        if text.startswith(("During handling of the above", "The above exception was the direct")):
            stream.expecting = _Expecting.NEXT_IN_CHAIN
        elif text.endswith("Last error:"):
            stream.expecting = _Expecting.REASON
        elif stream.expecting is _Expecting.REASON:
            stream.expecting = _Expecting.ANYTHING
            return _take_reason(error, text)
        elif _quotes_a_rank(error, text):
            error.later_lines.append(line_text)
        elif stream.just_raised and error.text.endswith(":") and not _ANOTHER_SUBJECT.match(text):
            stream.just_raised = False
            error.text = quote(f"{error.text} {text}")
            error.signature = error.signature or messages.of_exception(error.text)
        else:
            if stream.just_raised and len(error.later_lines) < _MOST_LATER_LINES and line_text.startswith(("\t", " ")):
                error.later_lines.append(line_text)
                return False  # it may as well be the job going on
            stream.just_raised = False
            return bool(_NCCL_SAYS.match(text))
        return True

    def _hydra(self, line: Line) -> bool:
        if "Error executing job with overrides" not in line.text:
            return False
        self._open(line).is_under_hydra = True
        return True

    def _death_under_ray(self, line: Line) -> bool:
        """Ray says this after the traceback that ended a worker."""
        if "An unexpected internal error occurred while the worker" not in line.text:
            return False
        if error := self._open(line).error:
            error.form = Form.UNCAUGHT
        return True

    def _traceback(self, line: Line) -> bool:
        margin, header, _ = line.text.partition(HEADER)
        spawned = _SPAWNED.search(line.text)
        is_ignored = "Exception ignored " in line.text or "--- Logging error ---" in line.text
        if not (header or spawned or is_ignored):
            return False
        margin = margin[: tracebacks.LONGEST_MARGIN]
        stream = self._open(line)
        stream.beginning = self._beginning(line)
        if spawned:
            stream.spawned_as = int(spawned[1])
        elif is_ignored:
            stream.expecting = _Expecting.IGNORED
        elif "(RANK " in line.text:  # a further rank's, in a distributed checkpoint's exception
            stream.expecting = _Expecting.IGNORED
            stream.traceback = Traceback(margin)
        elif margin.endswith("Original "):  # a DataLoader's worker, or a replica, raised it first
            stream.expecting = _Expecting.NEXT_IN_CHAIN
            stream.traceback = Traceback(margin.removesuffix("Original "))
        else:
            stream.traceback = Traceback(margin.replace("+ Exception Group ", "| "))
        return True

    def _headless_traceback(self, line: Line) -> bool:
        traceback = tracebacks.begun_by_frame(line.text)
        if traceback:
            stream = self._open(line)
            stream.traceback = traceback
            stream.beginning = self._beginning(line)
        return traceback is not None

    def _beginning(self, line: Line) -> Complaint:
        return Complaint(self._progress.now(line.number), quote(line.text.strip()), is_grave=False)

    def _bare_exception(self, line: Line) -> bool:
        """The traceback may have been cut off, or another process's may have ended inside it."""
        text = line.text.removeprefix("  ")  # as launchers and test runners quote it
        if not (tracebacks.is_exception(text) or _NCCL_SAYS.match(text)):
            return False
        if _FIGURE.fullmatch(text):
            return False
        self._raised(self._open(line), line, text)
        return True

    def _raised(self, stream: _Stream, line: Line, text: str) -> None:
        traceback, expected, earlier = stream.traceback or Traceback(), stream.expecting, stream.error
        stream.traceback = None
        stream.last_traceback = traceback
        stream.expecting = _Expecting.ANYTHING
        if expected is _Expecting.IGNORED or _LAUNCHERS_OWN.match(text):
            stream.error = None
            stream.spawned_as = None
            return
        text = tracebacks.with_one_name(text)
        error = self._error(line, _form(stream, line, traceback), text)
        error.signature = messages.of_exception(text, traceback.innermost)
        error.where = traceback.where
        if stream.spawned_as is not None:
            error.local_rank = stream.spawned_as
        if stream.quoted_for:
            error.at = stream.quoted_for.at
            error.rank = stream.quoted_for.rank
        stream.quoted_for = None
        stream.is_under_hydra = False
        stream.just_raised = True
        if expected is _Expecting.NEXT_IN_CHAIN and earlier:
            _chain(earlier, error)
        else:
            stream.error = error
            self._add(error)

    def _last_words(self, line: Line) -> bool:
        found = _LAST_WORDS.search(line.text)
        if not found:
            return "terminate called " in line.text
        text = found[found.lastindex or 0]
        if preamble := _WATCHDOGS_PREAMBLE.match(text):
            text = text[preamble.end() :]
        error = self._error(line, Form.ABORTED, text)
        error.signature = messages.of_line(text)
        if error.rank is None and (in_group := _RANK_IN_GROUP.search(line.text)):
            error.rank = number(in_group[1])
        self._add(error)
        # torch labels only the first line of such a message.
        stream = self._open(replace(line, rank=None))
        stream.error = error
        stream.expecting = _Expecting.ANYTHING
        if line.rank is not None:
            self._open(line).error = error
        return True

    def _usage(self, line: Line) -> bool:
        text = line.text.removeprefix(" ")  # which Open MPI 5 puts after its label
        if usage := _USAGE_BEGINS.match(text):
            self._program = usage[1]
            return True
        if not (_USAGE.match(line.text) or (self._program and _follows_its_usage(text, self._program))):
            return False
        error = self._error(line, Form.USAGE, line.text)
        error.signature = messages.of_line(line.text)
        self._add(error)
        return True

    def _known_message(self, line: Line) -> bool:
        if not _KNOWN_COMPLAINT.search(line.text.lower()) or "NCCL INFO" in line.text:
            return False
        signature = messages.of_line(line.text)
        if not signature:
            return False
        if signature.code or not _MILD.search(line.text):
            warning = _NCCL_WARNING.match(line.text)
            error = self._error(line, Form.LOGGED, line.text[warning.end() :] if warning else line.text)
            error.signature = signature
            error.host = warning[1] if warning else None
            self._add(error)
        return True

    def _error(self, line: Line, form: Form, text: str) -> Error:
        time = time_in(line.text) if form in (Form.ABORTED, Form.LOGGED) else None
        at = self._progress.mark(line.number, time)
        return Error(at, form, quote(text.strip()), line.task, line.rank, line.local_rank)

    def _add(self, error: Error) -> None:
        if len(self._kept) >= _MOST_ERRORS:
            self._make_room(error.at)
        self._kept.append(error)

    def _make_room(self, now: Moment) -> None:
        """Each kind keeps its first and its latest, so that a flood of symptoms cannot push out a cause."""
        kinds: dict[tuple[bool, bool, bool], list[Error]] = {}
        for error in self._kept:
            if error.is_fatal or not _went_on(error.at, now):
                kind = error.is_symptom, error.may_be_a_symptom, error.form is Form.LOGGED
                keep(kinds.setdefault(kind, []), error, _MOST_OF_A_KIND)
        symptoms = [error for error in self._kept if error.is_symptom]
        self._kept = [error for kept in kinds.values() for error in kept]
        if not set(symptoms) <= set(self._kept):
            self.has_dropped_symptoms = True

    def _open(self, line: Line) -> _Stream:
        labels = _labels(line)
        stream = self._streams.pop(labels, None) or _Stream()
        if len(self._streams) >= self._most_streams:
            del self._streams[next(iter(self._streams))]
        self._streams[labels] = stream
        return stream


def _quotes_a_rank(error: Error, text: str) -> bool:
    """True for the lines after a distributed checkpoint's exception, up to the end of the first rank's traceback."""
    if "CheckpointException" not in error.text or len(error.later_lines) >= _MOST_LATER_LINES:
        return False
    if not error.later_lines:
        return HEADER in text and "(RANK " in text
    return len(error.later_lines) == 1 or error.later_lines[-1].startswith(" ")


def _follows_its_usage(text: str, program: str) -> bool:
    """argparse names the program, and any subcommand, before its complaint."""
    return text.startswith(program) and ": error: " in text[: len(program) + 60]


def _labels(line: Line) -> _Labels:
    return line.task, line.local_rank, line.rank


def _went_on(earlier: Moment, later: Moment) -> bool:
    return later.steps - earlier.steps >= STEPS_OF_A_RUN


def _form(stream: _Stream, line: Line, traceback: Traceback) -> Form:
    if stream.quoted_for or stream.spawned_as is not None:
        return Form.UNCAUGHT
    if line.rank is not None and not traceback.margin:
        return Form.UNCAUGHT if traceback.starts_at_the_top else Form.LABELLED
    return Form.FROM_THE_TOP if traceback.starts_at_the_top or stream.is_under_hydra else Form.PRINTED


def _take_reason(error: Error, text: str) -> bool:
    """NCCL may have had no last error, and then the next line is about something else."""
    if _ANOTHER_SUBJECT.match(text):
        return False
    error.reason = quote(text)
    error.signature = messages.most_telling(messages.of_line(text), error.signature)
    return True


def _chain(error: Error, later: Error) -> None:
    """Merges the next exception of a chain into the first."""
    if later.form in (Form.UNCAUGHT, Form.FROM_THE_TOP) and error.form is not Form.UNCAUGHT:
        error.form = later.form
    raised_by_the_script = error.signature is None and error.where is not None and error.where.is_users
    if later.is_symptom and raised_by_the_script:  # a `finally` block called a collective
        return
    error.signature = messages.most_telling(error.signature, later.signature)
    if not error.first or is_a_wrapper(error.first):
        error.first = error.text
    error.text = later.text
    if later.where and (later.where.is_users or not error.where):
        error.where = later.where
