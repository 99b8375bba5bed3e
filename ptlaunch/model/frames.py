"""Places in a script's code: frames, the threads that stand in them, and the exceptions raised there."""

import functools
import os
import re
from dataclasses import dataclass

from ptlaunch.model.phrases import printable

_INSTALLED = re.compile(r".*(?:-packages|/lib(?:64)?/python[0-9.]+t?)/")
_GENERATED = re.compile(r"^<|/torchinductor_|/c[a-z2-7]{50,52}\.py$|/\.triton/")


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str

    @property
    def is_users(self) -> bool:
        return not any(
            part in self.file
            for part in ("-packages/", "/lib/python", "<frozen", "/ptlaunch/warm/", "/ptlaunch/probe/")
        )

    @property
    def is_generated(self) -> bool:
        """Its code was made at run time, as by torch.compile, torch.fx or dataclasses."""
        return bool(_GENERATED.search(self.file))

    def __str__(self) -> str:
        return f"{_short_path(self.file)}:{self.line} in {self.function}"


def _short_path(file: str) -> str:
    """From its package, else from the working directory, else its name, with the folder's if that alone says little."""
    if installed := _INSTALLED.search(file):
        return file[installed.end() :]
    if not file.startswith("/") or file.startswith(_working_directory()):
        return file.removeprefix(_working_directory()).removeprefix("./")
    parts = file.split("/")
    return "/".join(parts[-2:] if parts[-1].startswith("__") else parts[-1:])


@functools.cache
def _working_directory() -> str:
    try:
        return os.path.join(os.getcwd(), "")
    except OSError:
        return "\0"


def users_frame(frames: tuple[Frame, ...]) -> Frame | None:
    """The innermost frame of the user's own code, else the innermost of all. `frames` has the innermost first."""
    own = [frame for frame in frames if frame.is_users]
    return next((frame for frame in own if not frame.is_generated), next(iter(own or frames), None))


@dataclass(frozen=True)
class Thread:
    name: str
    frames: tuple[Frame, ...]
    daemon: bool = False


MAIN_THREAD = "MainThread"
LOADER_WORKER = "DataLoader worker"
"""The name under which the stack of a loader's process is listed among its rank's threads."""


@dataclass(frozen=True)
class Inner:
    """An exception that another was raised from, or holds."""

    summary: str
    frames: tuple[Frame, ...] = ()
    later_lines: tuple[str, ...] = ()

    def __str__(self) -> str:
        return self.summary + (f", at {users_frame(self.frames)}" if self.frames else "")


@dataclass(frozen=True)
class Raised:
    type: str
    message: str
    frames: tuple[Frame, ...] = ()
    chain: tuple[str, ...] = ()
    """The exceptions that led to this one."""
    first_line: str = ""
    last_line: str = ""
    """Of the message, whose own line breaks the codec has escaped. `last_line` is empty if it has only one."""
    later_lines: tuple[str, ...] = ()
    """Those after the first, without the middle ones of a long message."""
    origin: Inner | None = None
    """The exception with which its chain began."""
    members: tuple[Inner, ...] = ()
    """The first few, if it is a group."""

    @property
    def text(self) -> str:
        return f"{self.type}: {self.message}"

    @property
    def summary(self) -> str:
        first = self.first_line or self.message
        return printable(self.type.rpartition(".")[2] + (f": {first}" if first else ""), 400)
