"""An optimizer whose step runs on a shadow calls the same ops, and has the same state."""

import functools

import pytest
import torch
from torch import nn, optim

import bide
from harness import EXACT, assert_same, over_cases

STEPS = 8
OPTIMIZERS = {
    "SGD": optim.SGD,
    "SGD with momentum": functools.partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
    "Adam": functools.partial(optim.Adam, amsgrad=True, maximize=True, weight_decay=0.1),
    "AdamW": optim.AdamW,
    "fused AdamW": lambda groups, foreach: optim.AdamW(groups, fused=True),
    "NAdam": optim.NAdam,
    "RAdam": optim.RAdam,
    "Adamax": optim.Adamax,
    "Adagrad": functools.partial(optim.Adagrad, lr_decay=0.1),
    "Adadelta": optim.Adadelta,
    "RMSprop": functools.partial(optim.RMSprop, centered=True, momentum=0.5),
}


def train(device, make, change):
    torch.manual_seed(0)
    dtypes = [torch.float32] * 5 + [torch.float64] * 2
    weights = [nn.Parameter(torch.randn(n + 1, 2, dtype=dtype).to(device)) for n, dtype in enumerate(dtypes)]
    optimizer = make([{"params": weights[:2], "lr": 0.5}, {"params": weights[2:]}], foreach=True)
    schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for step in range(STEPS):
        sum(weight.sin().sum() for weight in weights).backward()
        if step == STEPS // 2:
            change(optimizer, weights)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return weights, list(optimizer.state_dict()["state"].values())


def count_shadows(native, monkeypatch, make, change=lambda optimizer, weights: None):
    """Trains with shadows and without, and compares."""
    shadows, runs, shadow_of = [], [], bide._optimizers.shadow_of

    def noting(*args):
        shadow = shadow_of(*args)
        shadows.append(shadow is not None)
        return shadow

    monkeypatch.setattr(bide._optimizers, "shadow_of", noting)
    for policy in ("never", "always"):
        monkeypatch.setenv("BIDE_SKIP_PYTHON", policy)
        bide._C.forget_graphs()
        bide.reset_metrics()
        with native.scope(compile="never"):
            runs.append([train(native.device, make, change), bide.metrics()["recorded_ops"]])
    assert_same(*runs, **EXACT)
    return sum(shadows)


@over_cases(OPTIMIZERS)
def test_every_step_but_the_first_has_a_shadow(native, monkeypatch, case):
    assert count_shadows(native, monkeypatch, case) >= STEPS - 1


def set_state(name, value_of):
    return lambda optimizer, weights: optimizer.state[weights[3]].update({name: value_of(optimizer.state[weights[2]])})


@over_cases(
    {
        "missing gradient": lambda optimizer, weights: setattr(weights[3], "grad", None),
        "option": lambda optimizer, weights: optimizer.param_groups[1].update(betas=(0.5, 0.5), maximize=True),
        "cleared state": lambda optimizer, weights: optimizer.state.pop(weights[3]),
        "loaded state": lambda optimizer, weights: optimizer.load_state_dict(optimizer.state_dict()),
        "other count": set_state("step", lambda _: torch.tensor(20.0)),
        "shared count": set_state("step", lambda state: state["step"]),
        "own entry": set_state("note", lambda _: "text"),
        "other moment": lambda optimizer, weights: optimizer.state[weights[3]]["exp_avg"].zero_(),
        "hook": lambda optimizer, weights: optimizer.register_step_pre_hook(
            lambda *_: setattr(weights[3], "grad", weights[3].grad * 2)
        ),
    }
)
def test_a_change_takes_effect_at_the_next_step(native, monkeypatch, case):
    assert count_shadows(native, monkeypatch, optim.AdamW, case) >= STEPS // 2 - 1


def test_state_of_another_size_raises_as_in_eager(native, monkeypatch):
    monkeypatch.setenv("BIDE_SKIP_PYTHON", "always")
    with pytest.raises(RuntimeError, match="size"), native.scope():
        train(native.device, optim.AdamW, set_state("exp_avg", lambda state: state["exp_avg"].repeat(3, 1)))
