"""Turns a fork of the template into what `python -u script.py` would have been. It is loaded there by path."""

import atexit
import builtins
import gc
import importlib
import importlib.machinery
import os
import random
import runpy
import signal
import sys
import types
from collections.abc import Iterable, Mapping, Set
from typing import Any


def run(order: dict[str, Any], imports: Any, log: Any) -> None:
    """`imports` is the template's `Imports`. `log` is an `ImportLog`, or None."""
    target, kind = order["argv"][order["target"]], order["kind"]
    sys.orig_argv = order["argv"]
    sys.argv = [{"script": target, "module": "-m", "code": "-c"}[kind], *order["argv"][order["target"] + 1 :]]
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    atexit.register(gc.unfreeze)  # frozen objects are never freed, and extension modules report them as leaks
    _reseed(imports.unseeded)
    importlib.invalidate_caches()
    if probe := order["probe"]:
        with open(probe, "rb") as source:
            exec(compile(source.read(), probe, "exec"), {"__name__": "probe", "__file__": probe})
    if not getattr(sys.flags, "safe_path", False):
        sys.path.insert(
            0, {"script": os.path.dirname(os.path.realpath(target)), "module": os.getcwd(), "code": ""}[kind]
        )
    _watch_variables(imports.read, tuple(order["prefixes"]), imports.packages, log)
    if log:
        sys.meta_path.insert(0, log)

    # Permanent, unlike runpy.run_path's: pickle looks classes up in it, even in atexit handlers.
    main = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __loader__=importlib.machinery.BuiltinImporter)
    usual = vars(sys.modules["__main__"])  # which of these a main module has depends on Python's version
    vars(main).update({name: value for name, value in (("__annotations__", {}), ("__cached__", None)) if name in usual})
    sys.modules["__main__"] = main
    try:
        if kind == "module":
            runpy._run_module_as_main(target)  # type: ignore[attr-defined]
        elif kind == "code":
            exec(compile(target, "<string>", "exec", dont_inherit=True), vars(main))
        else:
            path = os.path.join(os.getcwd(), target)
            loader = importlib.machinery.SourceFileLoader("__main__", path)
            vars(main).update(__file__=path, __loader__=loader)
            exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))
    except SystemExit:
        raise
    except BaseException as error:
        _store_as_uncaught(error)
    else:
        return
    sys.excepthook(type(sys.last_value), sys.last_value, sys.last_traceback)  # type: ignore[arg-type]
    sys.exit(128 + signal.SIGINT if isinstance(sys.last_value, KeyboardInterrupt) else 1)


def _store_as_uncaught(error: BaseException) -> None:
    """Only where Python does, which lets go of it as the teardown begins.

    Any other reference keeps the script's objects for longer, until a gzip or zip file can no longer be finished.
    """
    error.__traceback__ = error.__traceback__.tb_next if error.__traceback__ else None
    vars(sys).update(last_type=type(error), last_value=error, last_traceback=error.__traceback__)
    if sys.version_info >= (3, 12):
        sys.last_exc = error


def _reseed(generators: Iterable[random.Random]) -> None:
    """The global generator of Python's `random` does this by itself after a fork."""
    for generator in list(generators):
        generator.seed()
    sys.modules["torch"].default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


def _watch_variables(readers: Mapping[str, str], prefixes: tuple[str, ...], packages: Set[str], log: Any) -> None:
    """Warns when code changes a variable that the preloaded modules have already read. `os.environ` calls these two."""
    plain_putenv, plain_unsetenv = os.putenv, os.unsetenv
    warned: set[str] = set()
    read: dict[str, str | None] = dict(os.environ)

    def note(name: str, value: str | None, frame: types.FrameType) -> None:
        if value in (read.get(name), os.environ.get(name)):
            return
        if log:
            log.variable_set(name, frame)
        if name in warned or not (name in readers or name.startswith(prefixes)):
            return
        caller = _outside_os(frame)
        if not caller or str(caller.f_globals.get("__name__")).partition(".")[0] in packages:
            read[name] = value
        else:
            warned.add(name)
            _warn(caller, "removes" if value is None else "sets", name, readers.get(name, "torch"))

    def putenv(key: Any, value: Any, /) -> None:
        note(os.fsdecode(key), os.fsdecode(value), sys._getframe(1))
        plain_putenv(key, value)

    def unsetenv(key: Any, /) -> None:
        frame = sys._getframe(1)
        if not _clears_all(frame):
            note(os.fsdecode(key), None, frame)
        plain_unsetenv(key)

    os.putenv = putenv
    os.unsetenv = unsetenv


def _clears_all(frame: types.FrameType) -> bool:
    """Accelerate and `mock.patch.dict` clear the environment, only to restore it."""
    return frame.f_back is not None and frame.f_back.f_code.co_name == "popitem"


def _outside_os(frame: types.FrameType | None) -> types.FrameType | None:
    while frame and frame.f_globals.get("__name__") in ("os", "collections.abc", "_collections_abc"):
        frame = frame.f_back
    return frame


def _warn(caller: types.FrameType, verb: str, name: str, reader: str) -> None:
    option = "--warm" if reader == "torch" else "--preload"
    print(
        f"ptlaunch: warning[bad-setting]: {os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}"
        f" {verb} {name}, which {reader} has already read because of {option}\n"
        f"  hint: change it in the job's environment, or remove {option}",
        file=sys.stderr,
    )
