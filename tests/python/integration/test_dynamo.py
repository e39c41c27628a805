"""torch.compile(backend="bide") skips Python, and joins the graph around it."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bide
from harness import LOOSE, assert_generated, assert_same, copies, over_cases, programs_built, sample

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


@pytest.fixture
def python_runs(monkeypatch):
    """Grows whenever Python runs the ops of a region."""
    runs = []
    finish = torch.ops.bide_regions.finish
    original = finish.default
    monkeypatch.setattr(finish, "default", lambda *arguments: runs.append(original(*arguments)))
    return runs


def writes_its_input(x, y):
    x[1:].mul_(0.5).add_(y[:-1])
    return x.sum(0)


def returns_aliases(x, y):
    z = (x + y).sin()
    return z, z, z.t(), x, y[1]


CASES = {
    "pointwise": lambda x, y: F.gelu(x * 2 + y).softmax(-1),
    "matmul": lambda x, y: (x @ y.t()).relu().mean(1),
    "constant": lambda x, y: x * torch.tensor([1.0, 2.0, 3.0, 4.0], device=x.device) + y,
    "indexing": lambda x, y: x[y.argmax(1)] + torch.cat([x, y])[3:9],
    "writes_its_input": writes_its_input,
    "returns_aliases": returns_aliases,
}


@over_cases(CASES)
@pytest.mark.parametrize("in_scope", [True, False])
def test_a_region_is_replayed_and_gives_eagers_values(native, case, in_scope, python_runs, monkeypatch):
    monkeypatch.setenv("BIDE_COMPILE", "always")
    compiled = torch.compile(case, backend="bide", fullgraph=True)
    for call in range(4):
        theirs = copies([sample(6, 4), sample(6, 4)], native.device)
        ours = copies(theirs, native.device)
        want = case(*theirs)
        bide.reset_metrics()
        with native.scope() if in_scope else contextlib.nullcontext():
            got = compiled(*ours)
        if call > 0:  # Dynamo runs ops of its own while it traces.
            assert_generated()
        torch.testing.assert_close((got, ours), (want, theirs), **LOOSE)
    assert len(python_runs) == 2  # AOTAutograd watches the ops of the first call.
    if case is returns_aliases:
        assert len({tensor.data_ptr() for tensor in got[:3]}) == 1
        assert (got[3] is ours[0], got[4].data_ptr()) == (True, ours[1][1].data_ptr())


@pytest.mark.parametrize("dynamic", [False, True])
def test_training_is_one_graph_with_the_optimizer(native, dynamic, python_runs):
    def train(wrap):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 4)).to(native.device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        loss_of = wrap(lambda x, labels: F.cross_entropy(model(x), labels))
        for step, batch in enumerate(batches):
            if step == 12:
                bide.sync()
                bide.reset_metrics()
                python_runs.clear()
            loss_of(*batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        bide.sync()
        return [parameter.detach() for parameter in model.parameters()]

    rows = [5 + step % 3 * dynamic for step in range(18)]
    batches = [(native.sample(count, 8), torch.randint(4, (count,), device=native.device)) for count in rows]
    want = train(lambda function: function)
    # So short a job would not repay a program for changing sizes.
    with native.scope(compile="always" if dynamic else "auto"):
        got = train(lambda function: torch.compile(function, backend="bide", dynamic=dynamic))
    assert_generated()
    assert (bide.metrics()["flushes"], programs_built(), python_runs) == (6, 0, [])
    assert_same(got, want, rtol=1e-3, atol=1e-3)


def test_random_numbers_are_drawn_afresh(native):
    def noisy(x):
        return F.dropout(x * 2, 0.5) + torch.rand_like(x)

    x = native.sample(16, 16)
    torch.manual_seed(3)
    want = [noisy(x) for _ in range(4)]
    torch.manual_seed(3)
    with native.scope():
        got = [torch.compile(noisy, backend="bide")(x) for _ in range(4)]
    assert bide.metrics()["kernel_launches"] > 0
    torch.testing.assert_close(got, want)


def test_inputs_that_differ_in_layout_aliasing_or_numbers_are_told_apart(native):
    def mix(x, y, scale, shift):
        return x * scale + y + shift

    compiled = torch.compile(mix, backend="bide", dynamic=True)
    base = native.sample(12, 4)
    calls = [(base[i : i + 4], other, 0.5 * i, i + 2) for i in range(3) for other in (base[4:8], base[:4].clone())] * 2
    with native.scope():
        got = [compiled(*arguments) for arguments in calls]
        bide.reset_metrics()  # Compiling copies the generator's state.
        got += [compiled(*arguments) for arguments in calls]
    assert_generated()
    torch.testing.assert_close(got, [mix(*arguments) for arguments in calls] * 2)


def test_a_bad_index_in_a_replayed_region_is_reported(native, python_runs):
    lookup = torch.compile(lambda table, rows: table[rows] * 2, backend="bide")
    table = native.sample(5, 3)
    good, bad = (torch.tensor(rows, device=native.device) for rows in ([0, 4], [0, 5]))
    with native.scope():
        for _ in range(2):
            assert lookup(table, good).tolist() == (table[good] * 2).tolist()
        with pytest.raises(IndexError, match="index"):
            lookup(table, bad).tolist()
    assert len(python_runs) == 2


def test_a_weight_that_is_overwritten_before_backward_is_noticed(native):
    layer = nn.Linear(4, 4).to(native.device)
    compiled = torch.compile(lambda x: layer(x).square().sum(), backend="bide")
    with native.scope():
        losses = [compiled(native.sample(3, 4).requires_grad_()) for _ in range(3)]
        with torch.no_grad():
            layer.weight.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            losses[-1].backward()


def test_settings_of_other_backends_are_refused():
    with pytest.raises(Exception, match="takes no mode"):
        torch.compile(lambda x: x + 1, backend="bide", mode="max-autotune")(torch.ones(2))


@over_cases(CASES)
def test_a_gpus_region_is_replayed_alone_without_intercepting(gpu, case, monkeypatch):
    monkeypatch.setenv("BIDE_COMPILE", "always")
    compiled = torch.compile(case, backend="bide", fullgraph=True)
    opened = []
    prepare = bide.scope._prepare
    monkeypatch.setattr(bide.scope, "_prepare", lambda self: opened.append(self._only_replays) or prepare(self))
    for _ in range(4):
        theirs = copies([sample(6, 4), sample(6, 4)], gpu.device)
        ours = copies(theirs, gpu.device)
        opened.clear()
        bide.reset_metrics()
        torch.testing.assert_close((compiled(*ours), ours), (case(*theirs), theirs), **LOOSE)
    assert opened == [True]
    assert bide.metrics()["replayed_ops"] > 0
    assert_generated()
