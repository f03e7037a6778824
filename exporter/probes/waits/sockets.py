"""Counting the bytes of connections that are too short for the watcher to see."""

import socket
import sys
from collections.abc import Callable
from threading import get_native_id
from typing import Any

from exporter import board
from exporter.probes.torch_api import Patches

_INTERNET = (socket.AF_INET, socket.AF_INET6)


def watch_closing(patches: Patches, cells: memoryview) -> None:
    is_finalizing = sys.is_finalizing  # by then, modules may have lost their names

    def wrap(original: Callable[..., None]) -> Callable[..., None]:
        def _real_close(self: socket.socket, *args: Any) -> None:
            try:
                if not is_finalizing() and _is_tcp(self):
                    info = self.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, board.TCP_INFO_SIZE)
                    moved = board.tcp_bytes(info)
                    if board.is_conversation(*moved):
                        cells[board.closed_bytes_cell(get_native_id())] += sum(moved)
            except OSError as error:
                if error.errno is None:  # from a signal handler of the job's
                    raise
            finally:
                original(self, *args)

        return _real_close

    patches.wrap(socket.socket, "_real_close", wrap)


def _is_tcp(which: socket.socket) -> bool:
    return which.family in _INTERNET and which.type == socket.SOCK_STREAM
