"""Trains a small transformer twice, eagerly and inside bide.scope(), on the GPU if there is one."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import bide

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
VOCABULARY, WIDTH, LAYERS, BATCH, LENGTH = (8192, 512, 6, 32, 512) if GPU else (1024, 64, 2, 8, 128)
HEAD_WIDTH = 64 if GPU else 32
LOSS_TOLERANCE = 0.05 if GPU else 0.01


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.gate_and_up, self.down = nn.Linear(WIDTH, 8 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
        query, key, value = heads.chunk(3, dim=1)
        x = x + self.out(F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2))
        gate, up = self.gate_and_up(self.mlp_norm(x)).chunk(2, dim=-1)
        return x + self.down(F.silu(gate) * up)


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.zeros(LENGTH, WIDTH))
        self.layers = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.layers(self.tokens(tokens) + self.positions))


class Step(NamedTuple):
    loss: float
    milliseconds: float


def new_training(steps: int) -> Callable[[int], Step]:
    """A fresh model that learns to count, and the function that takes a step. Nothing here knows of Bide."""
    torch.manual_seed(0)
    model = Transformer().to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3 if GPU else 1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    texts = ((torch.randint(VOCABULARY, (steps, BATCH, 1)) + torch.arange(LENGTH + 1)) % VOCABULARY).to(DEVICE)
    batches = [(text[:, :-1].clone(), text[:, 1:].flatten()) for text in texts]

    def step(number: int) -> Step:
        start = time.perf_counter()
        tokens, following = batches[number]
        with torch.autocast(DEVICE, torch.bfloat16, enabled=GPU):
            loss = F.cross_entropy(model(tokens).flatten(0, 1), following)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        return Step(loss.item(), (time.perf_counter() - start) * 1e3)

    return step


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30, help="default: %(default)s")
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error("--steps must be at least 1")
    print(f"Training a {LAYERS}-layer transformer on {torch.cuda.get_device_name() if GPU else 'the CPU'}\n")

    step = new_training(steps)
    eager = [step(number) for number in range(steps)]

    step = new_training(steps)
    lazy = []
    with bide.scope():
        for number in range(steps):
            bide.reset_metrics()
            lazy.append(step(number))
        last = bide.metrics()

    print(f"{'step':>4}{'eager loss':>13}{'Bide loss':>13}{'eager ms':>12}{'Bide ms':>12}")
    for number, (theirs, ours) in enumerate(zip(eager, lazy, strict=True), start=1):
        if number <= 3 or number % 5 == 0:
            print(f"{number:4}{theirs.loss:13.4f}{ours.loss:13.4f}{theirs.milliseconds:12.1f}{ours.milliseconds:12.1f}")
    before, after = (statistics.median(one.milliseconds for one in run[steps // 2 :]) for run in (eager, lazy))
    print(f"\nA steady step takes {before:.1f} ms eagerly and {after:.1f} ms under Bide: {before / after:.2f}x.")
    print(
        f"Its {last['recorded_ops']} ops ran as {last['kernel_launches']} generated kernels, "
        f"{last['library_calls']} library calls and {sum(last['fallback_ops'].values())} eager fallbacks."
    )
    if not all(abs(theirs.loss - ours.loss) <= LOSS_TOLERANCE for theirs, ours in zip(eager, lazy, strict=True)):
        print(f"The losses differ by more than {LOSS_TOLERANCE}.", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
