"""Lightning's Trainer, which starts processes of its own unless it sees a launcher."""

import json
import os

import lightning as L
import torch
import torchmetrics.utilities
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.data import DataLoader


class Regression(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
        self.seen = []

    def training_step(self, x):
        self.seen += x[:, 0].tolist()
        return torch.nn.functional.mse_loss(self.layer(x), x.sum(1, keepdim=True))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


rank_zero_only(print)("once, before there is a Trainer")
torchmetrics.utilities.rank_zero_warn("once, from the metrics")
L.seed_everything(0)
model = Regression()
before = model.layer.weight.flatten().tolist()
devices = int(os.environ["LOCAL_WORLD_SIZE"])
trainer = L.Trainer(accelerator="cpu", devices=devices, strategy="ddp", max_epochs=1, barebones=True)
trainer.fit(model, DataLoader(torch.arange(48.0).reshape(12, 4) / 48, batch_size=2))

after = model.layer.weight.flatten().tolist()
result = {"rank": trainer.global_rank, "world": trainer.world_size}
print(json.dumps({**result, "seen": model.seen, "before": before, "after": after}))
