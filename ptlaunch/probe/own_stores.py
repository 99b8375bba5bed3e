"""The ports at which the probe lets this process host a store, in place of torchrun."""

from __future__ import annotations

import socket


class OwnStores:
    def __init__(self) -> None:
        self._ports: set[int] = set()

    def claim(self, port: int) -> bool:
        """False if something else listens there. That may be a store, which under torchrun the script would join.

        A port that was claimed before stays claimed, since torch shares the server of a store that has yet to be freed.
        """
        if port in self._ports or _is_free(port):
            self._ports.add(port)
        return port in self._ports


def _is_free(port: int) -> bool:
    with socket.socket() as trial:
        trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            trial.bind(("", port))
        except OSError:
            return False
    return True
