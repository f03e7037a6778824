"""A job without the exporter that leaves flight-recorder dumps: `recorded.py BACKEND CASE`.

It has three ranks, and the last is the odd one. Each rank keeps writing its dump, in three forms,
into the working folder. On NCCL with TIMEOUT set, that is left to torch.
"""

import ctypes
import os
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

BACKEND, CASE = sys.argv[1:]
RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
ODD, FOREVER = RANK == SIZE - 1, 3600
DEVICE = torch.device("cuda", RANK) if BACKEND == "nccl" else torch.device("cpu")
TIMEOUT = timedelta(seconds=float(os.environ.get("TIMEOUT", 600)))


def dump():
    as_pickle, as_json, which = c10d._dump_fr_trace, c10d._dump_fr_trace_json, ()
    if BACKEND == "nccl" and hasattr(c10d.ProcessGroup, "register_post_hook"):
        which = ("nccl2",)
    elif BACKEND == "nccl":
        as_pickle, as_json = c10d._dump_nccl_trace, c10d._dump_nccl_trace_json
    forms = {
        f"pickle/trace_{RANK}": as_pickle(True, True, False, *which),
        f"unfinished/trace_{RANK}": as_pickle(True, False, True, *which),
        f"json/trace_{RANK}.json": as_json(True, False, *which),
    }
    for name, content in forms.items():
        Path(name).parent.mkdir(exist_ok=True)
        (part := Path(f"part-{RANK}")).write_bytes(content)
        part.replace(name)


def keep_dumping():
    while True:
        time.sleep(1)
        dump()


def exchange():
    send = dist.P2POp(dist.isend, x, (RANK + 1) % SIZE)
    for work in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, y, (RANK - 1) % SIZE)]):
        work.wait()


def hand_over():
    if RANK == 1:
        dist.recv(y, SIZE - 1, group=pair)  # receiver
    elif ODD:
        dist.send(x, 1, group=pair)


def step():
    dist.all_reduce(x, group=other)
    exchange()
    hand_over()
    dist.all_reduce(x)  # last call
    x[0].item()


def healthy():
    whole = torch.ones(12 * SIZE, device=DEVICE)
    parts = list(whole.chunk(SIZE)) if RANK == 1 else None
    dist.broadcast(x, 1)
    dist.gather(x, parts, 1)
    dist.all_gather_into_tensor(whole, x)
    dist.reduce_scatter_tensor(x, whole)
    if BACKEND == "nccl":
        uneven = [torch.ones(number + 1, device=DEVICE) for number in range(SIZE)]
        dist.all_gather(uneven, uneven[RANK].clone())
    dist.barrier()
    exchange()


def asleep(then=step):
    if ODD:
        time.sleep(FOREVER)
    then()


def asleep_before_send():
    asleep(lambda: (hand_over(), dist.all_reduce(x)))


def asleep_before_batch():
    asleep(exchange)


def asleep_until_queue_full():
    asleep(lambda: [dist.all_reduce(x) for _ in range(5000)])


def asleep_after_restart():
    for _ in range(5):
        dist.all_reduce(x)
    x[0].item()
    dist.destroy_process_group()
    dist.init_process_group(BACKEND, f"file://{os.getcwd()}/store", rank=RANK, world_size=SIZE)
    dist.all_reduce(x)
    x[0].item()
    asleep(lambda: dist.all_reduce(x))


def lost():
    if ODD:
        ctypes.CDLL(None).standin_lose_next()
    for _ in range(2):
        dist.all_reduce(x)  # lost
        x[0].item()


def stuck_gpu():
    if ODD:
        torch.cuda._sleep(FOREVER * 10**9)
    dist.all_reduce(x)


def mismatch():
    dist.broadcast(x, 1) if ODD else dist.all_reduce(x)


def both_receive():
    if RANK:
        dist.recv(y, 1 if ODD else SIZE - 1)
    dist.all_reduce(x)


def group_order():
    for group in (other, None) if ODD else (None, other):
        dist.all_reduce(x, group=group)


if BACKEND == "nccl":
    torch.cuda.set_device(DEVICE)
dist.init_process_group(BACKEND)
x, y = torch.ones(12, device=DEVICE), torch.ones(12, device=DEVICE)
dist.all_reduce(x)  # so that a slow start does not count towards the timeout
x[0].item()
pair, other = dist.new_group([1, SIZE - 1]), dist.new_group(timeout=TIMEOUT, group_desc="other")
for _ in range(int(os.environ.get("STEPS", 1))):
    step()
if BACKEND == "gloo" or "TIMEOUT" not in os.environ:
    threading.Thread(target=keep_dumping, daemon=True).start()
try:
    globals()[CASE]()
    x[0].item()
except RuntimeError:
    print("The call has failed", flush=True)
time.sleep(FOREVER)
