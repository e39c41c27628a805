"""Which calls of a module are observed and captured."""

import random
import time

import pytest
import torch
from torch import nn

import bide


class Chain(nn.Module):
    def forward(self, x):
        return x.sin().cos().exp().tanh()


def test_a_short_loop_is_left_alone():
    model = Chain()
    with bide.scope("cpu"):
        for _ in range(8):
            model(torch.ones(4))
    assert bide.metrics()["captured_calls"] == 0


@pytest.mark.parametrize("in_order", [True, False])
def test_sizes_are_captured_if_they_come_again_in_order(monkeypatch, in_order):
    monkeypatch.setattr(bide._calls.sites._budget, "allows", lambda: True)
    model, sizes, order = Chain(), list(range(2, 62)), random.Random(0)
    with bide.scope("cpu", compile="never"):
        for _ in range(4):
            for size in sizes if in_order else order.sample(sizes, len(sizes)):
                model(torch.ones(size)).sum().item()
    captures = bide.metrics()["captured_calls"]
    assert captures == len(sizes) if in_order else 0 < captures < len(sizes) / 6


def test_sizes_that_never_come_again_are_not_observed_or_checked(monkeypatch):
    monkeypatch.setattr(bide._calls.sites._budget, "allows", lambda: True)
    matches, match = [], bide._C.match
    monkeypatch.setattr(bide._C, "match", lambda *args: matches.append(None) or match(*args))
    model = Chain()

    def run(sizes):
        bide.reset_metrics()
        matches.clear()
        for size in sizes:
            model(torch.ones(size)).sum().item()
        return len(matches) > 0, bide.metrics()["captured_calls"], bide.metrics()["replayed_calls"]

    with bide.scope("cpu", compile="never"):
        assert run(range(2, 40)) == (False, 0, 0)
        assert run([50] * 10) == (True, 1, 7)
        assert run(range(60, 90)) == (False, 0, 0)
        assert run([50]) == (True, 0, 1)


def test_how_long_calls_take_does_not_decide_which_are_replayed(monkeypatch):
    monkeypatch.setattr(bide._calls.sites, "_MAX_CREDIT", 0.002)

    def replays_with(pause):
        bide._calls.forget()
        models, counts = [Chain() for _ in range(2)], []
        with bide.scope("cpu", compile="never"):
            for _ in range(150):
                bide.reset_metrics()
                for size, model in enumerate(models, 2):
                    model(torch.ones(size)).sum().item()
                counts.append(bide.metrics()["replayed_calls"])
                time.sleep(pause)
        return counts

    counts = replays_with(0)
    assert counts == replays_with(0.003)
    assert counts[12] < counts[-1] == 2


def test_a_wrong_switch_is_refused(monkeypatch):
    monkeypatch.setenv("BIDE_SKIP_PYTHON", "sometimes")
    with pytest.raises(ValueError, match="BIDE_SKIP_PYTHON must be"), bide.scope("cpu"):
        pass
