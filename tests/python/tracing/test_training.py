"""Whole training steps: their results, and the reuse of what earlier steps recorded."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bide
from harness import EXACT, LOOSE, assert_generated, assert_same, over_cases, programs_built, sample

WARM_UP_STEPS = 5


def network(device):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 4)).to(device)


def train(model, optimizer, x, labels, steps, learning_rate=None):
    """Returns the losses, and the metrics of each step."""
    losses, metrics = [], []
    for step in range(steps):
        bide.reset_metrics()
        if learning_rate:
            optimizer.param_groups[0]["lr"] = learning_rate(step)
        optimizer.zero_grad()
        losses.append(F.cross_entropy(model(x), labels))
        losses[-1].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        bide.sync()
        metrics.append(bide.metrics())
    return losses, metrics


def train_both_ways(backend, make_optimizer, steps, **options):
    """Checks the training against eager's, and returns the metrics of each step."""
    theirs, ours = network(backend.device), network(backend.device)
    batch = backend.sample(12, 8), torch.randint(4, (12,), device=backend.device)
    want, _ = train(theirs, make_optimizer(theirs.parameters()), *batch, steps, **options)
    with backend.scope():
        got, metrics = train(ours, make_optimizer(ours.parameters()), *batch, steps, **options)
    assert_same((got, list(ours.parameters())), (want, list(theirs.parameters())), **LOOSE)
    assert_generated()
    return metrics


OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
    "adamw": lambda parameters: torch.optim.AdamW(parameters, 0.01, foreach=False),
    "adamw_foreach": lambda parameters: torch.optim.AdamW(parameters, 0.01, foreach=True),
    "amsgrad_foreach": lambda parameters: torch.optim.Adam(parameters, 0.01, amsgrad=True, foreach=True),
    "rmsprop_foreach": lambda parameters: torch.optim.RMSprop(parameters, 0.001, centered=True, foreach=True),
}


@over_cases(OPTIMIZERS)
def test_a_steady_step_is_one_graph_that_is_all_reused(native, case):
    for step in train_both_ways(native, case, WARM_UP_STEPS + 3)[WARM_UP_STEPS:]:
        assert (programs_built(step), step["flushes"]) == (0, 1)
        assert step["reused_nodes"] == step["recorded_ops"] > step["kernel_launches"]


@pytest.mark.parametrize("optimizer", ["sgd", "adamw_foreach"])
def test_a_changing_learning_rate_compiles_nothing(backend, optimizer):
    metrics = train_both_ways(backend, OPTIMIZERS[optimizer], 9, learning_rate=lambda step: 0.02 / (step + 1))
    for step in metrics[WARM_UP_STEPS:]:
        assert programs_built(step) == 0
        assert step["reused_nodes"] == step["recorded_ops"]


def test_second_derivative(backend):
    def program(x):
        (slope,) = torch.autograd.grad(x.sin().square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    backend.check(program, sample(17).requires_grad_())


def test_inference_mode(backend):
    backend.check(torch.inference_mode()(lambda x: (x + 1).mul_(2)[1:]), sample(5, 3), **EXACT)


FOREACH = {
    "scalar": lambda xs, ys: (torch._foreach_add(xs, 2), torch._foreach_div_(ys, 4)),
    "scalar_list": lambda xs, ys: torch._foreach_mul(xs, [2, 3]),
    "list": lambda xs, ys: (torch._foreach_sub(xs, ys, alpha=2), torch._foreach_maximum_(xs, ys)),
    "unary": lambda xs, ys: (torch._foreach_exp(xs), torch._foreach_neg_(xs), torch._foreach_zero_(ys)),
    "ternary": lambda xs, ys: (torch._foreach_addcmul_(xs, ys, ys, 0.5), torch._foreach_lerp_(xs, ys, 0.1)),
    "norm": lambda xs, ys: (torch._foreach_norm(xs), torch._foreach_norm(ys, 1)),
    "copy": lambda xs, ys: torch._foreach_copy_(xs, [y.half() for y in ys]),
}


@over_cases(FOREACH)
def test_foreach(backend, case):
    backend.check(lambda a, b, c, d: case([a, b], [c, d]), sample(3, 5), sample(40), sample(3, 5), sample(40))


@pytest.mark.parametrize("poison", [1.0, torch.inf, torch.nan])
def test_unscaling_finds_overflow(backend, poison):
    def program(gradient, found, inverse):
        torch._amp_foreach_non_finite_check_and_unscale_([gradient], found, inverse)

    backend.check(program, torch.tensor([2.0, poison, -8.0]), torch.zeros(1), torch.tensor(0.25), **EXACT)
