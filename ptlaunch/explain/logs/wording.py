"""The finding for a culprit."""

import signal
from collections.abc import Sequence

from ptlaunch.diagnosis import signatures
from ptlaunch.diagnosis.failure import exception_text
from ptlaunch.explain.logs import messages
from ptlaunch.explain.logs.culprits import Culprit
from ptlaunch.explain.logs.records import Error, Form, SlurmEnd
from ptlaunch.model import exits, phrases
from ptlaunch.model.finding import Finding

_OF_THE_NODE = ("gpu-fault", "gpu-driver", "fabric-fault", "cuda-mismatch")
"""Their remedy is on the host, so the message names that and not the log."""
_CRASH_HINT = "native code crashed; check that extensions were built for this torch, and run with PYTHONFAULTHANDLER=1"
_SIGNAL_HINTS: dict[int, str] = {
    signal.SIGKILL: messages.KILL_HINT,
    signal.SIGBUS: f"that is usually a full /dev/shm: {signatures.SHM_HINT}",
    signal.SIGSEGV: _CRASH_HINT,
    signal.SIGILL: _CRASH_HINT,
    signal.SIGFPE: _CRASH_HINT,
}
_LOOK_BACK = "look at what it printed before its launcher's account"


def of_error(culprit: Culprit, error: Error) -> Finding:
    known = error.signature
    details = _details(culprit, error)
    if known and known.code:
        return _finding(known.code, culprit, known.meaning, known.hint, [error.text, *details])
    hint = f"its message is at line {error.at.line} of that log"
    if error.reason:
        what = f"met an NCCL error: {error.reason}"
        hint = "run with NCCL_DEBUG=INFO, and read NCCL's first warning on every node"
        return _finding("worker-exception", culprit, what, hint, [error.text, *details[1:]])
    if error.form is Form.USAGE:
        return _finding("worker-exit", culprit, f"rejected its arguments: {error.text}", "correct the command", details)
    if error.form is Form.ABORTED:
        how = _how(culprit.failure.status) if culprit.failure else "aborted"
        return _finding("worker-signal", culprit, f"{how}: {error.text}", hint, details)
    if error.where:
        hint = f"the traceback ends at line {error.at.line} of that log"
    return _finding("worker-exception", culprit, f"raised {error.text}", hint, details)


def of_failure(culprit: Culprit) -> Finding:
    failure = culprit.failure
    assert failure
    evidence = []
    if failure.last_words and failure.status > 0:
        evidence.append(f"the last line before that: {failure.last_words}")
    if failure.status > 0:
        return _finding("worker-exit", culprit, _how(failure.status), _LOOK_BACK, evidence)
    hint = _SIGNAL_HINTS.get(-failure.status, _LOOK_BACK)
    return _finding("worker-signal", culprit, _how(failure.status), hint, evidence)


def of_oom_kill(culprit: Culprit | None, ends: Sequence[SlurmEnd]) -> Finding:
    host = (culprit.host if culprit else None) or next((end.host for end in ends if end.host), None)
    victim = _process(culprit) if culprit else "a process"
    if culprit and culprit.error:
        victim = f"a DataLoader worker of {victim}"
    place = f" on {host}" if host else ""
    message = f"{victim}{place} was killed for exceeding the job's host memory"
    hint = "raise Slurm's --mem, or use fewer workers or loader workers; this is host memory, not the GPU's"
    return Finding("out-of-memory", message, hint, (ends[0].text,), rank=culprit.rank if culprit else None, host=host)


def _details(culprit: Culprit, error: Error) -> list[str]:
    details = []
    if error.reason:
        details.append(f"NCCL's last error: {error.reason}")
    if culprit.sign and culprit.sign.text != error.reason:
        details.append(culprit.sign.text)
    if error.where:
        details.append(f"at {error.where}")
    details += exception_text.details(error.text, error.later_lines)
    if error.first and error.first != error.text and not exception_text.is_a_wrapper(error.first):
        details.append(f"it began with {error.first}")
    if earlier := _just_before(culprit, error):
        details.append(f"before it, at line {earlier.at.line} and with no step since: {earlier.first or earlier.text}")
    return details


def _just_before(culprit: Culprit, error: Error) -> Error | None:
    """An exception that was printed and seems to have been survived may yet be why the next was raised."""
    if error.signature:
        return None
    printed = [other for other in (*culprit.run.survived, *culprit.run.errors) if other.form is Form.PRINTED]
    recent = [other for other in printed if other.at.line < error.at.line and other.at.steps == error.at.steps]
    return max((other for other in recent if other.text != error.text), key=lambda other: other.at.line, default=None)


def _how(status: int) -> str:
    return f"was killed by {exits.signal_name(-status)}" if status < 0 else f"exited with code {status}"


def _process(culprit: Culprit) -> str:
    if culprit.rank is not None:
        return f"rank {culprit.rank}"
    if culprit.local_rank is not None:
        return f"local rank {culprit.local_rank}"
    return "a process"


def _finding(code: str, culprit: Culprit, what: str, hint: str, evidence: Sequence[str]) -> Finding:
    place = f"in {culprit.run.name}"
    if culprit.host and code in _OF_THE_NODE:
        place = f"on {culprit.host}"
    elif culprit.task:
        place += f", task {culprit.task}"
    message = f"{_process(culprit)} {place} {what}"
    return Finding(code, message, hint, tuple(evidence), rank=culprit.rank, host=culprit.host)


def alike(culprit: Culprit, others: Sequence[Culprit]) -> tuple[str, ...]:
    """An error that many ranks share is not one rank's doing."""
    kinds = {other.rank: _kind(other) for other in reversed(others) if other.rank not in (None, culprit.rank)}
    ranks = [rank for rank, kind in kinds.items() if rank is not None and kind == _kind(culprit)]
    return (f"the same on {phrases.numbered('rank', ranks)}",) if ranks else ()


def _kind(culprit: Culprit) -> str:
    assert culprit.error
    return culprit.error.signature.meaning if culprit.error.signature else culprit.error.text
