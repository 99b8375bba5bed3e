"""A node that nears its memory limit. Under cgroup v2 the kernel may then kill all of it, the launcher too."""

from dataclasses import replace

from ptlaunch.diagnosis.signatures import HOST_MEMORY_HINT
from ptlaunch.model import phrases
from ptlaunch.model.finding import Finding, Outcome
from ptlaunch.model.hardware import MemoryUse

LOW = 0.9
WORTH_A_HINT = 0.8
_NEWS = 0.03


def low(use: MemoryUse, host: str) -> Finding:
    evidence = "at the limit the kernel kills a process, or under Kubernetes with cgroup v2 the whole container"
    return Finding("low-memory", f"{host} uses {_amount(use)}", HOST_MEMORY_HINT, (evidence,), "warning", host=host)


def is_news(use: MemoryUse | None, told: MemoryUse | None) -> bool:
    """Whether it should not wait for the next heartbeat."""
    return use is not None and use.share >= WORTH_A_HINT and (told is None or use.share >= told.share + _NEWS)


def when_last_heard(loss: Outcome, use: MemoryUse | None) -> Outcome:
    if not (use and loss.cause):
        return loss
    cause = loss.cause.adding(f"when last heard, it used {_amount(use)}")
    if use.share >= WORTH_A_HINT:
        cause = replace(cause, hint=f"it may have been killed for memory (OOMKilled); {cause.hint}")
    return replace(loss, cause=cause)


def _amount(use: MemoryUse) -> str:
    return f"{use.share:.0%} of its memory limit ({phrases.size(use.used)} of {phrases.size(use.limit)})"
