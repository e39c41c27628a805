"""An op runs under the global settings of its call, whatever they are by the time of the flush."""

import pytest
import torch

import bide
from harness import EXACT, needs_cuda, sample


def test_the_default_dtype_is_that_of_the_call(native):
    def program(x):
        torch.set_default_dtype(torch.float64)
        try:
            return x / 3, x.sin(), x.lgamma()
        finally:
            torch.set_default_dtype(torch.float32)

    native.compare(program, torch.arange(1, 9))


def test_the_denormal_mode_is_that_of_the_call():
    tiny = torch.full((64,), 1e-30)
    with bide.scope("cpu", compile="always"):
        kept = tiny * 1e-10
        torch.set_flush_denormal(True)
        flushed = tiny * 1e-10
        torch.set_flush_denormal(False)
    assert (kept.count_nonzero(), flushed.count_nonzero()) == (64, 0)


@needs_cuda
def test_tf32_is_that_of_the_call():
    def products(x):
        exact = x @ x
        torch.backends.cuda.matmul.allow_tf32 = True
        rough = x @ x
        torch.backends.cuda.matmul.allow_tf32 = False
        return exact, rough

    x = sample(256, 256).cuda()
    with bide.scope(compile="always"):
        got = products(x)
    assert not torch.equal(*got)
    torch.testing.assert_close(got, products(x), **EXACT)


@pytest.mark.parametrize("precision", ["highest", "high"])
def test_the_precision_is_that_of_the_call(native, precision):
    a, b = native.sample(512, 512), native.sample(512, 512)
    exact = a.double() @ b.double()
    try:
        with native.scope():
            torch.set_float32_matmul_precision(precision)
            with bide.eager():
                want = a @ b
            got = a @ b
            torch.set_float32_matmul_precision("high" if precision == "highest" else "highest")
    finally:
        torch.set_float32_matmul_precision("highest")
    assert 0.1 < (got - exact).norm() / (want - exact).norm() < 10
