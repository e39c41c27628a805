"""A GPU program that repeats is launched as graphs over an arena, and gives the same bits as it does without."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bide
from harness import EXACT, assert_same, needs_cuda, over_cases

pytestmark = pytest.mark.threads
WARM_STEPS = 10


def layers(x, weight, count=6, scale=0.1):
    for _ in range(count):
        x = (x @ weight).tanh() + scale
    return x


def run_loop(gpu, make_step, steps):
    """Every step's results, which are all held to the end, and the metrics of the last step."""
    torch.manual_seed(0)
    step = make_step(gpu)
    results = []
    with gpu.scope():
        for number in range(steps):
            bide.reset_metrics()
            results.append(step(number))
            bide.sync()
    return results, bide.metrics()


def compare_with_plain_launches(gpu, make_step, steps=WARM_STEPS + 8):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BIDE_NO_CUDA_GRAPHS", "1")
        run_loop(gpu, make_step, steps)  # So that both runs find every op learned.
        want, plain = run_loop(gpu, make_step, steps)
    got, metrics = run_loop(gpu, make_step, steps)
    assert_same(got, want, **EXACT)
    assert plain["graph_launches"] == 0
    assert metrics["graph_launches"] > 0
    for name in ("kernel_launches", "library_calls", "fallback_ops"):
        assert metrics[name] == plain[name]
    return metrics


def new_inputs(gpu):
    weight, inputs = gpu.sample(8, 8) / 8, [gpu.sample(4, 8) for _ in range(40)]
    return lambda number: layers(inputs[number], weight)


def new_scalars(gpu):
    x, weight = gpu.sample(4, 8), gpu.sample(8, 8) / 8
    return lambda number: layers(x, weight, scale=0.37 * number + 0.01)


def new_offsets(gpu):
    data, weight = gpu.sample(60, 8), gpu.sample(8, 8) / 8
    return lambda number: layers(data[number : number + 4].sin(), weight)


def random_numbers(gpu):
    x, weight = gpu.sample(4, 8), gpu.sample(8, 8) / 8
    return lambda number: layers(F.dropout(layers(x + torch.randn_like(x), weight), 0.3), weight)


def result_of_a_library_call(gpu):
    x, weight = gpu.sample(4, 8), gpu.sample(8, 8) / 8
    return lambda number: layers(x + number, weight) @ weight


def eager_node_with_two_results(gpu):
    x, weight = gpu.sample(4, 8), gpu.sample(8, 8) / 8

    def step(number):
        values, order = layers(x + number, weight).sort(1)
        return layers(values.lgamma().clamp(max=3), weight), order

    return step


def changing_weights(gpu):
    """The graphs have settled when each call gets another operand."""
    x, weights = gpu.sample(4, 8), [gpu.sample(8, 8) / 8 for _ in range(2)]
    return lambda number: layers(x, weights[number >= 8])


def growing_cache(gpu):
    weight, tokens, cache = gpu.sample(8, 8) / 8, gpu.sample(60, 1, 8), [gpu.sample(9, 8)]

    def step(number):
        query = layers(tokens[number] * 2, weight)
        cache[0] = torch.cat([cache[0], query])
        return layers((query @ cache[0].T).softmax(1) @ cache[0], weight)

    return step


def training(make_model, shape):
    def make_step(gpu):
        model = make_model().to(gpu.device)
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        batches = gpu.sample(40, *shape)

        def step(number):
            optimizer.zero_grad()
            optimizer.param_groups[0]["lr"] = 0.01 / (number + 1)
            loss = model(batches[number].clone()).square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step

    return make_step


LOOPS = {
    "new inputs": new_inputs,
    "new scalars": new_scalars,
    "new offsets": new_offsets,
    "random numbers": random_numbers,
    "result of a library call": result_of_a_library_call,
    "eager node with two results": eager_node_with_two_results,
    "changing weights": changing_weights,
    "growing cache": growing_cache,
    "transformer": training(lambda: nn.TransformerEncoderLayer(16, 2, 32, 0.1, batch_first=True), (2, 8, 16)),
    "convolutions": training(
        lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 3)), (2, 3, 8, 8)
    ),
}


@over_cases(LOOPS)
def test_same_bits_as_without_graphs(gpu, case, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    compare_with_plain_launches(gpu, case)


def test_steady_step_is_all_in_graphs(gpu):
    _, metrics = run_loop(gpu, new_scalars, WARM_STEPS)
    assert metrics["graph_steps"] == metrics["kernel_launches"] + metrics["library_calls"] == 12
    assert (metrics["graph_launches"], metrics["graph_captures"]) == (1, 0)
    assert "CUDA graphs" not in bide.explain()


def test_growing_cache_needs_no_new_graphs(gpu):
    step = growing_cache(gpu)
    with gpu.scope():
        for number in range(60):
            if number == 20:
                bide.reset_metrics()
            result = step(number)
            bide.sync()
    assert result.isfinite().all()
    assert bide.metrics()["graph_captures"] == 0
    assert bide.metrics()["graph_launches"] >= 2 * 40
    assert "aten::mm gets other sizes, numbers or addresses" in bide.explain()


def test_operand_that_keeps_moving_is_captured_ever_more_rarely(gpu):
    x, weights = gpu.sample(4, 8), [gpu.sample(8, 8) / 8 for _ in range(2)]
    bide.reset_metrics()
    with gpu.scope():
        for number in range(300):
            result = layers(x, weights[number // 5 % 2], count=5)
            bide.sync()
    torch.testing.assert_close(result, layers(x, weights[1], count=5), rtol=1e-3, atol=1e-3)
    assert 0 < bide.metrics()["graph_captures"] <= 5


@pytest.mark.parametrize(("updates", "launches"), [(False, 2), (True, 3)])
def test_a_graph_ends_at_a_check_that_an_update_is_about_to_wait_for(gpu, updates, launches):
    def make_step(gpu):
        x, weight, total = gpu.sample(5, 8), gpu.sample(8, 8) / 8, gpu.sample(2, 8)
        rows = torch.tensor([0, 4], device=gpu.device)
        add = total.add_ if updates else total.add
        return lambda _: add(layers(layers(x, weight, count=10)[rows.abs()], weight, count=5))

    assert compare_with_plain_launches(gpu, make_step)["graph_launches"] == launches


def test_bad_index_in_a_graph_changes_nothing(gpu):
    table, weight, total = gpu.sample(5, 8), gpu.sample(8, 8) / 8, gpu.sample(2, 8)
    good, bad = (torch.tensor(rows, device=gpu.device) for rows in ([0, 4], [0, 5]))

    def step(rows):
        total.add_(layers(table[rows.abs()], weight))
        bide.sync()

    with gpu.scope():
        for _ in range(WARM_STEPS):
            step(good)
    before = total.clone()
    bide.reset_metrics()
    with pytest.raises(IndexError), gpu.scope():
        step(bad)
    assert bide.metrics()["graph_launches"] > 0
    assert torch.equal(total, before)


def test_an_optimizers_first_state_is_not_cut_from_a_temporary(gpu, monkeypatch):
    def first_step():
        torch.manual_seed(0)
        x, weight = gpu.sample(256, 16), nn.Parameter(gpu.sample(16, 16) / 4)
        optimizer = torch.optim.AdamW([weight])
        with gpu.scope():
            bide.reset_metrics()
            layers(x, weight).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return weight.detach(), bide.memory_stats(gpu.device)["planned_bytes"]

    with monkeypatch.context() as patch:
        patch.setenv("BIDE_NO_CUDA_GRAPHS", "1")
        first_step()  # So that both runs find every op learned.
        want, plain_bytes = first_step()
    got, planned_bytes = first_step()
    assert_same(got, want, **EXACT)
    # Both moments are held at the peak, which comes long before they are written.
    assert planned_bytes == plain_bytes + 2 * want.nbytes


def large_step():
    x, weight = torch.randn(16384, 1024, device="cuda"), torch.randn(1024, 1024, device="cuda") / 32
    return lambda: layers(x, weight).sum(0)


@needs_cuda
def test_arena_is_pytorchs_to_count_and_to_free():
    step = large_step()
    with bide.scope("cuda", compile="always"):
        for _ in range(3):
            want = step().cpu()
        torch.cuda.empty_cache()
        idle = torch.cuda.memory_reserved()
        for _ in range(3):
            bide.reset_metrics()
            torch.cuda.reset_peak_memory_stats()
            assert all(torch.equal(step().cpu(), want) for _ in range(2 * WARM_STEPS))
            assert bide.metrics()["graph_launches"] > 0
            assert torch.cuda.max_memory_allocated() >= torch.cuda.memory_allocated() + 2**26
            torch.cuda.empty_cache()
            assert torch.cuda.memory_reserved() < idle + 2**26


@needs_cuda
def test_graphs_outlive_the_workspaces_of_cublas():
    x, weight = (torch.randn(64, 64, device="cuda", dtype=torch.float64) / 8 for _ in range(2))
    want = layers(x, weight)
    with bide.scope("cuda", compile="always"):
        for _ in range(2):
            bide.reset_metrics()
            for _ in range(WARM_STEPS):
                torch.testing.assert_close(layers(x, weight).cpu(), want.cpu())
            assert bide.metrics()["graph_captures"] > 0
            torch._C._cuda_clearCublasWorkspaces()
            torch.cuda.empty_cache()
