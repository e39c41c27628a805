"""Trains on several processes with DistributedDataParallel: torchrun --standalone --nproc-per-node 2 train_ddp.py"""

import argparse
import contextlib
import os

import torch
import torch.distributed as dist
from torch import nn

import bide

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--eager", action="store_true", help="leave the scope out")
args = parser.parse_args()
if "LOCAL_RANK" not in os.environ:
    parser.error("start this with torchrun")

has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpus else "cpu")
dist.init_process_group("nccl" if has_gpus else "gloo")
torch.manual_seed(dist.get_rank())
layers = nn.Sequential(nn.Linear(16, 512), nn.LayerNorm(512), nn.GELU(), nn.Linear(512, 16))
model = nn.parallel.DistributedDataParallel(layers.to(device))
optimizer = torch.optim.AdamW(model.parameters())

with contextlib.nullcontext() if args.eager else bide.scope(device):
    for _ in range(args.steps):
        x = torch.randn(512, 16, device=device)
        loss = (model(x) - x.sin()).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
if dist.get_rank() == 0:
    print(f"loss {loss.item():.4f}")
dist.destroy_process_group()
