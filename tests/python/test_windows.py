"""Resampling, sliding windows, scans and selection."""

import pytest
import torch
import torch.nn.functional as F

from harness import EXACT, over_cases, over_dtypes, sample, whole

RESAMPLING = {
    "nearest": lambda x: F.interpolate(x, scale_factor=2),
    "nearest_down": lambda x: F.interpolate(x, (4, 2)),
    "nearest_exact": lambda x: F.interpolate(x, (16, 4), mode="nearest-exact"),
    "linear": lambda x: F.interpolate(x[0], 13, mode="linear"),
    "bilinear": lambda x: F.interpolate(x, scale_factor=1.7, mode="bilinear"),
    "bilinear_corners": lambda x: F.interpolate(x, (11, 5), mode="bilinear", align_corners=True),
    "bicubic": lambda x: F.interpolate(x, (12, 7), mode="bicubic"),
    "trilinear": lambda x: F.interpolate(x[None], (4, 9, 3), mode="trilinear"),
    "adaptive_average": lambda x: F.adaptive_avg_pool2d(x, (3, 5)),
}
WINDOWS = {
    "reflect": lambda x: F.pad(x, (3, 1, 0, 2), "reflect"),
    "replicate": lambda x: F.pad(x, (3, 1, 0, 2), "replicate"),
    "unfold": lambda x: x.unfold(2, 3, 2) * 2,
    "patches": lambda x: F.unfold(x, (3, 2), dilation=(1, 2), padding=1, stride=(2, 3)),
}


@over_cases(RESAMPLING | WINDOWS)
def test_forward_and_backward(backend, case):
    backend.check_gradients(case, sample(2, 3, 8, 8), rtol=1e-4, atol=1e-5)


def test_an_infinite_gradient_reaches_only_the_inputs_that_were_read(backend):
    def gradient(x, upstream):
        return torch.autograd.grad(F.interpolate(x.requires_grad_(), scale_factor=2), x, upstream)

    upstream = torch.ones(1, 1, 8)
    upstream[..., 3] = torch.inf
    backend.check(gradient, sample(1, 1, 4), upstream, **EXACT)


@over_dtypes(torch.float32, torch.int32)
def test_short_scans(backend, dtype):
    backend.check(lambda x: (x.cumsum(0), x.cumsum(1), x[:, :5].cumprod(1)), whole(7, 40, dtype=dtype), **EXACT)


def test_one_value_through_a_mask(backend):
    def assign(x):
        x[x > 0] = 5
        x[:, x[0] < 0] = -1
        return x.index_put((x[:, 0] > 0,), x.new_ones(()), accumulate=True)

    backend.check(assign, sample(6, 9), **EXACT)


@pytest.mark.parametrize("k", [1, 2, 3, 5, 8])
@pytest.mark.parametrize("largest", [True, False])
@over_dtypes(torch.float32, torch.bfloat16)
def test_top_k_orders_equal_elements_as_eager_does(native, k, largest, dtype):
    x = whole(300, 16, dtype=dtype)
    x[::7, 3] = torch.nan
    x[::5, 1] = -0.0
    run = native.check if native.device == "cuda" else native.compare
    run(lambda x: [(x + x).topk(k, dim, largest, ordered) for dim in (0, 1) for ordered in (True, False)], x, **EXACT)
