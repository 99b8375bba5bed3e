"""Tells the launcher how the script ends. All of this runs in the script's own threads."""

from __future__ import annotations

import atexit
import contextlib
import os
import stat
import sys
from types import FrameType
from typing import Any

from . import errors
from .responder import Responder


class ExitReport:
    def __init__(self, responder: Responder) -> None:
        import threading

        self._responder = responder
        self._said = False
        self._of_a_process: dict[str, Any] = {}
        self._error_file: str | None = None
        atexit.register(self._say_goodbye)
        with contextlib.suppress(AttributeError, RuntimeError):  # an exception is told before Python awaits threads
            threading._register_atexit(self._tell_exception)  # type: ignore[attr-defined]

    def follow_a_child_process(self, spawn: FrameType | None) -> None:
        """A process of multiprocessing's keeps no trace of its exception. `spawn` is the frame of `mp.spawn`'s, if any.

        That writes the traceback to a file for the parent. Of any other, up to Python 3.12.3, a finalizer can see it.
        """
        if spawn:
            self._error_file = spawn.f_locals.get("error_file")
        elif util := sys.modules.get("multiprocessing.util"):
            util.Finalize(None, self._note_exception, exitpriority=sys.maxsize)

    def _note_exception(self) -> None:
        error = sys.exc_info()[1]
        if isinstance(error, Exception):
            self._of_a_process = {"raised": errors.describe(error), "reading": self._responder.reader.last_look(error)}

    def _tell_exception(self) -> None:
        """A process of multiprocessing's comes here too when it is done, and as a fork it runs no exit handlers."""
        process = sys.modules.get("multiprocessing.process")
        if errors.uncaught() is not None or (process and process.parent_process()):
            self._say_goodbye()

    def _say_goodbye(self) -> None:
        responder = self._responder
        if self._said or os.getpid() != responder.pid:
            return
        self._said = True
        responder.leave_torch_alone()
        with contextlib.suppress(Exception):
            log_end = _log_end()
            responder.reconnect_if_closed()
            error = errors.uncaught()
            words = {"exiting": True, "log_end": log_end, "reading": responder.reader.last_look(error)}
            responder.connection.send({**words, **self._ending(error)}, wait=False)

    def _ending(self, error: BaseException | None) -> dict[str, Any]:
        if error:
            return {"raised": errors.describe(error), "children": errors.failed_children(error)}
        with contextlib.suppress(OSError, EOFError), open(self._error_file or "", "rb") as file:
            return {"raised": errors.describe_printed(sys.modules["pickle"].load(file))}
        return self._of_a_process


def _log_end() -> dict[str, int] | None:
    """In a file that ranks share, what this one printed last ends here."""
    with contextlib.suppress(OSError):
        log = os.fstat(2)
        if stat.S_ISREG(log.st_mode):
            return {"inode": log.st_ino, "size": log.st_size}
    return None
