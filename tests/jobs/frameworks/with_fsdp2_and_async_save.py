import batches
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

mesh = init_device_mesh("cpu", (2,))
saving = dist.new_group()
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
for module in (*model, model):
    fully_shard(module, mesh=mesh)
optimizer, saved = torch.optim.AdamW(model.parameters()), None
for step in range(2 * batches.STEPS):
    model(batches.batch(step)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 5 == 0:
        if saved:
            saved.result()
        state = model.state_dict()
        saved = checkpoint.async_save(state, checkpoint_id=f"step-{step}", process_group=saving)
saved.result()
dist.destroy_process_group()
