"""Trains GPT-2 on the bytes of Python's manual, eagerly and under Bide, and compares the loss curves.

The eager runs differ only in their sums: one has the rows of each batch in another order, and one has cuBLAS keep its
partial sums in float32.
"""

import argparse
import contextlib
import itertools
from pydoc_data.topics import topics

import torch
from torch import Tensor
from transformers import GPT2Config, GPT2LMHeadModel

import bide
from workloads import Setup, training


def losses_of(steps: int, rotation: int, in_scope: bool) -> Tensor:
    gpu = torch.cuda.is_available()
    s = Setup("cuda" if gpu else "cpu", gpu, lambda function: function, None)
    torch.manual_seed(0)
    small = {"n_layer": 2, "n_embd": 128, "n_head": 4, "vocab_size": 256, "bos_token_id": 0, "eos_token_id": 0}
    # Dropout would fall on other tokens once the rows have moved.
    config = GPT2Config(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, **s.size({}, small))
    model = GPT2LMHeadModel(config).to(s.device).train()
    text = torch.tensor(list("\n".join(topics.values()).encode()))
    length = s.size(256, 64)
    starts = torch.randint(len(text) - length, (steps, 8, 1)).roll(rotation, 1)
    batches = list(text[starts + torch.arange(length)].to(s.device))
    train = training(s, model, lambda: model(batches[-1], labels=batches[-1], use_cache=False).loss)
    losses = []
    with bide.scope() if in_scope else contextlib.nullcontext():
        while batches:
            losses.append(train().item())
            batches.pop()
    return torch.tensor(losses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    steps = parser.parse_args().steps
    curves = {
        "bide": losses_of(steps, 0, in_scope=True),
        "eager": losses_of(steps, 0, in_scope=False),
        "eager with other rows first": losses_of(steps, 1, in_scope=False),
    }
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    curves["eager with float32 sums"] = losses_of(steps, 0, in_scope=False)
    for name, curve in curves.items():
        print(f"{name}: the loss goes from {curve[0]:.4f} to {curve[-20:].mean():.4f}")
    for first, second in itertools.combinations(curves, 2):
        gaps = (curves[first] - curves[second]).abs()
        print(f"{first} and {second} differ by {gaps.mean():.2e} on average, and by {gaps.max():.2e} at most")


if __name__ == "__main__":
    main()
