"""Scatters that reduce, and bags of embeddings."""

import pytest
import torch
import torch.nn.functional as F

import bide
from harness import EXACT, LOOSE, SPECIAL_VALUES, over_cases, over_dtypes, sample, whole, with_gradients

pytestmark = pytest.mark.filterwarnings("ignore:index_reduce")


def reductions(kind, include_self):
    def run(x, places, source):
        results = [x.scatter_reduce(0, places, source, kind, include_self=include_self)]
        results.append(x.t().scatter_reduce(1, places.t()[:3], source.t(), kind, include_self=include_self))
        if kind != "sum":
            results.append(x.index_reduce(0, places[:, 0], source, kind, include_self=include_self))
        return *results, x[1:].scatter_reduce_(0, places, source, kind, include_self=include_self)

    return run


@pytest.mark.parametrize("include_self", [True, False])
@pytest.mark.parametrize("kind", ["amax", "amin"])
@over_dtypes(torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.int8, torch.uint8)
def test_extremes(backend, kind, include_self, dtype):
    x, source = sample(9, 8, dtype=dtype), sample(12, 8, dtype=dtype)
    if dtype.is_floating_point:
        source[:9, 0] = torch.tensor(SPECIAL_VALUES)
        source[3, 1] = -torch.nan
    backend.check(reductions(kind, include_self), x, torch.randint(7, (12, 8)), source, **EXACT)


@pytest.mark.parametrize("include_self", [True, False])
@pytest.mark.parametrize("kind", ["sum", "mean"])
def test_sums(backend, kind, include_self):
    backend.check(reductions(kind, include_self), whole(9, 8), torch.randint(7, (12, 8)), whole(12, 8))


@pytest.mark.parametrize("kind", ["sum", "mean", "amax"])
def test_gradients(backend, kind):
    backend.check_gradients(
        lambda x, at, source: x.scatter_reduce(0, at, source, kind, include_self=False),
        *(sample(5, 3), torch.randint(5, (8, 3)), sample(8, 3)),
        **LOOSE,
    )


def test_a_bad_place_is_reported(backend):
    x, places = backend.sample(4), torch.tensor([1, 3], device=backend.device)
    with pytest.raises(IndexError, match="scatter_reduce"), backend.scope():
        x.scatter_reduce(0, places + 1, x, "amax").tolist()


@pytest.mark.parametrize("options", [{}, {"padding_idx": 2}, {"include_last_offset": True}], ids=str)
@pytest.mark.parametrize("mode", ["sum", "mean", "max", "weighted"])
def test_bags(backend, mode, options):
    def bags(table, weights, ids, offsets):
        scales = weights if mode == "weighted" else None
        kind = "sum" if mode == "weighted" else mode
        return F.embedding_bag(ids, table * 2, offsets, mode=kind, per_sample_weights=scales, **options) * weights[0]

    inputs = sample(6, 8), sample(11), torch.randint(6, (11,)), torch.tensor([0, 3, 3, 4, 11])
    backend.compare(with_gradients(bags), *inputs, sample(40), **LOOSE)
    assert bide.metrics()["flushes"] == 1
    assert ("aten::_embedding_bag_backward" in bide.metrics()["fallback_ops"]) == (mode == "max")


def test_a_ready_bad_id_of_a_bag_is_reported_at_the_call():
    table = sample(6, 8)
    with bide.scope("cpu", compile="always"), pytest.raises(RuntimeError, match=r"(?i)index|idx"):
        F.embedding_bag(torch.tensor([1, 6]), table * 2, torch.tensor([0]))


def test_many_16_bit_additions_one_by_one(backend):
    index, values = torch.randint(64, (1024, 256)), whole(1024, 256, dtype=torch.bfloat16)
    backend.check(lambda x, i, v: x.scatter_add(1, i, v), values[:, :64].clone(), index, values, **EXACT)


@pytest.mark.parametrize("padding", [None, 2])
@pytest.mark.parametrize("mode", ["sum", "mean", "weighted"])
@pytest.mark.parametrize(("length", "dtype"), [(1, torch.int64), (5, torch.int64), (16, torch.int32)], ids=str)
def test_bags_of_one_length(backend, mode, padding, length, dtype):
    def bags(table, weights, ids):
        options = {"mode": "sum", "per_sample_weights": weights.detach()} if mode == "weighted" else {"mode": mode}
        return F.embedding_bag(ids, table, padding_idx=padding, **options) * weights[:, :1]

    ids = torch.randint(6, (7, length), dtype=dtype)
    ids[0] = 2
    backend.check_gradients(bags, sample(6, 24), sample(7, length), ids, **LOOSE)


@pytest.mark.parametrize("op", [torch._embedding_bag, torch._embedding_bag_forward_only], ids=["plain", "forward"])
@pytest.mark.parametrize("padding", [-1, 2])
@pytest.mark.parametrize("mode", [0, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_what_bags_keep_for_the_backward_pass(backend, op, padding, mode, dtype):
    def bags(table, ids):
        return op(table, ids, torch.arange(0, 12, 4, device=ids.device), mode=mode, padding_idx=padding)

    backend.check(bags, whole(6, 8, dtype=dtype), torch.randint(6, (12,)))


RANGES = {
    "a short last bag": lambda device: torch.arange(0, 11, 4, device=device),
    "a long last bag": lambda device: torch.arange(0, 6, 2, device=device),
    "changed": lambda device: torch.arange(0, 11, 1, device=device).clamp_(max=7),
    "part of a range": lambda device: torch.arange(0, 22, 1, device=device)[::2][:4],
}


@over_cases(RANGES)
def test_a_range_that_makes_unequal_bags(backend, case):
    ids = torch.randint(6, (11,))
    backend.compare(lambda table, ids: F.embedding_bag(ids, table * 2, case(ids.device)), sample(6, 8), ids, **LOOSE)


def test_a_bad_id_of_a_generated_bag_is_reported(backend):
    table, ids = backend.sample(6, 8), torch.tensor([[1, 5]], device=backend.device)
    with pytest.raises(IndexError, match="embedding_bag"), backend.scope():
        F.embedding_bag(ids + 1, table).tolist()


@pytest.mark.parametrize("least", [0, 200])
@pytest.mark.parametrize("weighted", [None, torch.float32, torch.float16, torch.int64], ids=str)
@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8], ids=str)
@pytest.mark.parametrize("pending", [False, True])
def test_bincount(backend, pending, dtype, weighted, least):
    def count(values, weights):
        return torch.bincount(values + 1 if pending else values, weights * 2 if weighted else None, least) + 1

    values = torch.randint(50, (300,), dtype=dtype)
    backend.compare(count, values, whole(300, dtype=weighted or torch.float32), **EXACT)
    is_generated = backend.device == "cuda" if pending else weighted is not None
    assert ("aten::bincount" not in bide.metrics()["fallback_ops"]) == is_generated
    # For a GPU, the greatest of so few values is worked out on the host.
    assert bide.metrics()["flushes"] == 1 + (pending and backend.device == "cpu")


def test_bincount_refuses_at_the_call_what_eager_does(native):
    good, negative = torch.tensor([[3, 0], [3, -1]], device=native.device)
    with native.scope():
        for values, least in [
            (negative, 0),
            (good - 1, 0),
            (good * 1.0, 0),
            (good[:1], 0),
            (good, -1),
            (good[None], 0),
        ]:
            with pytest.raises((RuntimeError, NotImplementedError), match=r"bincount|weights|minlength"):
                torch.bincount(values, good * 2.0, least)
