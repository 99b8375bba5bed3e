"""What a worker's last words add to the account of its death."""

from collections.abc import Iterator
from dataclasses import replace

from ptlaunch.diagnosis import signatures
from ptlaunch.diagnosis.failure.stderr_tail import StderrTail
from ptlaunch.diagnosis.signatures import Signature
from ptlaunch.model import exits
from ptlaunch.model.finding import Finding, Outcome
from ptlaunch.model.frames import Raised
from ptlaunch.model.job import Failure, Weight
from ptlaunch.model.ranks import RankView

EXIT_CODES = {
    "gpu-fault": exits.FAULTY_NODE,
    "gpu-driver": exits.FAULTY_NODE,
    "fabric-fault": exits.FAULTY_NODE,
    "cuda-mismatch": exits.CONFIG,
}
"""These findings have their own, however the worker ended."""
_OF_THE_HARDWARE = ("gpu-fault", "gpu-driver", "fabric-fault")


def finding(signature: Signature, view: RankView, *evidence: str) -> tuple[Finding, Weight]:
    """For a signature that has a code."""
    assert signature.code
    found = Finding(signature.code, f"{view.label} {signature.meaning}", signature.hint, evidence)
    return found if signature.is_of_the_job else view.blame(found), "symptom" if signature.may_be_a_symptom else "cause"


def overheard(view: RankView, words: StderrTail) -> Failure | None:
    """For a rank that was stopped from outside. NCCL's watchdog waits a minute between its report and its abort."""
    signature = signatures.recognise(words.native_error) if words.is_the_watchdogs else None
    if not (signature and signature.code in _OF_THE_HARDWARE):
        return None
    return failure(*finding(signature, view, words.native_summary), exits.FAULTY_NODE, words, None)


def failure(found: Finding, weight: Weight, exit_code: int, words: StderrTail, raised: Raised | None) -> Failure:
    """Adds a kernel's assertion and NCCL's own reason, if the error is of their kind. Either may be an old one."""
    error = "\n".join((words.native_error, words.exception, *((raised.text, *raised.chain) if raised else ())))
    assertion = words.assertion if "device-side assert" in error else ""
    in_the_exception = raised.last_line if raised and not raised.last_line.endswith("Last error:") else ""
    reason = (words.nccl_reason or in_the_exception) if "Last error:" in error else ""
    nccl_reason = f"NCCL's last error: {reason}" if reason else ""
    evidence = (*found.evidence[:1], *filter(None, (assertion, nccl_reason)), *found.evidence[1:])
    outcome = Outcome(EXIT_CODES.get(found.code, exit_code), replace(found, evidence=evidence))
    return Failure(outcome, weight, nccl_reason)


def printed(words: StderrTail, raised: Raised | None) -> Iterator[str]:
    """Its last lines, but for those of a traceback that the finding already tells of."""
    lines = words.last_lines
    if raised:
        ends = [at for at, line in enumerate(lines) if _ends_its_traceback(line, raised)]
        lines = lines[ends[-1] + 1 :] if ends else lines
    source = "the log, which it shares, had" if words.is_shared else "it printed"
    return (f"{source}: {line}" for line in lines)


def _ends_its_traceback(line: str, raised: Raised) -> bool:
    """A long message is cut short, in the line and in `raised`."""
    if raised.last_line:
        return line[:100] == raised.last_line[:100] or line.endswith(raised.last_line)
    name, _, message = line.partition(":")
    is_its_type = name.rpartition(".")[2] == raised.type.rpartition(".")[2]
    return is_its_type and (message.strip()[:100] == raised.first_line[:100] or raised.type.endswith("SyntaxError"))
