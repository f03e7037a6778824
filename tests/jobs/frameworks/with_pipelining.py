import batches
import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

dist.init_process_group("gloo")
rank, layer = dist.get_rank(), torch.nn.Linear(8, 8)
stage = PipelineStage(layer, rank, 2, torch.device("cpu"))
schedule = Schedule1F1B(stage, n_microbatches=2, loss_fn=torch.nn.functional.mse_loss)
optimizer = torch.optim.AdamW(layer.parameters())
for step in range(2 * batches.STEPS):
    data = batches.batch(step)
    if rank == 0:
        schedule.step(data)
    else:
        schedule.step(target=data)
    optimizer.step()
    optimizer.zero_grad()
dist.barrier()
dist.destroy_process_group()
