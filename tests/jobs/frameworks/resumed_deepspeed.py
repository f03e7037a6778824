"""ZeRO-2 with two parameter groups, which steps its optimizer once for each."""

import sys

import deepspeed
import gate
import torch

deepspeed.init_distributed("gloo")
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.AdamW([{"params": [model.weight]}, {"params": [model.bias]}])
config = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_accumulation_steps": 2,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 1000},
}
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
if resuming := "resume" in sys.argv:
    engine.load_checkpoint("saved")
    gate.wait("resumed")
while engine.global_steps < (24 if resuming else 20):
    engine.backward(engine(torch.randn(4, 8)).square().mean())
    engine.step()
if resuming:
    gate.wait()
else:
    engine.save_checkpoint("saved")
torch.distributed.destroy_process_group()
