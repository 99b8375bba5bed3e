"""Imports modules into the template, and watches for what would make a fork differ from a fresh interpreter.

It is loaded there by path.
"""

import contextlib
import ctypes
import gc
import importlib
import importlib.util
import os
import random
import signal
import site
import sys
import sysconfig
import threading
import weakref
from collections.abc import Collection, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

_MOST_TRIALS = 12
_SLOWEST_IMPORT = 120
_FORK_SAFE_THREAD = "jemalloc_bg_thd"
"""pyarrow's allocator starts it, and does without it after a fork."""
_SCAN_FOR_A_PREFIX = ("tqdm", "fsspec")
"""Of the whole environment they use only the variables with a prefix that `warm_checks.READ_IN_C` has."""
_INSTALLED = tuple(
    os.path.join(folder, "")
    for folder in (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages(), *sys.path)
    if folder == sysconfig.get_path("stdlib") or os.path.basename(folder) in ("site-packages", "dist-packages")
)


class Unsafe(Exception):
    """No worker may be forked from this process."""


def is_installed(path: str) -> bool:
    return path.startswith(_INSTALLED)


class _EnvironmentUse:
    def __init__(self) -> None:
        self.names: set[str] = set()
        """Read or set. In both cases it matters whether the import or the script comes first."""
        self.was_scanned = False
        """Then there is no telling which variables were used."""


class Imports:
    def __init__(self) -> None:
        self.read: dict[str, str] = {}
        """The variables that were read or set, each with the package whose import first did."""
        self.packages: set[str] = set()
        self.unseeded: weakref.WeakSet[random.Random] = weakref.WeakSet()
        """Generators of the libraries' own, such as the one from which `datasets` names its cache files."""
        self.missing: list[str] = []
        self.left_out: dict[str, str] = {}
        """Learnt modules, each with the reason."""

    def add_torch(self, modules: Sequence[str]) -> None:
        for name in modules:
            self._import(name)
        if threading.active_count() > 1:
            raise Unsafe("a thread was started in it")
        if _has_touched_cuda():
            raise Unsafe("CUDA was initialised in it")

    def add_named(self, modules: Sequence[str], taken: Sequence[str]) -> None:
        """`taken` is what the script takes from them: a module, or `module:name` for one that is imported on demand."""
        threads = _native_threads()
        for target in (*modules, *taken):
            self._import_watching(target, threads)
        self.missing = [name for name in modules if name not in sys.modules]

    def add_learnt(self, modules: Sequence[str], avoided: Collection[str]) -> None:
        """Imports those that prove harmless in a fork, and read none of `avoided`."""
        wanted = self._not_left_out(modules)
        for trials_left in reversed(range(_MOST_TRIALS)):
            if not (offence := self._trial(wanted, avoided)):
                break
            offender, why = offence
            self.left_out[offender] = why
            wanted = self._not_left_out(wanted) if trials_left else wanted[: wanted.index(offender)]
        threads = _native_threads()
        for name in wanted:
            self._import_learnt(name, avoided, threads)

    def _not_left_out(self, modules: Sequence[str]) -> list[str]:
        left_out = tuple(f"{name}." for name in self.left_out)
        return [name for name in modules if name not in sys.modules and not f"{name}.".startswith(left_out)]

    def _trial(self, modules: Sequence[str], avoided: Collection[str]) -> tuple[str, str] | None:
        """An import cannot be undone, so a fork goes first. Gives the first module that it fails on, and why."""
        reading, writing = os.pipe()
        if (pid := os.fork()) == 0:
            try:
                self._try_and_tell(modules, avoided, writing)
            finally:
                os._exit(0)
        os.close(writing)
        try:
            with open(reading) as progress:
                for name in modules:
                    if (result := progress.readline()) != "\n":
                        return name, result.strip() or f"importing {name} did not finish"
            return None
        finally:
            os.waitpid(pid, 0)

    def _try_and_tell(self, modules: Sequence[str], avoided: Collection[str], progress: int) -> None:
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        threads = _native_threads()
        for name in modules:
            signal.alarm(_SLOWEST_IMPORT)
            try:
                self._import_learnt(name, avoided, threads)
            except Unsafe as why:
                os.write(progress, f"{why}\n".encode())
                return
            os.write(progress, b"\n")

    def _import_learnt(self, name: str, avoided: Collection[str], threads: int) -> None:
        if name in sys.modules:
            return
        before = set(sys.modules)
        read = self._import_watching(name, threads)
        if variable := min(read.intersection(avoided), default=None):
            raise Unsafe(f"importing {name} reads {variable}")
        for new in sys.modules.keys() - before:
            path = getattr(_namespace(sys.modules[new]).get("__spec__"), "origin", None)
            if isinstance(path, str) and os.path.isabs(path) and not is_installed(path):
                raise Unsafe(f"importing {name} imports {new}, which is not an installed library")

    def _import_watching(self, target: str, threads: int) -> set[str]:
        """Gives the variables that it read."""
        generators, modules = _generators(), len(sys.modules)
        use = self._import(target, may_be_absent=True)
        if len(sys.modules) == modules:
            return use.names
        importing = f"importing {target.replace(':', '.')}"
        if use.was_scanned:
            raise Unsafe(f"{importing} reads the whole environment")
        if threading.active_count() > 1 or _native_threads() > threads:
            raise Unsafe(f"{importing} starts a thread")
        if _has_touched_cuda():
            raise Unsafe(f"{importing} initialises CUDA")
        if any(state != generators.get(name, state) for name, state in _generators().items()):
            raise Unsafe(f"{importing} seeds or draws random numbers")
        return use.names

    def _import(self, target: str, may_be_absent: bool = False) -> _EnvironmentUse:
        name, _, attribute = target.partition(":")
        with _noting_environment_use() as use, _noting_generators(self.unseeded):
            try:
                module = importlib.import_module(name)
                if attribute:
                    __import__(module.__name__, fromlist=[attribute])
            except (Exception, SystemExit) as error:
                if not (may_be_absent and isinstance(error, ImportError)):
                    raise Unsafe(f"importing {name} raised {type(error).__name__}") from None
        self.packages.add(_package(target))
        self.read = dict.fromkeys(use.names, _package(target)) | self.read
        return use


def _package(target: str) -> str:
    return target.partition(":")[0].partition(".")[0]


def _namespace(module: object) -> dict[str, Any]:
    """Without waking a lazy module."""
    with contextlib.suppress(AttributeError):
        return dict(object.__getattribute__(module, "__dict__"))
    return {}


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """Collecting during the imports frees little and costs a fifth of their time. Freezing keeps pages shared."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextlib.contextmanager
def _noting_environment_use() -> Iterator[_EnvironmentUse]:
    use = _EnvironmentUse()
    scanners: set[CodeType] = set()
    kind = type(os.environ)
    plain_get, plain_set, plain_scan = kind.__getitem__, kind.__setitem__, kind.__iter__

    def get(self: Any, name: Any) -> Any:
        if isinstance(name, str | bytes) and _user_of_environ().f_code not in scanners:
            use.names.add(os.fsdecode(name))
        return plain_get(self, name)

    def set_(self: Any, name: Any, value: Any) -> None:
        plain_set(self, name, value)
        use.names.add(os.fsdecode(name))

    def scan(self: Any) -> Any:
        scanner = _user_of_environ()
        scanners.add(scanner.f_code)
        if _package(scanner.f_globals.get("__name__", "")) not in _SCAN_FOR_A_PREFIX:
            use.was_scanned = True
        return plain_scan(self)

    with _replaced(kind, __getitem__=get, __setitem__=set_, __iter__=scan):
        yield use


def _user_of_environ() -> FrameType:
    """For one of the methods that stand in for `os.environ`'s."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc", "_collections_abc"):
        frame = frame.f_back
    return frame


@contextlib.contextmanager
def _noting_generators(unseeded: weakref.WeakSet[random.Random]) -> Iterator[None]:
    plain_seed = random.Random.seed

    def seed(self: random.Random, a: Any = None, version: int = 2) -> None:
        plain_seed(self, a, version)
        if a is None:
            unseeded.add(self)
        else:
            unseeded.discard(self)

    with _replaced(random.Random, seed=seed):
        yield


@contextlib.contextmanager
def _replaced(kind: type, **methods: Any) -> Iterator[None]:
    plain = {name: getattr(kind, name) for name in methods}
    for name, method in methods.items():
        setattr(kind, name, method)
    try:
        yield
    finally:
        for name, method in plain.items():
            setattr(kind, name, method)


def _native_threads() -> int:
    """Those that a fork would miss. OpenBLAS ends its own before one, and starts them again when it needs them."""
    if len(os.listdir("/proc/self/task")) > 1:
        os.waitpid(os.fork() or os._exit(0), 0)
    count = 0
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/comm") as name:
            count += name.read().strip() != _FORK_SAFE_THREAD
    return count


def _has_touched_cuda() -> bool:
    """`torch.cuda.is_available` and other libraries call cuInit, of which torch keeps no note."""
    if sys.modules["torch"].cuda.is_initialized():
        return True
    try:
        count_devices = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD).cuDeviceGetCount
    except (OSError, AttributeError):
        return False
    return bool(count_devices(ctypes.byref(ctypes.c_int())) == 0)  # before cuInit it fails, and changes nothing


def _generators() -> dict[str, bytes]:
    states = {"torch": bytes(sys.modules["torch"].default_generator.get_state().tolist())}
    if numpy_random := sys.modules.get("numpy.random"):
        state = numpy_random.get_state(legacy=False)["state"]
        states["numpy"] = state["key"].tobytes() + bytes(str(state["pos"]), "ascii")
    return states
