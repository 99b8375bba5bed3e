"""Signatures that only logs need, because a running launcher sees these things for itself."""

import re

from ptlaunch.diagnosis import signatures
from ptlaunch.diagnosis.signatures import Signature
from ptlaunch.model.frames import Frame

KILL_HINT = "that is usually the kernel's kill for host memory; look for OOMKilled in the pod's status, or in dmesg"
_LOADER_CRASH_HINT = "native code crashed while loading data; with num_workers=0 the crash shows its place"
LOADER_KILLED = Signature(
    r"DataLoader worker \(pid \d+\) is killed by signal: Killed",
    "worker-signal",
    "lost a DataLoader worker to SIGKILL, most likely for lack of host memory",
    f"{KILL_HINT}; raise the limit, or lower num_workers and prefetch_factor",
)
_SHM_FULL = Signature(
    r"/dev/shm/|multiprocessing/(synchronize|shared_memory)\.py",
    "shm-exhausted",
    "ran out of shared memory",
    signatures.SHM_HINT,
)
"""Its pattern tells that the full disk of an error's message or frame is /dev/shm."""
_OF_LOGS = (
    LOADER_KILLED,
    Signature(
        r"DataLoader worker \(pid \d+\) is killed by signal: (Terminated|Interrupt|Hangup)",
        None,
        "had its DataLoader workers stopped from outside",
    ),
    Signature(
        r"DataLoader worker \(pid \d+\) is killed by signal: (?P<signal>[A-Z][a-z ]{1,30})",
        "worker-signal",
        "lost a DataLoader worker to a signal: {signal}",
        _LOADER_CRASH_HINT,
    ),
    Signature(
        r"Unexpected segmentation fault encountered in worker",
        "worker-signal",
        "lost a DataLoader worker to a signal: Segmentation fault",
        _LOADER_CRASH_HINT,
    ),
    Signature(
        r"killed due to the node running low on memory|Workers \(tasks / actors\) killed due to memory pressure",
        "out-of-memory",
        "lost a worker that Ray killed, because its node was low on host memory",
        signatures.HOST_MEMORY_HINT,
    ),
    Signature(
        r"^RuntimeError: Address already in use",
        "port-in-use",
        "could not open the store's port",
        "end the process that holds the port, or choose another",
    ),
    Signature(r"The actor died unexpectedly|The worker died unexpectedly", None, "lost one of Ray's workers"),
    Signature(r"^RuntimeError: (Connection reset by peer|Broken pipe)$", None, "lost the store"),
    # DDP reads zeros from an all-gather that was aborted.
    Signature(r"DDP expects same model .{0,80} inconsistent 0 params", None, "got no answer from a peer as DDP began"),
    Signature(
        r"detected by watchdog at work|Some NCCL operations have failed or timed out"
        r"|^\[Rank( \d+(\] W[a-z ]{0,50}|\])?)?$",  # a time-out's line, as a terminal cut it
        None,
        "was ended by NCCL's watchdog, for a collective that failed or timed out",
    ),
    Signature(r"Received a dump signal due to a collective timeout", None, "heard that a collective had timed out"),
    Signature(
        r"^KeyboardInterrupt",
        "terminated",
        "was interrupted by SIGINT",
        "the job was interrupted from the keyboard",
        may_be_a_symptom=True,
    ),
    Signature(
        r"watchdog got stuck for (?P<seconds>\d+) seconds",
        "collective-stalled",
        "was ended by torch, because NCCL's watchdog had been stuck for {seconds} s",
        "a CUDA or NCCL call hung, or a thread kept the GIL; if the wait is meant, raise"
        " TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC",
        may_be_a_symptom=True,
    ),
)
_COMPILED = [(re.compile(signature.pattern), signature) for signature in _OF_LOGS]


def of_line(text: str) -> Signature | None:
    return signatures.recognise(text) or signatures.first_match(_COMPILED, text)


def of_exception(text: str, raised_at: Frame | None = None) -> Signature | None:
    known = signatures.of_exception(text) or signatures.first_match(_COMPILED, text)
    place = f"{text} {raised_at.file}" if raised_at else text
    if known and known.code == "disk-full" and re.search(_SHM_FULL.pattern, place):
        return _SHM_FULL
    return known


def most_telling(*found: Signature | None) -> Signature | None:
    """The first that names a cause, else the first."""
    known = [signature for signature in found if signature]
    return min(known, key=lambda signature: signature.code is None, default=None)
