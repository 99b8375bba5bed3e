"""Keeps all attempts' log files in one folder, as `attempt_0`, `attempt_1` and so on, as one torchrun would.

Each attempt has a fresh torchrun, which makes a folder of its own with an `attempt_0`. While that is in use, a link
leads to it. Then it takes the link's place. These calls may block.
"""

import contextlib
import os


class LogFolders:
    def __init__(self) -> None:
        self._first: str | None = None
        self._move: tuple[str, str] | None = None

    def link(self, error_file: str, attempt: int) -> None:
        """Links this attempt's folder into the first.

        `error_file` is a worker's `RUN/attempt_0/LOCAL_RANK/error.json`.
        """
        own = os.path.dirname(os.path.dirname(os.path.abspath(error_file)))
        if os.path.basename(own) != "attempt_0":  # a --logs-specs of the user's
            return
        self._first = self._first or os.path.dirname(own)
        wanted = os.path.join(self._first, f"attempt_{attempt}")
        with contextlib.suppress(OSError):
            os.symlink(os.path.relpath(own, self._first), wanted)
        if wanted != own and (os.path.islink(wanted) or not os.path.exists(wanted)):
            self._move = own, wanted

    def lasting_path(self, path: str) -> str:
        """Where a file of this attempt's will be once the folders are gathered."""
        if self._move and path.startswith(os.path.join(self._move[0], "")):
            return self._move[1] + path.removeprefix(self._move[0])
        return path

    def gather(self) -> None:
        """Moves the attempt's folder to its link's place, once its torchrun has ended."""
        if not self._move:
            return
        (own, wanted), self._move = self._move, None
        with contextlib.suppress(OSError):
            os.unlink(wanted)
        with contextlib.suppress(OSError):
            os.rename(own, wanted)
            os.rmdir(os.path.dirname(own))
