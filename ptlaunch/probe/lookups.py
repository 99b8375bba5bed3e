"""Notices when a process looks up certain variables: the one sign of being a rank that needs no patch of torch.

`os.environ` passes each name through its `encodekey` attribute, for which this stands in while anything is watched.
The object, its class and its methods stay Python's own.
"""

from __future__ import annotations

import opcode
import operator
import os
import sys
from _thread import get_ident
from collections.abc import Callable, Iterable
from types import FrameType
from typing import TYPE_CHECKING, Any

from . import variables

_SCANS = ("__iter__", "copy", "popitem")
"""The methods through which `os.environ` reads every variable."""
_COPIES = ("DICT_", "BUILD_MAP_UNPACK", "CALL", "PRECALL")
"""The instructions with which `{**os.environ}` and `dict(os.environ)` do so."""
_ABSENT = b"="
"""No variable can have this name."""

if TYPE_CHECKING:
    Watcher = Callable[[str, FrameType], bool | None]
    """Is given the name and the frame that looks it up. If it returns True, that one look-up finds nothing."""


class Lookups:
    def __init__(self) -> None:
        self._plain = os.environ.encodekey
        self._watchers: dict[str, list[Watcher]] = {}
        self._busy_threads: set[int] = set()

    def watch(self, names: Iterable[str], watcher: Watcher) -> None:
        self.forget(watcher)
        for name in names:
            self._watchers.setdefault(name, []).append(watcher)
        os.environ.encodekey = self

    def forget(self, watcher: Watcher) -> None:
        kept = {name: [other for other in some if other != watcher] for name, some in self._watchers.items()}
        self._watchers = {name: some for name, some in kept.items() if some}
        if not self._watchers and os.environ.encodekey is self:
            os.environ.encodekey = self._plain

    def is_watching(self, name: str) -> bool:
        return bool(self._watchers.get(name))

    def __call__(self, name: str) -> Any:
        """torch.compile traces through this, so for any other name it must do nothing more."""
        key = self._plain(name)
        if name in self._watchers and self._tell(name, sys._getframe(1)):
            return _ABSENT
        return key

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of `os.environ` gets Python's own function."""
        return operator.getitem, ((self._plain,), 0)

    def _tell(self, name: str, method: FrameType) -> bool:
        caller = method.f_back
        if method.f_code.co_name == "__setitem__" and name in variables.OF_A_RANK:  # what it then finds is its own
            self._watchers[name] = []
        if method.f_code.co_name != "__getitem__" or caller is None or get_ident() in self._busy_threads:
            return False
        if _reads_every_variable(caller):
            return False
        self._busy_threads.add(get_ident())
        try:
            answers = [watcher(name, caller) for watcher in self._watchers.get(name, ())]
        except Exception:
            return False
        finally:
            self._busy_threads.discard(get_ident())
        return any(answers)


def _reads_every_variable(caller: FrameType) -> bool:
    code = caller.f_code
    if code.co_name in _SCANS and caller.f_globals.get("__name__") in ("os", "collections.abc"):
        return True
    return opcode.opname[code.co_code[caller.f_lasti]].startswith(_COPIES)
