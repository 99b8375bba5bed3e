"""What ptlaunch has to say about a job."""

from dataclasses import dataclass, replace
from typing import Literal

from ptlaunch.model import exits


@dataclass(frozen=True)
class Finding:
    code: str
    message: str
    hint: str
    evidence: tuple[str, ...] = ()
    severity: Literal["error", "warning"] = "error"
    rank: int | None = None
    node_rank: int | None = None
    host: str | None = None

    def as_warning(self) -> "Finding":
        return replace(self, severity="warning")

    def as_error(self) -> "Finding":
        return replace(self, severity="error")

    def adding(self, *evidence: str) -> "Finding":
        return replace(self, evidence=(*self.evidence, *evidence))


@dataclass(frozen=True)
class Outcome:
    """How a job, or this node's part in it, ends."""

    exit_code: int
    cause: Finding | None = None


class LaunchError(Exception):
    """Ends the launcher with a finding instead of a traceback."""

    def __init__(self, finding: Finding, exit_code: int = exits.CONFIG) -> None:
        super().__init__(finding.message)
        self.finding = finding
        self.outcome = Outcome(exit_code, finding)

    @classmethod
    def of(cls, outcome: Outcome) -> "LaunchError":
        assert outcome.cause
        return cls(outcome.cause, outcome.exit_code)


def bad_setting(message: str, hint: str, exit_code: int = exits.CONFIG) -> LaunchError:
    return LaunchError(Finding("bad-setting", message, hint), exit_code)


def terminated(signal: int, host: str, node_rank: int | None) -> Outcome:
    name = exits.signal_name(signal)
    where = host if node_rank is None else f"node {node_rank} ({host})"
    hint = (
        "the job was interrupted from the keyboard"
        if name == "SIGINT"
        else f"the scheduler's events for {host} say why (deletion, eviction, pre-emption, a time limit)"
    )
    finding = Finding("terminated", f"{where} was told to stop by {name}", hint, node_rank=node_rank, host=host)
    return Outcome(exits.of_signal(signal), finding)


def node_lost(host: str, node_rank: int | None, why: str) -> Outcome:
    hint = f"look at the log and the scheduler's events for {host}; with --max-restarts the job waits for a replacement"
    finding = Finding("node-lost", f"node {node_rank} ({host}) was lost", hint, (why,), node_rank=node_rank, host=host)
    return Outcome(exits.NODE_LOST, finding)
