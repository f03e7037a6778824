import batches
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 8))
plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
optimizer = torch.optim.AdamW(model.parameters())
for step in range(2 * batches.STEPS):
    model(batches.batch(step)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
