"""Finds the cause of a failure in saved logs of plain torchrun. It keeps a few lines of state for each pod and rank."""

import re
import signal
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from ptlaunch.diagnosis import signatures
from ptlaunch.model import exits, phrases
from ptlaunch.model.finding import Finding
from ptlaunch.model.ranks import Frame, users_frame

_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_PREFIXES = re.compile(
    r"(?:\[pod/(?P<pod>[^/\]]+)/[^\]]*\] |(?P<service>[\w.-]+[-_]\d+) +\| )?"  # kubectl --prefix; docker compose
    r"(?:\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-][\d:]+)(?: std(?:out|err) [FP])?(?: |$))?"  # kubectl --timestamps; CRI
    r"(?: *(?P<task>\d+): )?(?:\[default\d+\]: ?)?(?:\[rank(?P<rank>\d+)\]: ?)?"  # srun --label; --tee; torch
)
_FRAME = re.compile(r'File "(.+)", line (\d+), in (\S+)')
_EXCEPTION = re.compile(r"([A-Za-z_][\w.]*)(?::\s*(.*))?")
_FAILED = re.compile(r"failed \(exitcode: (-?\d+)\) local_rank: (\d+)")
_DEATH_SIGNAL = re.compile(r"Received (?:Signals\.)?(\w+) death signal")
_OWN_VERDICT = re.compile(r"ptlaunch: error\[([a-z-]+)\]: (.*)")
_UNRESOLVED = re.compile(r"network addresses of \((\S+), \d+\) cannot be retrieved \(gai error")
_TORCHRUNS_OWN = ("ChildFailedError", "SignalException")
_ABOUT_OTHERS = ("collective-stalled", "init-stalled", "node-lost")
"""Verdicts that the log of the node in question may improve on."""
_MOST_FRAMES = 100


@dataclass
class _Stream:
    """The lines of one rank, or those of a pod that name no rank."""

    frames: list[Frame] | None = None
    """While a traceback is being read."""
    raised: str = ""
    where: Frame | None = None
    signature: signatures.Signature | None = None
    chained: bool = False
    line: int = 0


@dataclass
class _Pod:
    name: str
    streams: dict[int | None, _Stream] = field(default_factory=dict)
    failed: tuple[int, int] | None = None
    """The exit code and local rank of the first failure that torchrun saw."""
    failed_rank: int | None = None
    signalled: str = ""
    unresolved: str = ""
    noted: tuple[signatures.Signature, str] | None = None
    verdict: Finding | None = None
    verdict_open: bool = False


class Reader:
    def __init__(self) -> None:
        self._pods: dict[str, _Pod] = {}

    def read(self, name: str, lines: Iterable[str]) -> None:
        for number, raw in enumerate(lines, 1):
            line = _ESCAPES.sub("", raw).rstrip()
            prefixes = _PREFIXES.match(line)
            assert prefixes
            source = (
                prefixes["pod"]
                or prefixes["service"]
                or (f"{name}, task {prefixes['task']}" if prefixes["task"] else name)
            )
            pod = self._pods.get(source) or self._pods.setdefault(source, _Pod(source))
            _take(pod, int(prefixes["rank"]) if prefixes["rank"] else None, line[prefixes.end() :], number)

    def conclusion(self) -> tuple[Finding | None, list[str]]:
        """The cause if there is one, and a line for each pod that shows only a symptom."""
        causes, symptoms = [], []
        for pod in self._pods.values():
            if found := _cause(pod):
                causes.append(found)
            elif signature := _symptom(pod):
                symptoms.append(f"{pod.name} {signature.meaning}")
        if not causes:
            return None, symptoms
        cause = min(causes, key=lambda ranked: ranked[0])[1]
        return cause.adding(f"only symptoms: {phrases.listing(symptoms)}") if symptoms else cause, symptoms


def _take(pod: _Pod, rank: int | None, text: str, number: int) -> None:
    stream = pod.streams.get(rank) or pod.streams.setdefault(rank, _Stream())
    bare = text.strip()
    if pod.verdict and pod.verdict_open and text.startswith("  "):
        is_hint = bare.startswith("hint: ")
        pod.verdict = replace(pod.verdict, hint=bare[6:]) if is_hint else pod.verdict.adding(bare)
        pod.verdict_open = not is_hint and len(pod.verdict.evidence) < 20
    elif "Traceback (most recent call last)" in text:
        stream.frames = []
    elif bare.startswith(("During handling of the above", "The above exception was the direct")):
        stream.chained = True
    elif stream.frames is not None and (frame := _FRAME.search(text)):
        stream.frames = [Frame(frame[1], int(frame[2]), frame[3]), *stream.frames[:_MOST_FRAMES]]
    elif stream.frames and (error := _EXCEPTION.fullmatch(text)):
        if not error[1].endswith(_TORCHRUNS_OWN):
            signature = signatures.of_exception(text) or (stream.signature if stream.chained else None)
            stream.raised, stream.where, stream.signature, stream.line = (
                text,
                users_frame(tuple(stream.frames)),
                signature,
                number,
            )
        stream.frames, stream.chained = None, False
    elif match := _OWN_VERDICT.search(text):
        pod.verdict, pod.verdict_open = Finding(match[1], match[2], ""), True
    elif match := _FAILED.search(text):
        pod.failed, pod.failed_rank = (int(match[1]), int(match[2])), None
    elif match := re.match(r"rank +: (\d+) \(local_rank: (\d+)\)", bare):
        if pod.failed and int(match[2]) == pod.failed[1]:
            pod.failed_rank = int(match[1])
    elif match := _DEATH_SIGNAL.search(text):
        pod.signalled = exits.signal_name(int(match[1])) if match[1].isdigit() else match[1]
    elif match := _UNRESOLVED.search(text):
        pod.unresolved = match[1]
    elif (signature := signatures.recognise(text)) and (signature.code or not pod.noted):
        pod.noted = signature, bare
    elif bare:
        pod.unresolved = "" if "[c10d]" not in text and not stream.frames else pod.unresolved  # the job went on


def _symptom(pod: _Pod) -> signatures.Signature | None:
    return next((s.signature for s in pod.streams.values() if s.signature), pod.noted[0] if pod.noted else None)


def _cause(pod: _Pod) -> tuple[int, Finding] | None:
    """The lower the number, the surer."""
    if pod.verdict:
        return 4 if pod.verdict.code in _ABOUT_OTHERS else 0, pod.verdict
    code = pod.failed[0] if pod.failed else None

    def finding(name: str, rank: int | None, what: str, hint: str, *evidence: str) -> Finding:
        who = f"rank {rank}" if rank is not None else f"local rank {pod.failed[1]}" if pod.failed else "a process"
        return Finding(name, f"{who} in {pod.name} {what}", hint, tuple(filter(None, evidence)), rank=rank)

    # An exception that was logged and survived does not explain another kind of exit.
    raised = [(rank, s) for rank, s in pod.streams.items() if s.raised and (not s.signature or s.signature.code)]
    if _symptom(pod) and code is not None:
        last_symptom = max((s.line for s in pod.streams.values() if s.signature and not s.signature.code), default=0)
        raised = [(rank, s) for rank, s in raised if rank is not None or s.line > last_symptom]
    if raised and code in (None, 1) and not (pod.signalled and code is None):
        rank, stream = min(raised, key=lambda item: (item[0] != pod.failed_rank, item[0] is None, item[1].line))
        rank, at = pod.failed_rank if rank is None else rank, f"at {stream.where}"
        if stream.signature and stream.signature.code:
            return 1, finding(
                stream.signature.code, rank, stream.signature.meaning, stream.signature.hint, stream.raised, at
            )
        hint = f"the traceback ends at line {stream.line} of that log"
        return 1 if code else 4, finding("worker-exception", rank, f"raised {stream.raised}", hint, at)
    if pod.noted and pod.noted[0].code:
        return 2 if code else 4, finding(
            pod.noted[0].code, pod.failed_rank, pod.noted[0].meaning, pod.noted[0].hint, pod.noted[1]
        )
    if code == -signal.SIGKILL:
        hint = "that is usually the kernel's kill for host memory; look for OOMKilled in the pod's status, or in dmesg"
        return 2, finding("worker-signal", pod.failed_rank, "was killed by SIGKILL", hint)
    if code is not None and (not _symptom(pod) or code not in (1, -signal.SIGABRT)):
        what = f"was killed by {exits.signal_name(-code)}" if code < 0 else f"exited with code {code}"
        hint = "look at what it printed before torchrun's summary"
        return 3, finding("worker-signal" if code < 0 else "worker-exit", pod.failed_rank, what, hint)
    if pod.unresolved:
        message = f"the master's name, {pod.unresolved}, did not resolve in {pod.name}"
        return 3, Finding("master-unresolvable", message, "check the name, and in Kubernetes its headless Service")
    if pod.signalled:
        hint = (
            "read the scheduler's events; if it was only cleaning up after another pod, the cause is in that pod's log"
        )
        return 5, Finding("terminated", f"torchrun in {pod.name} was told to stop by {pod.signalled}", hint)
    return None
