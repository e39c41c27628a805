"""Learning a step's ops takes little memory, and a step is not cut where that would store what autograd has saved."""

import pytest
import torch
import torch.nn.functional as F

import bide
from harness import LOOSE, over_cases, sample

ROWS = 4096
WORDS = 3000


def peak_of(backend, action):
    bide.empty_cache()
    bide.reset_metrics()
    if backend.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    before = bide.memory_stats(backend.device)["live_bytes"]
    result = action()
    return result, bide.memory_stats(backend.device)["peak_bytes"] - before


LARGE = {
    "product": lambda x, w, labels: x @ w.T,
    "broadcast": lambda x, w, labels: x[:, None, :3] - w[None, :1000, :3],
    "transposed": lambda x, w, labels: (x @ w.T).T.exp(),
    "sliced": lambda x, w, labels: (x @ w.T).view(8, -1, WORDS)[:, :-1].clone(),
    "loss": lambda x, w, labels: F.cross_entropy(x @ w.T, labels, reduction="none"),
}


@over_cases(LARGE)
def test_a_large_op_is_learned_from_small_ones(native, case):
    inputs = [t.to(native.device) for t in (sample(ROWS, 8) / 4, sample(WORDS, 8), torch.randint(WORDS, (ROWS,)))]
    want = case(*inputs)
    with native.scope():
        got, peak = peak_of(native, lambda: case(*inputs))
        assert bide.metrics()["flushes"] == 0
    assert peak < ROWS * WORDS
    assert got.stride() == want.stride()
    torch.testing.assert_close(got, want, **LOOSE)


def test_a_large_op_with_a_mistake_raises_eagers_error(native):
    x, weight = native.sample(ROWS, WORDS), native.sample(WORDS + 1, 8)
    with native.scope(), pytest.raises(RuntimeError, match=f"{ROWS}x{WORDS} and {WORDS + 1}x8"):
        x @ weight


def slopes(x, weight):
    y = (x @ weight).tanh().sum()
    (first,) = torch.autograd.grad(y, x, create_graph=True)
    (second,) = torch.autograd.grad(first[:, 0].sum(), x, create_graph=True)
    return (first * second).square().mean()


@pytest.mark.parametrize("descends", [True, False], ids=["with a last backward pass", "without"])
def test_derivatives_in_a_loss_do_not_end_the_step(backend, descends):
    def loop(x, weight):
        losses = []
        for _ in range(3):
            loss = slopes(x.requires_grad_(), weight.requires_grad_())
            losses.append((loss.detach(), torch.autograd.grad(loss, weight) if descends else ()))
        return losses

    backend.check(loop, sample(16, 2), sample(2, 8) / 4, **LOOSE)
    assert bide.metrics()["flushes"] == 3


def labelled(x, weight, labels, mask_of):
    states = (x @ weight.requires_grad_()).tanh()
    rows = mask_of(labels).nonzero()[:, 0]
    loss = states[rows].square().mean()
    return rows, loss.detach(), torch.autograd.grad(loss, weight)


MASKS = {
    "of the labels": (lambda labels: labels >= 0, 1),
    "of a view": (lambda labels: ((labels > -2) & (labels != 1))[3::2], 1),
    "of labels that the step writes": (lambda labels: labels.sub_(1) >= 0, 2),
    "of floats": (lambda labels: (labels / 3).sin() > 0, 2),
}


@over_cases(MASKS)
def test_finding_the_labelled_rows_leaves_the_forward_pass_pending(backend, case):
    mask_of, flushes = case
    inputs = sample(4096, 8), sample(8, 512) / 4, torch.randint(-3, 3, (64,))
    backend.compare(lambda *inputs: labelled(*inputs, mask_of), *inputs, **LOOSE)
    assert bide.metrics()["flushes"] == flushes
