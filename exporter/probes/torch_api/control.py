"""torch's control server, which reports wait counters and the flight recorder without the GIL."""

import contextlib
import ctypes
import os
import socket
import tempfile
from collections.abc import Iterator
from functools import cache

from exporter.probes.torch_api.patches import keep_forever, native, torch

_USEFUL = ("wait_counter_values", "fr_trace_json", "dump_nccl_trace_json")
_LOG_ERRORS_ONLY = 2


@cache
def open_control_socket(pid: int) -> tuple[int | None, list[str]]:
    """Once a process: a descriptor that names the server's socket, and the handlers it has.

    The socket's file is removed at once. It stays reachable as /proc/PID/fd/N, by this user only.
    """
    handlers = [name for name in native()._get_handler_names() if name in _USEFUL]
    if not handlers:
        return None, []
    with tempfile.TemporaryDirectory(prefix="hang-exporter-") as folder, _quiet_log():
        anchor = os.open(folder, os.O_PATH)  # a socket's path may be only 107 bytes long
        try:
            path = f"/proc/self/fd/{anchor}/control"
            server = native()._WorkerServer(path)
            # Stopping it logs a warning, and in a forked child would wait for a missing thread.
            keep_forever(server)
            descriptor = os.open(path, os.O_PATH)
        finally:
            os.close(anchor)
    if "wait_counter_values" in handlers:
        _start_counting(descriptor)
    return descriptor, handlers


def _start_counting(descriptor: int) -> None:
    """torch keeps only those counters that are first used after this has been asked for."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(0.5)
        connection.connect(f"/proc/self/fd/{descriptor}")
        connection.sendall(
            b"POST /handler/wait_counter_values HTTP/1.0\r\nContent-Length: 0\r\n\r\n"
        )
        connection.recv(1)


@contextlib.contextmanager
def _quiet_log() -> Iterator[None]:
    """The server announces itself with a warning, and the job's output is not ours to change."""
    try:
        library = ctypes.CDLL(os.path.join(os.path.dirname(torch().__file__), "lib", "libc10.so"))
        level = ctypes.c_int.in_dll(library, "FLAGS_caffe2_log_level")
    except (OSError, ValueError):
        level = ctypes.c_int()
    before, level.value = level.value, max(level.value, _LOG_ERRORS_ONLY)
    try:
        yield
    finally:
        level.value = before
