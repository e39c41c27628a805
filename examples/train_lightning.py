"""Trains a small network to tell two spirals apart, under Lightning."""

import argparse
import contextlib

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import bide


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 2))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=20)
parser.add_argument("--eager", action="store_true", help="leave the scope out")
args = parser.parse_args()

torch.manual_seed(0)
radius, arm = 6 * torch.rand(4000), torch.randint(2, (4000,))
points = torch.view_as_real(torch.polar(radius, radius + torch.pi * arm))
loader = DataLoader(TensorDataset(points, arm), batch_size=256, shuffle=True)
trainer = lightning.Trainer(max_epochs=args.epochs, devices=1, logger=False, enable_checkpointing=False)

with contextlib.nullcontext() if args.eager else bide.scope():
    trainer.fit(Classifier(), loader)
print(f"loss {trainer.callback_metrics['loss']:.4f}")
