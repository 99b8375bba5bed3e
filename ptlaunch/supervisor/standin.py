"""What torchrun starts in each worker's place.

It hands its command, environment, streams and CPU affinity to the launcher, which starts the worker as its own child.
The launcher so learns each exit status first hand, and alone decides who gets which signal. The worker's standard
error passes through here, so that its end is known, unless it is a file, which is read back. If the launcher
vanishes, this process kills the worker's process group, and the ranks that the worker has started.

It runs with `-I -S` and imports almost nothing, since every worker waits for it and it stays for the whole attempt.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import marshal
import os
import stat
import sys
import time

if __name__ == "__main__":  # there is no package, and -I leaves this folder off the path
    sys.path.append(os.path.dirname(__file__))
    from log_file import LogFile  # type: ignore[import-not-found]
    from relay import TAIL_BYTES, Relay  # type: ignore[import-not-found]

GOT_SIGTERM = b"T"
STILL_WRITING = b"P"
STALLED = b"S"
TAIL_FOLLOWS = b"W"
"""Then its length in four bytes, and the tail."""
_POLL = 0.001
_LONG_POLL = 0.05
_FLUSH_BEFORE_TAIL = 0.1
"""The time for the relay to write a traceback, so that it comes before what the launcher says of it."""
_FOR_STRAGGLERS = 1.0
"""The time for a wrapper's `tee` to write its last lines after the worker has ended."""
_WITHOUT_A_LAUNCHER = 2.0


def _streams() -> "tuple[list[int], Relay | LogFile | None]":
    """The worker's three streams, and what keeps the end of its standard error.

    A terminal or a file is handed over as it is. Two streams that share a pipe share the relay too, to keep their
    order.
    """
    if os.isatty(2):
        return [0, 1, 2], None
    if stat.S_ISREG(os.fstat(2).st_mode):
        return [0, 1, 2], LogFile(2, TAIL_BYTES)
    relay = Relay(2)
    is_shared = os.fstat(1)[1:3] == os.fstat(2)[1:3]  # the inode and the device
    return [0, relay.inlet if is_shared else 1, relay.inlet], relay


def _hand_over(connection: _socket.socket, streams: list[int]) -> None:
    cpus = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    body = marshal.dumps((sys.argv[1:], dict(os.environ), cpus, os.getpid()))
    descriptors = b"".join(number.to_bytes(4, sys.byteorder) for number in streams)
    connection.connect(os.path.join(os.environ["_PTLAUNCH_RUN_DIR"], "standin"))
    connection.sendmsg([len(body).to_bytes(4, "big")], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptors)])
    connection.sendall(body)


def _say(connection: _socket.socket, data: bytes) -> bool:
    """Sends to the launcher, with the SIGTERM handler kept from sending meanwhile. False if the launcher has gone."""
    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, [_signal.SIGTERM])
    try:
        connection.sendall(data)
    except OSError:
        return False
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
    return True


def _send_tail(connection: _socket.socket, log: "Relay | LogFile | None", end: int) -> None:
    tail = log.tail(end) if isinstance(log, LogFile) else b""
    if isinstance(log, Relay):
        tail = log.tail()
        deadline = time.monotonic() + _FLUSH_BEFORE_TAIL
        while not log.is_flushed and time.monotonic() < deadline:
            time.sleep(_POLL)
    _say(connection, TAIL_FOLLOWS + len(tail).to_bytes(4, "big") + tail)


def _finish(connection: _socket.socket, relay: "Relay") -> None:
    """Writes what is left. The launcher decides how long a stalled reader is waited for."""
    began = time.monotonic()
    while not relay.has_ended and time.monotonic() < began + _FOR_STRAGGLERS:
        time.sleep(_POLL)
    relay.end()
    written, heard_at = relay.written, time.monotonic()
    while not relay.is_flushed and time.monotonic() < heard_at + _WITHOUT_A_LAUNCHER:
        time.sleep(_POLL if time.monotonic() < began + _LONG_POLL else _LONG_POLL)
        if _say(connection, STILL_WRITING if relay.written > written else STALLED):
            heard_at = time.monotonic()
        written = relay.written


def _obey(connection: _socket.socket, log: "Relay | LogFile | None", guarded: set[int]) -> int | None:
    """Carries out the launcher's orders. Returns the code to exit with, or None if the launcher has gone."""
    _signal.signal(_signal.SIGTERM, lambda *_: _say(connection, GOT_SIGTERM))
    _signal.pthread_sigmask(_signal.SIG_UNBLOCK, [_signal.SIGTERM])
    heard = b""
    while data := connection.recv(4096):
        *orders, heard = (heard + data).split(b"\n")
        for word, number in map(bytes.split, orders):
            if word == b"exit":
                return int(number)
            if word == b"tail":
                _send_tail(connection, log, int(number))
            elif word == b"gone":
                guarded.discard(int(number))
            else:  # a negative number is a process group
                guarded.add(-int(number) if word == b"pid" else int(number))
    return None


def _kill(guarded: set[int]) -> None:
    for pid in guarded:
        try:  # noqa: SIM105
            os.kill(pid, _signal.SIGKILL)
        except OSError:
            pass


def _clear_if_abandoned(run_dir: str) -> None:
    """Removes the run folder if the launcher is dead, since a killed launcher cannot do that itself."""
    import shutil

    time.sleep(0.1)  # a dying process closes its sockets one by one
    if _socket.socket(_socket.AF_UNIX).connect_ex(os.path.join(run_dir, "standin")):
        shutil.rmtree(run_dir, ignore_errors=True)


def main() -> None:
    if "_PTLAUNCH_RUN_DIR" not in os.environ:  # the command was copied from `ptlaunch plan`
        os.execvp(sys.argv[1], sys.argv[1:])
    _signal.pthread_sigmask(_signal.SIG_BLOCK, [_signal.SIGTERM])  # for good, in the relay's thread
    streams, log = _streams()
    relay = log if isinstance(log, Relay) else None
    connection = _socket.socket(_socket.AF_UNIX)
    guarded: set[int] = set()
    try:
        _hand_over(connection, streams)
        if relay:
            os.close(relay.inlet)
        exit_code = _obey(connection, log, guarded)
    except OSError:
        exit_code = None
    try:
        if exit_code is None:
            _kill(guarded)
            _clear_if_abandoned(os.environ["_PTLAUNCH_RUN_DIR"])
        if relay:
            _finish(connection, relay)
    finally:
        os._exit(1 if exit_code is None else exit_code)


if __name__ == "__main__":
    main()
