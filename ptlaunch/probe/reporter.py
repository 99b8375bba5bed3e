"""The probe's thread, which sleeps until the launcher asks, and the worker's last words."""

from __future__ import annotations

import atexit
import builtins
import contextlib
import functools
import os
import signal
import sys
import threading
from _thread import allocate_lock, get_ident, start_new_thread  # by name, before gevent can replace them
from collections.abc import Callable
from types import FrameType
from typing import Any

from . import errors, groups, stacks
from .descriptors import STACK_SIGNAL, Line, StackFile
from .readings import WITHOUT_TORCH, Reader

RUN_DIR = "_PTLAUNCH_RUN_DIR"
SLOT = "_PTLAUNCH_SLOT"
OWNER = "_PTLAUNCH_OWNER"
"""The process that speaks for the rank. Its children inherit the variable, and so know that they do not."""
_LONGEST_ANSWER = 2.0


def start() -> None:
    if SLOT not in os.environ:
        return
    address = Address(os.environ[RUN_DIR], int(os.environ[SLOT]))
    if os.environ.setdefault(OWNER, str(os.getpid())) == str(os.getpid()):
        LastWords(Responder(address, is_child=False))
    else:
        Responder(address, is_child=True)


class Address:
    """Read once, since the script may clear its environment."""

    def __init__(self, run_dir: str, slot: int) -> None:
        self.run_dir, self.slot = run_dir, slot

    def connect(self, **hello: Any) -> Line:
        line = Line(os.path.join(self.run_dir, "probe"))
        line.send({"slot": self.slot, "pid": os.getpid(), **hello}, wait=False)
        return line


def _is_launcher() -> bool:
    words = getattr(sys, "orig_argv", sys.argv)[:4]
    modules = {word for before, word in zip(words, words[1:]) if before == "-m"}  # noqa: B905, RUF007
    launchers = {"torch.distributed.run", "torch.distributed.launch"}
    if os.path.basename(sys.argv[0]) == "ptlaunch" or "ptlaunch" in modules:
        return not {"plan", "doctor", "status", "stacks", "explain", "--version"} & set(sys.argv[1:2])
    return os.path.basename(sys.argv[0]) == "torchrun" or bool(modules & launchers)


def _fork_is_of_interest() -> bool:
    """In a new fork: whether it may be a loader's worker, or a rank that the script spawns itself."""
    stack = stacks.of_own_frame(sys._getframe())
    if stacks.is_inside(stack, "multiprocessing/forkserver.py"):
        return True
    if not stacks.is_inside(stack, "multiprocessing/popen_fork.py"):
        return False
    return stacks.is_inside(stack, "dataloader.py") or (groups.imported() and not groups.initialised())


class Responder:
    """Answers the launcher's questions about this process."""

    def __init__(self, address: Address, is_child: bool) -> None:
        self.address, self.pid, self.main = address, os.getpid(), get_ident()
        self._busy = allocate_lock()
        self._is_exiting = False
        self._greeted = allocate_lock()
        self._greeted.acquire()
        self._stack_file = StackFile(os.path.join(address.run_dir, f"stack-{self.pid}"), for_crashes=not is_child)
        self.reader = Reader(self.main, self._stack_file)
        descriptor = self._stack_file.descriptor
        stack_file = {"number": descriptor.number, "inode": descriptor.identity[1]}
        try:
            self.line = address.connect(is_child=is_child, nested=_is_launcher(), stack_file=stack_file)
        except OSError:
            self._stack_file.close()
            raise
        if is_child:
            atexit.register(self.leave_torch_alone)
        os.register_at_fork(after_in_child=self._forked)
        # Not a threading.Thread, so that the script's own view of its threads is unchanged.
        start_new_thread(self._serve, ())
        # A script that keeps the GIL from its first line on would never let the thread make itself known.
        self._greeted.acquire(timeout=_LONGEST_ANSWER)

    def leave_torch_alone(self) -> None:
        """A thread inside C++ as Python shuts down aborts the process."""
        if os.getpid() == self.pid and not self._is_exiting:
            self._is_exiting = True
            if self._busy.acquire(timeout=_LONGEST_ANSWER):
                self._busy.release()

    def _forked(self) -> None:
        if not self.pid:  # a fork of a fork
            return
        self.pid = 0
        with contextlib.suppress(Exception):
            self.line.descriptor.close()
            self._stack_file.close()
            if _fork_is_of_interest():
                Responder(self.address, is_child=True)

    def _serve(self) -> None:
        # Other signals must interrupt the script's threads. The launcher's must not, so it is sent to this one.
        signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {STACK_SIGNAL or 0})
        with contextlib.suppress(Exception):
            self._greet()
            while question := self.line.receive():
                with self._busy:
                    self.line.send({"reading": self._answer(question[0])})
        with contextlib.suppress(Exception):
            if not self._stack_file.descriptor.is_ours():
                self._stack_file.close()

    def _greet(self) -> None:
        try:
            self.line.send({"thread": threading.get_native_id(), "takes_signal": self._stack_file.takes_signal()})
        finally:
            self._greeted.release()

    def _answer(self, question: int) -> dict[str, Any]:
        try:
            return self.reader.answer(question | WITHOUT_TORCH if self._is_exiting else question)
        except Exception:
            return {"only_stacks": True}


class _AfterExitHandlers:
    """atexit drops its arguments when every handler has run, including those that were registered before the probe."""

    def __init__(self, act: Callable[[], None]) -> None:
        self._act = act

    def __del__(self) -> None:
        self._act()


class LastWords:
    """Tells the launcher how the script ends. All of this runs in the script's main thread."""

    def __init__(self, responder: Responder) -> None:
        self._responder = responder
        self._said = False
        self._exit_words: dict[str, Any] = {}
        atexit.register(self._say_goodbye)
        atexit.register(id, _AfterExitHandlers(self._tell_teardown))
        with contextlib.suppress(AttributeError):  # an exception is told before Python waits for other threads
            threading._register_atexit(self._tell_exception)  # type: ignore[attr-defined]
        for module in (sys, builtins):
            if hasattr(module, "exit"):
                vars(module)["exit"] = self._noting(module.exit)

    def _is_own_process(self) -> bool:
        return os.getpid() == self._responder.pid

    def _noting(self, plain_exit: Any) -> Any:
        """Hydra and many scripts catch every exception and exit, and Python keeps no trace of what they caught."""

        @functools.wraps(plain_exit)
        def noting_exit(*args: Any, **keywords: Any) -> Any:
            with contextlib.suppress(Exception):
                in_main_thread = self._is_own_process() and get_ident() == self._responder.main
                if args and args[0] not in (None, 0) and in_main_thread:
                    self._note_exit(args[0] % 256 if isinstance(args[0], int) else 1, sys._getframe(1))
            return plain_exit(*args, **keywords)

        return noting_exit

    def _note_exit(self, code: int, caller: FrameType) -> None:
        """Keeps only text, since the exit may be caught, and an exception keeps the script's tensors alive."""
        error = sys.exc_info()[1]
        if isinstance(error, SystemExit) and self._exit_words:
            self._exit_words["exit_call"]["code"] = code
            return
        call: dict[str, Any] = {"code": code, "frames": stacks.describe(stacks.of_own_frame(caller))}
        self._exit_words = {"exit_call": call}
        if isinstance(error, Exception):
            call["handling"] = errors.describe(error)
            self._exit_words["reading"] = self._responder.reader.last_look(error)

    def _tell_exception(self) -> None:
        if errors.uncaught() is not None:
            self._say_goodbye()

    def _tell_teardown(self) -> None:
        if self._said and self._is_own_process():
            with contextlib.suppress(Exception):
                self._responder.line.send({"tearing_down": True}, wait=False)

    def _say_goodbye(self) -> None:
        responder = self._responder
        if self._said or not self._is_own_process():
            return
        self._said = True
        responder.leave_torch_alone()
        with contextlib.suppress(Exception):
            if not responder.line.descriptor.is_ours():
                responder.line = responder.address.connect()
            error = errors.uncaught()
            ending = {"raised": errors.describe(error)} if error else self._exit_words
            responder.line.send({"exiting": True, "reading": responder.reader.last_look(error), **ending}, wait=False)
