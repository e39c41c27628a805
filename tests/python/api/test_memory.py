"""What Bide allocates can be seen, given back and guarded."""

import torch
from torch.profiler import ProfilerActivity, profile

import bide

ROWS = 1024
BYTES = ROWS * ROWS * 4


def test_a_profile_has_the_allocations_and_frees_of_a_program(native):
    x = native.sample(ROWS, ROWS)
    with native.scope():
        for _ in range(2):
            with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
                y = (x.sin() * 2).cos()
                bide.sync()
                del y
    events = profiler.profiler.kineto_results.events()
    large = [event.nbytes() for event in events if event.name() == "[memory]" and abs(event.nbytes()) >= BYTES]
    assert large == [BYTES, -BYTES]


def test_statistics_follow_a_result_and_the_cache_can_be_emptied(native):
    x = native.sample(ROWS, ROWS)

    def tensors(name):
        return round((bide.memory_stats(native.device)[name] - before[name]) / BYTES)

    with native.scope():
        y = (x.sin() @ x).cos()
        del y
        bide.empty_cache()
        bide.reset_metrics()
        before = bide.memory_stats(native.device)
        y = (x.sin() @ x).cos()
        assert tensors("live_bytes") == 0
        bide.sync()
        assert (tensors("live_bytes"), tensors("planned_bytes")) == (1, 2)
        assert bide.memory_stats(native.device)["peak_bytes"] >= before["live_bytes"] + 2 * BYTES
        assert y.data_ptr() % 64 == 0
        cached = tensors("cached_bytes")
        del y
        assert tensors("live_bytes") == 0
        assert tensors("cached_bytes") == cached + 1
        bide.empty_cache()
        assert tensors("cached_bytes") == 0


def test_guarded_kernels_give_the_same_results(backend, monkeypatch):
    monkeypatch.setenv("BIDE_GUARD", "1")

    def step(x, rows):
        x[1:].mul_(2)
        return x.softmax(1), torch.zeros_like(x).index_add_(0, rows, x[:3]), x.sum(0)

    backend.check(step, backend.sample(5, 37), torch.tensor([4, 0, 4]))
