"""Reads any number of reports, events files and logs, in one pass and in bounded memory."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ptlaunch.explain.history import reports
from ptlaunch.explain.history.events import EventSorter
from ptlaunch.explain.history.extracting import Damage, Document, extract
from ptlaunch.explain.history.fields import Fields, WrongFieldError
from ptlaunch.explain.history.records import Launcher
from ptlaunch.model.phrases import counted
from ptlaunch.report import documents

_MOST_LAUNCHERS = 20_000
WHAT_TO_GIVE = "give a file that `ptlaunch --report FILE` or `--events FILE` wrote"


class UnusableError(Exception):
    def __init__(self, reason: str, hint: str = WHAT_TO_GIVE) -> None:
        super().__init__(reason)
        self.hint = hint


@dataclass
class Source:
    """What one file held."""

    name: str
    documents: int = 0
    damaged: int = 0
    first_damage: Damage | None = None
    has_other_text: bool = False
    other_schema: object = None
    """Of JSON that has one, and is neither a report nor an event."""
    later_schema: int | None = None

    def note(self, damage: Damage) -> None:
        self.damaged += 1
        self.first_damage = self.first_damage or damage

    @property
    def is_only_a_log(self) -> bool:
        return not self.documents and (self.has_other_text or not (self.damaged or self.later_schema))

    def check(self) -> None:
        """Raises unless the file has given something, and nothing that would be misread."""
        if self.later_schema:
            raise _too_new(self.later_schema)
        if self.documents:
            return
        if self.first_damage:
            hint = "give the file whole, and as ptlaunch wrote it"
            raise UnusableError(f"at line {self.first_damage.line}, {self.first_damage.reason}", hint)
        if _is_later(self.other_schema):
            raise _too_new(self.other_schema)
        if self.other_schema is not None:
            raise UnusableError("its JSON is neither a report nor events")
        if self.has_other_text:
            hint = f"{WHAT_TO_GIVE}; without --html, `ptlaunch explain` reads any log"
            raise UnusableError("it holds neither a report nor events", hint)
        raise UnusableError("it is empty")


class Reader:
    def __init__(self) -> None:
        self.sources: list[Source] = []
        self._launchers: deque[Launcher] = deque()
        self._left_out = 0
        self._sorter = EventSorter(self._keep)

    def read(self, name: str, lines: Iterable[str]) -> Source:
        deque(self.other_lines(name, lines), maxlen=0)
        return self.sources[-1]

    def other_lines(self, name: str, lines: Iterable[str]) -> Iterator[str]:
        """Reads the file as the caller takes the lines that are neither a report nor events."""
        source = Source(name)
        self.sources.append(source)
        for item in extract(lines):
            if isinstance(item, Document):
                self._take(item, source)
            elif isinstance(item, Damage):
                source.note(item)
            else:
                source.has_other_text = source.has_other_text or bool(item.strip())
                yield item

    def launchers(self) -> list[Launcher]:
        """Of one that was given twice, as by its report and its events, the fuller record."""
        fullest: dict[object, Launcher] = {}
        for launcher in sorted(self._launchers, key=_fullness):
            fullest[_identity(launcher)] = launcher
        return list(fullest.values())

    def caveats(self) -> list[str]:
        """What was read and not used."""
        caveats = [
            f"{source.name} has {counted(source.damaged, 'damaged record')}, left out;"
            f" at line {source.first_damage.line}, {source.first_damage.reason}"
            for source in self.sources
            if source.first_damage
        ]
        if self._left_out:
            caveats.append(
                f"only the last {_MOST_LAUNCHERS} launchers are shown, of {_MOST_LAUNCHERS + self._left_out}"
            )
        return caveats

    def _take(self, document: Document, source: Source) -> None:
        schema = document.content["schema"]
        if not document.is_ours:
            source.other_schema = schema
        elif _is_later(schema):
            source.later_schema = schema
        else:
            try:
                self._add(document)
            except WrongFieldError as error:
                source.note(Damage(document.line, str(error)))
            else:
                source.documents += 1

    def _add(self, document: Document) -> None:
        fields = Fields(document.content)
        if fields.integer("schema") != documents.SCHEMA:
            raise WrongFieldError(f"`schema` should be {documents.SCHEMA}")
        if document.is_an_event:
            self._sorter.take(fields)
        else:
            self._keep(reports.launcher_of(fields))

    def _keep(self, launcher: Launcher) -> None:
        self._launchers.append(launcher)
        if len(self._launchers) > _MOST_LAUNCHERS:
            self._sorter.forget(self._launchers.popleft())
            self._left_out += 1


def _is_later(schema: object) -> bool:
    return isinstance(schema, int) and schema > documents.SCHEMA


def _too_new(schema: object) -> UnusableError:
    reason = f"it has schema {schema}, and this ptlaunch reads only schema {documents.SCHEMA}"
    return UnusableError(reason, "upgrade ptlaunch to the release that wrote it")


def _identity(launcher: Launcher) -> object:
    if not launcher.has_clock:
        return launcher
    return (launcher.job, launcher.host, launcher.node_rank, round(launcher.track.started_at * 1000))


def _fullness(launcher: Launcher) -> tuple[bool, int, bool, float]:
    """At a draw the events win, since they alone say when a finding ended."""
    latest_attempt = launcher.last_assignment.attempt if launcher.last_assignment else -1
    return (launcher.outcome is not None, latest_attempt, not launcher.is_from_a_report, launcher.track.now)
