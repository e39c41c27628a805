"""Matmuls that a GPU's tensor cores do in generated kernels, with their epilogues."""

import pytest
import torch
import torch.nn.functional as F

import bide
from harness import EXACT, needs_cuda, over_cases, over_dtypes, sample, whole, with_gradients

HALVES = {"rtol": 2e-2, "atol": 2e-2}


@pytest.fixture(params=["wgmma", "mma"])
def cores(request, gpu, monkeypatch):
    monkeypatch.setenv("BIDE_GENERATE_MATMULS", "always")
    if request.param == "mma":
        monkeypatch.setenv("BIDE_NO_WGMMA", "1")
    return gpu


@pytest.fixture
def _tf32():
    torch.backends.cuda.matmul.allow_tf32 = True
    yield
    torch.backends.cuda.matmul.allow_tf32 = False


def signs(*shape, dtype=torch.bfloat16):
    """Their sums are small whole numbers, which every dtype holds exactly."""
    return whole(*shape, dtype=dtype).sign()


def assert_launches(kernels, calls=0):
    metrics = bide.metrics()
    assert (metrics["kernel_launches"], metrics["library_calls"], metrics["fallback_ops"]) == (kernels, calls, {})


@pytest.mark.parametrize("transposes_first", [False, True])
@pytest.mark.parametrize("transposes_second", [False, True])
def test_each_layout_of_the_factors(cores, transposes_first, transposes_second):
    first = signs(200, 136).T if transposes_first else signs(136, 200)
    second = signs(152, 200).T if transposes_second else signs(200, 152)
    cores.compare(torch.mm, first, second, **EXACT)
    assert_launches(1)


@pytest.mark.parametrize(
    ("rows", "terms", "columns"), [(9, 8, 8), (641, 72, 64), (128, 520, 192), (130, 64, 520)], ids=str
)
@over_dtypes(torch.bfloat16, torch.float16)
def test_sizes_with_a_bias(cores, rows, terms, columns, dtype):
    inputs = [signs(*shape, dtype=dtype) for shape in [(rows, terms), (columns, terms), (columns,)]]
    cores.compare(F.linear, *inputs, **EXACT)
    assert_launches(1)


def test_a_bias_is_added_before_the_sum_is_rounded(cores):
    x = torch.ones(16, 264, dtype=torch.bfloat16)
    x[:, 257:] = 0
    got, _ = cores.compare(F.linear, x, x.sign(), torch.full((16,), -256, dtype=torch.bfloat16), **EXACT)
    assert got.unique().tolist() == [1]
    assert_launches(1)


VIEWS = {
    "slices": lambda x, w: x[0, 3:, 8:40] @ w[1, 16:48, 8:],
    "batches": lambda x, w: torch.bmm(x, w),
    "one matrix for the batch": lambda x, w: torch.bmm(x, w[0].expand(3, -1, -1)),
    "batches that interleave": lambda x, w: torch.bmm(x.view(40, 3, 48).transpose(0, 1), w),
}


@over_cases(VIEWS)
def test_views_as_factors(cores, case):
    cores.compare(case, signs(3, 40, 48), signs(3, 48, 24), **EXACT)
    assert_launches(1)


EPILOGUES = {
    "an activation": (lambda y, z: F.gelu(y), 1),
    "the product is kept": (lambda y, z: (y, F.silu(y)), 1),
    "a residual and a scale for each column": (lambda y, z: y * z[0] + z, 1),
    "a mask for each row": (lambda y, z: y.masked_fill(z[:, :1] > 0, 0).float(), 1),
    "a copy in another order stays apart": (lambda y, z: y.view(2, -1, 3, 32).transpose(1, 2).contiguous(), 2),
    "a transposed operand": (lambda y, z: y + z.view(96, -1).T, 1),
    "a gathered operand": (lambda y, z: y + z[(z[:, 0] > 0).long()], None),
    "a norm": (lambda y, z: F.layer_norm(y + z, (96,)), 1),
    "a maximum of each row": (lambda y, z: (y, y.amax(1)), 1),
    "sums of columns": (lambda y, z: ((y * z), (y * z).float().sum(0)), 2),
    "an update in place": (lambda y, z: z.add_(y), 1),
}


@over_cases(EPILOGUES)
def test_epilogues(cores, case):
    epilogue, kernels = case
    cores.compare(lambda x, w, z: epilogue(x @ w.T, z), signs(600, 40), signs(96, 40), signs(600, 96), **HALVES)
    assert_launches(kernels or bide.metrics()["kernel_launches"])


def test_dropout_draws_eagers_mask(cores):
    cores.compare(lambda x, w: F.dropout(x @ w, 0.5), signs(136, 16), signs(16, 72), **EXACT)
    assert bide.metrics()["library_calls"] == 0


def test_a_gated_pair_has_no_kernel_of_its_own(cores):
    def gated(x, gate, up):
        return F.silu(F.linear(x, gate)) * F.linear(x, up)

    cores.compare(gated, signs(40, 32), signs(72, 32), signs(72, 32), **HALVES)
    assert_launches(2)


def test_training(cores):
    def mlp(x, up, bias, down):
        return F.linear(F.relu(F.linear(x, up, bias)), down)

    inputs = [signs(*shape) for shape in [(264, 136), (144, 136), (144,), (136, 144), (264 * 136,)]]
    cores.compare(with_gradients(mlp), *inputs, rtol=1e-2, atol=0)
    assert bide.metrics()["library_calls"] == 0


def test_a_factor_is_not_overwritten_while_it_is_read(cores):
    cores.compare(lambda x, w: x.copy_(x @ w), signs(136, 320), signs(320, 320), **EXACT)
    assert bide.metrics()["library_calls"] == 0


def test_infinities_past_the_edges_do_no_harm(cores):
    def inner(x, w):
        return x[:20, :24] @ w[:24, :16]

    x, w = (F.pad(signs(*shape), (0, 8, 0, 8), value=torch.inf) for shape in [(20, 24), (24, 16)])
    cores.compare(inner, x, w, **EXACT)
    assert_launches(1)


@pytest.mark.usefixtures("_tf32")
def test_tf32_where_it_is_allowed(cores):
    inputs = [signs(*shape, dtype=torch.float32) for shape in [(136, 100), (136, 100), (136,)]]
    cores.compare(lambda *operands: F.linear(*operands).relu(), *inputs, **EXACT)
    assert_launches(1)


@pytest.mark.usefixtures("_tf32")
def test_tf32_rounds_to_the_nearest(cores):
    x = torch.full((16, 16), 1 + 0.75 * 2**-10, device=cores.device)
    with cores.scope():
        product = F.linear(x, torch.eye(16, device=cores.device))
    assert product.unique().tolist() == [1 + 2**-10]


DECLINED = {
    "float32": lambda x, w: x.float() @ w.float(),
    "rows that start anywhere": lambda x, w: x[:, 1:33] @ w[:32],
    "a factor other than one": lambda x, w: torch.addmm(w[0], x, w, alpha=2),
    "a matrix for a bias": lambda x, w: torch.addmm(x, x, w),
}


@over_cases(DECLINED)
def test_what_the_library_keeps(cores, case):
    cores.compare(case, signs(24, 40), signs(40, 40), **EXACT)
    assert bide.metrics()["library_calls"] == 1


def test_a_matmul_with_no_epilogue_is_left_to_the_library(gpu):
    gpu.compare(torch.mm, signs(256, 256), signs(256, 256), **EXACT)
    assert_launches(0, calls=1)


@pytest.mark.parametrize(("setting", "calls"), [("auto", 0), ("never", 1)])
def test_an_epilogue_that_saves_much_is_fused_unless_forbidden(gpu, monkeypatch, setting, calls):
    monkeypatch.setenv("BIDE_GENERATE_MATMULS", setting)
    rows = 65536 if gpu.device == "cuda" else 2048
    gpu.compare(lambda x, w: (x @ w).relu(), signs(rows, 16), signs(16, 256), **EXACT)
    assert_launches(1, calls)


def test_replays_follow_factors_that_move(cores):
    def steps(x, w):
        held = []
        for _ in range(12):
            held.append((x @ w).sign())
            x = held[-1]
            bide.sync()
        return held

    cores.compare(steps, signs(24, 32), signs(32, 32), **EXACT)
    assert bide.metrics()["library_calls"] == 0


def test_random_values_are_as_accurate_as_eagers(cores):
    x, w, bias = (sample(*shape, dtype=torch.bfloat16) for shape in [(64, 512), (64, 512), (64,)])
    got, want = cores.compare(F.linear, x, w, bias, rtol=2**-7, atol=1e-3)
    exact = F.linear(x.double(), w.double(), bias.double())
    assert (got.cpu() - exact).norm() <= 1.01 * (want.cpu() - exact).norm()
    assert_launches(1)


SHORTENED = {
    "gelu": F.gelu,
    "gelu backward": lambda y: torch.ops.aten.gelu_backward(torch.ones_like(y), y),
    "silu": F.silu,
    "exp": torch.exp,
}


@over_cases(SHORTENED)
@over_dtypes(torch.bfloat16, torch.float16)
def test_short_forms_at_every_finite_number(gpu, monkeypatch, case, dtype):
    monkeypatch.setenv("BIDE_GENERATE_MATMULS", "always")
    numbers = torch.arange(-(2**15), 2**15).short().view(dtype).nan_to_num(0, 0, 0).clamp(-1e4, 1e4).view(-1, 64)
    identity = torch.eye(64, dtype=dtype, device=gpu.device)
    with gpu.scope():
        got = case(numbers.to(gpu.device) @ identity)
    assert_launches(1)
    # Eager's own 1 + erf is this far off in the tail.
    floor = 0 if case in (F.silu, torch.exp) else 1e-6
    want = case(numbers.double()).to(dtype)
    torch.testing.assert_close(
        got.cpu(), want, rtol=torch.finfo(dtype).eps, atol=max(floor, 2**-24 if dtype == torch.float16 else 1e-35)
    )


@needs_cuda
@pytest.mark.parametrize("without_wgmma", ["0", "1"])
def test_results_too_large_for_32_bit_indices(monkeypatch, without_wgmma):
    monkeypatch.setenv("BIDE_GENERATE_MATMULS", "always")
    monkeypatch.setenv("BIDE_NO_WGMMA", without_wgmma)
    x, w = signs(2**16 + 128, 16).cuda(), signs(16, 2**15).cuda()
    with bide.scope(compile="always"):
        got = (x @ w).relu()
    assert_launches(1)
    assert torch.equal(got[-256:], (x[-256:] @ w).relu())


def test_an_activation_at_the_peak_of_memory_is_still_an_epilogue(gpu):
    rows = 65536 if gpu.device == "cuda" else 1024
    gpu.compare(lambda x, w: (x @ w).relu() @ w.T, signs(rows, 136), signs(136, 256), rtol=1e-2, atol=0)
    assert_launches(1, calls=1)


def test_an_update_of_a_part_keeps_the_rest(cores):
    cores.compare(lambda x, w, z: z[8:48].copy_(x @ w), signs(40, 16), signs(16, 24), signs(64, 24), **EXACT)
    assert bide.metrics()["library_calls"] == 0
