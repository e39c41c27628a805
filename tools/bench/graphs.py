"""Measures what CUDA graphs cost a GPU's host and memory: the launch of a warm step, and long runs.

python tools/bench/graphs.py [launch] [steps] [lengths]
"""

import argparse
import os
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

import bide
from workloads import Setup, llama, resnet50_train, training

GPU = torch.cuda.is_available()
SETUP = Setup("cuda" if GPU else "cpu", GPU, lambda function: function, None)
PROFILED_STEPS = 10


def launch() -> None:
    """Under a profiler one thread launches everything, so this is all of the host's work."""
    step = resnet50_train(SETUP)
    with bide.scope():
        for _ in range(20):
            step()
            bide.sync()
        bide.reset_metrics()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
            for _ in range(PROFILED_STEPS):
                step()
                bide.sync(wait=True)
    counts = bide.metrics()
    steps = counts["kernel_launches"] + counts["library_calls"]
    ms = sum(event.cpu_time_total for event in profiler.events() if event.name == "bide::graph") / 1e3
    print(
        f"resnet50_train: {ms / PROFILED_STEPS:.3f} ms for {counts['graph_launches'] / PROFILED_STEPS:g} graphs,",
        f"which hold {counts['graph_steps'] / PROFILED_STEPS:g} of {steps / PROFILED_STEPS:g} steps",
    )


def report_memory(title: str, step: Callable[[int], object], count: int) -> None:
    print(f"{title}: MiB reserved, MiB in use on the card, MiB resident on the host, graphs captured")
    bide.reset_metrics()
    with bide.scope():
        for number in range(1, count + 1):
            result = step(number)
            bide.sync()
            del result
            if number % (count // 5) == 0:
                free, total = torch.cuda.mem_get_info() if GPU else (0, 0)
                resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
                figures = (torch.cuda.memory_reserved(), total - free, resident)
                print(f"{number:8}", *(f"{size >> 20:8}" for size in figures), f"{bide.metrics()['graph_captures']:8}")


def steps() -> None:
    model = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True).to(SETUP.device)
    x = SETUP.randn(SETUP.size(32, 1), SETUP.size(128, 8), 256)
    train = training(SETUP, model, lambda: model(x).square().mean())
    report_memory("training", lambda _: train(), SETUP.size(10_000, 50))


def lengths() -> None:
    """Each step has another length. The longest comes first, so that what grows is not the work."""
    torch.backends.cuda.enable_cudnn_sdp(False)  # It builds a kernel for each length.
    model = llama(SETUP).to(SETUP.device, SETUP.dtype).eval()
    count = SETUP.size(2000, 50)
    ids = SETUP.randint(1000, 1, count + 16)
    serve = torch.no_grad()(lambda number: model(ids[:, number:].clone(), use_cache=False).logits)
    report_memory("lengths", serve, count)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (launch, steps, lengths)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help="default: all")
    names = parser.parse_args().parts or list(parts)
    if unknown := set(names) - set(parts):
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    for name in names:
        parts[name]()
