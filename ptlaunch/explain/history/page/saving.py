"""Writes the page without losing anything: not an input, and not an earlier page if the writing fails."""

import contextlib
import os
import shutil
import sys
from collections.abc import Sequence

from ptlaunch.explain.history.page.document import DOCTYPE
from ptlaunch.model import exits
from ptlaunch.model.finding import LaunchError, bad_setting

_STANDARD_STREAM = "-"
_USAGE = "the page's name comes first: ptlaunch explain --html PAGE.html FILE..."


def check(page: str, inputs: Sequence[str]) -> None:
    """Raises if `page` is a file that must not be replaced."""
    if not page:
        raise bad_setting("--html was given an empty name", _USAGE, exits.USAGE)
    if page == _STANDARD_STREAM or not os.path.isfile(page):
        return
    if any(_is_same_file(page, path) for path in inputs):
        raise bad_setting(f"{page} is one of the files to read, so it is not overwritten", _USAGE, exits.USAGE)
    if not _is_a_page(page):
        raise bad_setting(f"{page} exists and is no HTML page, so it is not overwritten", _USAGE, exits.USAGE)


def save(page: str, text: str) -> None:
    data = text.encode()
    try:
        if page == _STANDARD_STREAM:
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
        elif os.path.exists(page) and not os.path.isfile(page):  # a pipe or a device must not be replaced
            with open(page, "wb") as stream:
                stream.write(data)
        else:
            _replace(os.path.realpath(page), data)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise _cannot_write(page, error) from None


def _replace(path: str, data: bytes) -> None:
    folder = os.path.dirname(path)
    draft = os.path.join(folder, f".ptlaunch-{os.urandom(4).hex()}.tmp")
    try:
        os.makedirs(folder, exist_ok=True)
        with open(draft, "xb") as file:
            with contextlib.suppress(OSError):
                shutil.copymode(path, draft)
            file.write(data)
        os.replace(draft, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)


def _is_same_file(page: str, path: str) -> bool:
    try:
        return os.path.samestat(os.stat(page), os.stat(0 if path == _STANDARD_STREAM else path))
    except OSError:
        return False


def _is_a_page(path: str) -> bool:
    """Whoever forgets the page's name gives the first report in its place."""
    if path.lower().endswith((".html", ".htm")):
        return True
    try:
        with open(path, "rb") as file:
            return file.read(len(DOCTYPE)) in (b"", DOCTYPE.encode())
    except OSError as error:
        raise _cannot_write(path, error) from None


def _cannot_write(page: str, error: OSError) -> LaunchError:
    message = f"the page cannot be written to {page}: {error.strerror}"
    return bad_setting(message, "give --html a file in a folder that has room, and that you can write to", exits.USAGE)
