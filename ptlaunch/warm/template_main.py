"""The template process: `template_main.py DESCRIPTOR MODULE...`.

It imports the modules, and then only forks or imports more. It must never compute, since a fork of a process whose
thread pools have run hangs, and never touch CUDA. A fork becomes torchrun, or with --warm a worker.
"""

import contextlib
import importlib
import importlib.util
import json
import marshal
import os
import signal
import socket
import sys
import time
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))


def _load(path: str) -> Any:
    """Loads one of ptlaunch's files by path, so that a worker's `sys.modules` holds nothing of ptlaunch's."""
    name = os.path.basename(path).removesuffix(".py")
    spec = importlib.util.spec_from_file_location(f"_ptlaunch_{name}", os.path.normpath(os.path.join(_HERE, path)))
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class _Contents:
    """What has been imported. After each change the launcher is sent a line that describes it."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._first_environ = dict(os.environ)
        self.watching = _load("template_imports.py")
        self.imports = self.watching.Imports()

    @property
    def set_by_imports(self) -> dict[str, str]:
        return {name: value for name, value in os.environ.items() if self._first_environ.get(name) != value}

    def add(self, order: dict[str, Any]) -> None:
        imports = self.imports
        try:
            with self.watching.without_collections():
                if "torch" in order:
                    imports.add_torch(order["torch"])
                elif "named" in order:
                    imports.add_named(order["named"], order["taken"])
                else:
                    imports.add_learnt(order["learnt"], order["avoided"])
        except self.watching.Unsafe as why:
            self._say(unsafe=str(why))
            return
        self._say(
            variables=imports.read,
            set_by_imports=self.set_by_imports,
            modules=sorted({name.partition(".")[0] for name in sys.modules}),
            missing=imports.missing,
            left_out=imports.left_out,
        )

    def _say(self, **description: Any) -> None:
        self._connection.sendall(json.dumps(description).encode() + b"\n")


def _serve(connection: socket.socket, contents: _Contents) -> dict[str, Any]:
    """Returns only in a new process, with its order."""
    launcher, kernel = os.getppid(), _load("../supervisor/kernel.py")
    order, descriptors = _fork_on_request(connection, contents)
    connection.close()
    *streams, own_connection = descriptors
    _become_an_orphan()
    kernel.die_with(launcher)
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    if order["cpus"]:
        os.sched_setaffinity(0, order["cpus"])
    if not _may_run(own_connection):
        os._exit(1)
    return order


def _fork_on_request(connection: socket.socket, contents: _Contents) -> tuple[dict[str, Any], list[int]]:
    """Serves orders, and returns only in a fork. If a fork fails, the launcher sees its connection close."""
    while True:
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        size, descriptors, _, _ = socket.recv_fds(connection, 4, 4)
        if not size:
            os._exit(0)
        order = marshal.loads(connection.recv(int.from_bytes(size, "big"), socket.MSG_WAITALL))
        if "argv" not in order:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # an import may run a program, and ask how it ended
            contents.add(order)
        with contextlib.suppress(OSError):
            if len(descriptors) == 4 and os.fork() == 0:
                return order, descriptors
        for descriptor in descriptors:
            os.close(descriptor)


def _become_an_orphan() -> None:
    """Forks once more and lets the parent exit, so that the launcher adopts this process."""
    parent = os.getpid()
    try:
        if os.fork():
            os._exit(0)
    except OSError:
        os._exit(1)
    while os.getppid() == parent:
        time.sleep(0.0005)


def _may_run(descriptor: int) -> bool:
    with contextlib.suppress(OSError), socket.socket(fileno=descriptor) as connection:
        connection.sendall(json.dumps({"pid": os.getpid()}).encode() + b"\n")
        return bool(connection.recv(2))
    return False


def main() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(_HERE)]
    connection, modules = socket.socket(fileno=int(sys.argv[1])), sys.argv[2:]
    contents, warm, import_log = _Contents(connection), _load("warm_main.py"), _load("import_log.py")
    contents.add({"torch": modules})
    order = _serve(connection, contents)
    env = contents.set_by_imports | order["env"]
    os.environ.clear()
    os.environ.update(env)
    if "target" in order:
        log = import_log.ImportLog(order["log"], contents.watching.is_installed) if order["log"] else None
        warm.run(order, contents.imports, log)
    else:
        sys.argv = ["torchrun", *order["argv"][order["argv"].index(modules[0]) + 1 :]]
        sys.modules[modules[0]].main()  # what the torchrun command calls


if __name__ == "__main__":
    main()
