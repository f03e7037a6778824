"""Trains until a file named `go` appears. Rank 1 then hangs inside a wait counter."""

import os
import threading
import time

import torch
import torch.distributed as dist

import exporter

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
while True:
    with exporter.wait_counter("load"):
        time.sleep(0.05)
        if dist.get_rank() == 1 and os.path.exists("go"):
            threading.Event().wait()  # stuck
    model(torch.ones(2, 4)).sum().backward()
    optimizer.step()
