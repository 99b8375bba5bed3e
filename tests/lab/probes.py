"""Plays the launcher to a real probe, which can then be asked far more often than ptlaunch does."""

import contextlib
import json
import socket

from ptlaunch.probe.variables import RUN_DIR, SLOT
from ptlaunch.workers.probes import BOOT_FOLDER
from tests.lab.processes import PATIENCE


class Connection:
    def __init__(self, connection):
        connection.settimeout(PATIENCE)
        self._file = connection.makefile("rwb")

    def ask(self, question):
        """The reading, or None if the probe has gone."""
        with contextlib.suppress(ConnectionError):
            self._file.write(bytes([question]))
            self._file.flush()
            for line in self._file:
                if "reading" in (update := json.loads(line)):
                    return update["reading"]
        return None


class Launcher(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.variables = {"PYTHONPATH": BOOT_FOLDER, RUN_DIR: folder, SLOT: 0}
        self._server = self.enter_context(socket.socket(socket.AF_UNIX))
        self._server.bind(str(folder / "probe"))
        self._server.listen()
        self._server.settimeout(PATIENCE)

    def accept(self):
        return Connection(self.enter_context(self._server.accept()[0]))
