"""Seeded chains of matmuls, views, reductions and updates, with all of them generated that can be."""

import random

import pytest
import torch

import bide
from harness import EXACT, whole

# Every value stays a small whole number, so that any order of a sum gives the same.
STEPS = [
    lambda x, fresh: x @ fresh(x.size(-1), None),
    lambda x, fresh: x @ fresh(None, x.size(-1)).T,
    lambda x, fresh: torch.bmm(x, fresh(len(x), x.size(2), None)),
    lambda x, fresh: torch.bmm(x, fresh(len(x), None, x.size(2)).mT).sign() @ fresh(len(x), None, 16, fit=1),
    lambda x, fresh: torch.bmm(x.mT, fresh(len(x), x.size(1), None)),
    lambda x, fresh: torch.bmm(fresh(len(x), None, x.size(1)), x),
    lambda x, fresh: torch.nn.functional.linear(x, weight := fresh(None, x.size(-1)), fresh(len(weight))),
    lambda x, fresh: x * fresh(*x.shape),
    lambda x, fresh: x.clone().add_(fresh(x.size(1), 1)),
    lambda x, fresh: x - x.amax(-1, keepdim=True),
    lambda x, fresh: x + x.float().sum((0, 1)).sign().to(x.dtype),
    lambda x, fresh: x.flip(1),
    lambda x, fresh: x.mT.contiguous(),
    lambda x, fresh: torch.cat([x, x.relu()], -1),
]


def chain(seed, device):
    choices = random.Random(seed)
    sizes = [16, 24, 40, 72, 136]
    last = [0]

    def fresh(*shape, fit=None):
        """A size of None is drawn, or at `fit` is the one drawn last."""
        if fit is None and None in shape:
            last[0] = choices.choice(sizes)
        values = torch.arange(torch.Size(size or last[0] for size in shape).numel(), device=device)
        return (
            (values * choices.randrange(1, 99) % 101 % 3 - 1)
            .to(torch.float16)
            .view([size or last[0] for size in shape])
        )

    def run(x):
        choices.seed(seed)
        held = []
        for step in [choices.choice(STEPS[:7]), *choices.choices(STEPS, k=4)]:
            product = step(x, fresh)
            x = product.clamp(-1, 1)
            held += [product] * (choices.random() < 0.2)
        return x, held

    return run


@pytest.mark.parametrize("seed", range(16))
def test_chains_agree_with_eager(gpu, monkeypatch, seed):
    monkeypatch.setenv("BIDE_GENERATE_MATMULS", "always")
    monkeypatch.setenv("BIDE_NO_WGMMA", str(seed % 2))
    gpu.compare(chain(seed, gpu.device), whole(2, 40 + seed % 3 * 48, 24, dtype=torch.float16).sign(), **EXACT)
    assert bide.metrics()["library_calls"] == 0
