"""Ways to a tensor's memory, an op's kernel or the autograd engine that pass no ordinary op."""

import pytest
import torch
import torch.nn.functional as F

import bide
from harness import EXACT, sample, whole


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_guards_hold_inside_a_compiled_function(native):
    def alias_and_update(x):
        alias = torch.utils.dlpack.from_dlpack(torch.utils.dlpack.to_dlpack(x))
        x.add_(1)
        return (x * 2).tolist(), alias.tolist()

    def run(x):
        torch._dynamo.reset()
        compiled = torch.compile(alias_and_update, backend="eager")
        return [compiled(x + step) for step in range(3)]

    native.compare(run, whole(4), **EXACT)


def test_a_copy_on_write_clone_keeps_its_values(native):
    def run(x):
        doubled = x * 2
        clone = torch._lazy_clone(x)
        x.add_(1)
        return doubled.tolist(), clone.tolist()

    native.compare(run, whole(8), **EXACT)


def test_a_generator_takes_a_state_that_ops_have_made():
    state, draws = torch.get_rng_state(), []
    with bide.scope("cpu", compile="always"):
        for _ in range(3):
            torch.set_rng_state(torch.stack([state, state])[0])
            draws.append(torch.rand(2).tolist())
    torch.set_rng_state(state)
    assert draws == [torch.rand(2).tolist()] * 3
    assert bide.metrics()["recorded_ops"] > 0


@pytest.mark.filterwarnings("ignore:.*Overriding a previously registered kernel", "ignore:Warning only once")
def test_an_overridden_kernel_runs_from_then_on_and_may_read_its_operands(native):
    def run(x):
        results = [F.softsign(x).hardshrink().tolist() for _ in range(3)]
        with torch.library._scoped_library("aten", "IMPL") as library:
            library.impl("hardshrink", lambda x, lambd=0.5: x + x.max().item(), native.device.upper())
            results += [(x * 2).hardshrink().tolist() for _ in range(3)]
        return results, (x * 2).hardshrink()

    native.compare(run, whole(5), **EXACT)


def test_a_hook_that_is_added_during_backward_fires(native):
    def run(x, y):
        gradients = []
        for _ in range(5):
            early, late = x.clone().requires_grad_(), y.clone().requires_grad_()
            late.register_hook(lambda _, early=early: early.register_hook(torch.neg) and None)
            (early.sin() * late).sum().backward()
            gradients.append(early.grad)
        return gradients

    native.compare(run, sample(4), sample(4))


def test_the_engine_says_which_nodes_will_run(native):
    def run(a, b):
        answers = []
        for _ in range(5):
            hidden, unused, leaf = (a * 2).sin(), a.cos(), b.detach().requires_grad_()
            nodes = hidden.grad_fn, unused.grad_fn
            leaf.register_hook(lambda _, nodes=nodes: answers.extend(map(torch._C._will_engine_execute_node, nodes)))
            (hidden * leaf).sum().backward()
        return answers

    got, _ = native.compare(run, sample(3).requires_grad_(), sample(3))
    assert got == [True, False] * 5
