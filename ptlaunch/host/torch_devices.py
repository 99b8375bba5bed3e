"""Counts the devices that NVML cannot, such as AMD's and Intel's, by asking torch in a process of its own."""

import re
import sys
from collections.abc import Callable

from ptlaunch.model import phrases
from ptlaunch.model.finding import bad_setting
from ptlaunch.supervisor import commands

_QUESTION = "import sys; sys.path[:] = filter(None, sys.path); import torch; print('\\ncount', torch.{}.device_count())"
_TO_IMPORT_TORCH = 120.0
_QUIET_WAIT = 5.0
_BETWEEN_WORDS = 25.0


def count(kind: str, timeout: float, say: Callable[[str], None]) -> int:
    """`kind` is torch's module for the devices, such as `xpu`. If torch cannot count them, the user must."""
    next_word = _QUIET_WAIT

    def narrate(waited: float) -> None:
        nonlocal next_word
        if waited >= next_word:
            next_word += _BETWEEN_WORDS
            say(f"waiting for torch to count this node's devices ({phrases.seconds(waited)})")

    try:
        result = commands.run([sys.executable, "-c", _QUESTION.format(kind)], timeout + _TO_IMPORT_TORCH, narrate)
    except OSError as error:
        reason = str(error.strerror)
    else:
        if result and (answer := re.search(r"^count (\d+)$", result.output, re.MULTILINE)):
            return int(answer[1])
        reason = "".join(result.errors.strip().splitlines()[-1:]) if result else "it did not answer"
    message = f"torch.{kind} could not count this node's devices: {phrases.printable(reason or 'it crashed', 300)}"
    raise bad_setting(message, "give the number of workers with --nproc-per-node")
