"""Random ops draw what eager draws, and leave their generators where eager does."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import bide
from harness import EXACT, over_cases, over_dtypes, sample

DRAWS = {
    "rand": lambda x: torch.rand_like(x),
    "uniform": lambda x: x.uniform_(-2.5, 3),
    "randn": lambda x: torch.randn_like(x),
    "normal": lambda x: x.normal_(1, 0.3),
    "bernoulli": lambda x: x.bernoulli_(0.3),
    "randint": lambda x: torch.randint(-7, 1000, x.shape, device=x.device),
    "wide_randint": lambda x: torch.randint(2**40, x.shape, device=x.device),
    "transposed": lambda x: x.t().normal_(),
    "sliced": lambda x: x[:, 1::2].uniform_(),
    "dropout": lambda x: F.dropout(x, 0.25),
    "transposed_dropout": lambda x: F.dropout(x.t(), 0.25),
}


def state_of(device):
    return torch.get_rng_state() if device == "cpu" else torch.cuda.get_rng_state()


@over_cases(DRAWS)
@over_dtypes(torch.float32, torch.bfloat16)
@pytest.mark.parametrize("shape", [(5, 8), (1201, 2048)], ids=str)
def test_bits_and_final_state(native, case, dtype, shape):
    run = native.check if native.device == "cuda" else native.compare
    run(lambda x: (case(x) * 2, case(x) + 1, state_of(native.device)), sample(*shape, dtype=dtype), **EXACT)


def test_draws_that_eager_kernels_make(native):
    def draw(x):
        return F.dropout(x[1:], 0.5), x.double().normal_(), x.exponential_(), torch.randperm(9, device=x.device)

    native.compare(lambda x: (draw(x), state_of(native.device)), sample(1001), **EXACT)


def test_explicit_and_cloned_generators(native):
    def draw(x):
        first = torch.Generator(native.device).manual_seed(3)
        a = torch.rand(99, device=x.device, generator=first)
        second = first.clone_state()
        state = first.get_state()
        b, c = (torch.randn(99, device=x.device, generator=generator) for generator in (first, second))
        first.set_state(state.clone())
        return a + x, b, c, torch.randn(99, device=x.device, generator=first), torch.rand_like(x), first.get_state()

    native.compare(draw, sample(99), **EXACT)


def test_a_dropped_draw_still_moves_the_generator(native):
    native.compare(lambda x: (torch.rand_like(x) is None, torch.rand_like(x) + 1), sample(64), **EXACT)


@over_dtypes(torch.float32, torch.bfloat16)
def test_attention_with_dropout_in_a_steady_loop(native, dtype):
    def attend(x):
        for _ in range(12):
            x = F.dropout(x + F.scaled_dot_product_attention(x, x, x, dropout_p=0.3), 0.1) / 2
        return x

    def train(x):
        results = []
        for _ in range(6):
            leaf = x.detach().requires_grad_()
            out = checkpoint(attend, leaf, use_reentrant=False)
            results += [out.detach(), *torch.autograd.grad(out.sum(), leaf)]
            del out
            bide.sync()
        return results, state_of(native.device)

    tolerance = 1e-3 if dtype == torch.float32 else 0.1
    native.compare(train, sample(1, 2, 64, 32, dtype=dtype) / 4, rtol=tolerance, atol=tolerance)


def test_random_draws_and_the_generator_state_are_those_of_eager(native):
    def program(x):
        draws = F.dropout(x + 1, 0.3), torch.rand_like(x) * x, torch.randn(7, device=x.device), (x * 2).uniform_()
        return draws, torch.randint(1000, (5,), device=x.device)

    native.compare(program, sample(16, 32), **EXACT)


def test_checkpointing_replays_dropout(native):
    def program(x):
        y = checkpoint(lambda x: F.dropout(x * x, 0.5), x, use_reentrant=False)
        return y, torch.autograd.grad(y.sum(), x)

    native.compare(program, sample(64).requires_grad_())
