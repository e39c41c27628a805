"""Each shape of kernel, at sizes on both sides of vector, warp and block boundaries."""

import shutil
import subprocess

import pytest
import torch
import torch.nn.functional as F

import bide
from harness import EXACT, LOOSE, dump_graph, over_cases, over_dtypes, sample, whole, with_gradients


@pytest.mark.parametrize("size", [1, 3, 8, 31, 256, 1025, 4100])
@over_dtypes(torch.float32, torch.bfloat16, torch.int8)
def test_loop(backend, size, dtype):
    backend.check(lambda a, b: a * b + a, sample(size, dtype=dtype), sample(size, dtype=dtype), **EXACT)


@pytest.mark.parametrize("offset", [1, 2, 4])
def test_unaligned_access_leaves_its_neighbours_alone(backend, offset):
    backend.check(lambda a, b: a[offset : offset + 64].add_(b[3:67]), sample(80), sample(80), **EXACT)


LAYOUTS = {
    "row": lambda: (sample(9, 24), sample(24)),
    "column": lambda: (sample(9, 24), sample(9, 1)),
    "outer": lambda: (sample(9, 1), sample(1, 23)),
    "transposed": lambda: (sample(33, 65), sample(65, 33).t()),
    "permuted": lambda: (sample(3, 4, 5, 6).permute(2, 0, 3, 1), sample(6, 5, 4, 3).permute(1, 3, 0, 2)),
    "stepped": lambda: (sample(9, 48)[:, ::2], sample(18, 25)[::2, 1:]),
    "channels_last": lambda: (sample(2, 8, 3, 5).contiguous(memory_format=torch.channels_last), sample(8, 1, 1)),
    "windows": lambda: (sample(40).unfold(0, 8, 2), sample(8)),
    "rank_8": lambda: (sample(*[2] * 8).permute(7, 0, 6, 1, 5, 2, 4, 3), sample(*[2, 1] * 4)),
}


@over_cases(LAYOUTS)
def test_layout(backend, case):
    backend.check(lambda a, b: (a - b) * b, *case(), **EXACT)


@pytest.mark.parametrize(
    "shape", [(1, 1), (70, 2), (9, 31), (5, 32), (5, 33), (3, 1000), (2, 4096), (1, 20001)], ids=str
)
def test_row_reduction(backend, shape):
    backend.check(lambda x: (x.sum(1), x - x.amax(1, keepdim=True), x.argmax(1)), whole(*shape), **EXACT)


@pytest.mark.parametrize(
    "shape", [(2, 70), (33, 1), (33, 31), (300, 64), (2000, 96), (2000, 192), (5000, 3), (3, 130, 5)], ids=str
)
def test_column_reduction(backend, shape):
    backend.check(lambda x: (x.sum(-2), (x * 2).amin(-2), x.argmax(-2)), whole(*shape), **EXACT)


@pytest.mark.parametrize("shape", [(3, 98, 24), (2, 200, 9), (40, 49, 16), (2, 197, 8), (2, 4096, 2)], ids=str)
def test_column_reduction_in_each_of_a_batch(backend, shape):
    backend.check(lambda x: (x.sum(1), (x * 2).amin(1), x.argmax(1)), whole(*shape), **EXACT)


@pytest.mark.parametrize("inner", [2, 5, 16])
def test_reduction_over_two_stretches(backend, inner):
    backend.check(lambda x: (x.sum((1, 3)), x - x.amax((1, 3), keepdim=True)), whole(3, 96, 4, inner), **EXACT)


@pytest.mark.parametrize("width", [5, 128, 1030, 20001])
def test_softmax_row(backend, width):
    backend.check(lambda x: x.softmax(-1), sample(2, width), rtol=1e-4, atol=0)


@pytest.mark.parametrize("width", [20000, 20001])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_long_row_is_stored_and_reduced(backend, width, in_place):
    def run(x):
        y = x.tanh_() if in_place else x.tanh()
        return y, y.logsumexp(1), y.log_softmax(1)[:, 7] * 2

    backend.check(run, sample(3, width), **LOOSE)


LARGE = {
    "loop": lambda x: x * 2 + x[0],
    "transpose": lambda x: x.t().contiguous(),
    "rows": lambda x: x.sum(1),
    "columns": lambda x: x.sum(0),
    "all": lambda x: (x.sum(), x.argmax()),
    "scatter": lambda x: x.new_zeros(7, 1031).index_add_(0, x[:, 0].long() + 3, x),
}


@over_cases(LARGE)
@pytest.mark.threads
def test_work_for_many_threads(native, case):
    native.check(case, whole(1027, 1031), **EXACT)


def masked_softmax(x, bias):
    return (x * 0.125).masked_fill(bias > 1, -torch.inf).softmax(-1)


FUSED = {
    "bias_gelu": lambda x, bias: F.gelu(x + bias),
    "residual_norm": lambda x, bias: F.layer_norm(x + x.flip(0), (64,), bias, bias),
    "masked_softmax": masked_softmax,
    "two_results": lambda x, bias: ((x + bias).relu(), (x + bias).sigmoid()),
}


@over_cases(FUSED)
def test_fuses_into_one_kernel(backend, case):
    backend.check(case, sample(12, 64), sample(64), **LOOSE)
    assert bide.metrics()["kernel_launches"] == 1


def test_many_small_tensors_share_launches(backend):
    backend.check(lambda *tensors: torch._foreach_mul_(tensors, 0.5), *(sample(40) for _ in range(50)), **EXACT)
    assert bide.metrics()["kernels_compiled"] <= 1
    assert bide.metrics()["kernel_launches"] == (1 if backend.runs_gpu_kernels else 50)


GPU_GRAPHS = FUSED | {
    "norm_backward": lambda x, bias: with_gradients(FUSED["residual_norm"])(x, bias, x.flatten().detach()),
    "transpose": lambda x, bias: x.t().contiguous(),
    "columns": lambda x, bias: (x.sum(0), x.argmax(0)),
    "gather_scatter": lambda x, bias: x.index_add(1, bias.long().abs(), x[:, bias.long()]),
    "math": lambda x, bias: (x.sin(), x.double().erf(), x.half().log(), x.pow(bias)),
}


@pytest.mark.skipif(not (bide._C.supports_cuda() and shutil.which("ptxas")), reason="needs the CUDA toolkit")
@over_cases(GPU_GRAPHS)
@pytest.mark.parametrize(("target", "dtype"), [("sm_80", torch.float32), ("sm_90", torch.bfloat16)], ids=str)
def test_ptx_assembles(case, target, dtype, tmp_path):
    graph = dump_graph(tmp_path, case, sample(300, 64, dtype=dtype), sample(64, dtype=dtype))
    ptx = bide._C.inspect(graph.read_bytes(), graph.name.encode(), "ptx", target)
    assert ".entry" in ptx
    (tmp_path / "kernels.ptx").write_text(ptx)
    ptxas = subprocess.run(["ptxas", "-arch", target, "kernels.ptx"], cwd=tmp_path, capture_output=True, text=True)
    assert (ptxas.returncode, ptxas.stderr) == (0, "")
