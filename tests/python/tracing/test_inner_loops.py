"""Early launch foresees the last round of an inner loop, which begins like the others."""

import time

import pytest

import bide
from harness import assert_generated

pytestmark = pytest.mark.threads

LAYERS = 24


@pytest.mark.parametrize("rounds", [2, 4, 5])
def test_no_round_is_launched_in_vain(gpu, rounds):
    x, weight = gpu.sample(16, 8), gpu.sample(8, 8) / 8
    means = []
    with gpu.scope():
        for step in range(7):
            bide.reset_metrics()
            for number in range(rounds):
                for _ in range(LAYERS):
                    x = (x @ weight).tanh() + 0.1
                deadline = time.monotonic() + 60
                while step == 6 and bide.metrics()["library_calls"] <= number * LAYERS:  # Another thread makes them.
                    assert time.monotonic() < deadline
                if number == rounds - 1:
                    means.append(x.mean())
                bide.sync()
    assert_generated()
    assert bide.metrics()["library_calls"] == rounds * LAYERS
