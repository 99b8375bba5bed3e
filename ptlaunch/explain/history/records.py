"""What is kept of a report or of events. Each record has a bounded size, and times are seconds since the epoch."""

from collections import Counter, deque
from dataclasses import dataclass, field

from ptlaunch.explain.history.track import Track
from ptlaunch.model.events import TroubleEnded
from ptlaunch.model.finding import Finding, Outcome
from ptlaunch.model.timeline import Stage
from ptlaunch.model.training import Loss, Use

MOST_ATTEMPTS = 5000
_MOST_FINDINGS = 200
_MOST_PERIODS = 30


@dataclass(frozen=True, slots=True)
class Attempt:
    number: int
    nnodes: int | None
    members: tuple[str, ...]
    started_at: float | None
    """By the lead's clock. The first release does not say."""
    duration: float | None
    ending: str | None
    """None if no end was recorded."""
    cause: Finding | None = None

    @property
    def is_of_one_node_among_many(self) -> bool:
        """Without the roll call, each node leads itself."""
        return len(self.members) == 1 and (self.nnodes or 0) > 1

    @property
    def ended_at(self) -> float | None:
        if self.started_at is None or self.duration is None:
            return None
        return self.started_at + self.duration


@dataclass(frozen=True, slots=True)
class Assignment:
    """A launcher's start of one attempt, by its own clock."""

    attempt: int
    node_rank: int | None
    nnodes: int | None
    time: float


@dataclass(slots=True)
class Period:
    started_at: float
    ended_at: float | None = None
    began_at: float | None = None
    """The trouble itself, by the lead's clock."""


@dataclass(slots=True)
class Sighting:
    """One finding, however often it was raised."""

    finding: Finding
    count: int = 0
    periods: list[Period] = field(default_factory=list)
    """The first, and the latest."""
    closing_text: str = ""
    """What was said when it ended."""
    nodes: int = 1

    @property
    def lasted(self) -> float:
        """As far as its ends are known."""
        return sum(period.ended_at - period.started_at for period in self.periods if period.ended_at)


class Sightings:
    def __init__(self) -> None:
        self.by_message: dict[tuple[str, str], Sighting] = {}
        self.left_out = 0
        self._open: list[Sighting] = []

    def add(self, finding: Finding, when: float | None, ended_at: float | None = None) -> None:
        sighting = self._sighting_of(finding)
        sighting.count += 1
        if when is not None:
            sighting.periods.append(Period(when, ended_at, finding.began_at))
            del sighting.periods[1:-_MOST_PERIODS]
            self._open = [*self._open[-_MOST_FINDINGS:], sighting]

    def add_verdict(self, cause: Finding, when: float | None) -> None:
        """The verdict often repeats a warning, which it then replaces."""
        if (cause.code, cause.message) not in self.by_message:
            self.add(cause, when)
        self._sighting_of(cause)

    def end(self, ending: TroubleEnded, when: float) -> None:
        for sighting in self._open:
            if ending.is_of(sighting.finding):
                sighting.periods[-1].ended_at = when
                sighting.closing_text = ending.text
        self._open = [sighting for sighting in self._open if not ending.is_of(sighting.finding)]

    def attempt_ended(self) -> None:
        """An end in a later attempt is not the end of what was found in this one."""
        self._open = []

    def _sighting_of(self, finding: Finding) -> Sighting:
        key = (finding.code, finding.message)
        if key not in self.by_message:
            self._make_room()
            self.by_message[key] = Sighting(finding)
        sighting = self.by_message[key]
        if finding.severity == "error" or sighting.finding.severity == "warning":
            sighting.finding = finding
        return sighting

    def _make_room(self) -> None:
        """Forgets the shortest, else the oldest, of the commonest code. So a flood pushes out nothing rare or long."""
        if len(self.by_message) < _MOST_FINDINGS:
            return
        [(commonest, _)] = Counter(code for code, _ in self.by_message).most_common(1)
        lasting = set(map(id, self._open))
        same = {key: one for key, one in self.by_message.items() if key[0] == commonest}
        del self.by_message[min(same, key=lambda key: (id(same[key]) in lasting, same[key].lasted))]
        self.left_out += 1


@dataclass(eq=False, slots=True)
class Launcher:
    """One run of ptlaunch on one node. Its times are by its own clock."""

    job: str | None
    host: str | None
    node_rank: int | None
    track: Track
    has_clock: bool = True
    """The first release's reports have only durations."""
    has_start: bool = True
    """A log that was rotated or cut begins in the middle."""
    is_from_a_report: bool = False
    platform: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    first_assignment: Assignment | None = None
    last_assignment: Assignment | None = None
    attempts: deque[Attempt] = field(default_factory=lambda: deque(maxlen=MOST_ATTEMPTS))
    sightings: Sightings = field(default_factory=Sightings)
    outcome: Outcome | None = None
    stated_totals: dict[Stage, float] | None = None
    """Its own count, which covers spans that the file no longer has."""
    uses: dict[Use, float] = field(default_factory=dict)
    losses: tuple[Loss, ...] = ()
    """Its account of the job's time, if it has given one."""
    lost_its_lead: tuple[int, float, str] | None = None
    """In which attempt, when, and in what words."""
    ahead: float | None = None
    """How far its clock is ahead of the lead's, if that is known."""
    events_dropped: int = 0

    def take_assignment(self, assignment: Assignment) -> None:
        """An attempt starts twice if its command turns out to start its own ranks."""
        if not self.first_assignment or self.first_assignment.attempt == assignment.attempt:
            self.first_assignment = assignment
        self.last_assignment = assignment

    def on_leads_clock(self, time: float) -> float:
        return time - (self.ahead or 0.0)

    @property
    def started_at(self) -> float:
        return self.on_leads_clock(self.track.started_at)

    @property
    def last_heard(self) -> float:
        return self.on_leads_clock(self.track.now)
