"""Attention written by hand, whose scores a GPU's kernels compute again and again and never store."""

import pytest
import torch
import torch.nn.functional as F

import bide
from harness import EXACT, over_cases, over_dtypes, sample, whole, with_gradients

HALVES = {"rtol": 2e-2, "atol": 2e-2}


@pytest.fixture(autouse=True)
def _generated(gpu, monkeypatch):
    monkeypatch.setenv("BIDE_GENERATE_MATMULS", "always")


def heads(queries, keys, width, dtype=torch.bfloat16):
    """As a projection leaves them, with the heads of a token side by side."""
    return [(sample(2, length, 2, width, dtype=dtype) / 3).transpose(1, 2) for length in (queries, keys, keys)]


def distances(scores):
    queries, keys = (torch.arange(length, device=scores.device) for length in scores.shape[-2:])
    return queries[:, None] - keys


def attention(modify=lambda scores: scores, normalize=lambda scores: scores.softmax(-1)):
    def attend(q, k, v):
        return normalize(modify(q @ k.transpose(-1, -2) / q.size(-1) ** 0.5)) @ v

    return attend


@pytest.fixture
def check(gpu):
    def compare(function, *inputs, **tolerance):
        gpu.compare(function, *inputs, **{**HALVES, **tolerance})
        assert bide.metrics()["library_calls"] == 0

    return compare


VARIANTS = {
    "plain": attention(),
    "causal": attention(lambda s: s.masked_fill(distances(s) < 0, -torch.inf)),
    "a window": attention(lambda s: torch.where(distances(s).abs() < 40, s, torch.finfo(s.dtype).min)),
    "a soft cap": attention(lambda s: (s / 2).tanh() * 2),
    "linear biases": attention(lambda s: s - distances(s).abs().to(s.dtype) / 16),
    "softmax in float32": attention(normalize=lambda s: s.softmax(-1, torch.float32).to(s.dtype)),
    "no softmax": attention(normalize=lambda s: s.sigmoid() / 8),
}


@over_cases(VARIANTS)
def test_forward_and_backward(check, case):
    check(with_gradients(case), *heads(48, 80, 16), sample(2 * 2 * 48 * 16) / 2)


@pytest.mark.parametrize(
    ("queries", "keys", "width"), [(32, 32, 8), (49, 49, 24), (150, 70, 64), (136, 136, 128)], ids=str
)
def test_sizes(check, queries, keys, width):
    inputs = [x[:1] for x in heads(queries, keys, width, torch.float16)]
    check(with_gradients(attention()), *inputs, sample(2 * queries * width) / 2, rtol=4e-3, atol=4e-3)


def test_dropout_draws_eagers_mask(check):
    dropping = attention(normalize=lambda s: F.dropout(s.softmax(-1), 0.25))
    check(with_gradients(dropping), *heads(48, 64, 16), sample(2 * 2 * 48 * 16) / 2)


def test_a_bias_gets_its_gradient(check):
    def biased(q, k, v, bias):
        return attention(lambda s: s + bias)(q, k, v)

    check(with_gradients(biased), *heads(48, 64, 16), sample(2, 48, 64, dtype=torch.bfloat16), sample(3072) / 2)


@over_dtypes(torch.bfloat16, torch.float16)
def test_scores_and_weights_are_rounded_as_in_eager(check, dtype):
    """The scores are too large for the dtype to hold exactly, and all sums are exact in float32."""

    def attend(q, k, v):
        return (q @ k.mT).remainder(4) @ v

    check(attend, *(whole(2, 64, 16, dtype=dtype) * scale + 1 for scale in (20, 20, 0)), **EXACT)


def test_weights_that_are_held_are_stored(check):
    def attend(q, k, v):
        weights = (q @ k.mT).softmax(-1)
        return weights @ v, weights

    check(attend, *heads(48, 64, 16))


def test_a_row_with_nothing_to_see_is_nan(check):
    check(attention(lambda s: s.masked_fill(distances(s) < 8, -torch.inf)), *heads(40, 40, 16))


def test_the_nearest_of_many_points(check):
    check(lambda x, y: (x @ y.T).max(1), *(whole(count, 16, dtype=torch.bfloat16) for count in (100, 200)), **EXACT)


def test_no_memory_holds_the_scores(gpu, check):
    inputs = [sample(1, 512, 8, dtype=torch.bfloat16) / 3 for _ in range(3)]
    check(with_gradients(attention()), *inputs, sample(512 * 8))
    assert bide.memory_stats(gpu.device)["planned_bytes"] < 512 * 512 // 2


def test_scores_that_rise_along_a_row_do_not_overflow(check):
    check(attention(lambda s: s.float() - distances(s) * 50, lambda s: s.softmax(-1).bfloat16()), *heads(40, 96, 16))


def test_scores_too_many_for_32_bit_indices(gpu):
    if gpu.device != "cuda":
        pytest.skip("the simulator would take hours")
    inputs = [gpu.sample(130, 4096, 16, dtype=torch.bfloat16) / 3 for _ in range(3)]
    with gpu.scope():
        got = VARIANTS["causal"](*inputs)
    assert bide.metrics()["library_calls"] == 0
    torch.testing.assert_close(got[-1:], VARIANTS["causal"](*(x[-1:] for x in inputs)), **HALVES)
