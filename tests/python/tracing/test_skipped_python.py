"""A replayed call of a module cannot be told from one whose Python has run."""

import contextlib
import copy
import functools
import gc
import pickle
import random
import sys
import threading
import types
import warnings
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import bide
from harness import EXACT, LOOSE, assert_same, over_cases
from side_stream import SideStream

WARM_STEPS = 4
SCALE = 2.0
TABLE = {"shift": 1.0}
settings = types.ModuleType("settings")
local = threading.local()


@pytest.fixture(autouse=True)
def _capture_at_once(monkeypatch, _fresh_state):
    monkeypatch.setenv("BIDE_SKIP_PYTHON", "always")


def helper(x, power=2, *, sign=1):
    return sign * x**power


def make_closure():
    factor = 3.0

    def set_factor(value):
        nonlocal factor
        factor = value

    return (lambda x: x * factor), set_factor


@dataclass
class Options:
    halves: bool = False


def make_block():
    """A new class each time, since some of the changes are to the class."""

    class Block(nn.Module):
        offset = 0.5

        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
            self.norm = nn.BatchNorm1d(4)
            self.register_buffer("bias", torch.ones(4))
            self.options, self.terms, self.kinds = Options(), [1.0, 2.0], {"plain"}
            self.activation = torch.tanh
            self.closure, self.set_factor = make_closure()
            self.partial = functools.partial(helper, power=1)
            self.gain0, self.which = 1.5, 0

        @property
        def slope(self):
            return 0.25

        def forward(self, x, extra=None):
            for layer in self.layers:
                x = self.activation(layer(x))
            x = self.norm(x) * SCALE + TABLE["shift"] + self.offset + self.bias + settings.level + local.level
            x = x / 2 if self.options.halves or "halved" in self.kinds else x
            x = self.partial(self.closure(helper(x))) * self.slope * getattr(self, f"gain{self.which}")
            for term in self.terms:
                x = x + term
            return x if extra is None or not hasattr(self, "late") else x + extra

    return Block()


def doubling_hook(module, inputs, output):
    return output * 2


def other_code(x, power=2, *, sign=1):
    return x + power


CHANGES = {
    "eval": lambda m, patch: m.eval(),
    "flag": lambda m, patch: setattr(m.options, "halves", True),
    "function": lambda m, patch: setattr(m, "activation", torch.sin),
    "weight's values": lambda m, patch: m.layers[0].weight.data.mul_(3),
    "weight's data": lambda m, patch: setattr(m.layers[0].weight, "data", torch.ones_like(m.layers[0].weight).t()),
    "weight": lambda m, patch: setattr(m.layers[0], "weight", nn.Parameter(m.layers[1].weight.detach() * 2)),
    "tied weight": lambda m, patch: setattr(m.layers[0], "weight", m.layers[1].weight),
    "no bias": lambda m, patch: setattr(m.layers[0], "bias", None),
    "frozen": lambda m, patch: m.requires_grad_(False),
    "buffer": lambda m, patch: setattr(m, "bias", m.bias * 4),
    "new layer": lambda m, patch: m.layers.append(nn.Softplus()),
    "other layer": lambda m, patch: m.layers.__setitem__(1, nn.Identity()),
    "hook": lambda m, patch: m.layers[1].register_forward_hook(doubling_hook),
    "pre-hook": lambda m, patch: m.register_forward_pre_hook(lambda module, inputs: (inputs[0] + 1,)),
    "global hook": lambda m, patch: patch.setitem(nn.modules.module._global_forward_hooks, -1, doubling_hook),
    "global": lambda m, patch: patch.setitem(globals(), "SCALE", 5.0),
    "global's type": lambda m, patch: patch.setitem(globals(), "SCALE", True),
    "global's item": lambda m, patch: patch.setitem(TABLE, "shift", -0.0),
    "module's attribute": lambda m, patch: setattr(settings, "level", 7),
    "thread's attribute": lambda m, patch: setattr(local, "level", 7),
    "library": lambda m, patch: patch.setattr(F, "linear", lambda x, weight, bias: x @ weight),
    "built-in": lambda m, patch: patch.setitem(globals(), "hasattr", lambda *_: True),
    "class's attribute": lambda m, patch: setattr(type(m), "offset", 9.0),
    "shadowed attribute": lambda m, patch: setattr(m, "offset", 9.0),
    "new attribute": lambda m, patch: setattr(m, "late", None),
    "computed name": lambda m, patch: setattr(m, "gain0", 4.0),
    "property": lambda m, patch: setattr(type(m), "slope", property(lambda self: 3.0)),
    "method": lambda m, patch: setattr(type(m), "forward", lambda self, x, extra: x - 1),
    "own forward": lambda m, patch: setattr(m.norm, "forward", torch.cos),
    "class": lambda m, patch: setattr(m.layers[0], "__class__", nn.Identity),
    "code": lambda m, patch: patch.setattr(helper, "__code__", other_code.__code__),
    "default": lambda m, patch: patch.setattr(helper, "__defaults__", (3,)),
    "keyword's default": lambda m, patch: patch.setitem(helper.__kwdefaults__, "sign", -1),
    "closure": lambda m, patch: m.set_factor(-1.0),
    "partial": lambda m, patch: m.partial.keywords.update(power=2),
    "list's item": lambda m, patch: m.terms.__setitem__(0, 8.0),
    "list's length": lambda m, patch: m.terms.append(8.0),
    "set": lambda m, patch: m.kinds.add("halved"),
}


def replays():
    return bide.metrics()["replayed_calls"]


def reason():
    return bide.explain().partition("Calls whose Python runs:")[2]


@over_cases(CHANGES)
def test_a_change_takes_effect_at_the_next_call(native, case):
    def run():
        torch.manual_seed(0)
        settings.level = local.level = 1
        model, x = make_block().to(native.device), torch.randn(3, 4).to(native.device)
        with pytest.MonkeyPatch.context() as patch:
            results = [model(x, extra=x) for _ in range(WARM_STEPS)]
            warm = replays()
            case(model, patch)
            results += [model(x, extra=x) for _ in range(2 * WARM_STEPS)]
        return [results, dict(model.named_buffers())], warm

    want, _ = run()
    with native.scope(compile="never"):
        got, warm = run()
    assert 0 < warm < replays()
    assert_same(got, want, **LOOSE)


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight, self.count, self.log = function, nn.Parameter(torch.full((4,), 2.0)), 0, []

    def forward(self, *args):
        return self.function(self, *args)


def run_loop(function, device, inputs=lambda step, x: (x,), steps=10):
    torch.manual_seed(0)
    random.seed(0)
    model = Calls(function).to(device)
    results = [model(*inputs(step, torch.arange(4.0, device=device) + step)) for step in range(steps)]
    return results, model.count, model.log, getattr(model, "last", None), model.weight


def count(self, x):
    self.count += 1
    return x * self.count


def keep_last(self, x):
    before, self.last = getattr(self, "last", x), (x * self.weight).detach()
    return before + self.last


def update_without_gradients(self, x):
    with torch.no_grad():
        self.weight.mul_(0.5)
    return x * self.weight


def cast(self, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return x[None] @ self.weight[:, None], x * 2


def aliases(self, x):
    y = x + 1
    return x, y, y, y[1:], x.add_(1).view(2, 2)


def swap(self, x):
    self.log[:] = [x + 1, *self.log[:1]]
    return self.log[-1] * 2


REPLAYED = {
    "stores a tensor": keep_last,
    "changes a list": swap,
    "no_grad": update_without_gradients,
    "autocast": cast,
    "aliases": aliases,
    "empty literal": lambda self, x: torch.cat([torch.tensor([], device=x.device), x]),
    "stores a number": lambda self, x: x.__setitem__(1, 7.5),
    "random": lambda self, x: F.dropout(x, 0.5) + torch.randn_like(x),
    "nested result": lambda self, x: {"a": [x + 1, None], "b": (x.max(0), 3, "text", x.shape)},
}


@over_cases(REPLAYED)
def test_a_replay_does_all_that_the_call_did(native, case, monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 1)
    want = run_loop(case, native.device)
    with native.scope():
        got = run_loop(case, native.device)
    assert replays() >= 4
    assert_same(got, want, **LOOSE)


class Twice(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x * 2)


def bump_global(self, x):
    global SCALE
    SCALE = -SCALE
    return x * SCALE


RUN = {
    "counter": (count, ""),
    "log": (lambda self, x: self.log.append(x + 1), ""),
    "print": (lambda self, x: print(end="."), "`print`"),
    "print from C": (lambda self, x: list(map(print, ".")), "`print`"),
    "Python's random": (lambda self, x: x * random.random(), "random"),
    "value": (lambda self, x: x * x.sum().item(), "reads a value"),
    "test after a write": (lambda self, x: x * 2 if x.add_(1).any() else x, "reads a value"),
    "test after a draw": (lambda self, x: x * 2 if torch.rand_like(x).numel() and x.any() else x, "reads a value"),
    "list of values": (lambda self, x: x * x.tolist()[0], "memory"),
    "size from values": (lambda self, x: x * len(x[x > 5]), "depends on values"),
    "data": (lambda self, x: x + self.weight.data, "no op has made"),
    "gradient": (lambda self, x: x + (self.weight.grad is None), "`.grad`"),
    "literal": (lambda self, x: x[[0, 2]], "Python's data"),
    "literal number": (lambda self, x: x * torch.tensor(2.5), "Python's data"),
    "literal list": (lambda self, x: x + torch.as_tensor([1, 2, 3, 4], device=x.device), "Python's data"),
    "new leaf": (lambda self, x: x * torch.ones_like(x, requires_grad=True), "requires a gradient"),
    "custom function": (lambda self, x: Twice.apply(x), "calls"),
    "global": (bump_global, "`SCALE`"),
    "closure as result": (lambda self, x: self.log.__setitem__(slice(None), [lambda: x]), ""),
}


@over_cases(RUN)
def test_what_cannot_be_replayed_runs_and_is_explained(native, case, capsys):
    function, words = case
    want, printed = run_loop(function, native.device), capsys.readouterr()
    with native.scope(), warnings.catch_warnings():
        warnings.simplefilter("error")
        got = run_loop(function, native.device)
    assert capsys.readouterr() == printed
    assert replays() == 0
    assert words in reason()
    assert not words or "test_skipped_python.py" in reason()
    assert_same(*([leaf for leaf in run[:3] if "function" not in repr(leaf)] for run in (got, want)), **LOOSE)


@pytest.mark.parametrize("turn", [0, 1, 2, 3, 7, 99])
def test_a_test_of_values_is_made_again_in_each_replay(native, turn):
    def function(self, x):
        y = x * 2
        self.last = y + 1 if y[0] >= 2 * turn else y - 1
        return x.mul_(3) if (x < 0).any().item() or torch.equal(x, y) else x.add_(y)

    want = run_loop(function, native.device, steps=14)
    with native.scope():
        got = run_loop(function, native.device, steps=14)
    assert replays() >= min(turn, 14) - 3
    assert_same(got, want, **EXACT)


def drop_and_test(self, x, turn):
    y = F.dropout((x * self.weight).repeat(8))
    y = y + 1 if x[0] < turn else y - 1
    return F.dropout(y.sin() * self.weight[0]).cos().sum() * 2


@pytest.mark.parametrize("turn", [3, 8, 99])
@pytest.mark.parametrize("beside", ["nothing", "a thread", "hooks on saved tensors"])
def test_a_test_may_follow_a_dropout_and_a_history(native, turn, beside):
    def run():
        torch.manual_seed(0)
        model, results, packed = Calls(functools.partial(drop_and_test, turn=turn)).to(native.device), [], []
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: packed.append(None) or x, lambda x: x)
        for step in range(12):
            if beside == "a thread" and step == 6:
                thread = threading.Thread(target=lambda: results.append(torch.rand(2, device=native.device)))
                thread.start()
                thread.join()
            with hooks if beside == "hooks on saved tensors" else contextlib.nullcontext():
                loss = model(torch.arange(4.0, device=native.device) + step)
            loss.backward()
            results.append(loss.detach())
        return results, model.weight.grad, len(packed), torch.rand(2, device=native.device)

    want = run()
    with native.scope():
        got = run()
    assert_same(got, want, **LOOSE)
    if beside == "hooks on saved tensors":
        assert replays() == 0
    else:
        assert replays() >= min(turn, 12 if beside == "nothing" else 6) - 2


@pytest.mark.parametrize("turn", [8, 99])
def test_a_replay_after_a_dropout_recovers_from_a_late_error(backend, turn):
    def run():
        torch.manual_seed(0)
        model, results = Calls(functools.partial(drop_and_test, turn=turn)).to(backend.device), []
        for step in range(12):
            x = torch.arange(4.0, device=backend.device) + step
            if step in (5, 8) and bide._C.in_scope():
                # Eager would stop here, before it draws.
                with torch.random.fork_rng(), pytest.raises(IndexError):
                    model(x[x.long()]).item()
            results.append(model(x).item())
        return torch.tensor(results), torch.rand(2, device=backend.device)

    want = run()
    with backend.scope():
        got = run()
    assert_same(got, want, **LOOSE)
    assert replays() > 0


def test_a_replay_after_a_dropout_waits_for_another_stream(backend):
    def run(ring, feed):
        model, side, results = (
            Calls(functools.partial(drop_and_test, turn=8)).to(ring.device),
            SideStream(ring, feed),
            [],
        )
        for step in range(12):
            side.follow_main()
            side.wait(side.copy(0, step, -1))
            results.append(model(ring[0]).item())
        return torch.tensor(results)

    backend.compare(run, torch.zeros(2, 4), torch.arange(12.0)[:, None] + torch.arange(4.0), **LOOSE)
    assert replays() > 0


def test_a_test_late_in_a_long_history_leaves_the_call_to_the_modules_inside(native):
    def function(self, x):
        y = functools.reduce(lambda y, _: y.sin(), range(200), x * self.weight)
        return y if (x >= 0).all() else -y

    with native.scope():
        run_loop(function, native.device)
    assert replays() == 0
    assert "reads a value" in reason()


def test_an_empty_tensor_that_a_call_makes_does_not_keep_it_from_being_a_region(native):
    def function(self, x):
        return torch.cat([torch.tensor([], device=x.device), x.sin().cos()]).exp()

    want = run_loop(function, native.device)
    with native.scope():
        got = run_loop(function, native.device)
    assert bide.metrics()["replayed_ops"] > 0
    assert_same(got, want, **LOOSE)


def test_a_function_of_numpy_that_shares_a_name_with_one_that_is_used_is_no_obstacle(native):
    with native.scope():
        run_loop(lambda self, x: torch.where(x > 1, x, x * np.pi), native.device)
    assert replays() > 0


def test_the_history_after_a_test_is_used_again(native):
    def function(self, x):
        y = (x * self.weight).sin()
        return ((y * self.weight).cos().exp() * y).tanh().sum() if (x >= 0).all() else y.sum()

    def run():
        model = Calls(function).to(native.device)
        for step in [*range(10), -1, 3]:
            model(torch.arange(4.0, device=native.device) + step).backward()
        return model.weight.grad

    want = run()
    with native.scope():
        got = run()
    assert bide.metrics()["reused_histories"] > 0
    assert_same(got, want, **LOOSE)


ARGUMENTS = {
    "size": lambda step, x: (x[: 2 + step % 2], x[: 2 + step % 2] + 1, 1),
    "strides": lambda step, x: (x[::2] if step % 2 else x[:2], x[:2] + 1, 1),
    "offset": lambda step, x: (x[step % 3 :][:2], x[:2] + 1, 1),
    "dtype": lambda step, x: (x.double() if step % 2 else x, x + 1, 1),
    "identity": lambda step, x: (x, x if step % 2 else x + 1, 1),
    "overlap": lambda step, x: (x, x[:] if step % 2 else x + 1, 1),
    "number": lambda step, x: (x, x + 1, step % 2),
    "number's type": lambda step, x: (x.long(), x.long() + 1, 1.0 if step % 2 else 1),
}


@over_cases(ARGUMENTS)
def test_each_kind_of_arguments_has_its_own_capture(native, case):
    def function(self, a, b, number):
        b.mul_(2)
        return (a.contiguous() + b) * number + (a is b) + len(a)

    want = run_loop(function, native.device, case, 16)
    with native.scope():
        got = run_loop(function, native.device, case, 16)
    assert replays() >= 8
    assert_same(got, want, **EXACT)


def train(device, wrap, steps=14):
    torch.manual_seed(0)
    layers = nn.ModuleList(nn.TransformerEncoderLayer(8, 2, 16, 0.1, batch_first=True) for _ in range(2)).to(device)
    optimizer, losses = torch.optim.SGD(layers.parameters(), 0.1), []
    for _ in range(steps):
        x = torch.randn(2, 3, 8, device=device, requires_grad=True)
        for layer in layers:
            x = wrap(layer, x)
        losses.append(x.sin().mean())
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return losses, list(layers.parameters())


@over_cases(
    {
        "plain": lambda layer, x: layer(x),
        "checkpoint": functools.partial(checkpoint, use_reentrant=False),
        "reentrant checkpoint": functools.partial(checkpoint, use_reentrant=True),
    }
)
def test_training_has_the_same_bits_and_nodes_either_way(native, case, monkeypatch):
    runs = {}
    for policy in ("never", "auto"):
        monkeypatch.setenv("BIDE_SKIP_PYTHON", policy)
        bide._C.forget_graphs()
        bide.reset_metrics()
        with monkeypatch.context() as patch, native.scope():
            patch.setattr(bide._calls.sites._Budget, "allows", lambda _: True)
            runs[policy] = train(native.device, case), bide.metrics()
    (want, off), (got, on) = runs.values()
    assert off["replayed_calls"] == 0 < on["replayed_calls"]
    assert (on["recorded_ops"], on["flushes"]) == (off["recorded_ops"], off["flushes"])
    assert_same(got, want, **EXACT)


def test_generate_is_replayed_with_its_growing_cache(native):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2, vocab_size=50
    )
    model, prompt = LlamaForCausalLM(config).to(native.device).eval(), torch.randint(50, (1, 5), device=native.device)

    def generate():
        options = {"min_new_tokens": 6, "max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
        out = model.generate(prompt, pad_token_id=0, **options)
        return out.sequences, out.logits, [layer.keys for layer in out.past_key_values.layers]

    want = generate()
    with native.scope(compile="never"):
        for _ in range(8):
            bide.reset_metrics()
            got = generate()
    assert bide.metrics()["replayed_ops"] > bide.metrics()["recorded_ops"] / 2
    assert_same(got, want, **LOOSE)


def warm_model():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4)), torch.ones(2, 4)
    for _ in range(WARM_STEPS):
        model(x)
    assert replays() > 0
    return model, x


def test_nothing_is_left_in_the_modules():
    fresh, built_in = nn.Sequential(nn.Linear(4, 4)), dict(vars(sys.modules["builtins"]))
    with bide.scope("cpu"):
        model, x = warm_model()
        twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
        assert all(torch.equal(twin(x), model(x)) for twin in twins)
        assert vars(model).keys() == vars(fresh).keys()
        assert model._compiled_call_impl is None
    assert vars(sys.modules["builtins"]) == built_in
    assert (sys.gettrace(), sys.getprofile(), gc.isenabled()) == (None, None, True)
    before, references = replays(), [weakref.ref(model), weakref.ref(model[0].weight)]
    model(x)
    assert replays() == before
    del model
    assert [reference() for reference in references] == [None, None]


def test_the_python_runs_under_a_debugger():
    seen = []
    with bide.scope("cpu"):
        model, x = warm_model()
        before = replays()
        sys.settrace(lambda frame, *_: seen.append(frame.f_code.co_name))
        try:
            model(x)
        finally:
            sys.settrace(None)
    assert (replays(), seen.count("forward")) == (before, 4)


@pytest.mark.parametrize("is_inside", [False, True])
def test_dynamo_compiles_once_beside_it(is_inside):
    graphs, runs = [], []

    def backend(graph, _):
        graphs.append(graph)
        return lambda *inputs: runs.append(None) or graph(*inputs)

    torch._dynamo.reset()
    model = torch.compile(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU()), backend=backend)
    model = nn.Sequential(nn.Tanh(), model) if is_inside else model
    with bide.scope("cpu"):
        for _ in range(40):
            model(torch.randn(2, 4))
    assert (len(graphs), len(runs)) == (1, 40)


def test_a_mode_sees_every_op():
    from torch.utils.flop_counter import FlopCounterMode

    with bide.scope("cpu"):
        model, x = warm_model()
        with FlopCounterMode(display=False) as counter:
            model(x)
    assert counter.get_total_flops() == 2 * (2 * 2 * 4 * 4)


def test_a_replay_raises_what_the_call_would():
    model = nn.Sequential(nn.Embedding(3, 4), nn.ReLU())
    with bide.scope("cpu"):
        for index in range(2 * WARM_STEPS):
            model(torch.tensor([index % 3])).sum().item()
        assert replays() > 0
        with pytest.raises(IndexError):
            model(torch.tensor([3])).sum().item()
        assert torch.equal(model(torch.tensor([1])), model[0].weight[1:2].relu())


def test_a_view_of_an_argument_keeps_its_base():
    model, weight = Calls(lambda self, x: (x[1:], x * 2)), torch.ones(3, requires_grad=True)
    with bide.scope("cpu"):
        for _ in range(2 * WARM_STEPS):
            x = torch.ones(4)
            model(x)[0].mul_(weight)
            assert x.grad_fn is not None
    assert replays() > 1
