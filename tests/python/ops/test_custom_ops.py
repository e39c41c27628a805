"""Ops from torch.library: those written in Python, and torchvision's compiled ones."""

import ctypes

import numpy as np
import pytest
import torch
import torchvision

import bide

calls = []
settings = {"scale": 1.0}


@torch.library.custom_op("bide_tests::scale_and_count", mutates_args={"total"})
def scale_and_count(x: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
    calls.append(settings["scale"])
    total.add_(x.detach())
    return x * settings["scale"]


scale_and_count.register_fake(lambda x, total: torch.empty_like(x))


@torch.library.custom_op("bide_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    calls.append("cube")
    return x * x * x


cube.register_autograd(
    lambda context, grad: grad * 3 * cube(context.saved_tensors[0]) / context.saved_tensors[0],
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@torch.library.custom_op("bide_tests::through_pointer", mutates_args=())
def through_pointer(x: torch.Tensor) -> torch.Tensor:
    copy = torch.empty_like(x)
    source, target = x.data_ptr(), copy.data_ptr()
    copy.zero_()
    ctypes.memmove(target, source, x.nbytes // 2)
    return copy


@torch.library.custom_op("bide_tests::through_numpy", mutates_args=())
def through_numpy(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.sin(x.numpy()))


@torch.library.custom_op("bide_tests::nested", mutates_args=())
def nested(x: torch.Tensor) -> torch.Tensor:
    return through_pointer(x + 1) + cube(x)


def steady_metrics(backend, step, steps=8):
    with backend.scope():
        for _ in range(steps):
            bide.reset_metrics()
            result = step()
            bide.sync()
    return result, bide.metrics()


def test_python_runs_once_at_each_call_and_its_ops_fuse(backend):
    x, total = backend.sample(64), torch.zeros(64, device=backend.device)
    calls.clear()

    def step():
        results = []
        for settings["scale"] in (2.0, 3.0, 5.0):
            results.append(scale_and_count(x.sin(), total))
        return results[0] + results[2]

    result, metrics = steady_metrics(backend, step)
    assert calls == [2, 3, 5] * 8
    torch.testing.assert_close((result, total), (x.sin() * 7, x.sin() * 24))
    assert (metrics["flushes"], metrics["kernel_launches"], metrics["fallback_ops"]) == (1, 1, {})


def test_a_replayed_backward_pass_still_runs_the_python(native):
    x = (native.sample(64).abs() + 1).requires_grad_()
    calls.clear()
    (grad,), metrics = steady_metrics(native, lambda: torch.autograd.grad(cube(x * 2).exp2().log2().sum(), x))
    assert calls == ["cube"] * 16
    assert metrics["flushes"] == 1
    torch.testing.assert_close(grad, torch.autograd.grad(cube(x * 2).exp2().log2().sum(), x)[0], equal_nan=True)


@pytest.mark.parametrize("op", [through_pointer, through_numpy, nested], ids=["pointer", "numpy", "nested"])
def test_python_that_reaches_memory_sees_pending_values(op):
    x = torch.randn(64)
    want = op(x * 2) + 1
    with bide.scope("cpu", compile="always"):
        got = [op(x * 2) + 1 for _ in range(3)]
    torch.testing.assert_close(got, [want] * 3)
    assert bide.metrics()["kernel_launches"] > 0


def test_an_exception_comes_at_the_call_and_ends_the_watch(native):
    with native.scope():
        with pytest.raises(RuntimeError, match="size"):
            scale_and_count(native.sample(3), native.sample(4))
        x = native.sample(4)
        bide.reset_metrics()
        np.ones(1).sum()
        x.sin()
        assert bide.metrics()["recorded_ops"] == 1


def test_a_compiled_op_with_a_fake_kernel_waits_in_the_graph(backend):
    image = backend.sample(1, 2, 8, 8).requires_grad_()
    boxes = torch.tensor([[0, 1, 1, 6, 5.0]], device=backend.device)

    def step():
        pooled = torchvision.ops.roi_align(image.tanh(), boxes + 0.25, 3)
        return pooled, torch.autograd.grad(pooled.square().sum(), image)

    result, metrics = steady_metrics(backend, step)
    torch.testing.assert_close(result, step())
    assert metrics["flushes"] == 1
    assert metrics["fallback_ops"]["torchvision::roi_align"] == 1


def test_a_compiled_op_whose_sizes_depend_on_values_runs_at_the_call(native):
    boxes = torch.tensor([[0, 0, 2, 2.0]] * 3, device=native.device)
    steps, scores = (torch.arange(3.0, device=native.device) for _ in range(2))
    with native.scope():
        kept = [len(torchvision.ops.nms(boxes + steps[:, None] * apart, scores, 0.5)) for apart in (0, 5, 0, 5)]
    assert kept == [1, 3, 1, 3]
