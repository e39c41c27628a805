"""A backward pass that has come before is replayed, and nothing that a caller can see may show it."""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import bide
from harness import LOOSE, assert_generated, assert_same, over_cases

STEPS = 8


def run_steps(native, loss_of, scope, prepare=lambda leaves, log: None, keeps_gradients=False):
    torch.manual_seed(0)
    leaves = [native.sample(6, 6).requires_grad_() for _ in range(3)]
    data = native.sample(STEPS * 6, 6)
    log = []
    prepare(leaves, log)
    bide.reset_metrics()
    with scope:
        for step in range(STEPS):
            loss_of(step, data[step * 6 : step * 6 + 6], *leaves).backward()
            log.append([None if leaf.grad is None else leaf.grad.clone() for leaf in leaves])
            if not keeps_gradients:
                log.append([leaf.grad for leaf in leaves])
                for leaf in leaves:
                    leaf.grad = None
            bide.sync()
    return log, [leaf.grad for leaf in leaves]


def run_both_ways(native, loss_of, compile="always", **options):
    want = run_steps(native, loss_of, contextlib.nullcontext(), **options)
    return run_steps(native, loss_of, native.scope(compile=compile), **options), want


def compare(native, loss_of, **options):
    """Returns the share of the recorded ops that were replayed."""
    assert_same(*run_both_ways(native, loss_of, **options), **LOOSE)
    return bide.metrics()["replayed_ops"] / bide.metrics()["recorded_ops"]


def write_slice(step, x, a, b, c):
    y = x @ a
    y[1:3] *= b[2:4]
    y[4] = c[0]
    return y.square().sum()


REPEATING = {
    "layers": lambda step, x, a, b, c: F.layer_norm(F.gelu(x @ a) @ b.T, (6,), c[0], c[1]).square().mean(),
    "a leaf used twice": lambda step, x, a, b, c: ((x @ a).tanh() @ a + b).sin().sum(),
    "one gradient for two leaves": lambda step, x, a, b, c: ((a + b) * x).sum(),
    "views of one gradient": lambda step, x, a, b, c: (torch.cat([a, b, c]) @ x).sin().sum(),
    "a gradient and its view": lambda step, x, a, b, c: ((a + b.view(36).view(6, 6)) * x).sum(),
    "arithmetic on the loss": lambda step, x, a, b, c: 0.5 * (a * x).mean() + (b * x).sum() / 3,
    "writes to slices": write_slice,
    "unused outputs": lambda step, x, a, b, c: (x * a).chunk(3)[1].exp().sum() + (b * x).max(1).values.sum(),
    "casts": lambda step, x, a, b, c: (a.double() * x).sum() + (b.bfloat16() * x.bfloat16()).float().sum(),
}


@over_cases(REPEATING)
@pytest.mark.parametrize("keeps_gradients", [False, True])
def test_a_repeated_pass_is_replayed(native, case, keeps_gradients):
    assert compare(native, case, keeps_gradients=keeps_gradients) > 0.1
    assert_generated()


@over_cases(REPEATING)
def test_hooks_on_leaves_run_in_eagers_order(native, case):
    def prepare(leaves, log):
        leaves[0].register_hook(lambda gradient: log.append(("gradient", 0)) or gradient * 2)
        for number, leaf in enumerate(leaves[:2]):
            leaf.register_post_accumulate_grad_hook(lambda leaf, n=number: log.append((n, leaf.grad.any().item())))

    got, want = run_both_ways(native, case, prepare=prepare, keeps_gradients=True)
    torch.testing.assert_close(got[1], want[1], rtol=1e-4, atol=1e-4)
    assert [row for row in got[0] if isinstance(row, tuple)] == [row for row in want[0] if isinstance(row, tuple)]
    assert bide.metrics()["replayed_ops"] > 0


def test_hooked_leaves_never_share_a_gradient(native):
    def prepare(leaves, log):
        for leaf in leaves:
            leaf.register_post_accumulate_grad_hook(lambda leaf: leaf.grad.mul_(2) is None or None)

    def loss_of(step, x, a, b, c):
        return ((b.view(36).view(6, 6) + a) * x).sum()

    torch.testing.assert_close(*run_both_ways(native, loss_of, prepare=prepare))
    assert bide.metrics()["replayed_ops"] > 0


class Doubles(torch.autograd.Function):
    calls = 0

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        Doubles.calls += 1
        return gradient * (Doubles.calls % STEPS)


def hooked(step, x, a, b, c):
    y = x @ a
    y.register_hook(lambda gradient: gradient * step)
    return y.sin().sum()


def late(step, usual, unusual):
    return unusual if step == STEPS - 2 else usual


CHANGING = {
    "a factor": lambda step, x, a, b, c: (x @ a * (step + 0.5)).sin().sum(),
    "an exponent": lambda step, x, a, b, c: (x @ a).pow(late(step, 2, 3)).sum(),
    "a dimension": lambda step, x, a, b, c: (x @ a).softmax(late(step, 0, 1)).square().sum(),
    "an index": lambda step, x, a, b, c: (x @ a)[late(step, 0, 1)].square().sum(),
    "a transposition": lambda step, x, a, b, c: ((x @ a).transpose(0, late(step, 0, 1)) * x).sum(),
    "a detach": lambda step, x, a, b, c: (a * late(step, b, b.detach()) * x).sum(),
    "the leaf": lambda step, x, a, b, c: (late(step, a, b) * x).sum() + (late(step, b, a) + x).sum(),
    "shared operands": lambda step, x, a, b, c: (a * x + b * late(step, x, x.flip(0))).sum(),
    "a saved layout": lambda step, x, a, b, c: (a * late(step, x, x.T)).sum(),
    "an op on a slice": lambda step, x, a, b, c: getattr((y := a * x)[1], late(step, "sin_", "cos_"))().sum() + y.sum(),
    "a number on the host": lambda step, x, a, b, c: (a * x * torch.tensor(step + 1.0)).sum(),
    "a custom function": lambda step, x, a, b, c: Doubles.apply(x @ a).sum(),
    "a hook": hooked,
    "a checkpoint": lambda step, x, a, b, c: checkpoint(lambda y: (y * step).sin(), x @ a, use_reentrant=False).sum(),
    "a formula that reads values": lambda step, x, a, b, c: (a * (x > -1 - step)).prod(0).sum(),
}


@over_cases(CHANGING)
def test_what_changes_is_not_replayed(native, case):
    compare(native, case)


def deep(y, weight):
    for _ in range(6):
        y = (y @ weight).tanh()
    return y


def with_hook(y, step):
    y.register_hook(lambda gradient: gradient * step)
    y.grad_fn.register_hook(lambda results, _: (results[0] + 1,))
    y.retain_grad()
    return y


def packed(y, step):
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved * 2, lambda saved: saved / (step + 1)):
        return y.sin()


def nested(y, weight):
    return deep(checkpoint(deep, y.cos(), weight, use_reentrant=False), weight)


IN_THE_MIDDLE = {
    "a custom function": lambda step, y, c: Doubles.apply(y),
    "hooks": lambda step, y, c: with_hook(y, step),
    "hooks on saved tensors": lambda step, y, c: packed(y, step),
    "a changing number": lambda step, y, c: y * (step + 0.5),
    "a formula that makes a tensor with no op": lambda step, y, c: y.where(y > 0, y * 2),
    "a formula that reads values": lambda step, y, c: y * y.prod(0),
    "checkpoints": lambda step, y, c: checkpoint(
        deep, checkpoint(nested, y, c, use_reentrant=False), c, use_reentrant=False
    ),
    "a reentrant checkpoint": lambda step, y, c: checkpoint(deep, y, c, use_reentrant=True),
}


@over_cases(IN_THE_MIDDLE)
def test_replay_goes_on_round_what_has_to_run(native, case):
    last = {}

    def loss_of(step, x, a, b, c):
        last.update(bide.metrics())
        return deep(case(step, deep(x, a / 4), c / 4), b / 4).sum()

    compare(native, loss_of)
    # Each of the twelve layers has at least two ops in the backward pass.
    assert bide.metrics()["replayed_ops"] - last["replayed_ops"] >= 24


def test_a_hook_sees_the_real_node(native):
    seen = []
    with native.scope():
        y = warmed_up(native).sin()
        y.register_hook(lambda _: seen.append(torch._C._current_autograd_node()))
        y.sum().backward()
    assert seen == [y.grad_fn]


def test_the_nodes_of_a_checkpoint_are_replayed(native):
    calls = []

    def noting(y, weight):
        calls.append(None)
        return deep(y, weight)

    assert compare(native, lambda step, x, a, b, c: checkpoint(noting, x, a / 4, use_reentrant=False).sum()) > 0.2
    assert len(calls) == 4 * STEPS


@pytest.mark.parametrize("wanted", [(0, 1), (1,), (1, 2, 1)])
def test_autograd_grad_is_replayed(native, wanted):
    def run():
        torch.manual_seed(0)
        leaves, results = [(native.sample(6, 6) / 8).requires_grad_() for _ in range(3)], []
        leaves[1].register_hook(lambda gradient: gradient * 2)
        for _ in range(STEPS):
            loss = deep(Doubles.apply(deep(native.sample(6, 6), leaves[0])), leaves[1]).sum()
            results.append(torch.autograd.grad(loss, [leaves[i] for i in wanted], allow_unused=True))
        return results, [leaf.grad for leaf in leaves]

    want = run()
    with native.scope():
        got = run()
    assert bide.metrics()["replayed_ops"] > 0
    assert_same(got, want, **LOOSE)


def warmed_up(native):
    x = native.sample(4, 4).requires_grad_()
    for _ in range(4):
        (x * 2).exp().sum().backward()
    assert bide.metrics()["replayed_ops"] > 0
    return x


def test_a_changed_saved_tensor_is_an_error(native):
    with native.scope():
        y = (warmed_up(native) * 2).exp()
        loss = y.sum()
        y.detach().add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_replay_frees_the_graph_unless_it_is_retained(native):
    with native.scope():
        x = warmed_up(native)
        x.grad.zero_()
        loss = (x * 2).exp().sum()
        loss.backward(retain_graph=True)
        loss.backward()
        torch.testing.assert_close(x.grad, 4 * (x.detach() * 2).exp())
        with pytest.raises(RuntimeError, match="a second time"):
            loss.backward()


def test_dropout_masks_are_each_steps_own(native):
    compare(native, lambda step, x, a, b, c: F.dropout(x @ a).square().sum())
    assert bide.metrics()["replayed_ops"] > 0


@pytest.mark.threads
def test_threads_that_share_a_leaf_lose_no_gradient(native):
    x = torch.ones(4, 4, device=native.device, requires_grad=True)
    with native.scope(), ThreadPoolExecutor(2) as pool:
        # Another thread's ops would spoil a capture.
        for step in range(STEPS):
            x.grad = x.grad if step % 2 else None
            pool.submit(lambda: (x * 2).sum().backward()).result()
        bide.reset_metrics()
        for _ in range(200):
            x.grad = None
            list(pool.map(lambda _: (x * 2).sum().backward(), range(2)))
            assert x.grad.sum().item() == 64
    assert bide.metrics()["replayed_ops"] > 0


# Each takes two values and a choice of 0 or 1.
OPS = [
    lambda a, b, k: a + b * (k + 2),
    lambda a, b, k: (a @ b.T if k else a @ b).tanh(),
    lambda a, b, k: a.softmax(k) * b,
    lambda a, b, k: torch.cat([a, b], k).narrow(k, 3, 6),
    lambda a, b, k: a[k] * b.sin(),
    lambda a, b, k: a.sum(k, keepdim=True) / 4 - b,
    lambda a, b, k: (a.detach() if k else a) * b.cos(),
    lambda a, b, k: a.roll(k + 1, 0).flip(k) + b,
    lambda a, b, k: a.clone().index_add_(k, torch.arange(6, device=a.device).flip(0), b),
    lambda a, b, k: a.view(-1, 6) if a.is_contiguous() else a.T,
]


@pytest.mark.parametrize("seed", range(20))
def test_random_passes_that_differ_in_one_choice(native, seed):
    rng = random.Random(seed)
    program = [(rng.choice(OPS), rng.randrange(n), rng.randrange(n), rng.randrange(2)) for n in range(4, 12)]
    flipped = {5: rng.randrange(len(program)), 6: rng.randrange(len(program))}
    hooked_leaves = rng.sample(range(3), rng.randrange(3))

    def loss_of(step, *values):
        values = list(values)
        for number, (op, first, second, choice) in enumerate(program):
            values.append(op(values[first], values[second], choice ^ (flipped.get(step) == number)))
        return sum(value.sin().mean() for value in values[1:])

    def prepare(leaves, log):
        for number in hooked_leaves:
            leaves[number].register_post_accumulate_grad_hook(lambda _, number=number: log.append(number))

    got, want = run_both_ways(native, loss_of, "never", prepare=prepare, keeps_gradients=seed % 2 == 0)
    torch.testing.assert_close(got, want, check_stride=True)
    assert bide.metrics()["replayed_ops"] > 0
