"""Programs that are long, wide or wasteful, and what happens when memory or a comparison gives out."""

import functools
import random

import pytest
import torch

import bide
from harness import EXACT, assert_generated, programs_built, run_python, sample, whole


def test_a_long_chain_falls_into_equal_graphs(native):
    def chain(x, step):
        for _ in range(10_000):
            x = -(x + step)
        return x

    native.check(chain, whole(16), whole(16), **EXACT)
    assert bide.metrics()["flushes"] > 10
    assert bide.metrics()["compiles"] <= 3


def test_a_value_with_many_paths_to_it_is_not_expanded(native):
    def ladder(x):
        for _ in range(100):
            x = x.t().minimum(x) + x.flip(1).sign()
        return x

    native.check(ladder, whole(6, 6), **EXACT)


def test_thousands_of_live_results(native):
    native.check(lambda x: torch.cat([x * i for i in range(1, 2000)]), whole(3), **EXACT)


def test_many_dimensions(backend):
    backend.check(lambda x: (x.permute(*range(10, -1, -1)) + x).sum((1, 4, 9)), whole(*[2] * 11), **EXACT)


def test_steps_are_found_without_sync(native):
    weight, x = native.sample(8, 8).requires_grad_(), native.sample(4, 8)
    optimizer = torch.optim.SGD([weight], lr=0.1, foreach=False)
    with native.scope():
        for step in range(8):
            if step == 4:
                bide.reset_metrics()
            (x @ weight).tanh().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        assert (bide.metrics()["flushes"], programs_built()) == (4, 0)
    assert_generated()


def test_dropped_inputs_are_not_hoarded():
    total = torch.zeros(1 << 20)
    with bide.scope("cpu", compile="always"):
        for _ in range(100):
            total += torch.rand(1 << 20)
        assert "too many inputs that had been dropped" in bide.explain()
    assert total.mean() == pytest.approx(50, rel=0.01)


def test_a_check_on_arange_costs_no_flush(native):
    with native.scope():
        pending = native.sample(8) * 2
        positions = torch.arange(100, device=native.device)
        assert (positions.diff() == 1).all()
        assert positions.sum().item() == 4950
        assert bide.metrics()["flushes"] == 0
    assert pending.isfinite().all()


def test_an_allocation_that_cannot_be_met_raises_at_the_call(native):
    x = native.sample(8)
    with native.scope():
        earlier = x * 2
        with pytest.raises(RuntimeError, match="allocate"):
            torch.ones(1 << 45, device=native.device)
        with pytest.raises(RuntimeError, match="allocate"):
            x[0].expand(1 << 45) + 1
    torch.testing.assert_close(earlier, x * 2, **EXACT)


@pytest.mark.own_address_space
def test_running_out_of_memory_in_a_graph_leaves_the_rest_whole(native):
    device = native.device
    script = f"""if True:
        import resource, torch, bide
        torch.set_num_threads(1)
        x, big = torch.ones(8, device="{device}"), torch.ones(1, device="{device}").expand(1 << 27)
        def step():
            x.add_(1)
            return x * 2, [big + i for i in range(2, 6)]
        with bide.scope("{device}", compile="always"):
            results = step()
            bide.sync()
            del results
        if x.is_cuda:
            torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction((800 << 20) / torch.cuda.mem_get_info()[1])
        else:
            mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (mapped + (800 << 20), -1))
        with bide.scope("{device}", compile="always"):
            small, large = step()
            try:
                bide.sync()
            except RuntimeError as error:
                print(type(error).__name__, "allocate" in str(error))
            print(x[0].item(), small[0].item())
    """
    result = run_python("-c", script)
    error = "OutOfMemoryError" if device == "cuda" else "RuntimeError"
    assert result.stdout.splitlines() == [f"{error} True", "3.0 6.0"], result.stderr


def test_check_names_the_first_value_that_differs(native):
    """The order of a sum may differ, and here that decides the result."""
    x = sample(1 << 16) * 1e8
    x = torch.cat([x, -x.flip(0)[torch.randperm(len(x))]]).to(native.device)
    message = r"aten::sum, called at .*test_limits.py:\d+, differs from eager"
    with pytest.warns(UserWarning, match=message), native.scope(check=True):
        result = (x * 1).sum().expand(4) * 2
    assert result.isfinite().all()


def test_ops_run_eagerly_only_while_a_read_follows_each(native):
    x = native.sample(4)
    want = x + 100
    with native.scope(compile="auto"):
        for _ in range(100):
            x = x + 1
            x[0].item()
        assert bide.metrics()["flushes"] < 50
        assert "a value is read after every op" in bide.explain()
        torch.testing.assert_close(x.tolist(), want.tolist(), rtol=1e-5, atol=1e-4)
        bide.reset_metrics()
        for _ in range(100):
            x = x + 1
        assert bide.metrics()["recorded_ops"] >= 98


def test_a_heavy_loop_gets_one_graph_for_each_round(native):
    x = native.sample(1 << (24 if native.device == "cuda" else 20))

    def run(rounds):
        for _ in range(rounds):
            x.mul_(0.5)
            for _ in range(39):
                x.add_(1)
        bide.sync()

    with native.scope(compile="auto"):
        run(1)
        run(6)
        bide.reset_metrics()
        run(3)
    assert (bide.metrics()["flushes"], programs_built(), bide.metrics()["fallback_ops"]) == (3, 0, {})
    assert 77 < x[0].item() < 79


def test_small_ops_that_never_repeat_run_eagerly_until_a_read():
    ops = random.Random(0).choices([torch.sin, torch.abs, torch.neg, torch.cos], k=12_000)
    start = torch.randn(8, 8)
    want = functools.reduce(lambda x, op: op(x), ops, start)
    with bide.scope("cpu"):
        got = functools.reduce(lambda x, op: op(x), ops, start)
        recorded = bide.metrics()["recorded_ops"]
        assert 2000 < recorded < 3000
        assert "the program does not repeat" in bide.explain()
        assert got[0, 0].item() == want[0, 0].item()
        got = got.sin()
        assert bide.metrics()["recorded_ops"] == recorded + 1
