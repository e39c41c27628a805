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
        lambda x, grad, bins: (
            replicate(x, bins, columns),
            replicate_backward(grad, bins),
            replicate(x, bins, columns) + 1,
        ),
        x,
        grad,
        bins_of(ends),
        **EXACT,
    )
    sums = [grad[:, start:end].double().sum(1) for start, end in zip([0, *ends], ends, strict=False)]
    want = by_loops(x, ends, columns), torch.stack(sums, 1).to(dtype), by_loops(x, ends, columns) + 1
    torch.testing.assert_close([value.cpu() for value in got], want, **EXACT)


LENGTHS = {
    "short": lambda: torch.randint(0, 5, (20_000,)),
    "long": lambda: torch.randint(0, 9000, (12,)),
    "powers of two": lambda: 2 ** torch.randint(0, 13, (100,)),
    "one holds nearly all": lambda: torch.tensor([3, 0, 0, 70_001, 1, 2]),
    "mostly empty": lambda: (torch.rand(50_000) < 0.001) * 900,
}


@over_cases(LENGTHS)
@over_dtypes(torch.bfloat16, torch.float32, torch.int16)
@pytest.mark.parametrize(("batch", "tail"), [(1, 0), (5, 3001), (700, 8)])
def test_long_rows_outside_a_scope(native, case, dtype, batch, tail):
    if batch > 5 and native.device == "cpu":
        pytest.skip("a large batch matters only to the GPU's kernels")
    lengths = case().to(native.device)
    bins, total = lengths.cumsum(0).int(), int(lengths.sum())
    x = native.sample(batch, len(bins), dtype=dtype)
    grad = torch.randint(-3, 4, (batch * (total + tail) + 1,), device=native.device).to(dtype)[1:].view(batch, -1)
    want = torch.nn.functional.pad(x.repeat_interleave(lengths, 1), (0, tail))
    assert torch.equal(replicate(x, bins, total + tail), want)
    running = torch.nn.functional.pad(grad.long().cumsum(1), (1, 0))
    sums = running[:, bins.long()] - running[:, bins - lengths]
    assert torch.equal(replicate_backward(grad, bins), sums.to(dtype))


def test_the_second_derivative(native):
    x, bins = native.sample(2, 3).requires_grad_(), bins_of([2, 2, 5], native.device)
    (gradient,) = torch.autograd.grad(replicate(x, bins, 6).square().sum(), x, create_graph=True)
    assert torch.autograd.grad(gradient.sum(), x)[0].tolist() == [[4, 0, 6]] * 2


def route(experts, weights):
    """As MegaBlocks does."""
    _, order = experts.sort(stable=True)
    counts = torch.histc(experts, 8, 0, 7) if experts.is_cuda else (experts[:, None] == torch.arange(8)).sum(0)
    spread = replicate(weights, counts.cumsum(0).int(), len(experts))
    return order, spread * weights[0].repeat_interleave(counts, output_size=len(experts))


def test_routing_needs_no_flush(native):
    native.compare(route, torch.randint(8, (5000,), dtype=torch.int32), sample(2, 8))
    assert bide.metrics()["flushes"] == 1
    assert set(bide.metrics()["fallback_ops"]) <= (set() if native.device == "cuda" else {"aten::sort"})


@pytest.mark.parametrize("compile", ["always", "never"])
@pytest.mark.parametrize("ends", [[2, 1, 3], [-1, 1, 3], [1, 2, 4]])
def test_a_mistake_in_pending_bins_is_named_late(native, compile, ends):
    with native.scope(compile=compile):
        y = replicate(native.sample(2, 3), bins_of(ends, native.device) + 0, 3)
        with pytest.raises(ValueError, match="bins must not decrease, nor end past the columns"):
            y.tolist()


@pytest.mark.parametrize("repeats", [[2, -1, 2], [1, 1, 2], [1, 1, 0]])
def test_a_mistake_in_pending_repeats_is_named_late(native, repeats):
    with native.scope():
        y = native.sample(3).repeat_interleave(torch.tensor(repeats, device=native.device) + 0, output_size=3)
        with pytest.raises(ValueError, match="must add up to output_size"):
            y.tolist()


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
    torch.testing.assert_close(y, (x.repeat_interleave(512, 1) * gate).tanh())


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
