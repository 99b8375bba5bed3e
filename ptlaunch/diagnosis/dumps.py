"""Reads the stacks that faulthandler writes."""

import os
import re
import signal
from dataclasses import dataclass

from ptlaunch import probe
from ptlaunch.model import exits, phrases
from ptlaunch.model.frames import MAIN_THREAD, Frame, Thread

_PROBE_FOLDER = os.path.dirname(probe.__file__)
_STACK = re.compile(r"^((?:Current thread|Thread|Stack) .*(?:\n  .*)*)", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_SIGNALS = {
    "Segmentation fault": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Illegal instruction": signal.SIGILL,
    "Floating point exception": signal.SIGFPE,
    "Floating-point exception": signal.SIGFPE,
}
_CUT_SHORT = "\n..."
"""faulthandler lists the newest 100 threads, so this means that the main one is missing."""


@dataclass(frozen=True)
class Crash:
    stack: tuple[Frame, ...] = ()
    in_native_thread: bool = False
    """The signal was raised by a thread that runs no Python, such as NCCL's watchdog."""
    signal: int | None = None

    def true_status(self, status: int) -> int:
        """faulthandler itself crashes if the frames change while it reads them, which hides the first signal."""
        if not self.signal:
            return status
        instead = {-signal.SIGSEGV: -self.signal, exits.of_signal(signal.SIGSEGV): exits.of_signal(self.signal)}
        return instead.get(status, status)


def threads(text: str) -> tuple[Thread, ...]:
    """The script's threads, the main one first."""
    if _CUT_SHORT in text:
        return ()
    stacks = [_frames(block) for block in reversed(_STACK.findall(text))]
    scripts = [frames for frames in stacks if frames and os.path.dirname(frames[-1].file) != _PROBE_FOLDER]
    return tuple(Thread(f"Thread-{n}" if n else MAIN_THREAD, frames) for n, frames in enumerate(scripts))


def crash(text: str) -> Crash | None:
    """A heading with no stacks, after another crash, is that of faulthandler's own."""
    before, crashed, after = text.rpartition("Fatal Python error")
    if not crashed:
        return None
    number = _SIGNALS.get(after.removeprefix(": ").partition("\n")[0])
    blocks = _STACK.findall(after)
    if not blocks and number == signal.SIGSEGV and (first := crash(before)):
        return first
    for block in blocks:
        if not block.startswith("Thread"):
            return Crash(_frames(block), signal=number)
    return Crash(_frames(blocks[-1]) if blocks else (), in_native_thread=True, signal=number)


def _frames(block: str) -> tuple[Frame, ...]:
    found = _FRAME.findall(block)
    return tuple(Frame(phrases.printable(file), int(line), phrases.printable(name)) for file, line, name in found)
