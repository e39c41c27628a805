"""Times each generated op alone, on a million elements, against its eager kernel.

    python tools/bench/ops.py [--dtype float32] [--below 0.8] [WORD ...]

The calls are those that the programs below make, forward and backward. On a GPU the time is that of the kernels alone.
"""

import argparse
import contextlib
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import bide
from kernels import DEVICE, seconds_of

SIDE = 1024
# A host is noisy, so the two take turns.
ROUNDS = 1 if DEVICE == "cuda" else 5
GENERATED = {name for name, kind in bide._C.deferred_ops().items() if kind == "generated"}
aten = torch.ops.aten

UNARY = """abs acos angle asin asinh atan atanh ceil cos cosh erf erfc exp exp2 expm1 floor frac isinf isnan isneginf
isposinf log log10 log1p log2 logical_not logit nan_to_num neg reciprocal relu round rsqrt sgn sigmoid sign signbit sin
sinc sinh sqrt tan tanh trunc special_entr clone tril triu trace"""
ACTIVATIONS = (
    "gelu silu mish elu softplus softshrink hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid glu"
)
BINARY = """add sub rsub mul div floor_divide fmod remainder pow atan2 copysign hypot maximum minimum fmax fmin eq ne
lt le gt ge logical_and logical_or logical_xor logaddexp logaddexp2 heaviside xlogy special_xlog1py mse_loss
huber_loss smooth_l1_loss binary_cross_entropy complex polar clamp_min clamp_max"""
BITWISE = "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift __lshift__ __rshift__"
REDUCTIONS = (
    "sum nansum mean prod amax amin aminmax max min argmax argmin all any count_nonzero var std var_mean std_mean"
)
ALONG_DIMENSION = "softmax log_softmax cumsum cumprod"


class Call(NamedTuple):
    op: Any
    args: Any
    kwargs: Any


def base_name(op: Any) -> str:
    name = op.overloadpacket.__name__
    return name if name.endswith("__") else name.removesuffix("_")


class Collector(TorchDispatchMode):
    """Keeps the first large call of each generated op."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[str, Call] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        largest = max((t.numel() for t in tree_leaves((args, result)) if isinstance(t, Tensor)), default=0)
        if base_name(op) in GENERATED and largest >= SIDE * SIDE:
            self.calls.setdefault(base_name(op), Call(op, *tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}))))
        return result


Programs = Iterator[tuple[str, Callable[[], Any]]]
Make = Callable[..., Tensor]


def indices(limit: int, *shape: int) -> Tensor:
    return torch.randint(limit, shape, device=DEVICE)


def elementwise_programs(new: Make) -> Programs:
    x, y, z = (new(SIDE, SIDE) for _ in range(3))
    i, j = indices(1000, SIDE, SIDE), indices(8, SIDE, SIDE)
    mask = j < 4
    yield from (("", partial(getattr(aten, name), x)) for name in UNARY.split())
    yield "", lambda: torch.acosh(x + 1)
    # Eager's kernels skip work where all of a vector has one sign.
    yield from (("", partial(getattr(aten, name), x - 0.5)) for name in ACTIVATIONS.split())
    yield from (("", partial(getattr(aten, name), x, y)) for name in BINARY.split())
    yield from (("", partial(getattr(aten, name), i, j)) for name in BITWISE.split())
    yield from (
        ("", partial(function, x, y, z)) for function in (torch.addcmul, torch.addcdiv, torch.lerp, torch.clamp)
    )
    yield "", lambda: (torch.where(mask, x, y), x.masked_fill(mask, 0), F.threshold(x, 0.5, 0), F.prelu(x, y[0]), ~i)
    yield "", lambda: (x.detach().clone().fill_(2).zero_().copy_(y.detach()), F.dropout(x), torch.isin(i, j[0, :4]))
    yield "", lambda: x.detach().clone().normal_().uniform_().bernoulli_().random_(9)
    yield "", lambda: (torch.arange(SIDE * SIDE, device=DEVICE), torch.eye(SIDE, device=DEVICE))
    yield "", lambda: (torch.linspace(0, 1, SIDE * SIDE, device=DEVICE), torch.addr(x, y[0], z[0]))
    yield "", lambda: torch.linalg.cross(x.view(-1, 4)[:, :3].repeat(2, 1), y.view(-1, 4)[:, :3].repeat(2, 1))
    yield "", lambda: torch.conj_physical(torch.complex(x.float(), y.float()))
    for name in sorted(name for name in GENERATED if name.startswith("_foreach_")):
        operands = {"addcdiv": 3, "addcmul": 3, "lerp": 3}.get(name.removeprefix("_foreach_"))
        operands = operands or (2 if name.removeprefix("_foreach_") in BINARY.split() or "copy" in name else 1)
        function = getattr(torch, name, None) or getattr(torch, name + "_")
        yield "", partial(function, *([t.detach().clone()] for t in (x, y, z)[:operands]))


def reduction_programs(new: Make) -> Programs:
    x, y, gain, target = new(SIDE, SIDE), new(SIDE, SIDE), new(SIDE), indices(SIDE, SIDE)
    for dim, label in enumerate(("columns", "rows")):
        for name in (*REDUCTIONS.split(), *ALONG_DIMENSION.split(), "norm"):
            yield label, partial(getattr(torch, name), x, dim=dim)
    yield from (("whole", partial(getattr(torch, name), x)) for name in REDUCTIONS.split())
    yield "", lambda: (F.layer_norm(x, [SIDE], gain, gain), F.rms_norm(x, [SIDE], gain), F.nll_loss(x, target))
    yield "", lambda: (x.flatten() @ y.flatten(), torch.vdot(x.flatten(), y.flatten()), aten.norm(x, 2, [1]))
    yield "", lambda: (x.topk(2), x.detach().histc(64, 0, 1))


def index_programs(new: Make) -> Programs:
    x, y = new(SIDE, SIDE), new(SIDE, SIDE)
    rows, anywhere, bags = torch.randperm(SIDE, device=DEVICE), indices(SIDE, SIDE, SIDE), indices(SIDE, 64, 16)
    edges = y[0].detach().sort().values
    yield "", lambda: (x[rows], x.index_select(0, rows), x.gather(1, anywhere), x.take(anywhere), F.embedding(rows, x))
    yield "", lambda: (x.index_add(0, rows, y), x.index_copy(0, rows, y), x.index_fill(0, rows[:64], 1))
    yield "", lambda: (x.index_put((rows,), y), x.scatter(1, anywhere, y), x.scatter_add(1, anywhere, y))
    yield "", lambda: (x.scatter_reduce(1, anywhere, y, "amax"), x.index_reduce(0, rows, y, "amax"))
    yield "", lambda: (F.embedding_bag(bags, x), torch.bucketize(x, edges), torch.searchsorted(edges, x))
    yield "", lambda: (torch.cat([x, y], 1), x.flip(1), x.roll(3, 1), x.repeat(1, 2), x.unfold(1, 4, 2) * 2)
    yield "", lambda: (aten.narrow_copy(x, 1, 1, SIDE - 2), torch._chunk_cat([x.detach(), y.detach()[1:]], 0, 8))
    yield (
        "",
        lambda: torch.split_with_sizes_copy(x.detach(), [SIDE // 2] * 2, 1, out=[*y.detach().view(2, SIDE, -1) * 1]),
    )


def image_programs(new: Make) -> Programs:
    lines, images, volumes = new(16, 64, SIDE), new(16, 16, 64, 64), new(4, 8, 32, 32, 32)
    gain, classes = new(16), indices(16, 16, 64, 64)
    for x, modes in ((lines, ["linear"]), (images, ["bilinear", "bicubic"]), (volumes, ["trilinear"])):
        for mode in (*modes, "nearest", "nearest-exact"):
            for factor in (0.5, 1.5, 2):
                yield f"by {factor}", partial(F.interpolate, x, scale_factor=factor, mode=mode)
        yield from (("", partial(F.pad, x, [2, 2] * (x.dim() - 2), mode)) for mode in ("reflect", "replicate"))
    for window, stride in ((2, 2), (3, 2), (3, 1)):
        for pool in (F.max_pool2d, F.avg_pool2d):
            yield f"{window} by {stride}", partial(pool, images, window, stride)
    yield "", lambda: (F.adaptive_avg_pool2d(images, 7), F.adaptive_avg_pool3d(volumes, 8))
    yield "", lambda: (F.batch_norm(images, None, None, gain, gain, True), F.group_norm(images, 4, gain, gain))
    yield "", lambda: (F.pixel_shuffle(images, 2), F.channel_shuffle(images, 4), F.unfold(images, 3))
    yield "", lambda: F.nll_loss(images, classes)


def calls_of(dtype: torch.dtype) -> dict[tuple[str, str], Call]:
    """By op and variant. A forward call is preferred to one that some backward pass happens to make."""

    def new(*shape: int) -> Tensor:
        return (torch.rand(shape, device=DEVICE) * 0.8 + 0.1).to(dtype).requires_grad_()

    forward: dict[tuple[str, str], Call] = {}
    backward: dict[tuple[str, str], Call] = {}
    for family in (elementwise_programs, reduction_programs, index_programs, image_programs):
        for variant, program in family(new):
            # Some ops lack a kernel for the dtype, or a derivative.
            with contextlib.suppress(RuntimeError):
                with Collector() as collector:
                    results = [t for t in tree_leaves(program()) if t is not None and t.requires_grad]
                forward = {(name, variant): call for name, call in collector.calls.items()} | forward
                seeds = [torch.rand_like(result) for result in results]
                with Collector() as collector:
                    torch.autograd.backward(results, seeds)
                backward = {(name, variant): call for name, call in collector.calls.items()} | backward
    names = {name for name, _ in forward}
    return forward | {key: call for key, call in backward.items() if key[0] not in names}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", help="only the ops whose names contain one of these")
    parser.add_argument("--dtype", default="float32", choices=["float32", "float64", "float16", "bfloat16"])
    parser.add_argument("--below", type=float, default=float("inf"), help="list only speed-ups below this")
    args = parser.parse_args()
    calls = calls_of(getattr(torch, args.dtype))
    print(f"{'':52}{'eager us':>10}{'bide us':>10}{'speed-up':>10}")
    ratios = []
    for (name, variant), call in sorted(calls.items()):
        if args.words and not any(word in name for word in args.words):
            continue
        step = partial(call.op, *call.args, **call.kwargs)
        bide.reset_metrics()
        eager = ours = float("inf")
        for _ in range(ROUNDS):
            eager = min(eager, seconds_of(step))
            with bide.scope(compile="always"):
                ours = min(ours, seconds_of(step))
        if not bide.metrics()["kernel_launches"]:
            continue
        ratios.append(eager / ours)
        if ratios[-1] < args.below:
            print(f"{name + ' ' + variant:52}{eager * 1e6:10.1f}{ours * 1e6:10.1f}{ratios[-1]:9.2f}x", flush=True)
    if not ratios:
        parser.error("no generated op has such a name")
    print(f"{len(ratios)} generated calls: median {statistics.median(ratios):.2f}x, least {min(ratios):.2f}x")
    if not args.words:
        print("not called:", ", ".join(sorted(GENERATED - {name for name, _ in calls})))


if __name__ == "__main__":
    main()
