import contextlib
import itertools
import os
import socket
import time


def wait_for(condition, what, timeout=60, interval=0.1):
    """Return the first true value of `condition()`, or fail at the deadline."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout} s for {what() if callable(what) else what}")
        time.sleep(interval)
    return value


def _own_ports():
    """Below the range from which the kernel gives out ports, and apart for each pytest worker."""
    worker = os.environ.get("PYTEST_XDIST_WORKER", "")
    first = 12000 + 2000 * (int(worker[2:]) % 8 if worker else 8 + os.getpid() % 2)
    ports = list(range(first, first + 2000, 2))
    start = os.getpid() % len(ports)
    return itertools.cycle(ports[start:] + ports[:start])


_PORTS = _own_ports()


def free_port():
    for port in itertools.islice(_PORTS, 1000):
        with contextlib.suppress(OSError), socket.socket() as trial:
            trial.bind(("", port))
            return port
    raise AssertionError("no free port")
