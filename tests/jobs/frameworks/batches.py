"""The data of the framework scripts. Once the file `block` exists, rank 1 blocks in it."""

import os
import threading
import time

import gate
import torch

STEPS = 12


def maybe_block():
    if os.environ.get("RANK", os.environ.get("LOCAL_RANK")) == "1" and os.path.exists("block"):
        threading.Event().wait()  # culprit


def batch(step):
    """Pauses once, after STEPS steps, so that the test can read the counts."""
    if step == STEPS:
        gate.wait()
    maybe_block()
    time.sleep(0.01)
    return torch.randn(4, 8)
