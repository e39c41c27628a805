"""Resampling and sliding windows."""

import torch
import torch.nn.functional as F

from harness import EXACT, over_cases, sample

RESAMPLING = {
    "nearest": lambda x: F.interpolate(x, scale_factor=2),
    "nearest_down": lambda x: F.interpolate(x, (4, 2)),
    "nearest_exact": lambda x: F.interpolate(x, (16, 4), mode="nearest-exact"),
    "linear": lambda x: F.interpolate(x[0], 13, mode="linear"),
    "bilinear": lambda x: F.interpolate(x, scale_factor=1.7, mode="bilinear"),
    "bilinear_corners": lambda x: F.interpolate(x, (11, 5), mode="bilinear", align_corners=True),
    "bicubic": lambda x: F.interpolate(x, (12, 7), mode="bicubic"),
    "trilinear": lambda x: F.interpolate(x[None], (4, 9, 3), mode="trilinear"),
    "nearest_by_32": lambda x: F.interpolate(x[:1], scale_factor=32) / 32,
    "bilinear_by_much": lambda x: F.interpolate(x[:1], (130, 97), mode="bilinear") / 16,
    "bicubic_corners_by_much": lambda x: F.interpolate(x[:1], (3, 70), mode="bicubic", align_corners=True) / 4,
    "wide_average": lambda x: F.adaptive_avg_pool2d(x.repeat(1, 1, 4, 9), (2, 3)),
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
