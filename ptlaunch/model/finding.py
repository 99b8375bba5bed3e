"""What ptlaunch has to say about a job."""

import errno
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from ptlaunch.model import exits, phrases

_MOST_FRAMES = 4
NODE_FAULTS = ("gpu-fault", "gpu-driver", "health-check")
"""As a cause, each means that its node is not to be used again."""
STALLS = ("collective-stalled", "init-stalled", "no-progress")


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
    began_at: float | None = field(default=None, compare=False)
    """When the trouble began, in seconds since the epoch by the lead's clock."""
    cost: float | None = field(default=None, compare=False)
    """The share of the job's time that slowness takes while it lasts."""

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
    is_final: bool = False
    """A restart would fail in the same way, though the exit code is the worker's own."""

    @property
    def is_incurable(self) -> bool:
        return self.is_final or self.exit_code in exits.INCURABLE

    @property
    def is_a_node_fault(self) -> bool:
        return self.cause is not None and self.cause.code in NODE_FAULTS

    def adding(self, *evidence: str) -> "Outcome":
        return replace(self, cause=self.cause.adding(*evidence)) if self.cause else self

    def with_unsaved(self, unsaved: Sequence[Finding]) -> "Outcome":
        """Adds the ranks that were killed, or failed, in the time that they had to save. The exit code stays."""
        if not (unsaved and self.cause):
            return self
        first, others = unsaved[0], [finding.rank for finding in unsaved[1:] if finding.rank is not None]
        evidence = [f"while stopping, {first.message}; what it was saving may be incomplete", *first.evidence[:2]]
        if others:
            evidence.append(f"{phrases.numbered('rank', others)} failed while stopping too")
        if self.cause.code == "terminated":
            return replace(self, cause=replace(self.cause, evidence=tuple(evidence)))
        return self if evidence[0] in self.cause.evidence else self.adding(*evidence)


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


def internal_error(error: BaseException, host: str) -> Outcome:
    hint = "this is a bug in ptlaunch: please report it with these lines; --exec runs the job under plain torchrun"
    finding = Finding("internal-error", f"ptlaunch itself failed on {host}", hint, _origin(error), host=host)
    return Outcome(exits.INTERNAL, finding)


def side_work_failed(error: BaseException, host: str) -> Finding:
    if isinstance(error, OSError) and error.errno == errno.EMFILE:
        message = f"ptlaunch on {host} has run out of descriptors, so it may see less of the job, which goes on"
        return Finding("bad-setting", message, "raise `ulimit -n`, its hard limit too", severity="warning", host=host)
    message = f"a side task of ptlaunch failed on {host}; the job goes on"
    hint = "this is a bug in ptlaunch: please report it with these lines"
    return Finding("internal-error", message, hint, _origin(error), "warning", host=host)


def _origin(error: BaseException) -> tuple[str, ...]:
    """The exception and its innermost frames. It reads no source file, since that could block or fail."""
    places = []
    step = error.__traceback__
    while step:
        code = step.tb_frame.f_code
        file = "/".join(code.co_filename.split("/")[-2:])
        places.append(f"at {file}:{step.tb_lineno} in {code.co_name}")
        step = step.tb_next
    return (f"{type(error).__name__}: {error}", *reversed(places[-_MOST_FRAMES:]))
