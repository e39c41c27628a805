"""Times bide.ops.replicate in a scope, as a share of a plain copy's bandwidth.

The last column is the backward pass against CUB's segmented sum, called once for each row.
"""

import functools

import torch
from torch import Tensor

import bide
from bide.ops import replicate, replicate_backward
from kernels import DEVICE, GPU, copy_bandwidth, seconds_of

BYTES = (512 if GPU else 32) << 20


def lengths_of(kind: str, count: int, columns: int) -> Tensor:
    weights = torch.ones(count, dtype=torch.float64)
    if kind == "skewed":
        weights = torch.arange(1.0, count + 1, dtype=torch.float64).pow(-2)[torch.randperm(count)]
    lengths = (weights / weights.sum() * columns).long()
    lengths[lengths.argmax()] += columns - lengths.sum()
    return lengths


def sum_each_row(gradient: Tensor, offsets: Tensor) -> list[Tensor]:
    """For one dimension on CUDA, PyTorch calls cub::DeviceSegmentedReduce."""
    return [torch.segment_reduce(row, "sum", offsets=offsets, unsafe=True) for row in gradient]


def report(dtype: torch.dtype, batch: int, count: int, kind: str, copy: float) -> None:
    columns = BYTES // dtype.itemsize // batch
    bins = lengths_of(kind, count, columns).cumsum(0).int().to(DEVICE)
    x = torch.randn(batch, count, dtype=dtype, device=DEVICE)
    gradient = torch.randn(batch, columns, dtype=dtype, device=DEVICE)
    with bide.scope(compile="always"):
        forward = seconds_of(functools.partial(replicate, x, bins, columns))
        backward = seconds_of(functools.partial(replicate_backward, gradient, bins))
    moved = gradient.nbytes + x.nbytes + bins.nbytes
    line = f"{dtype!s:15}{batch:6}{count:9} {kind:7}{moved / forward / copy:8.0%}{moved / backward / copy:9.0%}"
    if batch > 1:
        offsets = torch.nn.functional.pad(bins, (1, 0))
        line += f"{seconds_of(functools.partial(sum_each_row, gradient, offsets)) / backward:11.1f}x"
    print(line, flush=True)


def main() -> None:
    torch.manual_seed(0)
    copy = copy_bandwidth()
    print(f"a copy moves {copy / 1e9:.0f} GB/s, and each output has {BYTES >> 20} MB")
    print(f"{'':15}{'batch':>6}{'bins':>9}{'':8}{'forward':>8}{'backward':>9}{'against CUB':>12}")
    for dtype in (torch.bfloat16, torch.float32):
        for batch, count in ((1, 64), (64, 64), (64, 4096), (64, 131072)):
            for kind in ("even", "skewed"):
                report(dtype, batch, count, kind, copy)


if __name__ == "__main__":
    main()
