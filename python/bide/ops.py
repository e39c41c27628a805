"""Ops for mixtures of experts. They work in a scope, where they fuse with their neighbours, and outside one."""

from typing import Any

import torch
from torch import Tensor

__all__ = ["replicate", "replicate_backward", "replicate_forward"]

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.int16, torch.int32)


def replicate(x: Tensor, bins: Tensor, columns: int, *, out: Tensor | None = None) -> Tensor:
    """Repeats `x[:, i]` over the columns from `bins[i - 1]` to `bins[i]`. Columns past the last bin are zero.

    Args:
        x: [batch, n], in float16, bfloat16, float32, int16 or int32.
        bins: int32 [n], the cumulative end of each bin. It is read, to be checked.
        columns: the result is [batch, columns].
        out: receives the result, which then has no gradient.
    """
    _check_matrix("x", x, bins)
    if isinstance(columns, bool) or not isinstance(columns, int):
        raise TypeError(f"replicate: columns must be an integer, not {type(columns).__name__}")
    if columns < 0:
        raise ValueError(f"replicate: columns is {columns}, but cannot be negative")
    if x.shape[1] != len(bins):
        raise ValueError(f"replicate: x has {x.shape[1]} columns, but there are {len(bins)} bins")
    _check_out(out, x, (len(x), columns))
    owners = _owners(bins, columns)
    return _Replicate.apply(x, owners) if out is None else out.copy_(_spread(x.detach(), owners))


def replicate_forward(x: Tensor, bins: Tensor, out: Tensor) -> Tensor:
    """`replicate` into `out`, with the arguments of MegaBlocks' function of this name."""
    _check_matrix("out", out, bins)
    return replicate(x, bins, out.shape[1], out=out)


def replicate_backward(grad: Tensor, bins: Tensor, out: Tensor | None = None) -> Tensor:
    """The sum of `grad`, [batch, columns], over each bin: [batch, n]. Floats are summed in float32."""
    _check_matrix("grad", grad, bins)
    _check_out(out, grad, (len(grad), len(bins)))
    sums = _sum_bins(grad, _owners(bins, grad.shape[1]), len(bins))
    return sums if out is None else out.copy_(sums.detach())


class _Replicate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, owners: Tensor) -> Tensor:
        ctx.save_for_backward(owners)
        ctx.bin_count = x.shape[1]
        return _spread(x, owners)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _sum_bins(grad, ctx.saved_tensors[0], ctx.bin_count), None


def _owners(bins: Tensor, columns: int) -> Tensor:
    """The bin of each column. The columns past the last bin are in one more."""
    start = 0
    for number, end in enumerate(bins.tolist()):
        if end < start:
            raise ValueError(f"replicate: bins must not decrease, but bins[{number}] is {end}, after {start}")
        start = end
    if start > columns:
        raise ValueError(f"replicate: the last bin ends at {start}, past the {columns} columns")
    return torch.searchsorted(bins.contiguous(), torch.arange(columns, device=bins.device), right=True)


def _spread(x: Tensor, owners: Tensor) -> Tensor:
    return torch.nn.functional.pad(x, (0, 1)).index_select(1, owners)


def _sum_bins(grad: Tensor, owners: Tensor, bin_count: int) -> Tensor:
    wide = grad.float() if grad.is_floating_point() else grad.int()
    sums = wide.new_zeros(len(grad), bin_count + 1).index_add_(1, owners, wide)
    return sums[:, :-1].to(grad.dtype, memory_format=torch.contiguous_format, copy=True)


def _check_matrix(name: str, matrix: Tensor, bins: Tensor) -> None:
    for label, tensor, rank, dtypes in ((name, matrix, 2, _DTYPES), ("bins", bins, 1, (torch.int32,))):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"replicate: {label} must be a tensor, not {type(tensor).__name__}")
        if tensor.dim() != rank:
            raise ValueError(f"replicate: {label} must be {rank}-d, not {tensor.dim()}-d")
        if tensor.dtype not in dtypes:
            raise TypeError(f"replicate: {label} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")
    if bins.device != matrix.device:
        raise ValueError(f"replicate: {name} is on {matrix.device}, but bins is on {bins.device}")


def _check_out(out: Tensor | None, like: Tensor, shape: tuple[int, int]) -> None:
    if out is not None and (out.shape, out.dtype, out.device) != (shape, like.dtype, like.device):
        raise ValueError(
            f"replicate: out must be {list(shape)}, {like.dtype}, on {like.device}, "
            f"not {list(out.shape)}, {out.dtype}, on {out.device}"
        )
