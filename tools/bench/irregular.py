"""Times programs that have no steady step, eagerly and under Bide, on the GPU if there is one.

Bide starts with an empty cache. Each program is timed from when it says that it has warmed up.
"""

import argparse
import contextlib
import multiprocessing
import os
import random
import tempfile
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch
from torch import Tensor

from workloads import Setup, llama, training

# Takes a function to call once it has warmed up, and returns its result.
Program = Callable[[Callable[[], None]], Tensor]


def changing_lengths(s: Setup) -> Program:
    """200 batches whose lengths never repeat. It has warmed up after ten."""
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
    """100,000 ops in a random order, on small tensors."""
    unary = [torch.sin, torch.tanh, torch.abs, torch.neg, torch.sigmoid, torch.cos]
    choices = random.Random(0).choices(unary, k=100_000)
    start = s.randn(64, 64)

    def run(warmed_up: Callable[[], None]) -> Tensor:
        for op in unary:  # PyTorch loads each kernel at its first call.
            op(start).mean().item()
        warmed_up()
        x = start
        for op in choices:
            x = op(x)
        return x.mean()

    return run


def reads_after_every_op(s: Setup) -> Program:
    start = s.randn(64, 64)

    def run(warmed_up: Callable[[], None]) -> Tensor:
        start.sin().mean().item()
        warmed_up()
        x = start
        for _ in range(50_000):
            x = x.sin()
            x[0, 0].item()
        return x.mean()

    return run


PROGRAMS = {make.__name__: make for make in (changing_lengths, second_generate, never_repeats, reads_after_every_op)}


def microseconds_for_op() -> float:
    x = torch.ones(1)
    return min(timeit.repeat(lambda: x + x, number=50_000, repeat=15)) / 50_000 * 1e6


def measure(name: str, in_scope: bool, cudnn_attention: bool, cache: str) -> tuple[float, float, int]:
    """The seconds, the result, and the compiles after the warm-up."""
    os.environ["BIDE_CACHE_DIR"] = cache
    import bide

    gpu = torch.cuda.is_available()
    torch.backends.cuda.enable_cudnn_sdp(cudnn_attention)
    torch.manual_seed(0)
    program = PROGRAMS[name](Setup("cuda" if gpu else "cpu", gpu, lambda function: function, None))
    starts = [time.perf_counter()]

    def warmed_up() -> None:
        bide.sync()
        if gpu:
            torch.cuda.synchronize()
        bide.reset_metrics()
        starts.append(time.perf_counter())

    bide.reset_metrics()
    with bide.scope() if in_scope else contextlib.nullcontext():
        result = program(warmed_up).item()
    return time.perf_counter() - starts[-1], result, bide.metrics()["compiles"]


def measure_apart(name: str, in_scope: bool, cudnn_attention: bool) -> tuple[float, float, int]:
    """In a process of its own, since PyTorch's libraries keep what they have prepared for each shape."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, context) as pool:
        return pool.submit(measure, name, in_scope, cudnn_attention, cache).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", help=f"of {', '.join(PROGRAMS)}; default: all")
    parser.add_argument(
        "--spare-eager", action="store_true", help="turn cuDNN's attention off for eager, which it slows"
    )
    parser.add_argument("--rounds", type=int, default=1, help="how often to time each, since hosts are noisy")
    args = parser.parse_args()
    names = args.programs or list(PROGRAMS)
    if unknown := set(names) - set(PROGRAMS):
        parser.error(f"unknown programs: {', '.join(unknown)}")
    before = microseconds_for_op()
    print(f"{'':22}{'eager s':>9}{'bide s':>9}{'speed-up':>10}{'compiles':>10}  results")
    for name in names * args.rounds:
        (eager, want, _), (ours, got, compiles) = (
            measure_apart(name, in_scope, in_scope or not args.spare_eager) for in_scope in (False, True)
        )
        print(f"{name:22}{eager:>9.3f}{ours:>9.3f}{eager / ours:>9.2f}x{compiles:>10}  {want:.5g} and {got:.5g}")
    import bide

    with bide.scope("cpu"):
        torch.ones(2).sin()
    print(f"outside a scope, an op takes {microseconds_for_op():.2f} us, against {before:.2f} us before import bide")


if __name__ == "__main__":
    main()
