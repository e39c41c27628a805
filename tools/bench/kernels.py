"""Times each shape of generated kernel, as a fraction of the bandwidth of a plain copy.

    python tools/bench/kernels.py [--modes eager,compile,bide] [--megabytes 1,256] [--dtypes bfloat16] [WORD ...]

A case's bytes are those of its inputs and outputs, each counted once. On a GPU the time is that of its kernels alone.
"""

import argparse
import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

import bide

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
LARGE_MEGABYTES = 256
ADAMW_STEPS = 200 if GPU else 10
COPIED_ELEMENTS = 1 << 28  # so many that no cache helps


class Case(NamedTuple):
    name: str
    function: Callable[..., Any]
    inputs: Callable[[], list[Tensor]]
    #: How many times the inputs must be read, where no chip could hold what lies between two passes.
    passes: int = 1


def layer_norm_backward(grad: Tensor, x: Tensor, gain: Tensor, mean: Tensor, rstd: Tensor) -> Any:
    return torch.ops.aten.native_layer_norm_backward(grad, x, [x.shape[1]], mean, rstd, gain, gain, [True] * 3)


def batch_norm(x: Tensor) -> Tensor:
    return F.batch_norm(x, None, None, training=True).relu()


def stencil(u: Tensor) -> Tensor:
    return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]


def cases(elements: int, dtype: torch.dtype) -> Iterator[Case]:
    def new(*shape: int) -> Tensor:
        return torch.randn(shape, device=DEVICE, dtype=dtype)

    def matrix(columns: int) -> Tensor:
        return new(max(1, elements // columns), columns)

    def over(name: str, function: Callable[..., Any], *widths: int) -> Iterator[Case]:
        for columns in widths:
            yield Case(f"{name} {columns}", function, lambda columns=columns: [matrix(columns)])  # type: ignore[misc]

    def norm_inputs(columns: int) -> list[Tensor]:
        x = matrix(columns)
        return [matrix(columns), x, new(columns), *torch.ops.aten.native_layer_norm(x, [columns], None, None, 1e-5)[1:]]

    def rows_of(table: Tensor) -> Tensor:
        return torch.randperm(len(table), device=DEVICE)

    images = max(1, elements // (64 * 56 * 56)), 64, 56, 56
    yield Case("add", lambda a, b: a + b, lambda: [new(elements), new(elements)])
    yield Case("add, odd length", lambda a, b: a + b, lambda: [new(elements + 1), new(elements + 1)])
    yield Case("bias and gelu 4096", lambda x, b: F.gelu(x + b), lambda: [matrix(4096), new(4096)])
    yield Case("bias 3", lambda x, b: x + b, lambda: [matrix(3), new(3)])
    yield Case("bias 50257", lambda x, b: x + b, lambda: [matrix(50257), new(50257)])
    yield from over("stencil", stencil, 8192)
    yield from over("cat", lambda x: torch.cat([x[:, x.shape[1] // 2 :], -x[:, : x.shape[1] // 2]], 1), 64, 4096)
    yield from over("transpose", lambda x: x.t().contiguous(), 64, 1001, 8192)
    yield Case("to channels last", lambda x: x.contiguous(memory_format=torch.channels_last), lambda: [new(*images)])
    yield from over("softmax", lambda x: x.softmax(1), 8, 128, 1000, 4096, 16384, 50257, 262144)
    yield from over("layer norm", lambda x: F.layer_norm(x, x.shape[1:]), 768, 8192)
    yield from over("row sum", lambda x: x.sum(1), 8, 1001, 262144)
    yield from over("column sum", lambda x: x.sum(0), 8, 64, 1001, 4096, 262144)
    yield Case("sum", lambda x: x.sum(), lambda: [new(elements)])
    yield Case("layer norm backward 768", layer_norm_backward, lambda: norm_inputs(768))
    yield Case("layer norm backward 4096", layer_norm_backward, lambda: norm_inputs(4096))
    yield Case("batch norm", batch_norm, lambda: [new(*images)], 2)
    yield Case("batch norm, channels last", batch_norm, lambda: [new(*images).to(memory_format=torch.channels_last)], 2)
    yield Case("gather 768", lambda x, i: x[i], lambda: [x := matrix(768), rows_of(x)])
    yield Case(
        "scatter 768", lambda x, i, y: y.index_add_(0, i, x), lambda: [x := matrix(768), rows_of(x), matrix(768)]
    )
    many = 256
    yield Case(
        "many tensors", lambda *xs: torch._foreach_mul(xs, 2), lambda: [new(elements // many) for _ in range(many)]
    )


def size_of(value: Any) -> int:
    return value.nbytes if isinstance(value, Tensor) else sum(size_of(item) for item in value)


def seconds_of(step: Callable[[], Any]) -> float:
    """The best of three rounds."""

    def run(count: int) -> None:
        for _ in range(count):
            result = step()
            bide.sync()
            del result

    run(2)
    times = []
    for _ in range(3):
        if GPU:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            torch.cuda._sleep(10_000_000)  # The launches queue up behind this, so the host's time does not count.
            start.record()
            run(5)
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) / 5e3)
        else:
            began = time.perf_counter()
            run(2)
            times.append((time.perf_counter() - began) / 2)
    return min(times)


def bandwidth_of(case: Case, mode: str) -> float:
    inputs = case.inputs()
    moved = case.passes * size_of(inputs) + size_of(case.function(*inputs))
    function = case.function
    if mode == "compile":
        torch.compiler.reset()
        function = torch.compile(function, dynamic=False)
    with bide.scope(compile="always") if mode == "bide" else contextlib.nullcontext():
        return moved / seconds_of(lambda: function(*inputs))


def copy_bandwidth() -> float:
    source = torch.ones(COPIED_ELEMENTS, device=DEVICE)
    target = torch.zeros_like(source)
    return 2 * source.nbytes / seconds_of(lambda: target.copy_(source))


def without_foreach_ops() -> contextlib.AbstractContextManager[Any]:
    """Leaves an optimizer's Python, which no recorder of ops can save."""
    idle: dict[str, Any] = {name: lambda tensors, *_, **__: tensors for name in dir(torch) if "_foreach_" in name}
    return mock.patch.multiple(torch, **idle)


def time_adamw() -> None:
    """A step over GPT-2's parameters, as users write it, beside PyTorch's fused kernel."""
    block = [(768, 2304), (2304,), (768, 768), (768, 3072), (3072,), (3072, 768), *[(768,)] * 6]
    modes: dict[str, tuple[dict[str, Any], Callable[[], Any]]] = {
        "fused=True": ({"fused": True}, contextlib.nullcontext),
        "bide": ({}, lambda: bide.scope(compile="always")),
        "no ops": ({"foreach": True}, without_foreach_ops),
    }
    for mode, (options, context) in modes.items():
        parameters = [torch.randn(shape, device=DEVICE) for shape in [(50257, 768), (1024, 768), *block * 12]]
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)
        optimizer = torch.optim.AdamW(parameters, **options)
        optimizer.step()
        with context():
            seconds_of(optimizer.step)
            began = time.perf_counter()
            for _ in range(ADAMW_STEPS):
                optimizer.step()
                bide.sync()
            if GPU:
                torch.cuda.synchronize()
            whole = (time.perf_counter() - began) / ADAMW_STEPS
            print(f"AdamW, {mode}: {seconds_of(optimizer.step) * 1e3:.2f} ms, or {whole * 1e3:.2f} ms with Python")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", help="only the cases whose names contain one of these")
    parser.add_argument("--modes", default="eager,bide")
    parser.add_argument("--megabytes", default=f"1,{LARGE_MEGABYTES}", help="the sizes of the main input")
    parser.add_argument("--dtypes", default="float32,bfloat16")
    args = parser.parse_args()
    modes = args.modes.split(",")
    if unknown := set(modes) - {"eager", "compile", "bide"}:
        parser.error(f"unknown modes: {', '.join(unknown)}")
    copy = copy_bandwidth()
    print(f"{f'a copy moves {copy / 1e9:.0f} GB/s':46}" + "".join(f"{mode:>9}" for mode in modes))
    for megabytes in map(int, args.megabytes.split(",")):
        shares: dict[str, list[float]] = {mode: [] for mode in modes}
        for name in args.dtypes.split(","):
            dtype = getattr(torch, name)
            for case in cases((megabytes << 20) // dtype.itemsize, dtype):
                if args.words and not any(word in case.name for word in args.words):
                    continue
                for mode in modes:
                    shares[mode].append(bandwidth_of(case, mode) / copy)
                cells = "".join(f"{shares[mode][-1]:9.0%}" for mode in modes)
                print(f"{megabytes:5} MB {name:9} {case.name:27}{cells}", flush=True)
        for label, summary in (("median", statistics.median), ("least", min)) if shares[modes[0]] else ():
            print(f"{megabytes:5} MB {label:37}" + "".join(f"{summary(shares[mode]):9.0%}" for mode in modes))
    if not args.words or "AdamW" in args.words:
        time_adamw()


if __name__ == "__main__":
    main()
