"""Bytes that each TCP socket has carried. /proc counts neither `recv` nor `send`, so this asks as `ss` does."""

import contextlib
import socket
import struct
from collections.abc import Iterator
from dataclasses import dataclass

# From linux/netlink.h, sock_diag.h, inet_diag.h and tcp.h.
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_REQUEST_A_DUMP = 0x301
_INET_DIAG_INFO = 2
_ALL_STATES = 0xFFFFFFFF
_HEADER = struct.Struct("=IHH8x")  # length, type, flags
_REQUEST = struct.Struct("=BBBxI48x")  # family, protocol, attributes wanted, states
_PORTS = struct.Struct("!4xHH")
_INODE = struct.Struct("=68xI")
_ATTRIBUTE = struct.Struct("=HH")  # length, type
_TCP_INFO = struct.Struct("=120xQQ")  # bytes acknowledged, bytes received


@dataclass(frozen=True)
class Traffic:
    ports: tuple[int, ...]
    bytes: int


def by_socket() -> dict[int, Traffic]:
    """By inode. Empty where the kernel does not say."""
    found = {}
    for family in (socket.AF_INET, socket.AF_INET6):
        with contextlib.suppress(OSError, struct.error):
            for description in _descriptions(family):
                (inode,) = _INODE.unpack_from(description)
                found[inode] = Traffic(_PORTS.unpack_from(description), _bytes_carried(description[_INODE.size :]))
    return found


def _descriptions(family: int) -> Iterator[bytes]:
    request = _REQUEST.pack(family, socket.IPPROTO_TCP, 1 << (_INET_DIAG_INFO - 1), _ALL_STATES)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(1.0)
        kernel.send(_HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _REQUEST_A_DUMP) + request)
        while True:
            for kind, body in _records(kernel.recv(2**16), _HEADER):
                if kind != _SOCK_DIAG_BY_FAMILY:  # the end, or an error
                    return
                yield body


def _bytes_carried(attributes: bytes) -> int:
    infos = [body for kind, body in _records(attributes, _ATTRIBUTE) if kind == _INET_DIAG_INFO]
    return sum(_TCP_INFO.unpack_from(infos[0])) if infos else 0


def _records(data: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    """Messages and attributes alike start with their length and type, and are padded to four bytes."""
    start = 0
    while start < len(data):
        length, kind, *_ = header.unpack_from(data, start)
        yield kind, data[start + header.size : start + length]
        start += max(header.size, (length + 3) // 4 * 4)
