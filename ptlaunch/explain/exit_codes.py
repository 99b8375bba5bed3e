"""What an exit code of ptlaunch's means: `ptlaunch explain 203`."""

import re
import signal
from dataclasses import dataclass

from ptlaunch.diagnosis.catalogue import PAGES
from ptlaunch.model import exits

LARGEST = 255
_MEANINGS = {
    exits.OK: "Every worker of the job finished well.",
    exits.FAILED: "A worker raised an exception or exited with 1. With --exit-codes torchrun, it is any failure.",
    exits.USAGE: "An option could not be read, or a worker exited with 2, as argparse does for a bad argument.",
    exits.CONFIG: "The job's configuration is wrong, and no retry will cure it.",
    exits.NOT_EXECUTABLE: "The command is not executable.",
    exits.NOT_FOUND: "The command, or its script, was not found.",
    exits.NOT_FORMED: "The job did not form within --join-timeout: a node was missing, or could not be reached.",
    exits.FAULTY_NODE: "A GPU or the fabric is faulty, or a node failed a health check or cannot start processes.",
    exits.NODE_LOST: "A node was lost while the job ran: it died, was deleted or was cut off.",
    exits.HANG: "The job made no progress for --hang-timeout, and ptlaunch ended it.",
    exits.INTERNAL: "ptlaunch itself failed.",
}


@dataclass(frozen=True)
class ExitCodePage:
    exit_code: int
    meaning: str
    findings: tuple[str, ...]
    """The codes of the findings that can end a job with it."""


def page(code: int) -> ExitCodePage:
    named = tuple(name for name, found in PAGES.items() if re.search(rf"\b{code}\b(?! \+)", found.exit_code))
    if exits.is_of_signal(code):
        number = code - exits.of_signal(0)
        meaning = f"A worker died of {exits.signal_name(number)}, which is signal {number}."
        if number == signal.SIGKILL:
            meaning += " The kernel sends that when memory runs out, and a scheduler when its grace period ends."
        elif number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
            return ExitCodePage(
                code, f"{meaning} Or ptlaunch got it, and stopped the job.", ("terminated", "worker-signal")
            )
        return ExitCodePage(code, meaning, (*named, "worker-signal"))
    if code == exits.FAILED:
        named = ("worker-exception", "worker-exit", *named)
    if code in _MEANINGS:
        return ExitCodePage(code, _MEANINGS[code], named)
    return ExitCodePage(code, f"A worker exited with {code}. The code is the script's own.", ("worker-exit",))
