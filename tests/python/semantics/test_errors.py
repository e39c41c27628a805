"""Errors come at the call, as in eager, except that a pending index that is bad is reported when its result is read."""

import pytest
import torch
import torch.nn.functional as F

import bide
from harness import assert_generated, over_cases

MISTAKES = {
    "broadcast": lambda x: x + x[:3, :2],
    "matmul": lambda x: x @ x,
    "cat": lambda x: torch.cat([x, x.t()]),
    "dim": lambda x: x.sum(2),
    "repeated_dim": lambda x: x.sum((0, 0)),
    "view": lambda x: x.t().view(-1),
    "in_place_shape": lambda x: x[0].add_(x),
    "in_place_dtype": lambda x: x.long().add_(0.5),
    "out_dtype": lambda x: torch.sin(x, out=x.long()),
    "bool_subtraction": lambda x: (x > 0) - (x > 1),
    "no_kernel": lambda x: x & x,
    "integer_mean": lambda x: x.long().mean(),
    "integer_softmax": lambda x: x.long().softmax(0),
    "matmul_dtypes": lambda x: x @ x.t().double(),
    "float_index": lambda x: x.index_select(0, x[0]),
    "empty_max": lambda x: x[:0].amax(0),
    "self_overlap": lambda x: x[0].expand(4, 6).add_(1),
    "partial_overlap": lambda x: x[1:].copy_(x[:-1]),
    "overflow": lambda x: x.to(torch.int8).fill_(300),
    "half_overflow": lambda x: x.half().masked_fill(x > 0, 1e9),
    "negative_power": lambda x: x.long() ** -1,
    "norm_shape": lambda x: F.layer_norm(x, (5,)),
}


@over_cases(MISTAKES)
def test_a_mistake_raises_what_eager_raises_and_harms_nothing(native, case):
    x = native.sample(4, 6)
    with pytest.raises((RuntimeError, IndexError, ValueError)) as theirs:
        case(x + 1)
    with native.scope():
        y = x + 1
        with pytest.raises(theirs.type) as ours:
            case(y)
        z = y * 2
    assert (ours.type, str(ours.value)) == (theirs.type, str(theirs.value))
    assert torch.equal(z, (x + 1) * 2)


def test_a_reused_node_still_checks_its_scalar(native):
    x = native.sample(4, dtype=torch.int8)
    with native.scope():
        for value in [1, 2, 3]:
            x.fill_(value)
            bide.sync()
        with pytest.raises(RuntimeError, match="overflow"):
            x.fill_(300)
    assert x.tolist() == [3] * 4


def test_a_reused_node_still_checks_overlap(native):
    a, b = native.sample(8), native.sample(8)
    with native.scope():
        for _ in range(3):
            a[1:].add_(b[:-1])
            bide.sync()
        with pytest.raises(RuntimeError, match="single memory location"):
            a[1:].add_(a[:-1])


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_closes_the_scope_and_keeps_earlier_writes(native, error):
    x = native.sample(8)
    want = x + 1

    @native.scope()
    def interrupted():
        x.add_(1)
        raise error

    with pytest.raises(error):
        interrupted()
    assert torch.equal(x * 1, want)
    assert bide.metrics()["recorded_ops"] == 1


BAD_INDICES = {
    "index": lambda x, index: x[index],
    "index_select": lambda x, index: x.index_select(0, index),
    "gather": lambda x, index: x.gather(0, index[:, None]),
    "scatter": lambda x, index: x.scatter(0, index[:, None], 1.0),
    "index_add": lambda x, index: x.index_add(0, index, x[:3]),
    "index_put": lambda x, index: x.index_put((index,), x[0]),
    "nll_loss": lambda x, index: F.nll_loss(x[:3], index),
}


@pytest.mark.parametrize("op", BAD_INDICES)
@pytest.mark.parametrize("bad", [4, -5, 2**40])
def test_a_bad_index_raises_at_the_read_and_harms_nothing_else(backend, op, bad):
    x, index = backend.sample(4, 4), torch.tensor([0, bad, 1], device=backend.device)
    want = (x * 2).tolist()
    with backend.scope():
        affected = BAD_INDICES[op](x, index * 1) + 1
        unaffected = x * 2
        with pytest.raises(IndexError, match=op):
            affected.tolist()
        assert unaffected.tolist() == want
        assert (x + x).tolist() == want
    assert bide.metrics()["kernel_launches"] > 0


@over_cases(BAD_INDICES)
@pytest.mark.parametrize("bad", [4, -5, 2**40])
def test_a_ready_bad_index_on_the_cpu_raises_at_the_call(case, bad):
    x = torch.randn(4, 4)
    with pytest.raises((IndexError, RuntimeError)) as theirs:
        case(x, torch.tensor([0, bad, 1]))
    with bide.scope("cpu", compile="always"):
        case(x + 1, torch.tensor([0, 2, 1])).tolist()
        assert_generated()
        with pytest.raises(theirs.type) as ours:
            case(x + 1, torch.tensor([0, bad, 1]))
    assert str(ours.value) == str(theirs.value)


def test_a_bad_index_names_its_line_at_a_waiting_sync(backend):
    x, index = backend.sample(4, 4), torch.tensor([9], device=backend.device)
    line = BAD_INDICES["index"].__code__.co_firstlineno
    with backend.scope():
        result = BAD_INDICES["index"](x, index * 1)
        with pytest.raises(IndexError, match=rf"test_errors\.py\D+{line}\b"):
            bide.sync(wait=True)
    assert result.shape == (1, 4)


def test_a_bad_index_is_silent_if_its_result_was_dropped(backend):
    x, index = backend.sample(4, 4), torch.tensor([9], device=backend.device)
    with backend.scope():
        x.index_select(0, index * 1)
        y = x * 2
        bide.sync(wait=True)
    assert torch.equal(y, x * 2)


@pytest.mark.parametrize("policy", ["auto", "never"])
def test_a_bad_index_raises_under_every_policy(native, policy):
    x, index = native.sample(4, 4), torch.tensor([9], device=native.device)
    with native.scope(compile=policy), pytest.raises(IndexError):
        (x + 1)[index].tolist()
