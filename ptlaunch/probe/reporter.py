"""Decides what the probe does in one Python process, which is as little as it can.

The worker's own process gets a thread at once. A Python under a wrapper gets one when it imports torch or looks up its
rank, a loader's worker when it starts, and any other child only when it joins a world.
"""

from __future__ import annotations

import contextlib
import os
import sys
import weakref
from types import FrameType
from typing import Any

from . import groups, launchers, parking, stacks, variables
from .descriptors import Address
from .exit_report import ExitReport
from .lookups import Lookups
from .own_stores import OwnStores
from .responder import Responder
from .training import hooks

_PLACE = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT")
_READ_BY_IMPORT_TORCH = ("TORCH_USE_RTLD_GLOBAL", "TORCH_DEVICE_BACKEND_AUTOLOAD")
_USE_AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"
_READ_BY_INIT = (_USE_AGENT_STORE, "TORCH_DIST_INIT_BARRIER")
"""torch reads the first just before it connects to a store at an address, and the second once it has joined."""


def start() -> None:
    if variables.SLOT in os.environ:
        Probe().start()


class Probe:
    def __init__(self) -> None:
        """Reads its variables once, since the script may clear them."""
        environ = os.environ
        self._address = Address(environ[variables.RUN_DIR], int(environ[variables.SLOT]))
        self._adopts = variables.ADOPTING in environ
        self._is_child = environ.get(variables.OWNER, str(os.getpid())) != str(os.getpid())
        self._launcher = launchers.of_this_process()
        self._of_torchrun = variables.torchruns_mark(environ) not in ("", environ.get(variables.TORCHRUN))
        self._orders = {name: environ[name] for name in variables.OF_THE_JOBS_WORKER if name in environ}
        self._origin = {"launcher": self._launcher, "of_torchrun": self._of_torchrun, "given": _given_place()}
        self._lookups = Lookups()
        self._own_stores = OwnStores()
        self._hooks = hooks.Hooks(checks_numerics=variables.NUMERICS in environ)
        self._responder: Responder | None = None
        self._exit_report: ExitReport | None = None
        self._until_bootstrap: weakref.ref[Any] | None = None

    def start(self) -> None:
        speaks = not self._is_child or (self._adopts and (self._launcher or self._was_given_a_rank()))
        self._prepare_environment()
        os.register_at_fork(after_in_child=self._forked)
        if speaks:
            self._connect()
        if self._launcher or self._of_torchrun:
            self._ask({"launcher": self._launcher or launchers.TORCHRUN})
            self._orders.clear()
        is_the_workers_own = not self._is_child and os.getsid(0) == os.getpid()
        if is_the_workers_own:
            self._serve()
        elif speaks:
            self._lookups.watch((*_READ_BY_IMPORT_TORCH, *variables.OF_A_RANK), self._showed_a_sign)
        elif "--multiprocessing-fork" in sys.argv:
            self._lookups.watch(_READ_BY_IMPORT_TORCH, self._imports_torch)
        if variables.OTHERS_WAIT in self._orders:
            self._lookups.watch(variables.OF_A_RANK, self._asked_for_its_rank)
        if not is_the_workers_own or self._adopts or variables.ALONE in self._orders:
            self._lookups.watch(_READ_BY_INIT, self._joins)

    def _was_given_a_rank(self) -> bool:
        """By a launcher, or by a first rank that starts the others, as Lightning's does."""
        if self._of_torchrun or variables.UNDER_A_LAUNCHER in os.environ:
            return "LOCAL_RANK" in os.environ
        return os.environ.get("LOCAL_RANK", "0") not in ("0", os.environ.get(variables.LOCAL_RANK_ABOVE))

    def _prepare_environment(self) -> None:
        """For the probes below this one, and for a launcher inside a command that runs once per node."""
        environ = os.environ
        environ.setdefault(variables.OWNER, str(os.getpid()))
        environ[variables.TORCHRUN] = variables.torchruns_mark(environ)
        environ[variables.LOCAL_RANK_ABOVE] = environ.get("LOCAL_RANK", "")
        environ.pop(variables.UNDER_A_LAUNCHER, None)
        if self._launcher:
            environ[variables.UNDER_A_LAUNCHER] = "1"
        for name in variables.OF_THE_JOBS_WORKER if self._launcher or self._of_torchrun else ():
            environ.pop(name, None)
        if self._adopts and self._launcher:
            parking.allow()
        if self._adopts and self._launcher == launchers.TORCHRUN:
            launchers.leave_alone_if_meant(sys.argv[1:], variables.GIVES_THE_SIZE in environ, environ)
        if self._adopts and self._of_torchrun:  # a torchrun inside the command counts from 0 in each attempt
            own = stacks.integer(environ.get("TORCHELASTIC_RESTART_COUNT")) or 0
            environ["TORCHELASTIC_RESTART_COUNT"] = str(own + int(environ[variables.ADOPTING]))

    def _connect(self) -> Responder:
        if not self._responder:
            reports_its_exit = not self._is_child or (self._adopts and not self._origin.get("is_loader"))
            self._responder = Responder(
                self._address, self._is_child, self._origin, reports_its_exit, self._may_host_a_store
            )
            self._exit_report = ExitReport(self._responder) if reports_its_exit else None
            self._count_steps(self._responder)
        return self._responder

    def _count_steps(self, responder: Responder) -> None:
        self._hooks.write_to(responder.step_file)
        with contextlib.suppress(Exception):
            if responder.step_file and not self._hooks.register():
                self._lookups.watch(hooks.READ_AS_THE_IMPORT_ENDS, self._has_imported_torch)

    def _serve(self) -> None:
        self._connect().start_thread()

    def _ask(self, step: dict[str, Any]) -> None:
        if variables.MUST_ASK in self._orders:
            self._address.wait_for_leave(step)

    # What the process looks up

    def _showed_a_sign(self, _name: str, _frame: FrameType) -> None:
        self._lookups.forget(self._showed_a_sign)
        self._serve()

    def _has_imported_torch(self, _name: str, _frame: FrameType) -> None:
        if self._hooks.register():
            self._lookups.forget(self._has_imported_torch)

    def _asked_for_its_rank(self, _name: str, _frame: FrameType) -> None:
        self._lookups.forget(self._asked_for_its_rank)
        self._address.wait_for_leave({"asks_for_its_rank": True})

    def _joins(self, name: str, frame: FrameType) -> bool:
        """True if the process is to host its own store, since it would wait for ever for one of torchrun's."""
        init = stacks.frame_of_init(frame)
        if init is None:
            return False
        call = stacks.init_arguments(init.f_locals)
        spawn = stacks.frame_of_spawn(init)
        may_host = self._may_host_a_store(call, spawn is not None)
        if name == _USE_AGENT_STORE and not (may_host and self._is_a_helper(call, spawn is not None)):
            self._ask({"joining": call, "spawn_index": spawn.f_locals.get("i") if spawn else None})
        call["agent_store"] &= not may_host
        if not (variables.ALONE in self._orders or may_host):
            self._lookups.forget(self._joins)
        hosts = may_host and name == _USE_AGENT_STORE and self._own_stores.claim(call["port"])
        with contextlib.suppress(OSError):
            self._serve()
            self._connect().connection.send({"joining": call, "own_store": call["port"] if hosts else None}, wait=False)
        if self._exit_report:
            self._exit_report.follow_a_child_process(spawn)
        return hosts

    def _may_host_a_store(self, call: dict[str, Any], is_spawned: bool) -> bool:
        """True if this call of `init_process_group`, however far it has come, will not wait for torchrun's store."""
        if not self._lookups.is_watching(_USE_AGENT_STORE):
            return False
        jobs_port = stacks.integer(self._orders.get(variables.STORE_PORT))
        waits_in_vain = call["agent_store"] and None not in (jobs_port, call["port"]) and call["port"] != jobs_port
        return bool(waits_in_vain and (variables.ALONE in self._orders or self._is_a_helper(call, is_spawned)))

    def _is_a_helper(self, call: dict[str, Any], is_spawned: bool) -> bool:
        return self._is_child and call["world_size"] == 1 and not is_spawned

    # Processes of multiprocessing's

    def _forked(self) -> None:
        """A fork has none of its parent's threads, and must not use its descriptors."""
        with contextlib.suppress(Exception):
            responder, self._responder, self._exit_report = self._responder, None, None
            self._is_child = True
            self._origin = {"is_fork": True}
            self._lookups.forget(self._showed_a_sign)
            self._hooks.write_to(None)
            if responder:
                responder.abandon()
            stack = stacks.of_own_frame(sys._getframe())
            if stacks.is_inside(stack, "multiprocessing/popen_fork.py") and stacks.is_inside(stack, "dataloader.py"):
                self._serve_a_loader()
                return
            if stacks.is_inside(stack, "multiprocessing/forkserver.py"):
                self._see_if_it_loads()
            if not groups.initialised():
                self._lookups.watch(_READ_BY_INIT, self._joins)

    def _imports_torch(self, _name: str, _frame: FrameType) -> None:
        self._lookups.forget(self._imports_torch)
        self._see_if_it_loads()

    def _see_if_it_loads(self) -> None:
        """A fresh process learns its work late. Just before it begins that, it drops its first `Process` object."""
        current_process = sys.modules["multiprocessing.process"].current_process

        def begins(_: object) -> None:
            with contextlib.suppress(Exception):
                if current_process()._target.__module__ == "torch.utils.data._utils.worker":
                    self._serve_a_loader()

        self._until_bootstrap = weakref.ref(current_process(), begins)

    def _serve_a_loader(self) -> None:
        self._origin = {"is_loader": True}
        self._lookups.forget(self._joins)
        self._serve()


def _given_place() -> dict[str, Any]:
    numbers = {name.lower(): stacks.integer(os.environ.get(name)) for name in _PLACE}
    return {
        **numbers,
        "master_addr": os.environ.get("MASTER_ADDR", ""),
        "gpu_mask": os.environ.get("CUDA_VISIBLE_DEVICES"),
    }
