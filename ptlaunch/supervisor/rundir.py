"""The launcher's private folder, which holds its sockets. Only its user can enter it."""

import contextlib
import glob
import os
import tempfile
from collections.abc import Mapping

from ptlaunch.model.finding import bad_setting

_PREFIX = "ptlaunch-run-"
_LONGEST_PARENT = 70
"""A socket's path must fit in about 100 bytes."""


def _parents(environ: Mapping[str, str]) -> list[str]:
    # /dev/shm is writable even in a container with a read-only root file system.
    parents = (os.path.abspath(environ.get("TMPDIR") or "/tmp"), "/tmp", "/dev/shm", "/var/tmp")
    return [parent for parent in dict.fromkeys(parents) if len(os.fsencode(parent)) <= _LONGEST_PARENT]


def create(environ: Mapping[str, str]) -> str:
    for parent in _parents(environ):
        with contextlib.suppress(OSError):
            return tempfile.mkdtemp(prefix=_PREFIX, dir=parent)
    message = f"none of {', '.join(_parents(environ))} is writable"
    raise bad_setting(message, "mount a writable folder (an emptyDir) at /tmp, or name one in TMPDIR")


def has_temporary_folder(environ: Mapping[str, str]) -> bool:
    """Whether Python's `tempfile` will find one."""
    return any(os.access(folder, os.W_OK) for folder in (environ.get("TMPDIR", ""), "/tmp", "/var/tmp", "."))


def existing(environ: Mapping[str, str]) -> list[str]:
    """Those of this user's launchers, oldest first. Root sees all."""
    found = []
    for parent in _parents(environ):
        for path in glob.glob(os.path.join(glob.escape(parent), _PREFIX + "*")):
            with contextlib.suppress(OSError):
                if os.getuid() in (0, (status := os.lstat(path)).st_uid):
                    found.append((status.st_mtime, path))
    return [path for _, path in sorted(found)]
