"""Lets heat spread over a plate with one hot edge, written with in-place slices."""

import argparse
import contextlib
import time

import torch

import bide

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--size", type=int, default=2048)
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--eager", action="store_true", help="leave the scope out")
parser.add_argument("--time", action="store_true", help="say how long it took, with any compiling")
args = parser.parse_args()

heat = torch.zeros(args.size, args.size, device="cuda" if torch.cuda.is_available() else "cpu")
heat[0] = 100

start = time.perf_counter()
with contextlib.nullcontext() if args.eager else bide.scope():
    for _ in range(args.steps):
        around = heat[:-2, 1:-1] + heat[2:, 1:-1] + heat[1:-1, :-2] + heat[1:-1, 2:]
        heat[1:-1, 1:-1] += 0.2 * (around - 4 * heat[1:-1, 1:-1])
        heat[:, 0] = heat[:, 1]
        heat[:, -1] = heat[:, -2]
print(f"mean temperature {heat.mean():.4f}")
if args.time:
    print(f"{args.steps} steps took {time.perf_counter() - start:.1f} s {'eagerly' if args.eager else 'under Bide'}")
