"""A replayed call that takes the autograd nodes of an earlier step cannot be told from one that makes its own."""

import contextlib
import copy
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import bide
from harness import EXACT, LOOSE, assert_same, over_cases

WARM_STEPS = 7


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        gate, value = self.up(self.norm(x) * 0.5).chunk(2, -1)
        # The CPU draws its random numbers eagerly, which keeps a call from being a region.
        hidden = F.dropout(torch.cat([gate.sigmoid() * value, x.to(gate.dtype).tanh()], -1), 0.25, x.is_cuda)
        return self.down(F.silu(hidden, inplace=True))


def names_below(node):
    below = (names_below(following) for following, _ in node.next_functions if following is not None)
    return (node.name(), *below)


def backward(loss):
    loss.backward()
    return loss


def with_hooks(model, x):
    seen = []
    y = model(x)
    y.retain_grad()
    y.register_hook(lambda gradient: gradient * 2)
    y.grad_fn.next_functions[0][0].register_hook(lambda inputs, outputs: seen.append(outputs[0].sum()))
    return backward(y.sum()), y.grad, seen


def twice_differentiated(model, x):
    (slope,) = torch.autograd.grad(model(x.requires_grad_()).square().sum(), x, create_graph=True)
    return backward(slope.square().sum())


def retained(model, x):
    loss = model(x).sum()
    loss.backward(retain_graph=True)
    return backward(loss)


def error_of(action):
    with pytest.raises(RuntimeError) as caught:
        action()
    return str(caught.value)[:40]


def backward_twice(model, x):
    loss = model(x).sum()
    loss.backward()
    later = model(x).sum()
    return error_of(loss.backward), backward(later)


def saved_tensor_changed(model, x):
    loss = model(x).sum()
    x.add_(1)
    return error_of(loss.backward)


def looked_at(model, x):
    y = model(x)
    node = y.grad_fn
    order = node._sequence_nr() - y._base.grad_fn._sequence_nr()
    return repr(names_below(node)), order, y._version, y._base.shape[0], backward(y.sum())


def packed_afterwards(model, x):
    y = model(x)
    y._base.grad_fn._raw_saved_mat1.register_hooks(lambda saved: saved * 2, lambda saved: saved)
    return backward(y.sum())


def changed_in_autocast(model, x):
    first = model(x)
    with torch.no_grad():
        model.down.weight.mul_(2)
    return first.detach(), backward(model(x).sum())


def loss_with_hook(model, x):
    loss = model(x).sum()
    loss.backward()
    loss.register_hook(lambda gradient: gradient)
    return loss.grad_fn.name()


STEPS = {
    "plain": lambda model, x: backward(model(x).sum()),
    "called twice": lambda model, x: backward(model(model(x).float()).sum()),
    "a weight used again": lambda model, x: backward(F.linear(model(x), model.up.weight).sum()),
    "a weight used before": lambda model, x: backward(F.linear(x, model.up.weight).sum() + model(x).sum()),
    "output written": lambda model, x: backward(model(x).mul_(3).tanh().sum()),
    "no backward": lambda model, x: model(x).detach(),
    "autograd.grad": lambda model, x: torch.autograd.grad(model(x).sum(), model.down.weight),
    **{step.__name__: step for step in (with_hooks, twice_differentiated, retained, backward_twice, looked_at)},
    **{step.__name__: step for step in (saved_tensor_changed, packed_afterwards, changed_in_autocast, loss_with_hook)},
}


def train(device, special, autocasts):
    """The special step comes in a warm loop, and plain ones follow it."""
    torch.manual_seed(0)
    model, seen = Block().to(device), []
    for step in [*[STEPS["plain"]] * WARM_STEPS, special, special, *[STEPS["plain"]] * 3]:
        x = torch.randn(2, 3, 8).to(device)
        with torch.autocast(device, torch.bfloat16, enabled=autocasts):
            results = step(model, x)
        seen.append(tree_map_only(torch.Tensor, torch.Tensor.detach, results))
        del results
        seen.append([parameter.grad for parameter in model.parameters()])
        model.zero_grad()
    return seen


@over_cases(STEPS)
@pytest.mark.parametrize("autocasts", [False, True], ids=["float32", "autocast"])
def test_a_step_in_a_warm_loop(native, monkeypatch, case, autocasts):
    runs = []
    for policy in ("never", "always"):
        monkeypatch.setenv("BIDE_SKIP_PYTHON", policy)
        bide._C.forget_graphs()
        with native.scope():
            runs.append(train(native.device, case, autocasts))
    assert bide.metrics()["reused_histories"] >= 4
    assert_same(*runs, **EXACT)
    if not autocasts:
        assert_same(runs[1], train(native.device, case, autocasts), **LOOSE)


@over_cases({name: STEPS[name] for name in ("plain", "called twice", "retained", "with_hooks", "twice_differentiated")})
@pytest.mark.parametrize("autocasts", [False, True], ids=["float32", "autocast"])
def test_a_checkpointed_step(native, monkeypatch, case, autocasts):
    call = nn.Module.__call__
    monkeypatch.setattr(Block, "__call__", lambda self, x: checkpoint(call, self, x, use_reentrant=False))
    test_a_step_in_a_warm_loop(native, monkeypatch, case, autocasts)


def shifts_by_position(x):
    with torch.no_grad():
        shift = torch.arange(8, device=x.device).float().cos()
    return x + shift


def starts_a_cache(x):
    return torch.cat([torch.tensor([], device=x.device), x], -2)


def checks_a_mask(x):
    return x if (torch.arange(4, device=x.device) >= 0).all() else -x


@over_cases({part.__name__: part for part in (shifts_by_position, starts_a_cache, checks_a_mask)})
@pytest.mark.parametrize("autocasts", [False, True], ids=["float32", "autocast"])
@pytest.mark.parametrize("step", ["plain", "a weight used again", "changed_in_autocast"])
def test_a_model_with_what_transformers_do_between_layers(native, monkeypatch, case, autocasts, step):
    class Model(Block):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Linear(8, 8)

        def forward(self, x):
            return super().forward(case(self.embedding(x).float()))

    monkeypatch.setitem(globals(), "Block", Model)
    test_a_step_in_a_warm_loop(native, monkeypatch, STEPS[step], autocasts)


def test_nodes_come_back_when_the_next_loss_replaces_theirs(native, monkeypatch):
    monkeypatch.setenv("BIDE_SKIP_PYTHON", "always")
    layers = [Block().to(native.device) for _ in range(3)]
    with native.scope():
        for _ in range(WARM_STEPS):
            bide.reset_metrics()
            y = native.sample(2, 3, 8).requires_grad_()
            for layer in layers:
                y = y + layer(y)
            loss = y.sum()
            loss.backward()
    assert bide.metrics()["reused_histories"] == len(layers)


@pytest.mark.parametrize("has_backward", [False, True])
def test_nothing_outlives_the_loss(native, monkeypatch, has_backward):
    monkeypatch.setenv("BIDE_SKIP_PYTHON", "always")
    with native.scope():
        model = Block().to(native.device)
        for _ in range(WARM_STEPS):
            backward(model(native.sample(2, 3, 8).requires_grad_()).sum())
        bide.reset_metrics()
        x = native.sample(2, 3, 8).requires_grad_()
        loss = model(x).sum()
        if has_backward:
            loss.backward()
        references = [weakref.ref(tensor) for tensor in (x, model.down.weight)]
        del x, model, loss
        gc.collect()
        assert [reference() for reference in references] == [None, None]
    assert bide.metrics()["reused_histories"] == 1


def gradients_of(model, x, finish=backward):
    finish(model(x).square().sum())
    gradients = [parameter.grad for parameter in model.parameters()]
    model.zero_grad()
    return gradients


def models_and_batches(device, count):
    layers = [nn.LayerNorm(8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)]
    models = [copy.deepcopy(nn.Sequential(*layers)) for _ in range(count)]
    return [model.to(device) for model in models], list(torch.randn(4 * WARM_STEPS, 3, 8).to(device))


@pytest.mark.threads
def test_threads_whose_models_share_a_pool(native, monkeypatch):
    monkeypatch.setenv("BIDE_SKIP_PYTHON", "always")
    models, batches = models_and_batches(native.device, 3)
    want = [[gradients_of(model, x) for x in batches] for model in models]
    together = threading.Barrier(len(models), timeout=60)

    def run(model):
        return [(together.wait(), gradients_of(model, x))[1] for x in batches]

    with native.scope(), ThreadPoolExecutor(len(models)) as pool:
        for x in batches:
            gradients_of(models[0], x)
        bide.reset_metrics()
        got = list(pool.map(run, models))
    assert bide.metrics()["reused_histories"] > 0
    assert_same(got, want, **LOOSE)


@pytest.mark.threads
def test_a_backward_pass_on_another_thread(native, monkeypatch):
    monkeypatch.setenv("BIDE_SKIP_PYTHON", "always")
    (model,), batches = models_and_batches(native.device, 1)
    want = [gradients_of(model, x) for x in batches]
    with native.scope(), ThreadPoolExecutor(1) as pool:
        ways = [backward] * 3 + [lambda loss: pool.submit(loss.backward).result()]
        got = [gradients_of(model, x, ways[step % 4]) for step, x in enumerate(batches)]
    assert bide.metrics()["reused_histories"] > 0
    assert_same(got, want, **LOOSE)


@contextlib.contextmanager
def on_side_stream(device):
    if device == "cpu":
        bide._C.simulated_set_stream(1)
        yield
        bide._C.simulated_set_stream(0)
        return
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(5_000_000)
        yield
    torch.cuda.current_stream().wait_stream(side)


@pytest.mark.threads
def test_nodes_from_one_stream_in_a_step_on_another(gpu, monkeypatch):
    monkeypatch.setenv("BIDE_SKIP_PYTHON", "always")
    (model,), batches = models_and_batches(gpu.device, 1)
    want, got = [gradients_of(model, x) for x in batches], []
    with gpu.scope():
        for step, x in enumerate(batches):
            is_aside = step >= WARM_STEPS and step % 4 == 0
            with on_side_stream(gpu.device) if is_aside else contextlib.nullcontext():
                got.append(gradients_of(model, x))
    assert bide.metrics()["reused_histories"] > 0
    assert_same(got, want, **LOOSE)


def test_nodes_are_used_again_after_a_late_error(backend, monkeypatch):
    monkeypatch.setenv("BIDE_SKIP_PYTHON", "always")
    (model,), batches = models_and_batches(backend.device, 1)
    reference, bad_step = copy.deepcopy(model), 2 * WARM_STEPS
    labels = torch.arange(3, device=backend.device)

    def step(model, optimizer, x, shift):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), labels + shift)
        loss.backward()
        optimizer.step()
        return loss.item()

    theirs, ours = (torch.optim.SGD(each.parameters(), 0.1, momentum=0.9) for each in (reference, model))
    want = [step(reference, theirs, x, 2) for x in batches]
    with backend.scope():
        got = [step(model, ours, x, 2) for x in batches[:bad_step]]
        assert bide.metrics()["reused_histories"] > 0
        with pytest.raises(IndexError):
            step(model, ours, batches[0], 9)
        bide.reset_metrics()
        got += [step(model, ours, x, 2) for x in batches[bad_step:]]
    assert bide.metrics()["reused_histories"] >= WARM_STEPS
    assert got == pytest.approx(want, rel=1e-3)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), **LOOSE)
