"""Products of a few rows, and attention for one query, which a GPU's kernels do without a library."""

import pytest
import torch
import torch.nn.functional as F

import bide
from harness import EXACT, LOOSE, over_cases, over_dtypes, sample, whole, with_gradients

HALVES = {"rtol": 2e-2, "atol": 2e-2}
PRODUCTS = {
    "one row": lambda x, w, b: F.linear(x[:1], w),
    "three rows": lambda x, w, b: F.linear(x, w, b),
    "scaled": lambda x, w, b: torch.addmm(b, x, w.T, beta=2, alpha=0.5),
    "an ignored bias": lambda x, w, b: torch.addmm(b / 0, x, w.T, beta=0),
    "unaligned": lambda x, w, b: F.linear(x[:, 3:], w[1:, 3:], b[1:]),
    "in place": lambda x, w, b: b[None].addmm_(x[:1], w.T),
}


def assert_no_library(backend, calls=1):
    assert bide.metrics()["library_calls"] == (0 if backend.runs_gpu_kernels else calls)
    assert bide.metrics()["fallback_ops"] == {}


@over_cases(PRODUCTS)
@over_dtypes(torch.float32, torch.bfloat16)
def test_products_of_a_few_rows(backend, case, dtype):
    backend.compare(case, *(whole(*shape, dtype=dtype).sign() for shape in [(3, 136), (130, 136), (130,)]), **EXACT)
    assert_no_library(backend)


def test_a_gated_pair_is_one_kernel(backend):
    def gated(x, gate, up):
        return F.silu(F.linear(x, gate)) * F.linear(x, up)

    backend.check(gated, whole(1, 128), whole(144, 128), whole(144, 128))
    assert bide.metrics()["kernel_launches"] == 1
    assert_no_library(backend, calls=2)


def masks_of(batch, length):
    some = (torch.arange(length) % 3 != 0).expand(batch, 1, 1, length).clone()
    none_in_first = some.clone()
    none_in_first[0] = False
    return {"no mask": None, "some": some, "none seen": none_in_first, "bias": sample(1, 4, 1, length)}


@pytest.mark.parametrize(("mask", "key_heads"), [*((name, 4) for name in masks_of(1, 1)), ("no mask", 2)])
@over_dtypes(torch.float16, torch.bfloat16)
def test_attention_for_one_query(backend, mask, key_heads, dtype):
    inputs = [sample(2, heads, length, 32, dtype=dtype) / 2 for heads, length in [(4, 1), *[(key_heads, 40)] * 2]]
    if (bias := masks_of(2, 40)[mask]) is not None:
        inputs.append(bias.to(dtype) if bias.is_floating_point() else bias)
    backend.compare(lambda *x: F.scaled_dot_product_attention(*x, enable_gqa=key_heads != 4), *inputs, **HALVES)
    assert_no_library(backend)


def test_attention_over_a_growing_cache(backend):
    def decode(queries, keys):
        cache, outputs = keys[:, :, :5], []
        for position in range(5, 16):
            cache = torch.cat([cache, keys[:, :, position : position + 1]], 2)
            outputs.append(F.scaled_dot_product_attention(queries[position], cache, cache.tanh(), scale=0.3))
            bide.sync()
        return outputs

    backend.compare(decode, sample(16, 1, 2, 1, 16), sample(1, 2, 16, 16), **LOOSE)
    assert_no_library(backend, calls=11)


def test_one_query_keeps_the_library_if_it_needs_a_gradient(backend):
    inputs = [sample(1, 2, length, 16) for length in (1, 9, 9)]
    backend.compare(with_gradients(F.scaled_dot_product_attention), *inputs, sample(32), **LOOSE)
    assert bide.metrics()["library_calls"] == 2


@pytest.mark.parametrize("rows", [1, 3])
def test_a_norm_and_the_products_that_read_it_are_one_launch(gpu, rows):
    def project(x, scale, *weights):
        normalized = x * x.square().mean(-1, keepdim=True).add(1e-6).rsqrt() * scale
        return [F.linear(normalized, weight) for weight in weights]

    gpu.check(project, sample(rows, 256), sample(256), *(sample(size, 256) / 16 for size in (256, 128, 136)), **LOOSE)
    assert bide.metrics()["kernel_launches"] == 1


def test_a_norm_that_is_held_is_computed_once(gpu):
    def project(x, weight):
        normalized = F.layer_norm(x, (128,))
        return normalized, F.linear(normalized, weight)

    gpu.check(project, sample(1, 128), sample(128, 128) / 16, **LOOSE)
    assert bide.metrics()["kernel_launches"] == 2


def test_small_kernels_of_changing_sizes_share_a_launch(gpu):
    def steps(x, y):
        results = []
        for length in range(3, 1500, 130):
            results.append((x[:length].sin(), y[: 2 * length].flip(0)))
            bide.sync()
        return results

    gpu.check(steps, sample(1500), sample(3000, dtype=torch.float64))
    assert bide.metrics()["kernel_launches"] == 12
