"""Bytes moved by TCP sockets, which /proc/PID/io leaves out. We ask the kernel as `ss` does."""

import socket
import struct
from collections.abc import Collection, Iterator

_SOCK_DIAG, _BY_FAMILY, _DUMP_REQUEST = 4, 20, 0x301
_INFO_ATTRIBUTE = 2
_CONNECTED_STATES = 0xFFF & ~(1 << 10 | 1 << 6)  # all but LISTEN and TIME_WAIT
_HEADER = struct.Struct("IHHII")
_SOCKET_SIZE, _INODE_AT, _BYTES_AT = 72, 68, 120  # in inet_diag_msg, and in tcp_info


def tcp_bytes(without_ports: Collection[int] = ()) -> dict[int, int]:
    """Bytes sent and received by each socket of this network namespace, by its inode."""
    moved = {}
    try:
        for family in (socket.AF_INET, socket.AF_INET6):
            for message in _dump(family):
                if not any(port in without_ports for port in struct.unpack_from("!HH", message, 4)):
                    moved[struct.unpack_from("I", message, _INODE_AT)[0]] = _bytes_of(message)
    except (OSError, struct.error):
        pass  # no such family, or a sandbox without sock_diag
    return moved


def _dump(family: int) -> Iterator[bytes]:
    wanted = 1 << (_INFO_ATTRIBUTE - 1)
    query = struct.pack("BBBxI48x", family, socket.IPPROTO_TCP, wanted, _CONNECTED_STATES)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _SOCK_DIAG) as kernel:
        kernel.settimeout(0.5)
        kernel.send(
            _HEADER.pack(_HEADER.size + len(query), _BY_FAMILY, _DUMP_REQUEST, 1, 0) + query
        )
        while data := kernel.recv(1 << 16):
            offset = 0
            while offset < len(data):
                length, kind, *_ = _HEADER.unpack_from(data, offset)
                if kind != _BY_FAMILY:  # the end, or an error
                    return
                yield data[offset + _HEADER.size : offset + length]
                offset += length + -length % 4


def _bytes_of(message: bytes) -> int:
    offset = _SOCKET_SIZE
    while offset < len(message):
        length, kind = struct.unpack_from("HH", message, offset)
        if kind == _INFO_ATTRIBUTE and length >= 4 + _BYTES_AT + 16:
            return sum(struct.unpack_from("QQ", message, offset + 4 + _BYTES_AT))
        offset += max(4, length + -length % 4)
    return 0
