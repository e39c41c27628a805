"""Reductions, softmax, norms and losses against eager."""

import pytest
import torch
import torch.nn.functional as F

import bide
from harness import EXACT, FLOATS, INTEGERS, LOOSE, over_cases, over_dtypes, sample, whole


@pytest.mark.parametrize("dims", [0, 1, 2, (0, 1), (0, 2), (1, 2), (0, 1, 2)], ids=str)
def test_each_set_of_dims(backend, dims):
    backend.check(lambda x: (x.sum(dims), x.amax(dims, keepdim=True), x.amin(dims), x.mean(dims)), sample(5, 6, 7))


@over_dtypes(*FLOATS, *INTEGERS, torch.bool)
def test_each_dtype(backend, dtype):
    def reduce(x):
        return x.sum(1), x[:, :3].prod(1), x.amax(0), x.min(), x.any(1), x.all(0), x.count_nonzero(1), x.aminmax(dim=1)

    backend.check(reduce, whole(6, 19, dtype=dtype), **EXACT)


@over_dtypes(torch.float32, torch.bfloat16, torch.int64)
def test_ties_go_to_the_first_index(backend, dtype):
    backend.check(lambda x: (x.argmax(1), x.argmin(0), x.argmax(), x.max(1), x.min(0)), whole(9, 70, dtype=dtype))


def test_nan_and_infinity(backend):
    x = whole(5, 40)
    x[0, 7], x[0, 30], x[1, 3], x[2], x[3, 0], x[3, 1] = (
        torch.nan,
        torch.nan,
        torch.inf,
        -torch.inf,
        torch.inf,
        -torch.inf,
    )
    backend.check(lambda x: (x.sum(1), x.nansum(1), x.amax(1), x.amin(1), x.max(1), x.argmin(1), x.softmax(1)), x)


def test_empty_reduction_gives_the_identity(backend):
    backend.compare(lambda x: (x.sum(1), x.prod(1), x.mean(1), x.any(1), x.all(1), x.sum(0)), sample(3, 0))


@over_dtypes(torch.bfloat16, torch.float16)
def test_half_precision_sums_accumulate_in_float32(backend, dtype):
    backend.check(lambda x: (x.sum(1), x.mean(1), x.sum(1, dtype=torch.float32)), torch.ones(2, 5000, dtype=dtype))


def test_a_long_sum_keeps_its_precision(native):
    # One running total would be several percent off.
    native.check(lambda x: (x.sum(), x.view(-1, 2).sum(0)), torch.full((1 << 23,), 0.1), rtol=1e-4, atol=0)


def test_variance_survives_a_large_mean(backend):
    backend.check(lambda x: x.var(1), sample(4, 300) + 1e4, rtol=1e-3, atol=0)


STATISTICS = {
    "var": lambda x: (x.var(1), x.var(0, correction=0), x.var()),
    "std": lambda x: (x.std(1, keepdim=True), x.std()),
    "var_mean": lambda x: (torch.var_mean(x, 1), torch.std_mean(x, 0)),
    "norms": lambda x: [torch.linalg.vector_norm(x, order, 1) for order in (0, 1, 2, 3, torch.inf, -torch.inf)],
    "dot": lambda x: x[0].dot(x[1]),
}


@over_cases(STATISTICS)
@over_dtypes(torch.float32, torch.float64)
def test_statistics(backend, case, dtype):
    backend.check(case, sample(6, 33, dtype=dtype))


@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.parametrize("function", [F.softmax, F.log_softmax], ids=lambda function: function.__name__)
def test_softmax(backend, function, dim):
    backend.check_gradients(lambda x: function(x, dim), 20 * sample(3, 5, 37), **LOOSE)


@over_dtypes(torch.float64, torch.bfloat16, torch.float16)
def test_softmax_in_other_dtypes(backend, dtype):
    backend.check(lambda x: (x.softmax(-1), x.softmax(-1, dtype=torch.float32)), sample(5, 37, dtype=dtype))


NORMS = {
    "layer": (lambda x, w, b: F.layer_norm(x, (33,), w, b), (2, 5, 33), (33,), (33,)),
    "layer_over_two_dims": (lambda x: F.layer_norm(x, (5, 8)), (3, 5, 8)),
    "rms": (lambda x, w: F.rms_norm(x, (33,), w), (7, 33), (33,)),
    "group": (lambda x, w, b: F.group_norm(x, 2, w, b), (3, 6, 4, 5), (6,), (6,)),
    "batch": (lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True), (3, 6, 4, 5), (6,), (6,)),
    "instance": (lambda x: F.instance_norm(x), (3, 4, 11)),
}


@over_cases(NORMS)
def test_norm_and_its_gradients(backend, case):
    function, *shapes = case
    backend.check_gradients(function, *(sample(*shape) for shape in shapes), **LOOSE)


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["nchw", "nhwc"])
def test_batch_norm_and_its_running_statistics(backend, training, layout):
    inputs = sample(3, 8, 4, 5).contiguous(memory_format=layout), sample(8), sample(8).abs(), sample(8), sample(8)
    backend.check(lambda *inputs: F.batch_norm(*inputs, training=training, momentum=0.3), *inputs, **LOOSE)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("loss", [F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss], ids=lambda f: f.__name__)
def test_regression_loss(backend, loss, reduction):
    backend.check_gradients(lambda x, y: loss(x, y, reduction=reduction), sample(6, 11), sample(6, 11), **LOOSE)


CROSS_ENTROPY = {
    "mean": {},
    "sum": {"reduction": "sum"},
    "none": {"reduction": "none"},
    "ignored": {"ignore_index": 2},
    "smoothed": {"label_smoothing": 0.1},
}


@over_cases(CROSS_ENTROPY)
def test_cross_entropy(backend, case):
    labels = torch.tensor([0, 2, 12, 2, 5, 7])
    backend.check_gradients(lambda x, y: F.cross_entropy(x, y, **case), sample(6, 13), labels, **LOOSE)


def test_cross_entropy_of_images_with_class_weights(backend):
    def loss(x, labels, weights):
        return F.cross_entropy(x, labels, weights.float())

    backend.check_gradients(loss, sample(2, 3, 4, 5), torch.randint(3, (2, 4, 5)), torch.tensor([1, 2, 5]), **LOOSE)


def test_a_long_sum_beside_three_coordinates(backend):
    backend.check(lambda a, b: ((a[:, None] - b) * 2).sum(1), whole(9, 3), whole(200, 3), **EXACT)


@over_dtypes(*FLOATS)
@pytest.mark.parametrize("function", [torch.sin, torch.exp, torch.erf, lambda x: x.atan2(x + 1), lambda x: x % 0.3])
def test_a_long_reduction_of_a_math_function(backend, dtype, function):
    """On the CPU such a loop takes several registers at a time."""
    backend.check(lambda x: function(x).amax(1), sample(40, 301, dtype=dtype), **LOOSE)
    backend.check(lambda x: function(x).mean(1), sample(3, 1001, dtype=dtype), **LOOSE)


@pytest.mark.parametrize(
    ("shape", "dim"), [((40, 24), 0), ((1100, 9), 0), ((3, 300, 16), 1), ((2, 19, 12, 12), 1)], ids=str
)
@pytest.mark.parametrize("function", [F.softmax, F.log_softmax], ids=lambda function: function.__name__)
def test_a_softmax_down_the_columns_of_a_small_matrix_is_one_launch(gpu, function, shape, dim):
    x = 10 * sample(*shape)
    gpu.check(lambda x: 2 * function(x + 1, dim), x, **LOOSE)
    assert bide.metrics()["kernel_launches"] == 1
    gpu.check_gradients(lambda x: function(x, dim), x, **LOOSE)


def test_a_loop_that_reads_other_columns_results_stays_apart(gpu):
    gpu.check(lambda x: (x - x.amax(0).flip(0), x / x.square().sum(0)[:, None]), sample(24, 24), **LOOSE)
