"""A job in which one rank fails as its plan says. The marked lines are the sites."""

import atexit
import ctypes
import json
import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import record

import exporter

plan, rank = json.loads(sys.argv[1]), int(os.environ["RANK"])


def fail(kind):
    if kind == "exception":
        raise ValueError("corrupt shard")  # exception
    if kind == "segfault":
        ctypes.string_at(0)  # segfault
    if kind == "oom":  # /proc/vmstat is this file
        with open("vmstat", "r+") as counters:
            counters.write("oom_kill 8\n")
    os.kill(os.getpid(), signal.SIGKILL)


def train():
    device = torch.device("cpu")
    if plan["backend"] == "nccl":
        torch.cuda.set_device(device := torch.device("cuda", rank % torch.cuda.device_count()))
    dist.init_process_group(plan["backend"])
    model = torch.nn.Linear(8, 8, device=device)
    for step in range(1000):
        if (rank, step) == (plan["rank"], plan["step"]):
            fail(plan["kind"])
        model(torch.ones(8, device=device)).sum().backward()
        dist.all_reduce(model.bias.grad)
        model.bias.grad[0].item()
        exporter.step(step + 1)
        time.sleep(0.03)


def main():
    if plan["cleanup"] == "at_exit":
        atexit.register(clean_up)
    try:
        train()
    finally:
        if plan["cleanup"] == "finally":
            clean_up()


def clean_up():
    """The rank that failed has most to do, such as saving the batch."""
    dist.destroy_process_group()
    time.sleep(plan["cleanup_seconds"] * (rank == plan["rank"]))


(record(main) if plan["record"] else main)()
