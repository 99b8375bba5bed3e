"""Where the launchers' private folders lie. Each holds one launcher's sockets, and only its user can enter it."""

import contextlib
import glob
import os
import shutil
import stat
import tempfile
from collections.abc import Mapping

from ptlaunch.model.finding import LaunchError, bad_setting

_PREFIX = "ptlaunch-run-"
_LONGEST_PARENT = 70
"""A socket's path must fit in about 100 bytes."""
_ROOM_NEEDED = 2**16


def parents(environ: Mapping[str, str]) -> list[str]:
    # /dev/shm is writable even in a container with a read-only root file system.
    candidates = (os.path.abspath(environ.get("TMPDIR") or "/tmp"), "/tmp", "/dev/shm", "/var/tmp")
    return [parent for parent in dict.fromkeys(candidates) if len(os.fsencode(parent)) <= _LONGEST_PARENT]


def create_in(parent: str) -> str:
    require_room(parent)
    return tempfile.mkdtemp(prefix=_PREFIX, dir=parent)


def create(environ: Mapping[str, str]) -> str:
    for parent in parents(environ):
        with contextlib.suppress(OSError):
            return create_in(parent)
    raise nowhere_to_write(environ)


def nowhere_to_write(environ: Mapping[str, str]) -> LaunchError:
    message = f"none of {', '.join(parents(environ))} is writable and has room"
    return bad_setting(message, "mount a writable folder (an emptyDir) at /tmp, or name one in TMPDIR")


def require_room(folder: str) -> None:
    """Raises OSError if the folder has no room. Only a write tells, since quotas do not show in the free space."""
    with tempfile.TemporaryFile(dir=folder) as file:
        file.write(bytes(_ROOM_NEEDED))


def restore(path: str) -> None:
    """Makes the folder again if it was removed. Its name is known by then, so someone else may have taken it."""
    with contextlib.suppress(FileExistsError):
        os.mkdir(path, 0o700)
    _require_own(path)


def remove(path: str) -> None:
    _require_own(path)
    shutil.rmtree(path, ignore_errors=True)


def _require_own(path: str) -> None:
    found = os.lstat(path)
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
        raise PermissionError(f"{path} is no longer this launcher's")


def has_temporary_folder(environ: Mapping[str, str]) -> bool:
    """Whether Python's `tempfile` will find a writable folder."""
    for folder in filter(None, (environ.get("TMPDIR"), "/tmp", "/var/tmp", ".")):
        with contextlib.suppress(OSError):
            require_room(folder)
            return True
    return False


def existing(environ: Mapping[str, str]) -> list[str]:
    """The run folders of this user's launchers, oldest first. Root sees everyone's."""
    found = []
    for parent in parents(environ):
        for path in glob.glob(os.path.join(glob.escape(parent), _PREFIX + "*")):
            with contextlib.suppress(OSError):
                status = os.lstat(path)
                if os.getuid() in (0, status.st_uid):
                    found.append((status.st_mtime, path))
    return [path for _, path in sorted(found)]
