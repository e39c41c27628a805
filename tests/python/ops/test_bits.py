"""The 8-bit floats, and storages that are seen as several dtypes."""

import itertools

import pytest
import torch

import bide
from harness import EXACT, over_dtypes, sample

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2]
VIEWED = [torch.uint8, torch.int16, torch.float32, torch.int32, torch.int64, torch.float64]


@over_dtypes(*FLOAT8)
def test_every_code_widens(backend, dtype):
    codes = torch.arange(256).to(torch.uint8)
    backend.check(lambda x: [x.view(dtype).to(to) for to in (torch.float32, torch.half, torch.bool)], codes, **EXACT)


@over_dtypes(*FLOAT8)
def test_rounding_at_and_beside_every_tie(backend, dtype):
    halves = (torch.arange(2**13, dtype=torch.int32) << 19).view(torch.float32)
    values = torch.cat([(halves.view(torch.int32) + step).view(torch.float32) for step in (-1, 0, 1)])
    backend.check(lambda x: x.to(dtype).view(torch.uint8), values[~values.isnan()], **EXACT)
    backend.check(lambda x: x.to(dtype).float(), torch.tensor([torch.nan, 1.0]), **EXACT)


@over_dtypes(*FLOAT8)
def test_scaling_fuses_round_a_scaled_matmul(native, dtype):
    def quantized(x, dtype):
        scale = x.abs().amax() / 448
        return (x / scale).to(dtype), scale

    def product(x, w):
        (a, a_scale), (b, b_scale) = quantized(x, dtype), quantized(w, torch.float8_e4m3fn)
        return torch._scaled_mm(a, b.t(), a_scale, b_scale, out_dtype=torch.float32).relu()

    if native.device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs 8-bit tensor cores")
    native.check(product, sample(16, 32), sample(48, 32), rtol=1e-2, atol=1e-2)
    assert (bide.metrics()["flushes"], bide.metrics()["library_calls"]) == (1, 1)


@over_dtypes(*FLOAT8)
def test_moves_and_fills(backend, dtype):
    def moves(x):
        small = x.to(dtype)
        return [t.float() for t in (torch.cat([small, small]), small.t().contiguous(), torch.full_like(small, 0.3))]

    backend.check(moves, sample(3, 5), **EXACT)


@pytest.mark.parametrize(("own", "other"), list(itertools.permutations(VIEWED, 2)), ids=str)
def test_reads_as_another_dtype(backend, own, other):
    def reads(x):
        seen = (x + 1).view(other)
        return [t.clone().view(torch.uint8) for t in (seen, seen[1:, 1::2], x.view(other).t().contiguous())]

    backend.check(reads, sample(3, 16, dtype=own), **EXACT)
    assert bide.metrics()["flushes"] == 1


@pytest.mark.parametrize(("own", "other"), list(itertools.permutations(VIEWED, 2)), ids=str)
def test_writes_as_another_dtype(backend, own, other):
    def writes(x, rows, new):
        before = x.clone()
        seen = x.view(other)
        seen[1:, 1::2] = 7
        seen[2:].index_copy_(0, rows, new[:, : seen.shape[1]])
        return before, x.clone()

    backend.check(writes, sample(4, 16, dtype=own), torch.tensor([1]), sample(1, 128, dtype=other).abs(), **EXACT)
    assert bide.metrics()["flushes"] == (1 if other.itemsize >= own.itemsize else 2)


def test_an_overlap_of_two_dtypes_is_refused_as_in_eager(native):
    x = native.sample(8, dtype=torch.int32)
    with native.scope(), pytest.raises(RuntimeError, match="single memory location"):
        x.add_(1)[2:6].copy_(x.view(torch.int64))
