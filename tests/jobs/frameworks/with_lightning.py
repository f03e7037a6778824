"""Started as one plain process: Lightning starts the other rank itself."""

import batches
import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 8)

    def training_step(self, *_):
        return self.layer(batches.batch(self.global_step)).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_steps=2 * batches.STEPS, logger=False
)
trainer.fit(Model(), torch.utils.data.DataLoader(range(20)))
