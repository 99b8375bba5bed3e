"""Why one worker ended."""

import re
import signal
from dataclasses import dataclass, replace

from ptlaunch.diagnosis import signatures
from ptlaunch.diagnosis.failure import exception_text, reasons
from ptlaunch.diagnosis.failure.stderr_tail import StderrTail
from ptlaunch.model import exits, phrases
from ptlaunch.model.finding import NODE_FAULTS, Finding, Outcome
from ptlaunch.model.frames import Frame, Raised, users_frame
from ptlaunch.model.host import MemoryState
from ptlaunch.model.job import Failure, Weight
from ptlaunch.model.ranks import RankView

_MORE_TIME_HINT = "if it needs longer to save, raise --shutdown-timeout"
WRAPPER_HINT = "let the wrapper exit with the script's code: run it with `bash -e -o pipefail`"
_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)
CRASHES = (*_FAULTS, signal.SIGABRT)
_SHM_NEARLY_FULL = 0.05
_SHM_FILE = re.compile(r"/dev/shm|No space left on device$")
"""A semaphore or a segment has no name in the message."""
_MOST_FRAMES = 4
_LONG_WAIT = 5.0
_CAUSE: Weight = "cause"


@dataclass(frozen=True)
class Death:
    view: RankView
    status: int
    """An exit code, or minus the signal."""
    raised: Raised | None = None
    crash_stack: tuple[Frame, ...] = ()
    memory: MemoryState = MemoryState()  # noqa: RUF009
    new_oom_kills: int = 0
    wrapped: bool = False
    """A wrapper stands around Python, so 128 + N is its report of signal N."""
    waited: float = 0.0
    """How long it had stood in a collective."""
    from_native_thread: bool = True
    """False if a thread of the script's is known to have raised the fatal signal."""
    timed_out: bool = False
    """It had outwaited NCCL's time-out, and ran on only because the watchdog aborted the operation."""
    words: StderrTail = StderrTail()  # noqa: RUF009


def explain(death: Death) -> Failure:
    for rule in (_by_native_error, _by_usage_error, _by_printed_exception):
        if failure := rule(death):
            return failure
    return _by_its_end(death)


def _failure(death: Death, finding: Finding, weight: Weight, exit_code: int) -> Failure:
    if death.view.log_file and death.view.log not in finding.hint:
        finding = finding.adding(f"its output is in {death.view.log}")
    return reasons.failure(finding, weight, exit_code, death.words, death.raised)


def _by_native_error(death: Death) -> Failure | None:
    """The main thread and NCCL's watchdog race to report one CUDA error, and the first to speak is believed."""
    words = death.words
    signature = signatures.recognise(_native_error(death))
    if not (signature and signature.code):
        return None
    if death.raised and not words.native_came_first and _exception(death, death.raised)[1] != "symptom":
        return None
    places = _at(death.raised.frames) if death.raised else _crash_places(death)
    if signature.code == "shm-exhausted":
        finding, weight = death.view.blame(_shm(death, words.native_summary, *places)), _CAUSE
    else:
        finding, weight = reasons.finding(signature, death.view, words.native_summary, *places)
    is_the_scripts = finding.code in ("worker-exception", "out-of-memory")
    return _failure(death, finding, weight, exits.FAILED if is_the_scripts else exits.of_status(death.status))


def _native_error(death: Death) -> str:
    """Unless the worker aborted, a `what():` is that of some child of its."""
    is_its_own = death.words.is_the_watchdogs or _fatal_signal(death) == signal.SIGABRT
    return death.words.native_error if is_its_own else ""


def _by_usage_error(death: Death) -> Failure | None:
    """A child may complain too, and the worker then go on."""
    complaint = death.words.complaint
    if death.status != exits.USAGE or not complaint or death.words.last_lines[-1:] != (complaint,):
        return None
    known = signatures.recognise(complaint)
    hint = known.hint if known and known.code else "correct the command; a restart would not help"
    message = f"{death.view.label} exited with code 2 for a usage error: {complaint}"
    finding = Finding("worker-exit", message, hint)
    return Failure(Outcome(exits.USAGE, death.view.blame(finding), is_final=True), "cause")


def _by_printed_exception(death: Death) -> Failure | None:
    """For a worker with no probe, or one that caught its exception, printed it and exited, as Hydra does."""
    text = death.words.exception
    if death.raised or death.status != exits.FAILED or not (signature := signatures.of_exception(text)):
        return None
    view, code, summary = death.view, exits.FAILED, phrases.printable(text.partition("\n")[0], 400)
    if signature.code:
        return _failure(death, *reasons.finding(signature, view, summary), code)
    finding = replace(_exit(view, code), hint=signature.hint, evidence=(summary,))
    return _failure(death, view.blame(finding), "symptom", code)


def _by_its_end(death: Death) -> Failure:
    view, code, raised = death.view, exits.of_status(death.status), death.raised
    number = _fatal_signal(death)
    if raised and death.wrapped and number is None and code != exits.FAILED:
        # That is not Python's code, so the wrapper may have tolerated the exception and failed at something else.
        finding, weight = _exit_after(death, code, raised)
    elif raised and number != signal.SIGKILL:
        finding, weight = _exception(death, raised)
        if number == signal.SIGABRT and weight == "cause" and not death.timed_out:  # the exception came first
            code = exits.FAILED
    elif number is not None:
        finding, weight = _signal(death, number)
    else:
        finding, weight = _exit(view, code).adding(*reasons.printed(death.words, None)), "maybe"
    if death.timed_out and number != signal.SIGKILL and finding.code not in NODE_FAULTS:
        weight = "symptom"
        if raised:  # the main thread and the watchdog race to end the process
            finding = replace(finding, message=f"{finding.message} (torch's watchdog had ended its wait)")
    if finding.code != "collective-mismatch":
        finding = view.blame(finding)
    return _failure(death, finding, weight, code)


def _fatal_signal(death: Death) -> int | None:
    if death.status < 0:
        return -death.status
    if death.wrapped and 128 < death.status < 160:
        return death.status - 128
    return None


def swallowed(view: RankView, raised: Raised) -> Finding:
    finding = Finding("worker-exception", f"{view.label} raised {raised.summary}", "", _at(raised.frames))
    return hidden_by_a_wrapper(view.blame(finding))


def hidden_by_a_wrapper(death: Finding) -> Finding:
    message = f"{death.message}, but its wrapper exited with code 0"
    return replace(death.as_warning(), message=message, hint=WRAPPER_HINT)


def vanished(view: RankView) -> Failure:
    """For a rank whose exit status went to the launcher that started it."""
    message = f"{view.label} ended without a word: it was killed, or called os._exit"
    finding = Finding("worker-exit", message, f"its launcher's account of that is in the log of {view.host}")
    return Failure(Outcome(exits.FAILED, view.blame(finding)), "maybe")


def killed(view: RankView, why: str) -> Finding:
    message = f"{view.label} was killed, since {why}"
    return view.blame(Finding("worker-signal", message, _MORE_TIME_HINT))


def command_killed(view: RankView, why: str) -> Finding:
    """Its ranks had ended, but a script may save after them."""
    message = f"the command on {view.host} was killed after its ranks had ended, since {why}"
    return Finding("worker-signal", message, _MORE_TIME_HINT, node_rank=view.node_rank, host=view.host)


def torchrun_ended(status: int, node_rank: int, host: str, started_workers: bool, new_oom_kills: int) -> Failure:
    how = f"was killed by {exits.signal_name(-status)}" if status < 0 else f"exited with code {status}"
    message = (
        f"torchrun on node {node_rank} ({host}) {how}{'' if started_workers else ' before it started the workers'}"
    )
    code, hint = "worker-signal" if status < 0 else "worker-exit", f"its own output is in the log of {host}"
    if status == -signal.SIGKILL and new_oom_kills:
        code, hint = "out-of-memory", signatures.HOST_MEMORY_HINT
    finding = Finding(code, message, hint, node_rank=node_rank, host=host)
    return Failure(Outcome(exits.of_status(status) or exits.FAILED, finding), "cause" if status < 0 else "maybe")


def _at(frames: tuple[Frame, ...]) -> tuple[str, ...]:
    return (f"at {frame}",) if (frame := users_frame(frames)) else ()


def _exit(view: RankView, code: int) -> Finding:
    message, hint = f"{view.label} exited with code {code}", f"what it printed last is in {view.log}"
    return Finding("worker-exit", message, hint)


def _exit_after(death: Death, code: int, raised: Raised) -> tuple[Finding, Weight]:
    finding, weight = _exception(death, raised)
    if finding.code != "worker-exception":
        return finding, weight
    plain = _exit(death.view, code)
    hint = finding.hint if weight == "symptom" else plain.hint
    message = f"{plain.message} after a Python program that it ran raised {raised.summary}"
    return Finding(plain.code, message, hint, finding.evidence), weight


def _failed_elsewhere(raised: Raised, rank: int, signature: signatures.Signature | None) -> bool:
    """torch.distributed.checkpoint raises on every rank, and lists those that failed. Scripts pass errors on too.

    A rank in brackets is torch's own label, and counts within its group.
    """
    if listed := re.match(r"CheckpointException ranks:\D*([\d, ]+)\]", raised.message):
        return str(rank) not in listed[1].split(", ")
    named = re.match(r"[^\[:]*\b[Rr]ank (\d+)\b", raised.first_line)
    return bool(named and int(named[1]) != rank and signature and signature.code in NODE_FAULTS)


def _exception(death: Death, raised: Raised) -> tuple[Finding, Weight]:
    view, summary = death.view, raised.summary
    evidence = [*_at(raised.frames), *exception_text.details(raised.first_line, raised.later_lines)]
    for member in raised.members:
        evidence += (f"it holds {member}", *exception_text.details(member.summary, member.later_lines))
    if raised.origin and raised.origin.summary != summary:
        evidence.append(f"it began with {raised.origin}")
        evidence += exception_text.details(raised.origin.summary, raised.origin.later_lines)
    texts = (raised.text, *raised.chain)
    signature = next(filter(None, map(signatures.of_exception, texts)), None)
    is_anothers = _failed_elsewhere(raised, view.rank, signature)
    if is_anothers:
        signature = None
    loader_died = any("DataLoader worker" in text and ("killed" in text.lower() or "exited" in text) for text in texts)
    if loader_died and death.new_oom_kills:
        return _oom_kill(death, f"a DataLoader worker of {view.label}"), "cause"
    code = signature.code if signature else None
    may_be_of_shm = loader_died or (code == "disk-full" and any(_SHM_FILE.search(text) for text in texts))
    if code == "shm-exhausted" or (may_be_of_shm and _shm_is_full(death.memory)):
        return _shm(death, summary, *evidence), "cause"
    if signature and code == "disk-full" and raised.type == "OSError":  # it says so itself
        return Finding(code, f"{view.label} raised {summary}", signature.hint, tuple(evidence)), "cause"
    if signature and signature.code:
        return reasons.finding(signature, view, summary, *evidence)
    if not (signature or raised.members or death.status < 0):
        evidence += reasons.printed(death.words, raised)
    hint = signature.hint if signature else f"the full traceback is in {view.log}"
    if raised.type.endswith("ProcessRaisedException") and view.world_size > 1 and not view.sample.groups:
        hint += "; the script spawns processes, and if they are its workers it needs --per-node"
    finding = Finding("worker-exception", f"{view.label} raised {summary}", hint, tuple(evidence))
    return finding, "symptom" if signature or is_anothers else "cause"


def _signal(death: Death, number: int) -> tuple[Finding, Weight]:
    view = death.view
    if number == signal.SIGKILL and death.new_oom_kills:
        return _oom_kill(death, view.label), "cause"
    evidence = _crash_places(death)
    if number == signal.SIGBUS and _shm_is_full(death.memory):
        return _shm(death, "it was killed by SIGBUS", *evidence), "cause"
    weight: Weight = "cause" if number in (*_FAULTS, signal.SIGKILL) else "maybe"
    hint = "the signal came from outside ptlaunch; look for what sent it"
    if number in CRASHES:
        hint = f"native code crashed; what it printed last is in {view.log}"
    message = f"{view.label} was killed by {exits.signal_name(number)}"
    if number == signal.SIGABRT:
        return _abort(death, Finding("worker-signal", message, hint, evidence))
    return Finding("worker-signal", message, hint, evidence), weight


def _abort(death: Death, finding: Finding) -> tuple[Finding, Weight]:
    words = death.words
    symptom = signatures.recognise(words.native_error)
    said = [words.native_summary] if words.native_error else list(reasons.printed(words, None))
    finding = replace(finding, evidence=(*said, *finding.evidence))
    if _is_the_watchdogs_doing(death) and (symptom or not words.native_error):
        message = f"{finding.message} after a long wait, which is how torch's watchdog ends one"
        return replace(finding, message=message, hint=symptom.hint if symptom else finding.hint), "symptom"
    if symptom:
        return replace(finding, message=f"{finding.message} after it {symptom.meaning}", hint=symptom.hint), "symptom"
    return finding, "cause" if words.native_error else "maybe"


def _crash_places(death: Death) -> tuple[str, ...]:
    stack = [frame for at, frame in enumerate(death.crash_stack) if at == 0 or frame.is_users][:_MOST_FRAMES]
    return tuple(f"{'called from' if at else 'at'} {frame}" for at, frame in enumerate(stack))


def _is_the_watchdogs_doing(death: Death) -> bool:
    if not death.from_native_thread:
        return False
    if death.view.sample.uses_nccl or death.view.stillness.waited_long:
        return death.view.stillness.waited_long
    return death.waited >= _LONG_WAIT  # the backend's time-out is not known


def _oom_kill(death: Death, victim: str) -> Finding:
    limit = death.memory.limit
    evidence = (
        f"the memory limit is {phrases.size(limit)}" if limit else "there is no memory limit, so the machine ran out"
    )
    return Finding(
        "out-of-memory",
        f"{victim} was killed by the kernel for lack of memory",
        signatures.HOST_MEMORY_HINT,
        (evidence,),
    )


def _shm_is_full(memory: MemoryState) -> bool:
    return memory.shm_total is not None and (memory.shm_free or 0) < _SHM_NEARLY_FULL * memory.shm_total


def _shm(death: Death, *evidence: str) -> Finding:
    size = f" (/dev/shm is {phrases.size(death.memory.shm_total)})" if death.memory.shm_total else ""
    return Finding("shm-exhausted", f"{death.view.label} ran out of shared memory{size}", signatures.SHM_HINT, evidence)
