"""Precision at the edges, and what depends on a number's value or on a sum of sizes, in a warm loop."""

import pytest
import torch
import torch.nn.functional as F

import bide
from harness import EXACT, assert_generated, dump_graph, over_cases, over_dtypes, programs_built, sample, whole


def test_a_program_for_small_sizes_stays_accurate_when_two_grow(native):
    def run(x):
        return [torch.tensor((x[:n, None] * x[:n]).add_(1).mean().item()) for n in (20, 25, 31, 22, 29, 6001, 6003)]

    native.check(run, torch.rand(6003), rtol=1e-5, atol=0)


@over_dtypes(torch.float32, torch.float64, torch.bfloat16)
@pytest.mark.parametrize("dim", [0, 1])
def test_constant_rows_have_no_variance(backend, dtype, dim):
    x = (3 + sample(50, 1, dtype=dtype)).expand(50, 100).movedim(1, dim).contiguous()
    backend.check(lambda x: torch.var_mean(x, dim), x, **EXACT)


@pytest.mark.parametrize("scale", [1e-25, 1e-15, 1e15, 1e25])
def test_std_keeps_the_range_that_eager_has(native, scale):
    native.check(lambda x: x.std(1), sample(4, 100) * scale, rtol=1e-4, atol=0)


SCATTERS = {
    "index_put": lambda base, index, ones: base.index_put((index,), ones, accumulate=True),
    "scatter_add": lambda base, index, ones: base.scatter_add(0, index[:, None].expand(ones.shape), ones),
    "index_add": lambda base, index, ones: base.index_add(0, index, ones),
}


@over_cases(SCATTERS)
@over_dtypes(torch.bfloat16, torch.float16)
@pytest.mark.parametrize("width", [1, 8, 64])
def test_half_precision_scatters_accumulate_as_widely_as_eager(native, case, dtype, width):
    index, ones = torch.zeros(2560, dtype=torch.long), torch.ones(2560, width, dtype=dtype)
    base, index, ones = (tensor.to(native.device) for tensor in (torch.zeros(2, width, dtype=dtype), index, ones))
    exact = case(base.double(), index, ones.double())
    with native.scope():
        got = case(base, index, ones)
    assert_generated()
    assert ((got - exact).abs() <= (case(base, index, ones) - exact).abs()).all()


BOUNDED = {
    "clamp": lambda x, bound: x.clamp(min=bound),
    "clamp_both": lambda x, bound: x.clamp(-1, bound),
    "clamp_max": lambda x, bound: x.clamp_max(bound),
    "hardtanh": lambda x, bound: torch._C._nn.hardtanh(x, -1, bound),
}


@over_cases(BOUNDED)
def test_a_bound_that_turns_nan(native, case):
    native.compare(lambda x: [case(x + 1, bound).cpu() for bound in (2.0, 3.0, 4.0, torch.nan, 2.0)], whole(9), **EXACT)


FILLS = {
    "fill": lambda x, value: x.clone().fill_(value),
    "full_like": torch.full_like,
    "masked_fill": lambda x, value: x.masked_fill(x > 0, value),
    "pad": lambda x, value: F.pad(x, (1, 1), value=value),
}


@over_cases(FILLS)
@over_dtypes(torch.float16, torch.bfloat16, torch.float32)
def test_a_fill_that_begins_to_overflow(native, case, dtype):
    def attempt(x, value):
        try:
            return case(x, value).cpu()
        except RuntimeError as error:
            return str(error)

    values = (2.0, 3.0, 65504.0, 65505.0, 3.39e38, 3.4e38, 1e39, -1e39, torch.inf, 2.0)
    native.compare(lambda x: [attempt(x, value) for value in values], whole(6, dtype=dtype), **EXACT)


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_an_out_tensor_that_stops_fitting_is_resized(native):
    def run(x):
        sizes = [(2, 3, 5), (3, 5, 8), (4, 7, 11), (5, 6, 11), (6, 9, 15), (8, 9, 10)]
        return [torch.cat([x[:a], x[:b] * 2], out=x.new_zeros(n)).cpu() for a, b, n in sizes]

    native.compare(run, whole(9), **EXACT)


def test_a_changing_number_compiles_nothing_when_it_is_one(native):
    x = native.sample(8)
    with native.scope():
        for alpha in (0.25, 0.5, 0.75):
            x.add(x.abs(), alpha=alpha).tolist()
        bide.reset_metrics()
        got = x.add(x.abs(), alpha=1.0).tolist()
    assert (programs_built(), bide.metrics()["kernel_launches"]) == (0, 1)
    assert got == (x + x.abs()).tolist()


def test_many_wide_reductions_fit_in_shared_memory(backend):
    rows, columns = (96, 8192) if backend.device == "cuda" else (96, 256)
    backend.check(lambda x: [(x * k).sum(0) for k in range(1, 25)], whole(rows, columns, dtype=torch.float64), **EXACT)


def test_a_bfloat16_factor_keeps_its_range_in_a_half_product(backend, tmp_path):
    halves, factors = torch.tensor([1e-4, torch.inf] * 4).half(), torch.tensor([1e6, 1e-30] * 4).bfloat16()
    backend.compare(torch.Tensor.mul_, halves, factors, **EXACT)
    assert_generated()
    # Only a real GPU runs this code.
    graph = dump_graph(tmp_path, torch.Tensor.mul_, halves, factors).read_bytes()
    code = bide._C.inspect(graph, b"graph", "llvm", "sm_90")
    assert "fmul <8 x float>" in code


def test_erf_and_gelu_are_within_a_few_roundings(backend):
    sizes = torch.cat([torch.linspace(0, 6, 6000), torch.logspace(-44, 38, 500), torch.tensor([torch.inf, torch.nan])])
    x = torch.cat([sizes, -sizes])
    with backend.scope():
        erf, gelu = x.to(backend.device).erf().cpu(), F.gelu(x.to(backend.device).nan_to_num()).cpu()
    assert_generated()
    unit = torch.finfo().eps
    torch.testing.assert_close(erf.double(), x.double().erf(), rtol=2 * unit, atol=2e-45, equal_nan=True)
    assert torch.equal(erf[x == 0].signbit(), x[x == 0].signbit())
    finite = x.nan_to_num().double()
    assert ((gelu - F.gelu(finite)).abs() <= 2 * unit * finite.abs() + 2e-45).all()


@pytest.mark.parametrize("position", [0, 70_000, 149_999])
def test_a_bad_one_among_many_ready_indices_is_found_at_the_call(position):
    x, index = torch.ones(10), torch.zeros(150_000, dtype=torch.int64)
    with bide.scope("cpu", compile="always"):
        assert x.gather(0, index).sum().item() == len(index)
        index[position] = 10
        bide.sync()
        with pytest.raises(RuntimeError, match="out of bounds"):
            x.gather(0, index)
