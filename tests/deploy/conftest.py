import ctypes
import os

import pytest

from tests.support.network import ip

CLONE_NEWNET = 0x40000000


@pytest.fixture
def only_loopback():
    """Moves the test, and all that it starts, to a network of its own. It needs root.

    srun, torchrun and some servers listen on every address, whatever they are told.
    """
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as before:
        assert libc.unshare(CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
        try:
            ip("link set lo up")
            ip("address add 127.0.0.2/8 dev lo")  # or AI_ADDRCONFIG finds no IPv4
            yield
        finally:
            assert libc.setns(before.fileno(), CLONE_NEWNET) == 0
