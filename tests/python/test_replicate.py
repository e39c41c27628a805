import pytest
import torch

import bide
from bide.ops import replicate, replicate_backward, replicate_forward
from harness import EXACT, assert_generated, over_cases, over_dtypes, sample, whole

BINS = {
    "even": ([3, 6, 9], 9),
    "empty_bins_and_a_tail": ([0, 0, 4, 4, 5, 5], 8),
    "skewed": ([1, 300, 301], 301),
}


def by_loops(x, ends, columns):
    result = x.new_zeros(len(x), columns)
    for i, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        result[:, start:end] = x[:, i, None]
    return result


def bins_of(ends, device="cpu"):
    return torch.tensor(ends, dtype=torch.int32, device=device)


@over_cases(BINS)
@over_dtypes(torch.float16, torch.bfloat16, torch.float32, torch.int16, torch.int32)
def test_both_directions(backend, case, dtype):
    ends, columns = case
    x, grad = sample(3, len(ends), dtype=dtype), whole(3, columns, dtype=dtype)
    got, _ = backend.check(
        lambda x, grad, bins: (replicate(x, bins, columns), replicate_backward(grad, bins)),
        x,
        grad,
        bins_of(ends),
        **EXACT,
    )
    sums = [grad[:, start:end].double().sum(1) for start, end in zip([0, *ends], ends, strict=False)]
    want = by_loops(x, ends, columns), torch.stack(sums, 1).to(dtype)
    torch.testing.assert_close([value.cpu() for value in got], want, **EXACT)


def test_the_gradient_is_summed_in_float32(backend):
    x = torch.ones(1, 1, dtype=torch.bfloat16, device=backend.device, requires_grad=True)
    bins = bins_of([1024], backend.device)
    with backend.scope():
        replicate(x, bins, 1030).sum().backward()
    assert_generated()
    assert x.grad.item() == 1024


def test_forward_fuses_with_its_consumer(native):
    x, bins, gate = native.sample(8, 64), bins_of(range(512, 32769, 512), native.device), native.sample(8, 32768)
    with native.scope():
        y = (replicate(x, bins, 32768) * gate).tanh()
    assert_generated()
    assert bide.memory_stats(native.device)["planned_bytes"] < 1.5 * y.nbytes


@pytest.mark.parametrize(("batch", "ends", "columns"), [(0, [1, 2], 3), (2, [0, 0], 0), (2, [], 3)])
def test_empty_shapes(native, batch, ends, columns):
    def both(x, bins):
        y = replicate(x.requires_grad_(), bins, columns)
        return y, torch.autograd.grad(y.sum(), x)

    (y, _), _ = native.compare(both, sample(batch, len(ends)), bins_of(ends))
    assert y.tolist() == [[0] * columns] * batch


def test_out_forms(native):
    def both(x, bins, wide, narrow):
        assert replicate_forward(x, bins, wide) is wide
        assert replicate_backward(wide, bins, narrow) is narrow
        return narrow

    x = whole(2, 3)
    got, _ = native.check(both, x, bins_of([2, 2, 5]), sample(2, 6), sample(2, 3))
    assert torch.equal(got.cpu(), x * torch.tensor([2, 0, 3]))


X, GOOD = torch.ones(2, 3), bins_of([1, 2, 3])
MISTAKES = {
    "x must be 2-d": (X[0], GOOD, 3),
    "bins must be 1-d": (X, GOOD[None], 3),
    "x must be torch.float16 or": (X.double(), GOOD, 3),
    "bins must be torch.int32, not torch.int64": (X, GOOD.long(), 3),
    "bins must be a tensor": (X, [1, 2, 3], 3),
    "bins is on meta": (X, GOOD.to("meta"), 3),
    "there are 2 bins": (X, GOOD[:2], 3),
    r"bins\[1\] is 1, after 2": (X, bins_of([2, 1, 3]), 3),
    r"bins\[0\] is -1": (X, bins_of([-1, 1, 3]), 3),
    "ends at 3, past the 2 columns": (X, GOOD, 2),
    "cannot be negative": (X, GOOD, -1),
    "must be an integer": (X, GOOD, 3.0),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    with pytest.raises((TypeError, ValueError), match=message):
        replicate(*MISTAKES[message])


def test_a_wrong_out_is_left_alone():
    out = torch.ones(2, 4)
    with pytest.raises(ValueError, match=r"out must be \[2, 3\]"):
        replicate_backward(X, GOOD, out)
    assert out.tolist() == [[1] * 4] * 2
