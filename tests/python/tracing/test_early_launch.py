"""On a GPU, a steady step is launched while it is still being recorded. A step that turns out otherwise is unharmed."""

import time

import pytest
import torch

import bide
from harness import assert_generated, over_cases, sample

pytestmark = pytest.mark.threads


def layers(x, weight, count=24):
    for _ in range(count):
        x = (x @ weight).tanh() + 0.1
    return x


def assert_launching(backend):
    deadline = time.monotonic() + 60
    while backend.runs_gpu_kernels and bide.metrics()["library_calls"] == 0:  # Another thread makes them.
        assert time.monotonic() < deadline
    assert bide.metrics()["flushes"] == 0


INPUTS = {
    "the same": lambda data, step: data[:4],
    "another offset": lambda data, step: data[step : step + 4],
    "another size": lambda data, step: data[: step + 9].clone(),
}


@over_cases(INPUTS)
def test_launches_begin_before_the_step_ends(backend, case):
    data, weight = backend.sample(20, 8), backend.sample(8, 8) / 8
    x = case(data, 7)
    with backend.scope():
        for step in range(7):
            bide.reset_metrics()
            result = layers(case(data, step), weight)
            bide.sync()
        assert_generated()
        calls = bide.metrics()["library_calls"]
        bide.reset_metrics()
        result = layers(case(data, 7), weight)
        assert_launching(backend)
    assert bide.metrics()["library_calls"] == calls
    torch.testing.assert_close(result, layers(x, weight), rtol=1e-3, atol=1e-3)


def test_a_step_is_expected_again_soon_after_an_odd_one(gpu):
    x, weight = gpu.sample(4, 8), gpu.sample(8, 8) / 8
    with gpu.scope():
        for count in [*[24] * 5, 20, 24]:
            result = layers(x, weight, count)
            bide.sync()
        bide.reset_metrics()
        result = layers(x, weight)
        assert_launching(gpu)
    torch.testing.assert_close(result, layers(x, weight), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("further", [0, 6], ids=["foreseen", "longer"])
def test_a_small_update_at_the_start_does_not_hold_launches_up(backend, further):
    """As DistributedDataParallel makes to a model's buffers."""
    x, weight = backend.sample(4, 8), backend.sample(8, 8) / 8
    first, address = weight.clone(), weight.data_ptr()
    with backend.scope():
        for _ in range(8):
            bide.sync()
            bide.reset_metrics()
            result = layers(x, weight.mul_(0.5))
        assert_launching(backend)
        result = layers(result, weight, further)
    assert_generated()
    assert weight.data_ptr() == address
    assert torch.equal(weight, first / 256)
    torch.testing.assert_close(result, layers(x, weight, 24 + further))


@pytest.mark.parametrize("change", ["shorter", "longer", "other_op", "other_offset", "more_live"])
def test_a_step_that_differs_from_the_last_ones(backend, change):
    def run(x, weight, count, rows):
        results = []
        for step in range(7):
            now = change if step == 5 else None
            count += 1
            picked = x[rows]
            hidden = layers(picked, weight[int(now == "other_offset") :][:8], 12)
            middle = hidden.cos() if now == "other_op" else hidden.sin()
            results.append(layers(middle, weight[:8], {"shorter": 3, "longer": 20}.get(now, 12)))
            weight.mul_(0.99)
            if now == "more_live":
                results.append(hidden)
            del picked, hidden, middle
            bide.sync()
        return results

    backend.check(run, sample(4, 8), sample(9, 8) / 8, torch.zeros(2), torch.arange(4), rtol=1e-4, atol=1e-4)


def test_sizes_that_stop_moving_together(backend):
    def run(data, weight):
        results = []
        for step in range(9):
            first = layers(data[: step + 9], weight, 12)
            second = layers(data[: step + (3 if step == 7 else 9)], weight, 12)
            results.append(first.sum(0) + second)
            del first, second
            bide.sync()
        return results

    backend.check(run, sample(20, 8), sample(8, 8) / 8, rtol=1e-4, atol=1e-4)
