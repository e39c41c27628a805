"""Once sizes have changed, one program serves them all."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bide
from harness import assert_generated, assert_same, over_cases, programs_built, sample, with_gradients

# Rows, columns. They change alone and together, meet, and pass the fixed sizes of the cases.
LEARNED = [(5, 9), (7, 14), (12, 11), (3, 30)]
LATER = [(2, 2), (4, 4), (6, 8), (16, 64), (33, 7), (9, 300), (9, 301)]


def shifted_sum(x, y):
    x = x.clone()
    x[1:, :-1] += y[:-1, 1:]
    return x


def images(x):
    return x[:, None, :, None].expand(-1, 4, -1, 6) * torch.arange(6, device=x.device)


CASES = {
    "broadcast": lambda x, y: (x + y[0]).tanh() * y[:, :1],
    "transposed": lambda x, y: (x.t() * 2).contiguous() + y.t(),
    "flattened": lambda x, y: (x * y).flatten().sin(),
    "row_sums": lambda x, y: (x * y).sum(1),
    "column_means": lambda x, y: (x * y).mean(0),
    "total": lambda x, y: (x - y).square().mean(),
    "extremes": lambda x, y: x.max(1).values + y.amin(1),
    "variance": lambda x, y: x.var(0) + y.std(),
    "softmax": lambda x, y: (x + y).softmax(-1) + x.log_softmax(0),
    "layer_norm": lambda x, y: F.layer_norm(x, x.shape[1:], y[0], y[1]),
    "batch_norm": lambda x, y: F.batch_norm(images(x).sin(), None, None, training=True) * images(y),
    "group_norm": lambda x, y: F.group_norm(images(x).sin() + images(y), 2),
    "cat": lambda x, y: torch.cat([x, y * 2, x[:, :1]], 1).exp(),
    "stack": lambda x, y: torch.stack([x, y], -1).sin(),
    "pad": lambda x, y: F.pad(x, (1, 2)) * F.pad(y[None], (1, 2), mode="replicate")[0],
    "last_column": lambda x, y: (x * y)[:, -1].cos(),
    "slice_update": shifted_sum,
    "repeat": lambda x, y: x.repeat(2, 1, 3) + y.repeat(1, 3),
    "flip_and_roll": lambda x, y: x.flip(1) + y.roll(1, 0),
    "causal_mask": lambda x, y: (x @ y.t()).tril().softmax(-1),
    "positions": lambda x, y: x * torch.arange(len(x), len(x) + x.shape[1], device=x.device) + y,
    "membership": lambda x, y: x * torch.isin(y.argmax(0), torch.arange(1, 3, device=x.device)) + y,
    "gather": lambda x, y: x.gather(1, y.argmax(1, keepdim=True)) + y,
    "embedding": lambda x, y: F.embedding(y.argmax(0), x) + y[0],
    "cross_entropy": lambda x, y: F.cross_entropy(x + y, y.argmin(1)),
    "max_pooling": lambda x, y: F.max_pool2d(images(x).sin() + images(y), 3, 1, 1),
    "nearest": lambda x, y: F.interpolate((x * y)[None, None], scale_factor=2),
    "bilinear": lambda x, y: F.interpolate((x * y)[None, None], scale_factor=2, mode="bilinear"),
    "bicubic_corners": lambda x, y: F.interpolate(x[None, None] + y, None, 2, "bicubic", align_corners=True),
    "linear_corners": lambda x, y: F.interpolate(x[None] + y, None, 4, "linear", align_corners=True),
    "pooling": lambda x, y: F.avg_pool2d(images(x), 2) + F.avg_pool2d(images(y), 2),
}


def run_sizes(backend, function, sizes, compile):
    """The compiles so far, after each step."""
    compiles = []
    inputs = [[backend.sample(*size), backend.sample(*size), backend.sample(301 * 301) / 2] for size in sizes]
    wanted = [function(*(x.clone() for x in tensors)) for tensors in inputs]
    with backend.scope(compile=compile):
        for tensors, want in zip(inputs, wanted, strict=True):
            got = function(*tensors)
            bide.sync()
            compiles.append(programs_built())
            with bide.eager():
                assert_same(got, want, rtol=1e-3, atol=1e-3)
    return compiles


@over_cases(CASES)
def test_one_program_serves_all_sizes(backend, case):
    compiles = run_sizes(backend, with_gradients(case), LEARNED + LATER, "always")
    assert_generated()
    # Where a size of 2 leaves a 1, that is another graph.
    assert compiles[-1] == compiles[len(LEARNED)] > 0


def test_errors_come_at_the_call_for_sizes_never_seen(native):
    with native.scope():
        for rows in range(3, 9):
            x = native.sample(rows, 20)
            assert (x @ x.t() + x[:, :rows]).shape == (rows, rows)
            picked = x.gather(1, torch.zeros(rows - 1, 2, dtype=torch.int64, device=native.device))
        assert torch.equal(picked[:, 0], x[:-1, 0])
        with pytest.raises(RuntimeError, match="must match"):
            x @ x.t() + x[:, :9]
        with pytest.raises(RuntimeError, match="Size does not match"):
            x.gather(1, torch.zeros(9, 2, dtype=torch.int64, device=native.device))


@pytest.mark.parametrize("compile", ["always", "auto"])
def test_a_cache_that_grows_by_one(native, compile):
    def decode(token, weight, counts):
        keys = token.new_zeros(2, 3, 0, 8)
        for position in range(40):
            token = (token @ weight + torch.arange(position, position + 1, device=token.device) / 40).sin()
            keys = torch.cat([keys, token], 2)
            token = F.scaled_dot_product_attention(token, keys, keys)
            bide.sync()
            counts.append(bide.metrics())
        return token, keys

    counts = []
    native.compare(
        lambda *inputs: decode(*inputs, counts),
        sample(2, 3, 1, 8),
        sample(8, 8) / 4,
        compile=compile,
        rtol=1e-3,
        atol=1e-3,
    )
    early, last = counts[-32], counts[-1]
    assert (programs_built(last), last["fallback_ops"]) == (programs_built(early), early["fallback_ops"])
    assert last["flushes"] - early["flushes"] == 31
    assert last["kernel_launches"] > early["kernel_launches"]


def test_training_on_lengths_that_never_repeat(native):
    def train(batches):
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Embedding(50, 16), nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True), nn.Linear(16, 50)
        ).to(native.device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        for step, ids in enumerate(batches):
            if step == 8:
                bide.reset_metrics()
            F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()
            bide.sync()
        return list(model.parameters())

    batches = [torch.randint(50, (3, int(length)), device=native.device) for length in torch.randperm(60)[:24] + 3]
    want = train(batches)
    with native.scope(compile="always"):
        got = train(batches)
    assert_generated()
    assert (programs_built(), bide.metrics()["flushes"]) == (0, 16)
    assert_same(got, want, rtol=1e-3, atol=1e-4)


def test_changing_sizes_are_compiled_once_the_work_has_paid_for_it(native):
    ops = [torch.sin, torch.cos, torch.tanh, torch.sigmoid, torch.erf, torch.atan, torch.abs, torch.neg, torch.asinh]
    inputs, built = native.sample(2000, 4), []
    with native.scope(compile="auto"):
        for rows in range(2, 2000):
            results = [inputs[:rows, :columns].clone() for columns in (2, 3, 4)]
            for op in ops:
                results = [op(x) for x in results]
            bide.sync()
            built.append(programs_built())
            if rows == 1990:
                bide.reset_metrics()
    assert (built[100], max(built), built[-1]) == (0, 1, 0)
    assert_generated()


def test_a_rare_graph_does_not_spend_what_a_common_one_has_earned(native):
    ops = [torch.sin, torch.cos, torch.tanh, torch.sigmoid, torch.erf, torch.atan, torch.abs, torch.neg, torch.asinh]
    inputs, first_served = native.sample(9000, 5), {}
    with native.scope(compile="auto"):
        for rows in range(2, len(inputs)):
            is_rare = rows % 8 == 0
            results = [inputs[:rows, :columns].clone() for columns in (2, 3, 4)]
            for op in ops[is_rare:]:
                results = [op(x) for x in results]
            bide.reset_metrics()
            bide.sync()
            if bide.metrics()["kernel_launches"]:
                first_served.setdefault("rare" if is_rare else "common", rows)
            if len(first_served) == 2:
                break
    assert list(first_served) == ["common", "rare"]


def test_one_short_batch_is_not_compiled(native):
    with native.scope(compile="auto"):
        for rows in [8] * 6 + [5] + [8] * 3:
            result = (native.sample(rows, 4) * 2).sin().sum(1)
            bide.sync()
    assert (bide.metrics()["compiles"], result.shape) == (1, (8,))


def test_a_heavy_shape_that_stays_gets_its_own_program(native):
    inputs = [native.sample(rows, 2048) for rows in (1001, 1002, 1003)]
    with native.scope():
        for x in inputs + inputs[-1:] * 8:
            result = (x * 3).cos()
            bide.sync()
    assert bide.metrics()["compiles"] == 3
    assert "its sizes changed" in bide.explain()
    torch.testing.assert_close(result, (x * 3).cos())


def test_a_row_far_longer_than_any_before_is_summed_accurately(native):
    with native.scope():
        totals = [torch.full((n,), 0.1, device=native.device).sum().item() for n in (3, 5, 6, 30_000_001, 20_000_003)]
    assert_generated()
    assert totals[-2:] == pytest.approx([3_000_000.1, 2_000_000.3], rel=1e-4)


def test_a_loop_that_keeps_compiling_is_warned_of_once_and_stops(native):
    x = native.sample(64)

    def run():
        for shift in range(1, 40):
            for _ in range(5):
                result = (x.roll(shift) + 1).sin()
                bide.sync()
        return result

    with pytest.warns(UserWarning, match="keeps compiling graphs that end at .*test_changing_sizes.py") as caught:  # noqa: SIM117
        with native.scope(compile="auto"):
            got = run()
    assert (len(caught), bide.metrics()["compiles"] <= 20) == (1, True)
    assert_same(got, run())


def test_explain_says_how_a_graph_differs_from_the_nearest(native):
    x = native.sample(6, 5)
    with native.scope():
        for finish in (torch.sin, torch.cos):
            result = finish(x.abs().rsqrt() - 7)
            bide.sync()
    assert result.shape == x.shape
    assert "aten::cos (" in bide.explain()
    assert "was aten::sin before" in bide.explain()


@pytest.mark.parametrize(("rows", "compile"), [(12, "always"), (12, "auto"), (200, "auto")])
def test_batches_that_are_stacked_from_shuffled_rows_stop_compiling(native, rows, compile):
    table = native.sample(100_000, 2)
    batches = torch.randperm(len(table))[: 12 * rows].view(12, rows).tolist()
    got = []
    with native.scope(compile=compile):
        for step, batch in enumerate(batches):
            if step == 5:
                bide.reset_metrics()
            got.append(torch.stack([table[row] for row in batch]).sin() * 2)
            bide.sync()
    metrics = bide.metrics()
    assert programs_built() == 0 < metrics["kernel_launches"]
    assert metrics["fallback_ops"] == ({"aten::cat": 7} if rows > 16 else {})
    torch.testing.assert_close(got, [table[batch].sin() * 2 for batch in batches])
