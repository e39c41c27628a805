"""Ordinary programs keep one graph, and need no more memory than eager."""

import io
import math

import pytest
import torch

import bide
from harness import EXACT, LOOSE, assert_generated, over_dtypes, sample


def peak_megabytes(device, step, steps=4):
    bide.reset_metrics()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    before = bide.memory_stats(device)["peak_bytes"]
    for _ in range(steps):
        step()
        bide.sync(wait=True)
    return (bide.memory_stats(device)["peak_bytes"] - before) / 2**20


@pytest.mark.parametrize("name", ["index_copy_", "index_add_", "index_put_"])
def test_an_indexed_write_is_learned_without_a_copy_of_its_target(native, name):
    pool, rows = torch.zeros(2, 8192, 256, device=native.device), torch.tensor([5, 8000], device=native.device)
    new = native.sample(2, 256)
    arguments = ((rows,), new) if name == "index_put_" else (0, rows, new)
    with native.scope():
        assert peak_megabytes(native.device, lambda: getattr(pool[1], name)(*arguments), steps=1) < 1
    assert_generated()
    assert torch.equal(pool[1, rows], new)
    assert pool.count_nonzero() == new.count_nonzero()


def test_a_loop_over_chunks_holds_few_at_a_time(native):
    keys, queries, results = native.sample(12, 2048, 8), native.sample(1024, 8), []

    def score():
        best = torch.full((1024,), -torch.inf, device=native.device)
        for chunk in keys:
            best = torch.logaddexp(best, (queries @ chunk.T).logsumexp(1))
        results.append(best)

    score()
    with native.scope():
        assert peak_megabytes(native.device, score) < 4 * 8
    assert_generated()
    torch.testing.assert_close(results[-1], results[0], **LOOSE)


@over_dtypes(torch.float32, torch.float64)
def test_float_remainders_are_exact(backend, dtype):
    divisors = sample(4, 64, dtype=dtype)
    near_multiples = (divisors[0] * torch.arange(64) ** 3).nextafter(torch.tensor(0, dtype=dtype))
    edges = torch.tensor([0.0, -0.0, torch.inf, torch.nan, 1e30, 1e-40, -3.0, 3.0], dtype=dtype)
    dividends = torch.stack([near_multiples, 300 * divisors[0], 1e9 * divisors[0], edges.repeat(8)])
    divisors[3] = edges.repeat_interleave(8)
    want = torch.tensor(
        [[fmod(a, b) for a, b in zip(*rows, strict=True)] for rows in zip(dividends, divisors, strict=True)],
        dtype=dtype,
    )
    with backend.scope():
        got = torch.fmod(dividends.to(backend.device), divisors.to(backend.device)).cpu()
    assert_generated()
    torch.testing.assert_close(got, want, equal_nan=True, **EXACT)
    assert torch.equal(got.signbit() & ~got.isnan(), want.signbit() & ~want.isnan())


def fmod(a, b):
    return math.nan if math.isinf(a) or b == 0 else math.fmod(a, b)


def is_deferred(tensor):
    bide.reset_metrics()
    tensor.mul_(2)
    return bide.metrics()["recorded_ops"] == 1


def test_a_loaded_tensor_is_deferred_on():
    torch.save(torch.ones(64), file := io.BytesIO())
    with bide.scope("cpu", compile="always"):
        loaded = torch.load(io.BytesIO(file.getvalue()))
        assert is_deferred(loaded)
        array = loaded.numpy()
        assert not is_deferred(loaded)
    assert array.tolist() == [4] * 64


def test_memory_is_deferred_on_again_once_its_last_array_has_gone():
    with bide.scope("cpu", compile="always"):
        x = torch.ones(64)
        first, second = x.numpy()[2:], x[1:].numpy()
        del second
        assert not is_deferred(x)
        assert first[0] == 2
        del first
        assert is_deferred(x)
        assert x.numpy()[0] == 4
        borrowed = torch.from_numpy(x.numpy())
        borrowed.numpy()
        assert not is_deferred(borrowed)


def test_the_last_trial_of_a_sweep_is_compiled_like_the_first():
    x, launches = torch.ones(64), []
    with bide.scope("cpu"):
        for shift in range(1, 25):
            bide.reset_metrics()
            for _ in range(10):
                (x.roll(shift) + 1).sum().item()
            launches.append(bide.metrics()["kernel_launches"])
    assert min(launches) > 0


def test_a_length_that_comes_at_even_intervals_by_chance_is_not_taken_for_a_loop(monkeypatch):
    """Compiling it would take as long as dozens of these steps."""
    x = torch.ones(8)
    monkeypatch.setenv("BIDE_FALLBACK", "cumsum")  # A scope with other fallbacks starts with a new budget.

    def is_last_compiled(lengths):
        bide._C.forget_graphs()
        with bide.scope("cpu"):
            for length in lengths:
                bide.reset_metrics()
                y = x
                for number in range(length):
                    y = y.roll(number) * 2
                y.sum().item()
        return bide.metrics()["kernel_launches"] > 0

    others = iter(range(41, 100))
    assert not is_last_compiled([80, *(40 if step % 12 == 11 else next(others) for step in range(36))])
    assert is_last_compiled([41, *[*range(29, 41)] * 3])
