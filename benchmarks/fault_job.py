"""The real job that `faults.py` breaks: DDP over the data axis, a second group across it."""

import ctypes
import hashlib
import os
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time

import torch
import torch.distributed as dist


class Samples(torch.utils.data.Dataset):
    def __init__(self, fault):
        self.fault = fault

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        if self.fault.kind == "loader" and self.fault.is_now(index):
            threading.Event().wait()  # loader
        return torch.randn(16)


class Fault:
    def __init__(self, plan, rank):
        self.plan, self.rank, self.kind = plan, rank, plan["kind"]

    def is_now(self, step):
        if step != self.plan["step"] or self.rank != self.plan["rank"]:
            return False
        with open(os.path.join(self.plan["folder"], "fault"), "w") as file:
            file.write(str(time.time()))
        return True


def keep_sockets_open():
    """Gloo raises when a peer's sockets close, where NCCL hangs."""
    if os.fork() == 0:
        time.sleep(3600)


def strike(kind, group):
    if kind == "sleep":
        time.sleep(3600)  # sleep
    elif kind == "queue":
        queue.Queue().get()  # queue
    elif kind == "socket":
        (ends := socket.socketpair())[0].recv(len(ends))  # socket
    elif kind == "poll":
        while not os.path.exists("/no/such/file"):  # poll
            time.sleep(0.05)  # poll
    elif kind == "child":
        subprocess.run(["sleep", "3600"])  # child
    elif kind == "gil":
        ctypes.PyDLL(None).sleep(3600)  # gil
    elif kind == "stop":
        os.kill(os.getpid(), signal.SIGSTOP)  # stop
    elif kind == "kill":
        keep_sockets_open()
        os.kill(os.getpid(), signal.SIGKILL)
    elif kind == "barrier":
        dist.barrier(group)  # barrier
    elif kind == "all_gather":
        dist.all_gather_object([None] * group.size(), "shard", group)  # all_gather
    elif kind == "recv":
        dist.recv(torch.ones(1), (dist.get_rank() + 1) % dist.get_world_size())  # recv
    elif kind == "spin":
        while time.monotonic():  # spin
            pass  # spin


def pause(kind, seconds, model):
    end = time.monotonic() + seconds
    if kind == "compile":
        busy = f"import time\nwhile time.monotonic() < {end}: pass"
        subprocess.run([sys.executable, "-c", busy], check=True)
    with tempfile.TemporaryFile(buffering=0) as checkpoint:
        while time.monotonic() < end:
            if kind == "checkpoint":
                checkpoint.write(hashlib.sha256().digest() * 8192)
                time.sleep(0.5)
            else:
                with torch.no_grad():
                    model(torch.randn(256, 16)).argmax(dim=1)


def train(plan, rank):
    size, across = plan["size"], plan["across"]
    dist.init_process_group("gloo")
    rows = [list(range(first, first + across)) for first in range(0, size, across)]
    row, _ = dist.new_subgroups_by_enumeration(rows)
    column, _ = dist.new_subgroups_by_enumeration(list(map(list, zip(*rows, strict=True))))
    module = torch.nn.Linear(16, 16)
    model = torch.nn.parallel.DistributedDataParallel(module, process_group=column)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    fault = Fault(plan, rank)
    workers = int(plan["kind"] == "loader")
    loader = torch.utils.data.DataLoader(Samples(fault), num_workers=workers)
    for step, batch in zip(range(60), loader, strict=False):
        dist.all_reduce(batch, group=row)
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if plan["kind"] != "loader" and fault.is_now(step):
            if plan["healthy"]:
                pause(plan["kind"], plan["pause"], module)
            else:
                strike(plan["kind"], dist.group.WORLD)
        dist.all_reduce(torch.ones(1))
        time.sleep(0.02)
    dist.destroy_process_group()
