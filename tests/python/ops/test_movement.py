"""Ops that move elements about: factories, joins, padding, indexing and pooling."""

import pytest
import torch
import torch.nn.functional as F

from harness import EXACT, LOOSE, assert_generated, over_cases, over_dtypes, sample, whole, with_gradients

FACTORIES = {
    "constants": lambda x: (torch.zeros_like(x), torch.ones_like(x.t()), x.new_full((3, 2), 7)),
    "arange": lambda x: (torch.arange(3, 17, 2, device=x.device) + x, torch.arange(7.0, device=x.device) * x),
    "eye": lambda x: torch.eye(5, 7, dtype=x.dtype, device=x.device) * x,
}
SHAPES = {
    "cat": lambda x: (torch.cat([x, x + 1]), torch.cat([x[:, :2], x[:, :0], x], 1)),
    "cat_promotes": lambda x: torch.cat([x, x > 0, x.double()]),
    "stack": lambda x: (torch.stack([x, -x]), torch.stack([x, x * 2, x], -1)),
    "triangles": lambda x: (x.triu(), x.triu(2), x.tril(-1)),
    "flip": lambda x: (x.flip(0), x.flip(0, 1)),
    "roll": lambda x: (x.roll(2, 1), x.roll((-1, 9), (0, 1)), x.roll(3)),
    "repeat": lambda x: x.repeat(2, 1, 3),
    "contiguous": lambda x: (x.t().contiguous(), x.t().reshape(-1), x[::2, 1::3].clone()),
    "narrow_copy": lambda x: x.narrow_copy(1, 2, 3),
    "constant_pad": lambda x: (F.pad(x, (1, 2, 0, 3), value=5), F.pad(x, (-1, 2))),
    "diag_embed": lambda x: x.diag_embed(1),
    "block_diag": lambda x: torch.block_diag(x, x[:2]),
    "pixel_shuffle": lambda x: (
        F.pixel_shuffle(x[:4, :6].unflatten(1, (2, 3)), 2),
        F.pixel_unshuffle(x[None, :4, :6], 2),
    ),
}


@over_cases(FACTORIES | SHAPES)
@over_dtypes(torch.float32, torch.bfloat16, torch.int64)
def test_shape_op(backend, case, dtype):
    backend.check(case, sample(5, 7, dtype=dtype), **EXACT)


@over_dtypes(torch.float32, torch.bfloat16)
def test_fractional_arange_rounds_as_in_eager(backend, dtype):
    backend.compare(lambda x: torch.arange(0.1, 9, 0.13, dtype=dtype, device=x.device) * x, sample(1), **EXACT)


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
@pytest.mark.parametrize("dims", [1, 2, 3])
def test_padding(backend, mode, dims):
    backend.check(lambda x: F.pad(x, (1, 2) * dims, mode), sample(2, 2, *[4] * dims), **EXACT)


VIEWS = {
    "slice": lambda x: x[1:4, ::2] * 2,
    "select": lambda x: x[2] * x[3],
    "diagonal": lambda x: x.diagonal(1) * 2,
    "expand": lambda x: x[:, None].expand(5, 3, 7) * 2,
    "split": lambda x: torch.mul(*x[:4].chunk(2)),
    "unbind": lambda x: sum(x.unbind(1)),
}


@over_cases(VIEWS)
def test_gradient_of_a_view(backend, case):
    backend.check_gradients(case, sample(5, 7))


# `rows` repeats itself and `distinct` does not: a plain write through a repeated index has no defined winner.
INDEXING = {
    "index_select": lambda x, rows, distinct: (x.index_select(0, rows), x.index_select(1, rows.int())),
    "index": lambda x, rows, distinct: (x[rows], x[:, rows - 5], x[rows, rows], x[rows[:, None], distinct]),
    "separated_indices": lambda x, rows, distinct: x.view(5, 2, 3)[rows, :, rows % 3],
    "gather": lambda x, rows, distinct: x.gather(1, rows.expand(4, 6)),
    "take": lambda x, rows, distinct: x.t().take(rows * 7 - 3),
    "scatter": lambda x, rows, distinct: x.scatter(1, distinct.expand(5, 3), -x),
    "scatter_value": lambda x, rows, distinct: x.scatter_(0, rows[None], 9),
    "scatter_add": lambda x, rows, distinct: x.scatter_add(1, rows.expand(5, 6), x),
    "index_put": lambda x, rows, distinct: x.index_put_((distinct,), x[:3] * 2),
    "index_put_accumulate": lambda x, rows, distinct: x.index_put((rows, rows), x[0], accumulate=True),
    "index_add": lambda x, rows, distinct: x.index_add(1, rows, x, alpha=2),
    "index_copy": lambda x, rows, distinct: x.index_copy(0, distinct, x[2:]),
    "index_fill": lambda x, rows, distinct: x.index_fill_(1, rows, 7),
}


@over_cases(INDEXING)
@over_dtypes(torch.float32, torch.bfloat16, torch.int64)
def test_indexing(backend, case, dtype):
    backend.check(case, whole(5, 6, dtype=dtype), torch.tensor([4, 0, 2, 2, 4, 1]), torch.tensor([3, 0, 4]), **EXACT)


def test_every_update_of_one_element_counts(backend):
    index = torch.zeros(3000, dtype=torch.int64)
    backend.check(lambda x, index: x.new_zeros(2).index_add_(0, index, x), torch.ones(3000), index, **EXACT)


@pytest.mark.parametrize("padding", [None, 2])
def test_embedding(backend, padding):
    backend.check_gradients(
        lambda table, ids: F.embedding(ids, table, padding), sample(5, 12), torch.randint(5, (3, 7))
    )


POOLS = {
    "max": lambda x: F.max_pool2d(x, 2),
    "max_overlapping": lambda x: F.max_pool2d(x, 3, 2, 1),
    "max_ceil": lambda x: F.max_pool2d(x, (3, 2), 2, ceil_mode=True),
    "average": lambda x: F.avg_pool2d(x, 2),
    "average_padded": lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
    "global_average": lambda x: F.adaptive_avg_pool2d(x, 1),
}


@over_cases(POOLS)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["nchw", "nhwc"])
def test_pooling(backend, case, layout):
    x = whole(2, 4, 7, 8).contiguous(memory_format=layout)
    if backend.device != "cuda" or layout != torch.channels_last or case is not POOLS["average_padded"]:
        backend.check_gradients(case, x)
        return
    # Eager's CUDA kernel for this gradient forgets the padding, so the CPU's is the judge.
    upstream = sample(case(x).numel())
    with backend.scope():
        got = with_gradients(case)(x.cuda(), upstream.cuda())
    assert_generated()
    torch.testing.assert_close(got, with_gradients(case)(x, upstream), check_device=False)


def test_one_value_through_a_mask(backend):
    def assign(x):
        x[x > 0] = 5
        x[:, x[0] < 0] = -1
        return x.index_put((x[:, 0] > 0,), x.new_ones(()), accumulate=True)

    backend.check(assign, sample(6, 9), **EXACT)


@over_dtypes(torch.float32, torch.float64, torch.bfloat16, torch.uint8)
@pytest.mark.parametrize("columns", [7, 32, 67])
def test_lanes_in_a_fixed_pattern(native, dtype, columns):
    def moves(x):
        patterns = [x.flip(1), x[:, ::2], x[:, 1::3], x.repeat_interleave(2, 1), x.roll(3, 1), x[:, ::4].flip(1)]
        return [t + 1 for pattern in patterns for t in (pattern, F.pad(pattern, (3, 2)))]

    native.check(moves, sample(5, columns, dtype=dtype))


@pytest.mark.parametrize("dim", [0, 1])
def test_a_large_scatter_loses_no_addition_to_another_thread(native, dim):
    ones, places = torch.ones(512, 512), torch.randint(3, (512, 512))
    native.check(lambda x, places: x.scatter_add(dim, places, x), ones, places, **EXACT)


LARGE_PIECES = {
    "cat": lambda x: torch.cat([x.sin(), x[..., :300], x.flip(0)], -1),
    "roll": lambda x: x.roll((3, -1, 2000), (2, 0, -1)),
    "roll by a whole row": lambda x: x.roll((700, 5), (2, 1)),
    "flat roll": lambda x: x.roll(-77),
    "repeat": lambda x: x.repeat(2, 1, 2, 3),
    "glu": lambda x: torch.ops.aten.glu_backward(x[..., 1:351], x, -1),
    "glu of channels": lambda x: torch.ops.aten.glu_backward(x[:, :50], x, 1),
}


@over_cases(LARGE_PIECES)
def test_large_pieces_are_stored_apart(native, case):
    native.check(lambda x: (case(x), case(x * 2) + 1), sample(4, 100, 700), **LOOSE)


@pytest.mark.parametrize("shape", [(700, 400), (4, 7, 100, 100)], ids=str)
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_a_large_likelihoods_gradient_that_nothing_reads(native, shape, reduction):
    def loss(x, classes):
        return F.nll_loss(
            x, classes, torch.arange(1.0, shape[1] + 1, device=x.device), ignore_index=2, reduction=reduction
        )

    x, classes = sample(*shape), torch.randint(shape[1], (shape[0], *shape[2:]))
    native.check(with_gradients(loss), x, classes, sample(classes.numel()), **LOOSE)
