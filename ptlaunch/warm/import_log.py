"""For `--preload auto`: a warm worker notes the installed modules that it imports, and the variables that it changes.

Each is one line, written at once, since the worker may be killed. The template loads this file by path.
"""

import contextlib
import importlib.machinery
import os
import sys
from collections.abc import Callable, Sequence
from types import FrameType

NAME = "imports"
IMPORTED = "import"
OWN = "own"
"""The package was found outside the installed libraries."""
SET = "set"


class ImportLog:
    """A finder that finds nothing."""

    def __init__(self, path: str, is_installed: Callable[[str], bool]) -> None:
        self._path = path
        self._is_installed = is_installed
        self._noted: set[tuple[str, str]] = set()

    def find_spec(self, name: str, path: Sequence[str] | None = None, _target: object = None) -> None:
        with contextlib.suppress(Exception):
            is_an_import = sys._getframe(2).f_code.co_name == "_find_and_load_unlocked"  # and not a mere look
            if is_an_import and (spec := importlib.machinery.PathFinder.find_spec(name, path)):
                places = [spec.origin] if spec.origin else list(spec.submodule_search_locations or ())
                self._note(IMPORTED if all(map(self._is_installed, places)) else OWN, name)

    def variable_set(self, name: str, caller: FrameType | None) -> None:
        """What a library sets as it is imported, it will set in the template too."""
        while caller:
            is_an_import = caller.f_code.co_name == "<module>" and caller.f_globals.get("__name__") != "__main__"
            if is_an_import and self._is_installed(caller.f_code.co_filename):
                return
            caller = caller.f_back
        self._note(SET, name)

    def _note(self, kind: str, name: str) -> None:
        if (kind, name) not in self._noted:
            self._noted.add((kind, name))
            with contextlib.suppress(OSError), open(self._path, "ab") as log:
                log.write(os.fsencode(f"{kind} {name}\n"))
