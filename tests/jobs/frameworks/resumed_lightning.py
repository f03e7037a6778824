"""Trains to step 20 in one process, and on to step 24 in the next."""

import importlib
import sys

import gate
import torch

lightning = importlib.import_module(sys.argv[1])
MANUAL, RESUMING = "manual" in sys.argv, "resume" in sys.argv


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 8)
        self.automatic_optimization = not MANUAL

    def training_step(self, *_):
        if self.global_step == 20:
            gate.wait("resumed")
        loss = self.layer(torch.randn(4, 8)).square().mean()
        if MANUAL:
            self.manual_backward(loss)
            for optimizer in self.optimizers():  # Lightning counts each as a step
                optimizer.step()
        return loss

    def on_train_batch_end(self, *_):
        if self.global_step == 24:
            gate.wait()

    def configure_optimizers(self):
        return [torch.optim.AdamW(self.parameters()) for _ in range(1 + MANUAL)]


trainer = lightning.Trainer(
    accelerator="cpu",
    max_steps=24 if RESUMING else 20,
    accumulate_grad_batches=1 if MANUAL else 2,
    logger=False,
    enable_checkpointing=False,
)
trainer.fit(
    Model(), torch.utils.data.DataLoader(range(10)), ckpt_path="saved" if RESUMING else None
)
trainer.save_checkpoint("saved")
