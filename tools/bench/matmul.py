"""Times generated matmuls and attention on a GPU, beside cuBLASLt followed by Bide's own kernels.

    python tools/bench/matmul.py [--modes library,generated,mma,auto] [WORD ...]

Times are the microseconds for which the GPU is busy. The cost model in passes/tensor_core_cost.cpp is fitted to them.
"""

import argparse
import contextlib
import os
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

import bide

MODES = {
    "library": {"BIDE_GENERATE_MATMULS": "never"},
    "generated": {"BIDE_GENERATE_MATMULS": "always"},
    "mma": {"BIDE_GENERATE_MATMULS": "always", "BIDE_NO_WGMMA": "1"},
    "auto": {},
}
# Rows, terms and columns of the workloads' linear layers.
LAYERS = {
    "bert up": (4096, 768, 3072),
    "bert down": (4096, 3072, 768),
    "bert out": (4096, 768, 768),
    "gpt2 up": (8192, 768, 3072),
    "gpt2 qkv": (8192, 768, 2304),
    "gpt2 head": (8192, 768, 50304),
    "llama up": (8192, 1024, 2816),
    "llama down": (8192, 2816, 1024),
    "lora up": (4096, 2048, 8192),
    "t5 up": (8192, 512, 2048),
    "swin first": (200704, 96, 384),
    "swin third": (12544, 384, 1536),
    "low rank": (4096, 16, 2048),
}
LARGE_FLOPS = 15e9
# Matrices, tokens and the width of a head.
HEADS = [(192, 512, 64), (32, 2048, 128), (1024, 128, 64)]
# So many sets of operands take turns, which keeps them out of the L2 cache.
COPIES = 4
DEVICE = "cuda"


class Case(NamedTuple):
    name: str
    function: Callable[..., Any]
    shapes: list[tuple[int, ...]]
    is_large_and_plain: bool = False
    dtype: torch.dtype = torch.bfloat16


def kept_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    y = F.linear(x, weight, bias)
    return y, F.gelu(y)


def gelu_backward(upstream: Tensor, weight: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    gradient = torch.ops.aten.gelu_backward(upstream @ weight, y)
    return gradient, gradient.sum(0)


def gated(x: Tensor, weight: Tensor, gate: Tensor) -> tuple[Tensor, Tensor]:
    up = F.linear(x, weight)
    return up, F.silu(gate) * up


def attention(dropout: float, trains: bool) -> Callable[..., Any]:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        order = torch.arange(q.size(1), device=q.device)
        scores = (q @ k.mT / 8).masked_fill(order[:, None] < order, -torch.inf)
        return F.dropout(scores.softmax(-1), dropout) @ v

    def train(upstream: Tensor, *operands: Tensor) -> Any:
        leaves = [x.detach().requires_grad_() for x in operands]
        result = attend(*leaves)
        return result.detach(), torch.autograd.grad(result, leaves, upstream)

    return train if trains else lambda _, *operands: attend(*operands)


def cases() -> Iterator[Case]:
    for name, (m, k, n) in LAYERS.items():
        large = 2 * m * k * n >= LARGE_FLOPS
        yield Case(f"{name}: forward", F.linear, [(m, k), (n, k)], large)
        yield Case(f"{name}: input gradient", torch.mm, [(m, n), (n, k)], large)
        yield Case(f"{name}: weight gradient", lambda g, x: g.T @ x, [(m, n), (m, k)], large)
        if n > 4 * k and "head" in name:
            continue
        yield Case(f"{name}: residual", lambda x, w, z: F.linear(x, w) + z, [(m, k), (n, k), (m, n)])
        if n > k:
            yield Case(f"{name}: gelu", lambda *x: kept_gelu(*x)[1], [(m, k), (n, k), (n,)])
            yield Case(f"{name}: gelu, kept", kept_gelu, [(m, k), (n, k), (n,)])
            yield Case(f"{name}: gelu backward", gelu_backward, [(m, k), (k, n), (m, n)])
            yield Case(f"{name}: gated", gated, [(m, k), (n, k), (m, n)])
    yield Case("tf32: relu", lambda *x: F.linear(*x).relu(), [(8192, 512), (2048, 512), (2048,)], dtype=torch.float32)
    for shape in HEADS:
        for name, function in [("forward", attention(0, False)), ("training", attention(0, True))]:
            yield Case(f"attention {shape}: {name}", function, [shape] * 4)
        yield Case(f"attention {shape}: dropout", attention(0.1, True), [shape] * 4)


def operands_of(case: Case) -> list[Tensor]:
    return [torch.randn(shape, device=DEVICE, dtype=case.dtype) for shape in case.shapes]


@contextlib.contextmanager
def scope_for(mode: str) -> Iterator[None]:
    with mock.patch.dict(os.environ, MODES[mode]), bide.scope(compile="always"):
        yield


def compile_together(chosen: list[Case], mode: str) -> None:
    """The kernels of one graph are compiled in parallel, and later graphs find them."""
    for first in range(0, len(chosen), 16):
        group = [(case, operands_of(case)) for case in chosen[first : first + 16]]
        with scope_for(mode):
            results = [case.function(*operands) for case, operands in group]
        del results


def busy_microseconds(profile: Any) -> float:
    """A kernel may start before the last has ended, and that time counts once."""
    spans = [event.time_range for event in profile.events() if event.device_type.name == "CUDA"]
    total = end = 0.0
    for span in sorted(spans, key=lambda span: span.start):
        total += max(0, span.end - max(span.start, end))
        end = max(end, span.end)
    return total


def measure(case: Case, mode: str, steps: int = 2) -> tuple[float, int]:
    """The time of one call, and how many library calls it makes."""
    copies = [operands_of(case) for _ in range(COPIES)]

    def run(count: int) -> None:
        for _ in range(count):
            results = [case.function(*operands) for operands in copies]
            bide.sync()
            del results
        torch.cuda.synchronize()

    with scope_for(mode):
        run(7)
        bide.reset_metrics()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            run(steps)
    return busy_microseconds(profile) / (steps * COPIES), bide.metrics()["library_calls"]


def report(chosen: list[Case], modes: list[str]) -> None:
    shares: dict[str, list[float]] = {mode: [] for mode in modes[1:]}
    print(f"{'':42}" + "".join(f"{mode:>11}" for mode in modes))
    for case in chosen:
        results = [measure(case, mode) for mode in modes]
        print(f"{case.name:42}" + "".join(f"{time:10.1f}{' *'[calls == 0]}" for time, calls in results), flush=True)
        for mode, (time, _) in zip(modes[1:], results[1:], strict=True):
            shares[mode] += [results[0][0] / time] * case.is_large_and_plain
    print("* with no library call")
    for mode, speeds in shares.items():
        if speeds:
            print(f"{mode}: {statistics.median(speeds):.0%} of {modes[0]}, the median of {len(speeds)} large matmuls")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", help="only the cases whose names contain one of these")
    parser.add_argument("--modes", default="library,generated,auto")
    args = parser.parse_args()
    modes = args.modes.split(",")
    if unknown := set(modes) - set(MODES):
        parser.error(f"unknown modes: {', '.join(unknown)}")
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    torch.backends.cuda.matmul.allow_tf32 = True
    chosen = [case for case in cases() if not args.words or any(word in case.name for word in args.words)]
    for mode in modes:
        compile_together(chosen, mode)
    report(chosen, modes)


if __name__ == "__main__":
    main()
