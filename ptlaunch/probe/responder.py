"""The probe's connection, and its thread, which sleeps until the launcher asks."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import sys
from _thread import allocate_lock, get_ident, get_native_id, start_new_thread  # before gevent can replace them
from typing import TYPE_CHECKING, Any

from .descriptors import STACK_SIGNAL, Address, StackFile
from .readings import WITHOUT_TORCH, Reader
from .training.step_file import StepFile

if TYPE_CHECKING:
    from .readings import StoreRule

_LONGEST_ANSWER = 2.0


class Responder:
    """Answers the launcher's questions about this process, once it has a thread."""

    def __init__(
        self, address: Address, is_child: bool, origin: dict[str, Any], notes_crashes: bool, may_host_a_store: StoreRule
    ) -> None:
        self._address = address
        self._is_child = is_child
        self.pid = os.getpid()
        self._busy = allocate_lock()
        self._is_exiting = False
        self._has_thread = False
        name = f"stack-{os.urandom(8).hex()}"
        self._stack_file = StackFile(os.path.join(address.run_dir, name), notes_crashes)
        self.reader = Reader(_main_thread(), self._stack_file, may_host_a_store)
        descriptor = self._stack_file.descriptor
        stack_file = {"name": name, "number": descriptor.number, "inode": descriptor.identity[1]}
        self.step_file: StepFile | None = None
        self._files: dict[str, Any] = {"stack_file": stack_file}
        if not origin.get("is_loader"):
            self._open_step_file()
        try:
            self.connection = address.connect(is_child=is_child, **self._files, **origin)
        except OSError:
            self._close_files()
            raise
        if is_child:
            atexit.register(self.leave_torch_alone)

    def _open_step_file(self) -> None:
        with contextlib.suppress(AttributeError, OSError):  # only Linux has files in memory
            self.step_file = StepFile()
            descriptor = self.step_file.descriptor
            self._files["step_file"] = {"name": "", "number": descriptor.number, "inode": descriptor.identity[1]}

    def _close_files(self) -> None:
        self._stack_file.close()
        if self.step_file:
            self.step_file.descriptor.close()

    def start_thread(self) -> None:
        """It is not a `threading.Thread`, so that the script's own view of its threads is unchanged."""
        if self._has_thread:
            return
        self._has_thread = True
        greeted = allocate_lock()
        greeted.acquire()
        start_new_thread(self._serve, (greeted,))
        # A script that keeps the GIL from its first line on would never let the thread make itself known.
        greeted.acquire(timeout=_LONGEST_ANSWER)

    def reconnect_if_closed(self) -> None:
        if not self.connection.descriptor.is_ours():
            self.connection = self._address.connect(is_child=self._is_child, **self._files)

    def leave_torch_alone(self) -> None:
        """A thread inside C++ as Python shuts down aborts the process."""
        if os.getpid() == self.pid and not self._is_exiting:
            self._is_exiting = True
            if self._busy.acquire(timeout=_LONGEST_ANSWER):
                self._busy.release()

    def abandon(self) -> None:
        """For a fork."""
        self.connection.descriptor.close()
        self._close_files()

    def _serve(self, greeted: Any) -> None:
        # Other signals must interrupt the script's threads. The launcher's must not, so it is sent to this one.
        signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {STACK_SIGNAL or 0})
        with contextlib.suppress(Exception):
            try:
                self.connection.send({"thread": get_native_id(), "takes_signal": self._stack_file.takes_signal()})
            finally:
                greeted.release()
            while question := self.connection.receive():
                with self._busy:
                    self.connection.send({"reading": self._answer(question[0])})
        with contextlib.suppress(Exception):
            if not self._stack_file.descriptor.is_ours():
                self._stack_file.close()

    def _answer(self, question: int) -> dict[str, Any]:
        try:
            return self.reader.answer(question | WITHOUT_TORCH if self._is_exiting else question)
        except Exception:
            return {"only_stacks": True}


def _main_thread() -> int:
    """A child may join its world from another thread."""
    threading = sys.modules.get("threading")
    return int(threading.main_thread().ident) if threading else get_ident()
