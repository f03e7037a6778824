"""A Lightning job that writes a log: `train_lightning.py FOLDER [crash|resume|default_bar]`.

It makes 3 epochs of 5 batches, validates after each, and tests at the end.
"""

import os
import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar
from torch.utils.data import DataLoader

folder, mode = sys.argv[1], "".join(sys.argv[2:])


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch, index):
        if self.global_step == 13 and mode == "crash":
            os._exit(1)
        self.log("loss", loss := self.layer(batch).square().mean(), prog_bar=True)
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", self.layer(batch).square().mean(), prog_bar=True)

    def test_step(self, batch, index):
        self.layer(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


bar = [] if mode == "default_bar" else [TQDMProgressBar()]
callbacks = [ModelCheckpoint(folder, save_last=True), *bar]
trainer = lightning.Trainer(max_epochs=3, accelerator="cpu", logger=False, callbacks=callbacks)
model, held_out = Model(), DataLoader(torch.randn(7, 2))
checkpoint = f"{folder}/last.ckpt" if mode == "resume" else None
trainer.fit(model, DataLoader(torch.randn(5, 2)), held_out, ckpt_path=checkpoint)
trainer.test(model, held_out)
