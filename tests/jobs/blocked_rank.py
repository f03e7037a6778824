"""A light job whose last rank blocks after 20 steps until the test lets it go on."""

import gate
import torch
import torch.distributed as dist

import exporter

dist.init_process_group("gloo")
for step in range(1, 41):
    if step == 21 and dist.get_rank() == dist.get_world_size() - 1:
        gate.wait()
    dist.all_reduce(torch.ones(4))  # waits
    exporter.step(step)
gate.wait("end")
dist.destroy_process_group()  # or torch may abort, when the gate is open already
