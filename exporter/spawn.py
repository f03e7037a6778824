"""Reaching a job's watcher, and starting one."""

import json
import os
import socket
import subprocess
import sys
from typing import Any

from exporter.board import peer_process, socket_address
from exporter.identity import BEFORE_TORCH

PYTHON = "_HANG_EXPORTER_PYTHON"  # the interpreter that has our dependencies, set by `run`
_ROOT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_START = (
    "import sys; root = sys.argv[1]; sys.path[:] = [root] * (root not in sys.path)"
    " + [entry for entry in sys.path if entry]; from exporter.watcher.main import main; main()"
)
# Messages that open a connection.
RANK, STATUS, DUMP, FOLLOW, PROFILE = b"R", b"S", b"D", b"F", b"P"


def connect(address: str, timeout: float = 1.0) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(timeout)
        connection.connect(address)
        peer_process(connection)
    except OSError:
        connection.close()
        raise
    return connection


def ask(address: str, request: bytes, timeout: float) -> Any:
    """Raises OSError or ValueError if the watcher does not answer."""
    with connect(address, timeout) as connection, connection.makefile("rb") as reply:
        connection.sendall(request)
        return json.load(reply)


def claim(key: str) -> socket.socket | None:
    """The job's listening socket, or None if somebody else has it."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(socket_address(key))
        listener.listen(1024)
    except OSError:
        listener.close()
        return None
    return listener


def start_watcher(listener: socket.socket, orders: dict[str, Any], stderr: bool = False) -> None:
    """Start a watcher that is no child of ours, so the job can neither wait for it nor count it.

    Ranks hand it their stderr with their boards, so it needs ours only to follow a log.
    """
    python = os.environ.get(PYTHON) or sys.executable
    if not (python and os.access(python, os.X_OK)) or getattr(sys, "frozen", False):
        raise OSError("no Python interpreter to run it with")
    environ = {name: value for name, value in os.environ.items() if name != PYTHON}
    environ[BEFORE_TORCH] = "0"  # it inherits a rank's number
    # A profiler or sanitiser that was preloaded into the trainer is not meant for us.
    environ.pop("LD_PRELOAD", None)
    command = [python, "-c", _START, _ROOT, json.dumps(orders)]
    # A shell gives a background command /dev/null as its input, unless it is told otherwise.
    subprocess.call(
        ["/bin/sh", "-c", 'exec 3<&0; "$@" <&3 3<&- &', "hang-exporter-watcher", *command],
        stdin=listener.fileno(),
        stdout=subprocess.DEVNULL,
        stderr=None if stderr else subprocess.DEVNULL,
        env=environ,
        start_new_session=True,
    )
