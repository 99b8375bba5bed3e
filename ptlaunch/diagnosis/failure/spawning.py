"""Why a process could not be started, or could not be ended."""

import errno
from collections.abc import Sequence

from ptlaunch.model import exits, phrases
from ptlaunch.model.finding import Finding, Outcome, internal_error
from ptlaunch.model.job import Failure

_DESCRIPTORS = "raise `ulimit -n`, its hard limit too"
_STORAGE = "check the file system that the program lies on"
_PASSING = {
    errno.EMFILE: _DESCRIPTORS,
    errno.ETOOMANYREFS: _DESCRIPTORS,
    errno.ENFILE: "the whole machine is out of descriptors: look for the process that holds them",
    errno.ENOMEM: "raise the memory limit, or see what else uses the node's memory",
    errno.ENOBUFS: "raise the memory limit, or see what else uses the node's memory",
    errno.EAGAIN: "raise the limit on processes (`ulimit -u`, or the pod's pids limit)",
    errno.ETXTBSY: "the program is open for writing: let the copy or the build end first",
    errno.ESTALE: _STORAGE,
    errno.EIO: _STORAGE,
}
"""The errors that are the node's and not the command's, each with its hint."""
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


def may_pass(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in _PASSING


def failure(error: OSError, program: str, host: str, rank: int | None = None) -> Failure:
    message = f"{program} could not be started on {host}: {error.strerror}"
    if error.errno in _PASSING:
        finding = Finding("spawn-failed", message, _PASSING[error.errno], rank=rank, host=host)
        return Failure(Outcome(exits.FAULTY_NODE, finding), "cause")
    hint = "check that its #! line names an interpreter that exists, and has no Windows line ending"
    finding = Finding("command-not-found", message, hint, rank=rank, host=host)
    code = exits.NOT_FOUND if error.errno == errno.ENOENT else exits.NOT_EXECUTABLE
    return Failure(Outcome(code, finding), "cause")


def unforeseen(error: BaseException, host: str) -> Outcome:
    """For an exception in the launcher's own work, which is a bug unless the node has run short of something."""
    if isinstance(error, OSError) and error.errno in _SHORTAGES:
        message = f"ptlaunch on {host} has run short: {error.strerror}"
        return Outcome(exits.FAULTY_NODE, Finding("spawn-failed", message, _PASSING[error.errno], host=host))
    return internal_error(error, host)


def unkillable(survivors: Sequence[str], rank: int | None, node_rank: int | None, host: str) -> Finding:
    message = f"{phrases.listing(survivors)} on {host} {'have' if survivors[1:] else 'has'} not ended despite SIGKILL"
    evidence = ("what it holds, such as a GPU, is not free, so no attempt starts on this node until it has gone",)
    hint = "it is stuck in the kernel, usually in the GPU driver or on a network file system: see dmesg there"
    return Finding("unkillable-process", message, hint, evidence, "warning", rank, node_rank, host)
