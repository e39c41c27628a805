"""Measures what recording costs in time and in memory, on the CPU.

python tools/bench/recording.py
"""

import resource
import time
import timeit
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import bide


def seconds_for_chain(length: int) -> float:
    x = step = torch.ones(16)
    start = time.perf_counter()
    for _ in range(length):
        x = x + step
    assert x[0].item() == length + 1
    return time.perf_counter() - start


@torch.inference_mode()
def microseconds_for(op: Callable[[Tensor, Tensor], Tensor]) -> float:
    """With its share of a flush that has nothing to run."""
    x = torch.ones(16)

    def step() -> None:
        y = x
        for _ in range(200):
            y = op(y, x)
        del y
        bide.sync()

    return min(timeit.repeat(step, number=20, repeat=100)) / (20 * 200) * 1e6


def resident_megabytes() -> float:
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * resource.getpagesize() / 2**20


def report_memory(label: str, step: Callable[[int], object], steps: int) -> None:
    samples = []
    with bide.scope("cpu"):
        for number in range(1, steps + 1):
            step(number)
            if number % (steps // 10) == 0:
                samples.append(f"{resident_megabytes():.0f}")
    print(f"resident MB at each tenth of {steps:,} {label}: {' '.join(samples)}")


def main() -> None:
    torch.set_num_threads(1)
    eager = min(seconds_for_chain(50_000) for _ in range(3))
    with bide.scope("cpu"):
        short, long = (min(seconds_for_chain(length) for _ in range(3)) for length in (50_000, 500_000))
        reused, view = microseconds_for(Tensor.add), microseconds_for(Tensor.expand_as)
    print(f"a reused op takes {reused:.2f} us, which is {reused - view:.2f} us more than a view that Bide never sees")
    print(f"an op takes {eager / 50_000 * 1e6:.2f} us eagerly, and {short / 50_000 * 1e6:.2f} us in a scope")
    print(f"a chain of 500,000 ops takes {long / short:.1f} times as long as one of 50,000")

    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 4))
    optimizer = torch.optim.AdamW(model.parameters())

    def train(batch: int) -> None:
        F.cross_entropy(model(torch.randn(batch, 8)), torch.randint(4, (batch,))).backward()
        optimizer.step()
        optimizer.zero_grad()

    report_memory("training steps", lambda _: train(16), 10_000)
    # In a scattered order, so that the tensors are as large at the start as at the end.
    report_memory("different shapes", lambda number: train(1 + number * 3917 % 10_000), 10_000)


if __name__ == "__main__":
    main()
