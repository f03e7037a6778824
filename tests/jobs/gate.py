"""Lets a test decide when a job goes on."""

import os
import time


def wait(name="go"):
    os.write(1, f"at gate {name}\n".encode())
    while not os.path.exists(name): time.sleep(0.05)  # fmt: skip  # noqa: E701  # gate
