"""Rank 0 sends weights, in a group of their own, to a busy engine outside the job."""

import os
import subprocess
import sys

import torch
import torch.distributed as dist
from job import PAUSE, RANK, Job, compute
from torch.distributed import distributed_c10d as c10d

EXPECT = []


def engine_group(place: int) -> dist.ProcessGroup:
    """Its two members are numbered 0 and 1, whatever they are in their own worlds."""
    store = dist.FileStore("engine_store", 2)
    group, _ = c10d._new_process_group_helper(
        2, place, [], "gloo", store, "weights", timeout=dist.default_pg_timeout
    )
    c10d._world.pg_group_ranks[group] = {0: 0, 1: 1}
    return group


if sys.argv[1:] == ["engine"]:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    open("engine_ready", "w").close()
    group = engine_group(1)
    compute(PAUSE)
    dist.broadcast(torch.empty(32, 32), src=0, group=group)
    dist.destroy_process_group()
    sys.exit()

job = Job()
if RANK == 0:
    ours = ("RANK", "LOCAL_", "WORLD_", "MASTER_", "TORCHELASTIC_", "GROUP_", "ROLE_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    engine = subprocess.Popen([sys.executable, __file__, "engine"], env=env)
    while not os.path.exists("engine_ready"):
        compute(0.1)
    group = engine_group(0)
job.train()
if RANK == 0:
    dist.broadcast(job.module.weight.detach(), src=0, group=group)
job.train()
if RANK == 0:
    engine.wait()
job.finish()
