"""An op with no rule waits in the graph, unless its shapes or its errors depend on values."""

import pytest
import torch
import torch.nn.functional as F

import bide
from harness import LOOSE, needs_cuda, over_cases, sample, with_gradients

DEFERRED = {
    "order": lambda x: (x.median(1), x.kthvalue(2), x.mode(), x.cummax(0), x.topk(9)),
    "linear_algebra": lambda x: (torch.linalg.qr(x), torch.linalg.slogdet(x), torch.linalg.inv_ex(x), x.matrix_exp()),
    "triangular": lambda x: torch.linalg.solve_triangular(x + 30 * torch.eye(16, device=x.device), x, upper=True),
    "grouped": lambda x: torch._grouped_mm(
        x, torch.stack([x, -x]), torch.arange(8, 17, 8, dtype=torch.int32, device=x.device)
    ),
}


@over_cases(DEFERRED)
@pytest.mark.parametrize("policy", ["always", "never"])
def test_one_graph(native, case, policy):
    native.compare(lambda x: case(x / 4), sample(16, 16), compile=policy, rtol=1e-3, atol=1e-3)
    assert bide.metrics()["flushes"] == 1


def test_an_lstm_on_the_cpu_is_in_the_graph():
    lstm, x = torch.nn.LSTM(8, 8, 2), sample(5, 3, 8)

    def gradients():
        return torch.autograd.grad(lstm(x * 2)[0].square().sum(), list(lstm.parameters()))

    with bide.scope("cpu", compile="always"):
        got = gradients()
    assert bide.metrics()["flushes"] == 1
    torch.testing.assert_close(got, gradients(), **LOOSE)


@needs_cuda
@pytest.mark.parametrize("replacement", [False, True])
def test_multinomial_draws_as_in_eager(replacement):
    weights = torch.rand(4, 50, device="cuda")

    def draws():
        torch.manual_seed(1)
        return [(weights * 2).multinomial(count, replacement) + 1 for count in (1, 5)], torch.rand(3, device="cuda")

    with bide.scope("cuda", compile="always"):
        got = draws()
    assert bide.metrics()["flushes"] == 1
    torch.testing.assert_close(got, draws(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "factor", [torch.linalg.cholesky, lambda x: torch.linalg.cholesky_ex(x, check_errors=True)], ids=["plain", "ex"]
)
def test_an_error_that_depends_on_values_comes_at_the_call(native, factor):
    x = torch.eye(3, device=native.device)
    with native.scope():
        factor(x * 2)
        with pytest.raises(torch.linalg.LinAlgError):
            factor(x * -2)


def test_an_op_whose_numbers_keep_changing_stops_keeping_its_loop_from_compiling():
    x = sample(400)
    with bide.scope("cpu"):
        for k in range(1, 400):
            if k == 300:
                bide.reset_metrics()
            got = ((x * 2 + 1).kthvalue(k).values * 2 + 1).item()
    assert got == pytest.approx(x.kthvalue(399).values.item() * 4 + 3)
    assert bide.metrics()["kernel_launches"] >= 100


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_binary_cross_entropy(backend, reduction):
    def loss(p, target):
        return F.binary_cross_entropy(p, target, target.detach()[0], reduction=reduction)

    p = torch.rand(5, 7)
    backend.check(with_gradients(loss), p, torch.rand(5, 7), sample(35), **LOOSE)
    p[0, :2] = torch.tensor([0, 1])
    backend.check(loss, p, torch.rand(5, 7), **LOOSE)


@pytest.mark.parametrize("policy", ["always", "never"])
@pytest.mark.parametrize("wrong", [1.5, torch.nan])
def test_what_is_no_probability_is_reported(backend, policy, wrong):
    p = torch.full((3,), 0.5, device=backend.device)
    with pytest.raises(RuntimeError, match="between 0 and 1"), backend.scope(compile=policy):
        F.binary_cross_entropy(p + wrong, p).item()
