import batches
import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
model = torch.nn.Linear(8, 8)
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
for step in range(2 * batches.STEPS):
    for half in batches.batch(step).chunk(2):
        with accelerator.accumulate(model):
            accelerator.backward(model(half).square().mean())
            optimizer.step()
            optimizer.zero_grad()
accelerator.end_training()
