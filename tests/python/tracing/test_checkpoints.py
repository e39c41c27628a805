"""A checkpoint's second pass is replayed in one go, and behaves as PyTorch's own does."""

import functools
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointError, checkpoint

import bide
from harness import EXACT, LOOSE, assert_same, over_cases

STEPS = 6
checkpointed = functools.partial(checkpoint, use_reentrant=False)


@pytest.fixture(autouse=True)
def _capture_at_once(monkeypatch, _fresh_state):
    monkeypatch.setenv("BIDE_SKIP_PYTHON", "always")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4)
        self.register_buffer("calls", torch.zeros(2))

    def forward(self, x):
        self.calls += 1
        return x + self.down(self.up(x).sigmoid() * 2)


def once(blocks, x):
    checkpointed(blocks[0], x).square().sum().backward()


def goes_on_after_the_module(blocks, x):
    checkpointed(lambda x: blocks[1](blocks[0](x).sin()), x).square().sum().backward()


def ends_outside_a_module(blocks, x):
    checkpointed(lambda x: blocks[0](x).exp(), x).sum().backward()


def nested(blocks, x):
    checkpointed(lambda x: blocks[1](checkpointed(blocks[0], x)), x).square().sum().backward()


def retained(blocks, x):
    y = checkpointed(blocks[0], x)
    y.sum().backward(retain_graph=True)
    y.square().sum().backward()


def second_order(blocks, x):
    (slope,) = torch.autograd.grad(checkpointed(blocks[0], x).square().sum(), x, create_graph=True)
    slope.square().sum().backward()


def autocast(blocks, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        y = checkpointed(lambda x: blocks[0](blocks[0](x)), x) + checkpointed(blocks[1], x)
    y.square().sum().backward()


def backward_inside_autocast(blocks, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        once(blocks, x)


def gradient_inside(blocks, x):
    def slope(x):
        return blocks[1](torch.autograd.grad(blocks[0](x).square().sum(), x, create_graph=True)[0])

    checkpointed(slope, x).sum().backward()


def without_early_stop(blocks, x):
    checkpointed(blocks[0], x, early_stop=False).square().sum().backward()


def train(step, device):
    torch.manual_seed(0)
    blocks, seen = nn.ModuleList([Block(), Block()]).to(device), []
    for index in range(2 * STEPS):
        # Other tensors are saved from here on.
        blocks[0].down.requires_grad_(index < STEPS)
        x = torch.randn(3, 4, device=device, requires_grad=True)
        step(blocks, x)
        # Copies, since autograd may or may not have summed a gradient in place, which shows in its version.
        tensors = x.grad, *(p.grad for p in blocks.parameters()), *blocks.buffers()
        seen.append([tensor if tensor is None else tensor.clone() for tensor in tensors])
        blocks.zero_grad()
    return seen


@over_cases(
    {
        step.__name__: step
        for step in (
            *(once, goes_on_after_the_module, ends_outside_a_module, nested, retained, second_order),
            *(autocast, backward_inside_autocast, gradient_inside, without_early_stop),
        )
    }
)
def test_gradients_and_side_effects_are_eagers(native, case):
    want = train(case, native.device)
    with native.scope(compile="never"):
        got = train(case, native.device)
    assert bide.metrics()["replayed_calls"] > 0
    assert_same(got, want, **EXACT)


def test_the_second_pass_dispatches_no_op(native, monkeypatch):
    packed = []
    pack = bide._checkpoints.Recomputation.pack
    monkeypatch.setattr(bide._checkpoints.Recomputation, "pack", lambda self, x: packed.append(0) or pack(self, x))
    block, x = Block().to(native.device), torch.randn(3, 4, device=native.device)
    once([block], x)
    want = block.up.weight.grad
    with native.scope():
        for step in range(STEPS):
            packed.clear()
            block.zero_grad()
            once([block], x)
            assert packed or step > 0
    assert not packed
    assert_same(block.up.weight.grad, want, **LOOSE)


@pytest.mark.parametrize(
    ("second", "message"), [(lambda x: x[:1].exp(), "different metadata"), (lambda x: x + 1, "different number")]
)
def test_a_second_pass_that_differs_is_pytorchs_error(second, message):
    ways = [torch.exp]
    with bide.scope():
        y = checkpointed(lambda x: ways[-1](x), torch.ones(3, requires_grad=True))
        ways.append(second)
        with pytest.raises(CheckpointError, match=message):
            y.sum().backward()


def test_unpacking_twice_is_pytorchs_error():
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0] * ctx.saved_tensors[0]

    with bide.scope(), pytest.raises(CheckpointError, match="already unpacked once"):
        checkpointed(Twice.apply, torch.ones(3, requires_grad=True)).sum().backward()


def test_recomputed_tensors_are_freed_though_the_second_pass_left_its_graph_behind():
    kept, storages = [], []

    def function(x):
        kept.append(x + 1)
        y = x.exp()
        storages.append(weakref.ref(y.untyped_storage()))
        return y.sin()

    with bide.scope():
        checkpointed(function, torch.ones(3, requires_grad=True)).sum().backward()
    assert [storage() for storage in storages] == [None, None]
