"""Times programs that have no steady step, eagerly and under Bide, on the GPU if there is one.

Bide starts with an empty cache, and its times include compiling, except where a name says otherwise.
"""

import argparse
import contextlib
import os
import random
import tempfile
import time
import timeit
from collections.abc import Callable

import torch
from torch import Tensor

from workloads import Setup, llama, training

# Takes a function to call once it has warmed up, and returns its result.
Program = Callable[[Callable[[], None]], Tensor]


def changing_lengths(s: Setup) -> Program:
    """200 batches whose lengths never repeat. Compiles count from the eleventh."""
    model = llama(s).to(s.device).train()
    lengths = random.Random(0).sample(s.size(range(512, 1025), range(56, 257)), 200)
    batches = [s.randint(model.config.vocab_size, s.size(8, 4), length) for length in lengths]
    train = training(s, model, lambda: model(batches[-1], labels=batches[-1], use_cache=False).loss)

    def run(warmed_up: Callable[[], None]) -> Tensor:
        for step in range(len(batches)):
            if step == 10:
                warmed_up()
            loss = train()
            batches.pop()
        return loss

    return run


def second_generate(s: Setup) -> Program:
    """512 tokens, after a short generation from another prompt, which is not timed."""
    model = llama(s).to(s.device, s.dtype).eval()
    first, second = (s.randint(model.config.vocab_size, 1, length) for length in (7, 40))

    def run(warmed_up: Callable[[], None]) -> Tensor:
        model.generate(first, min_new_tokens=24, max_new_tokens=24, pad_token_id=0)
        warmed_up()
        return model.generate(second, min_new_tokens=512, max_new_tokens=512, pad_token_id=0).float().mean()

    return run


def never_repeats(s: Setup) -> Program:
    """20,000 ops in a random order, on small tensors."""
    unary = [torch.sin, torch.tanh, torch.abs, torch.neg, torch.sigmoid, torch.cos]
    choices = random.Random(0).choices(unary, k=20_000)
    start = s.randn(64, 64)

    def run(warmed_up: Callable[[], None]) -> Tensor:
        x = start
        for op in choices:
            x = op(x)
        return x.mean()

    return run


def reads_after_every_op(s: Setup) -> Program:
    start = s.randn(64, 64)

    def run(warmed_up: Callable[[], None]) -> Tensor:
        x = start
        for _ in range(10_000):
            x = x.sin()
            x[0, 0].item()
        return x.mean()

    return run


PROGRAMS = {make.__name__: make for make in (changing_lengths, second_generate, never_repeats, reads_after_every_op)}


def microseconds_for_op() -> float:
    x = torch.ones(1)
    return min(timeit.repeat(lambda: x + x, number=50_000, repeat=15)) / 50_000 * 1e6


def measure(name: str, in_scope: bool) -> tuple[float, float, int]:
    """The seconds, the result, and the compiles after the warm-up."""
    import bide

    gpu = torch.cuda.is_available()
    torch.manual_seed(0)
    program = PROGRAMS[name](Setup("cuda" if gpu else "cpu", gpu, lambda function: function, None))
    starts = [time.perf_counter()]

    def warmed_up() -> None:
        bide.reset_metrics()
        if name == "second_generate":
            starts.append(time.perf_counter())

    bide.reset_metrics()
    with bide.scope() if in_scope else contextlib.nullcontext():
        result = program(warmed_up).item()
    return time.perf_counter() - starts[-1], result, bide.metrics()["compiles"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", help=f"of {', '.join(PROGRAMS)}; default: all")
    names = parser.parse_args().programs or list(PROGRAMS)
    if unknown := set(names) - set(PROGRAMS):
        parser.error(f"unknown programs: {', '.join(unknown)}")
    before = microseconds_for_op()
    print(f"{'':22}{'eager s':>9}{'bide s':>9}{'speed-up':>10}{'compiles':>10}  results")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["BIDE_CACHE_DIR"] = cache
        for name in names:
            (eager, want, _), (ours, got, compiles) = measure(name, False), measure(name, True)
            print(f"{name:22}{eager:>9.3f}{ours:>9.3f}{eager / ours:>9.2f}x{compiles:>10}  {want:.5g} and {got:.5g}")
    print(f"outside a scope, an op takes {microseconds_for_op():.2f} us, against {before:.2f} us before import bide")


if __name__ == "__main__":
    main()
