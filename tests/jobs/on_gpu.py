"""What the tests' NCCL jobs share. They run on the stand-in, and on one GPU or more."""

import contextlib
import ctypes
import os
import time
import warnings
from datetime import timedelta

import gate  # noqa: F401
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
is_last, after, before = rank == size - 1, (rank + 1) % size, (rank - 1) % size
standin = ctypes.CDLL(None)
on_standin = hasattr(standin, "standin_count")
if size > torch.cuda.device_count():  # NCCL lets ranks share a GPU only if their hosts differ
    os.environ["NCCL_HOSTID"] = f"rank-{rank}"
warnings.filterwarnings("ignore", "barrier")
device = torch.device("cuda", rank % torch.cuda.device_count())
torch.cuda.set_device(device)
x, y = torch.ones(1024, device=device), torch.ones(1024, device=device)
model = torch.nn.Linear(32, 32, device=device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def join(eager=False, timeout=600):
    device_id = device if eager else None
    dist.init_process_group("nccl", timeout=timedelta(seconds=timeout), device_id=device_id)


def loss_of(module):
    return module(torch.randn(8, 32, device=device)).square().mean()


def exchange():
    swap = [dist.P2POp(dist.isend, x, after), dist.P2POp(dist.irecv, y, before)]
    for work in dist.batch_isend_irecv(swap):
        work.wait()


def pass_on():
    for sends in (rank % 2, not rank % 2):
        dist.send(x, after) if sends else dist.recv(y, before)


def communication(kind):
    """What a step of that kind does."""
    if kind == "ddp":
        ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32, 32, device=device))
        return lambda: loss_of(ddp).backward()
    if kind == "fsdp":
        from torch.distributed.fsdp import fully_shard

        sharded = fully_shard(torch.nn.Linear(32, 32, device=device))
        return lambda: loss_of(sharded).backward()
    return {
        "sync": lambda: dist.all_reduce(x),
        "async": lambda: dist.all_reduce(x, async_op=True).wait(),
        "functional": lambda: functional.all_reduce(x, "sum", dist.group.WORLD) + 1,
        "barrier": dist.barrier,
        "batch": exchange,
        "p2p": pass_on,
        "mixed": lambda: (pass_on(), dist.all_reduce(x)),
    }[kind]


def train(step, steps=10, pause=0.01):
    for _ in range(steps):
        step()
        optimizer.step()
        x[0].item()
        time.sleep(pause)


def log_scalar(value):
    """Like a library that waits for the device without saying so."""
    return float(value)


def stuck_kernel():
    if on_standin:
        standin.standin_stall_next()
    torch.cuda._sleep(3600 * 10**9)


def working_kernel(seconds):
    if on_standin:
        torch.cuda._sleep(int(seconds * 1e9))
        return
    matrix = torch.randn(24576, 24576, device=device)  # so few launches that they all queue
    for _ in range(2):
        began = time.monotonic()
        (matrix @ matrix)[0, 0].item()
    for _ in range(min(int(seconds / (time.monotonic() - began)) + 1, 900)):
        matrix @ matrix


@contextlib.contextmanager
def true_latency():
    """Prints the stand-in's own count and mean for the calls made inside."""
    standin.standin_seconds.restype = ctypes.c_double
    count, seconds = standin.standin_count(), standin.standin_seconds()
    yield
    torch.cuda.synchronize()
    count, seconds = standin.standin_count() - count, standin.standin_seconds() - seconds
    os.write(1, f"rank {rank} truth {seconds / count}\n".encode())


def finish():
    torch.cuda.synchronize()
    dist.destroy_process_group()
