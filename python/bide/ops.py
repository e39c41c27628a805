"""Ops for mixtures of experts. They work in a scope, where they fuse with their neighbours, and outside one."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from bide import _C

__all__ = ["replicate", "replicate_backward", "replicate_forward"]

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.int16, torch.int32)
# The bins on a GPU that have been checked, each with its version and the columns.
_sound = WeakIdKeyDictionary()


def replicate(x: Tensor, bins: Tensor, columns: int, *, out: Tensor | None = None) -> Tensor:
    """Repeats `x[:, i]` over the columns from `bins[i - 1]` to `bins[i]`. Columns past the last bin are zero.

    Args:
        x: [batch, n], in float16, bfloat16, float32, int16 or int32.
        bins: int32 [n], the cumulative end of each bin. If it is pending, a mistake in it is reported late.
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
    return _apply(_Replicate, x, _checked(bins, columns), columns, out)


def replicate_forward(x: Tensor, bins: Tensor, out: Tensor) -> Tensor:
    """`replicate` into `out`, with the arguments of MegaBlocks' function of this name."""
    _check_matrix("out", out, bins)
    return replicate(x, bins, out.shape[1], out=out)


def replicate_backward(grad: Tensor, bins: Tensor, out: Tensor | None = None) -> Tensor:
    """The sum of `grad`, [batch, columns], over each bin: [batch, n]. Floats are summed in float32."""
    _check_matrix("grad", grad, bins)
    _check_out(out, grad, (len(grad), len(bins)))
    return _apply(_SumBins, grad, _checked(bins, grad.shape[1]), len(bins), out)


class _OverBins(torch.autograd.Function):
    """Each direction is the other's gradient."""

    op: ClassVar[Callable[[Tensor, Tensor, Tensor], None]]

    @classmethod
    def compute(cls, source: Tensor, bins: Tensor, width: int) -> Tensor:
        result = source.new_empty(len(source), width)
        cls.op(source, bins, result)
        return result

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, int], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])
        ctx.width = inputs[0].shape[1]


class _Replicate(_OverBins):
    op = torch.ops.bide.replicate.default

    @staticmethod
    def forward(x: Tensor, bins: Tensor, columns: int) -> Tensor:
        return _Replicate.compute(x, bins, columns)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _apply(_SumBins, grad, ctx.saved_tensors[0], ctx.width), None, None


class _SumBins(_OverBins):
    op = torch.ops.bide.replicate_backward.default

    @staticmethod
    def forward(grad: Tensor, bins: Tensor, bin_count: int) -> Tensor:
        return _SumBins.compute(grad, bins, bin_count)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _apply(_Replicate, grad, ctx.saved_tensors[0], ctx.width), None, None


def _apply(function: type[_OverBins], source: Tensor, bins: Tensor, width: int, out: Tensor | None = None) -> Tensor:
    if out is None:
        return (function.apply if source.requires_grad else function.compute)(source, bins, width)
    overlaps = any(torch._C._is_alias_of(out, read) for read in (source, bins))  # type: ignore[attr-defined]
    if overlaps or out.requires_grad or out.is_inference():
        return out.copy_(function.compute(source.detach(), bins, width))
    function.op(source.detach(), bins, out)
    torch.autograd.graph.increment_version(out)
    return out


def _checked(bins: Tensor, columns: int) -> Tensor:
    """Bins that are still pending are checked when they are computed, and others now."""
    if _C.is_pending(bins._cdata):
        return torch.ops.bide.check_bins.default(bins, columns)
    # A read waits for the GPU, so one is enough.
    remembers = bins.is_cuda and not bins.is_inference()
    if remembers and _sound.get(bins) == (bins._version, columns):
        return bins
    with _C.Eager():
        ends = bins.to("cpu", copy=True).tolist()
    start = 0
    for number, end in enumerate(ends):
        if end < start:
            raise ValueError(f"replicate: bins must not decrease, but bins[{number}] is {end}, after {start}")
        start = end
    if start > columns:
        raise ValueError(f"replicate: the last bin ends at {start}, past the {columns} columns")
    if remembers:
        _sound[bins] = bins._version, columns
    return bins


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
