"""The probe's thread and its line to the launcher."""

from __future__ import annotations

import _thread
import atexit
import builtins
import contextlib
import faulthandler
import functools
import json
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from . import groups, stacks

RUN_DIR = "_PTLAUNCH_RUN_DIR"
SLOT = "_PTLAUNCH_SLOT"
OWNER = "_PTLAUNCH_OWNER"
"""The process that speaks for the rank. Its children inherit the variable, and so know that they do not."""
STACK_SIGNAL = signal.SIGRTMAX - 2 if hasattr(signal, "SIGRTMAX") else None
"""Makes faulthandler write all stacks to a file, which works even while the GIL is held."""
_CHILD_POLL = 1.0
_ASLEEP = 0.4


def start() -> None:
    if SLOT not in os.environ:
        return
    if os.environ.setdefault(OWNER, str(os.getpid())) == str(os.getpid()):
        Reporter()
    else:
        _thread.start_new_thread(_watch_child, (_thread.get_ident(),))


def _connect(**hello: Any) -> socket.socket:
    line = socket.socket(socket.AF_UNIX)
    line.settimeout(None)
    try:
        line.connect(os.path.join(os.environ[RUN_DIR], "probe"))
        _send(line, slot=int(os.environ[SLOT]), pid=os.getpid(), **hello)
    except BaseException:
        line.close()
        raise
    return line


def _send(line: socket.socket, **message: Any) -> None:
    line.sendall(json.dumps(message).encode() + b"\n", getattr(socket, "MSG_NOSIGNAL", 0))


def _is_launcher() -> bool:
    words = getattr(sys, "orig_argv", sys.argv)[:4]
    modules = {word for before, word in zip(words, words[1:]) if before == "-m"}  # noqa: B905, RUF007
    launchers = {"torch.distributed.run", "torch.distributed.launch"}
    if os.path.basename(sys.argv[0]) == "ptlaunch" or "ptlaunch" in modules:
        return not {"plan", "doctor", "status", "stacks", "explain", "--version"} & set(sys.argv[1:2])
    return os.path.basename(sys.argv[0]) == "torchrun" or bool(modules & launchers)


def _watch_child(main: int) -> None:
    """A child of the worker stays silent unless it waits in init_process_group, as self-spawned workers do."""
    line = None
    with contextlib.suppress(Exception):
        while not groups.initialised():
            time.sleep(_CHILD_POLL)
            stack = stacks.of_frame(sys._current_frames()[main])
            call = stacks.distributed_call(stack)
            if stacks.inside(stack, "torch/utils/data/_utils/worker.py") or (line and not call):
                break
            if call and not line:
                line = _connect(child_init={**stacks.init_arguments(call), "in_child": True})
            del stack, call
    if line:
        line.close()


class _AfterExitHandlers:
    """atexit drops its arguments when every handler has run, including those that were registered before the probe."""

    def __init__(self, act: Callable[[], None]) -> None:
        self._act = act

    def __del__(self) -> None:
        self._act()


class Reporter:
    def __init__(self) -> None:
        self._pid, self._main = os.getpid(), _thread.get_ident()
        self._busy = _thread.allocate_lock()
        self._over = self._was_initialised = False
        self._recorder = groups.Recorder()
        self._last_progress: list[int] = []
        self._calls_seen = 0
        self._main_used = self._main_ran_at = 0.0
        self._exit_words: dict[str, Any] = {}
        self._dump = os.open(
            os.path.join(os.environ[RUN_DIR], f"stack-{self._pid}"), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600
        )
        self._handles_faults = not faulthandler.is_enabled()
        if self._handles_faults:
            faulthandler.enable(self._dump)
        if STACK_SIGNAL:
            faulthandler.register(STACK_SIGNAL, self._dump)
        self._line = _connect(nested=_is_launcher())
        atexit.register(self._say_goodbye)
        atexit.register(id, _AfterExitHandlers(self._tell_teardown))
        with contextlib.suppress(AttributeError):  # an exception is told before Python waits for other threads
            threading._register_atexit(self._tell_exception)  # type: ignore[attr-defined]
        for module in (sys, builtins):
            if hasattr(module, "exit"):
                vars(module)["exit"] = self._noting(module.exit)
        os.register_at_fork(after_in_child=self._forget)
        # Not a threading.Thread, so that the script's own view of its threads is unchanged.
        _thread.start_new_thread(self._serve, ())

    def _forget(self) -> None:
        if self._line.fileno() < 0:
            return
        with contextlib.suppress(Exception):
            self._line.close()
            if self._handles_faults:
                faulthandler.disable()
            by_multiprocessing = stacks.inside(stacks.of_frame(sys._getframe()), "multiprocessing/popen_fork.py")
            if by_multiprocessing and "torch" in sys.modules and not (self._was_initialised or groups.initialised()):
                _thread.start_new_thread(_watch_child, (_thread.get_ident(),))

    def _serve(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # signals must interrupt the script's threads
        with contextlib.suppress(OSError):
            while requests := self._line.recv(256):
                with self._busy, contextlib.suppress(Exception):
                    if not self._over:
                        self._answer(b"s" in requests)

    def _answer(self, with_threads: bool) -> None:
        frames = sys._current_frames()
        del frames[_thread.get_ident()]  # a cycle through this frame would keep the script's tensors alive
        stack = stacks.of_frame(frames.get(self._main))
        sample = self._sample(stack)
        sample["handling"] = stacks.describe_origin(stacks.being_handled(self._main))
        if with_threads:
            sample["threads"] = stacks.threads(frames)
        _send(self._line, sample=sample, stack=stacks.describe(stack))

    def _sample(self, stack: stacks.Stack) -> dict[str, Any]:
        call = stacks.distributed_call(stack)
        operation = call.f_code.co_name if call else None
        if call and operation == "init_process_group":
            return {"phase": operation, "operation": operation, "inits": [stacks.init_arguments(call)]}
        progress = groups.progress()
        self._was_initialised |= bool(progress)
        counts = [group["started"] for group in progress]
        pending: dict[str, str | None] = {}
        if progress and counts == self._last_progress:  # a rank that is moving needs no closer look
            pending = self._recorder.pending(progress)
            backward = [f for f in stacks.inside(stack, "torch/autograd/__init__.py") if f.f_code.co_name == "backward"]
            if backward and not (call or self._recorder.available) and any(counts):
                call, operation = backward[0], "backward"
        if call and call.f_trace_lines:  # the flag, which only debuggers read, marks a call as seen
            call.f_trace_lines = False
            self._calls_seen += 1
        self._last_progress = counts
        for group in progress:
            group["pending"] = group["name"] in pending
        # An asynchronous operation of gloo's holds up only a rank that sleeps on it. NCCL's, which have no name, spin.
        waits = (self._main_sleeps() and pending) or None in pending.values()
        return {
            "phase": "collective" if operation or waits else "running" if self._was_initialised else "starting",
            "operation": operation or next(iter(pending.values()), None),
            "groups": progress,
            "activity": self._calls_seen + self._recorder.nccl_changes,
            "in_loader": bool(stacks.inside(stack, "torch/utils/data/")),
            "modules": len(sys.modules),
        }

    def _main_sleeps(self) -> bool:
        with contextlib.suppress(AttributeError, OSError):
            used = time.clock_gettime(time.pthread_getcpuclockid(self._main))
            if used != self._main_used:
                self._main_used, self._main_ran_at = used, time.monotonic()
        return time.monotonic() > self._main_ran_at + _ASLEEP

    def _noting(self, plain_exit: Any) -> Any:
        """Hydra and many scripts catch every exception and exit, and Python keeps no trace of what they caught."""

        @functools.wraps(plain_exit)
        def noting_exit(*args: Any, **keywords: Any) -> Any:
            with contextlib.suppress(Exception):
                if args and args[0] not in (None, 0) and (os.getpid(), _thread.get_ident()) == (self._pid, self._main):
                    self._note_exit(args[0] % 256 if isinstance(args[0], int) else 1, sys._getframe(1))
            return plain_exit(*args, **keywords)

        return noting_exit

    def _note_exit(self, code: int, caller: FrameType) -> None:
        """Keeps only text, since the exit may be caught, and an exception keeps the script's tensors alive."""
        error = sys.exc_info()[1]
        if isinstance(error, SystemExit) and self._exit_words:
            self._exit_words["exit_call"]["code"] = code
            return
        call: dict[str, Any] = {"code": code, "frames": stacks.describe(stacks.of_frame(caller))}
        self._exit_words = {"exit_call": call}
        if isinstance(error, Exception):
            call["handling"] = stacks.describe_exception(error)
            self._exit_words.update(self._scene(error))

    def _scene(self, error: BaseException | None) -> dict[str, Any]:
        stack = stacks.of_traceback(error.__traceback__ if error else None)
        origin = stacks.describe_origin(error.__context__ if error else None)
        return {"sample": {**self._sample(stack), "handling": origin}, "stack": stacks.describe(stack)}

    def _tell_exception(self) -> None:
        if stacks.uncaught() is not None:
            self._say_goodbye()

    def _tell_teardown(self) -> None:
        if self._over and os.getpid() == self._pid:
            with contextlib.suppress(Exception):
                _send(self._line, tearing_down=True, sample={}, stack=[])

    def _say_goodbye(self) -> None:
        """After this the thread stays out of torch: a thread inside C++ as Python shuts down aborts the process."""
        if os.getpid() != self._pid or self._over:
            return
        self._busy.acquire(timeout=2)
        self._over = True
        with contextlib.suppress(Exception):
            error = stacks.uncaught()
            ending = {"raised": stacks.describe_exception(error)} if error else self._exit_words
            _send(self._line, exiting=True, **{**self._scene(error), **ending})
        with contextlib.suppress(RuntimeError):
            self._busy.release()
