"""A program serves later graphs wherever it can, and never where it must not."""

import torch

import bide
from harness import EXACT, programs_built, sample, whole


def test_scalars_are_arguments_and_not_constants(backend):
    compiles = []
    for scale in [0.3, 0.7, -1.5, 1e-3, 2.5]:
        backend.check(lambda x, scale=scale: x * scale + scale, sample(33), **EXACT)
        compiles.append(programs_built())
    assert compiles[1:] == [0] * 4


def test_a_scalar_that_chooses_the_algorithm_is_not_reused(backend):
    for exponent in [2.0, 0.5, 3.0, 1.3, 0.5]:
        backend.check(lambda x, exponent=exponent: x**exponent, torch.tensor([4.0, -torch.inf, -2.0, 0.3]))


def test_moving_offsets_and_changing_sizes(backend):
    x = whole(40)
    for n in range(1, 10):
        backend.check(lambda x, n=n: (x[n : n + 8] * 2, x[:n].sum() + x[n:]), x, **EXACT)


def test_one_program_with_different_results_alive(backend):
    def program(x, keep):
        a = x + 1
        b = a * 2
        return [(a, b, b - x)[number] for number in keep]

    for keep in [(2,), (0, 2), (1,), (0, 1, 2), (2,)]:
        backend.check(lambda x, keep=keep: program(x, keep), sample(9), **EXACT)


def test_a_later_step_leaves_earlier_results_alone(backend):
    def program(x):
        history = []
        for _ in range(6):
            x = x * 2 + 1
            history.append(x)
            bide.sync()
        return history

    backend.check(program, whole(9), **EXACT)


def test_a_step_that_departs_from_the_last_one(backend):
    for last in [torch.neg, torch.neg, torch.abs, torch.neg, torch.sum]:
        backend.check(lambda x, last=last: last(x * 2 + 1), whole(9), **EXACT)
