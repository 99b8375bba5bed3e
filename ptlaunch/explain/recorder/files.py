"""Finds the dumps among the files that were given, and loads one without running any code of its."""

import contextlib
import gzip
import io
import json
import os
import pickle
import re
import resource
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import psutil

from ptlaunch.explain.logs.files import UnreadableError
from ptlaunch.model import phrases

LARGEST = 2**28
"""In bytes, for one dump."""
_MOST_MEMORY = 2**32
_HEAD = 400
_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_JSON = re.compile(
    r'\s*\{\s*"(comm_lib_version|entries|nccl_comm_state|nccl_version|pg_config|pg_status)"|\s*\{\s*"version"\s*:\s*"[12]\.'
)
_RANK = re.compile(r"rank[_-]?([0-9]{1,6})(?![0-9])", re.IGNORECASE)
_LAST_NUMBER = re.compile(r"(?<![0-9])([0-9]{1,6})$")
_ENDING = re.compile(r"(\.(gz|json|pkl|pickle|bin|dump|txt))*$", re.IGNORECASE)


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise UnreadableError(f"it is a pickle that would run code ({module}.{name}), which no dump of torch's does")


def _open(path: str) -> io.BufferedIOBase:
    with open(path, "rb") as file:
        is_packed = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if is_packed else open(path, "rb")


def is_a_dump(path: str) -> bool:
    """Goes by a regular file's first bytes."""
    with contextlib.suppress(OSError, EOFError, zlib.error):
        if os.path.isfile(path):
            with _open(path) as file:
                head = file.read(_HEAD)
            return bool(_PICKLE.match(head) or _JSON.match(head.decode(json.detect_encoding(head), "ignore")))
    return False


def in_folder(folder: str) -> list[str]:
    """The files at any depth that look like dumps and have a rank in their names, as after a copy from each node."""
    paths = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names if name[0] != ".")
    return sorted(path for path in paths if rank_of(path) is not None and is_a_dump(path))


def among(paths: Sequence[str]) -> dict[str, list[str]]:
    """The dumps that each of these files and folders stands for. Those that stand for none are left out."""
    found = {path: in_folder(path) if os.path.isdir(path) else [path] * is_a_dump(path) for path in paths}
    return {path: dumps for path, dumps in found.items() if dumps}


def rank_of(path: str) -> int | None:
    """torch ends each dump's name with the rank, which is nowhere inside it. People may move it to the folder's."""
    name, folder = _ENDING.sub("", os.path.basename(path)), os.path.basename(os.path.dirname(path))
    number = _RANK.search(name) or _LAST_NUMBER.search(name) or _RANK.fullmatch(folder)
    return int(number[1]) if number else None


def load(path: str) -> Any:
    try:
        with _open(path) as file:
            data = file.read(LARGEST + 1)
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise CutShortError("it is cut short or damaged") from None
    except OSError as error:
        raise UnreadableError(error.strerror) from None
    if len(data) > LARGEST:
        raise UnreadableError(f"it is larger than {phrases.size(LARGEST)}, the limit for one dump")
    try:
        with _bounded_memory():
            return _PlainData(io.BytesIO(data)).load() if _PICKLE.match(data) else json.loads(data)
    except UnreadableError:
        raise
    except Exception:  # a broken pickle can raise nearly anything
        raise CutShortError("it is cut short or damaged") from None


class CutShortError(UnreadableError):
    """As when a rank is killed while it writes."""


@contextlib.contextmanager
def _bounded_memory() -> Iterator[None]:
    """A few bytes of a pickle can ask for any amount."""
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    if soft == resource.RLIM_INFINITY:
        with contextlib.suppress(ValueError, OSError):  # macOS
            resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + _MOST_MEMORY, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))
