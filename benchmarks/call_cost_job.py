"""The measured side of `call_cost.py`: python call_cost_job.py BACKEND DEPTH MODE. Prints JSON."""

import itertools
import json
import os
import statistics
import sys
import time
import warnings

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

from benchmarks.overhead_jobs import set_installed

BACKEND, DEPTH, MODE = sys.argv[1], int(sys.argv[2]), sys.argv[3]
RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
DEVICE = torch.device("cuda", RANK % torch.cuda.device_count()) if BACKEND == "nccl" else "cpu"
ROUNDS, CALLS, WARM_UP = 20, 120, 360  # a round is shorter than a GPU's launch queue
PACED_SECONDS = 5


def swap(x, y, group):
    pair = [dist.P2POp(dist.isend, x, 1 - RANK, group), dist.P2POp(dist.irecv, y, 1 - RANK, group)]
    for work in dist.batch_isend_irecv(pair):
        work.wait()


COLLECTIVES = {
    "all_reduce": lambda x, y, group: dist.all_reduce(x, group=group),
    "all_reduce, async": lambda x, y, group: dist.all_reduce(x, group=group, async_op=True).wait(),
    "broadcast": lambda x, y, group: dist.broadcast(x, 0, group),
    "all_gather": lambda x, y, group: dist.all_gather_into_tensor(y, x, group),
    "all_gather, list": lambda x, y, group: dist.all_gather([y], x, group),
    "reduce_scatter": lambda x, y, group: dist.reduce_scatter_tensor(y, x, group=group),
    "all_to_all": lambda x, y, group: dist.all_to_all_single(y, x, group=group),
    "barrier": lambda x, y, group: dist.barrier(group),
    "functional": lambda x, y, group: functional.all_reduce(x, "sum", group).wait(),
}
TRANSFERS = {
    "send": lambda x, y, group: dist.recv(y, 0, group) if RANK else dist.send(x, 1, group),
    "batch of send and recv": swap,
}


def seconds_a_call(calls, count):
    """Of this thread's CPU time."""
    began = time.thread_time()
    for call, arguments in itertools.islice(calls, count):
        call(*arguments)
    seconds = time.thread_time() - began
    if BACKEND == "nccl":
        torch.cuda.synchronize()
    return seconds / count


def one_round(kinds):
    for calls in kinds.values():
        seconds_a_call(calls, WARM_UP // len(kinds))
    return {name: seconds_a_call(calls, CALLS) for name, calls in kinds.items()}


def thread_seconds():
    found = {}
    for thread in os.listdir("/proc/self/task"):
        with open(f"/proc/self/task/{thread}/schedstat") as stat:
            found[thread] = int(stat.read().split()[0]) / 1e9
    return found


def paced(calls, rate):
    """At `rate` calls a second, in ten bursts: seconds a call, and our thread's share of a core."""

    def run():
        bursts = []
        for _ in range(10 * PACED_SECONDS):
            bursts.append(seconds_a_call(calls, rate // 10))
            time.sleep(0.1)
        return statistics.median(bursts)

    bare, others = run(), thread_seconds()
    set_installed(True)
    before, began = thread_seconds(), time.monotonic()
    ours = run()
    used = sum(t - before.get(n, 0) for n, t in thread_seconds().items() if n not in others)
    set_installed(False)
    return {"bare": bare, "ours": ours, "thread": used / (time.monotonic() - began)}


def measure(depth):
    if depth > 0:
        return measure(depth - 1)
    groups = [dist.group.WORLD, dist.new_group(), dist.new_group()]
    tensors = [
        (torch.ones(size, dtype=dtype, device=DEVICE), torch.ones(size, dtype=dtype, device=DEVICE))
        for size, dtype in ((4, torch.float32), (256, torch.int64), (1024, torch.float32))
    ]
    arguments = [(*pair, group) for pair in tensors for group in groups]
    chosen = COLLECTIVES if SIZE == 1 else TRANSFERS
    kinds = {
        name: itertools.cycle(itertools.product([call], arguments)) for name, call in chosen.items()
    }
    mix = itertools.cycle([(call, each) for each in arguments for call in chosen.values()])
    kinds |= {"a mix of those": mix} if SIZE == 1 else {}
    one_round(kinds)
    if MODE == "paced":
        set_installed(True), set_installed(False)  # torch's control server stays, with its threads
        return {rate: paced(mix, rate) for rate in (30, 1000)}
    rounds = []
    for _ in range(ROUNDS):
        rounds.append({"bare": one_round(kinds)})
        if MODE == "both":
            set_installed(True)
            one_round(kinds)  # the board's pages are new, and at first every call is timed
            rounds[-1]["ours"] = one_round(kinds)
            set_installed(False)
    return rounds


warnings.simplefilter("ignore")
torch.set_num_threads(1)
if BACKEND == "nccl":
    torch.cuda.set_device(DEVICE)
    os.environ["NCCL_HOSTID"] = f"rank-{RANK}"  # lets ranks share a GPU
elif SIZE == 1:  # waking Gloo's thread on another core would hide our share
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
dist.init_process_group(BACKEND)
result = measure(DEPTH)
print(json.dumps(result) if RANK == 0 else "", flush=True)
dist.destroy_process_group()
