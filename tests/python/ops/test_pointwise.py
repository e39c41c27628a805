"""Elementwise ops against eager, over dtypes and special values."""

import itertools
import operator

import pytest
import torch
import torch.nn.functional as F

from harness import EXACT, FLOATS, INTEGERS, SPECIAL_VALUES, assert_generated, over_cases, over_dtypes, sample

ALL = [*FLOATS, *INTEGERS, torch.bool]


def named(names, module=torch):
    return {name: getattr(module, name) for name in names.split()}


def each(functions):
    """One graph for a whole family, which compiles far faster than a graph for each op."""
    return lambda *inputs: [function(*inputs) for function in functions.values()]


def values(dtype):
    if dtype == torch.bool:
        return sample(37, dtype=dtype)
    edges = SPECIAL_VALUES if dtype.is_floating_point else [0, 1, torch.iinfo(dtype).min, torch.iinfo(dtype).max]
    return torch.cat([torch.tensor(edges, dtype=dtype), sample(60, dtype=dtype)])


def pairs(dtype):
    """Every pair of edge values, and some ordinary ones."""
    some = values(dtype)[:13]
    return some.repeat_interleave(13), some.repeat(13)


MATH = named(
    "acos acosh asin asinh atan atanh cos cosh erf erfc exp exp2 expm1 log log10 log1p log2 logit reciprocal rsqrt "
    "sigmoid sin sinc sinh sqrt tan tanh"
)


@over_cases(MATH)
def test_math(backend, case):
    backend.check(case, values(torch.float32))


@over_dtypes(torch.float64, torch.bfloat16, torch.float16, torch.int64, torch.bool)
def test_math_in_other_dtypes(backend, dtype):
    backend.check(each({name: MATH[name] for name in MATH if name != "logit"}), values(dtype))


@over_dtypes(torch.float64, torch.bfloat16, torch.float16)
def test_logit_against_float64(backend, dtype):
    # Eager's CPU kernel rounds the odds to half precision, so near 0.5 it is the less accurate of the two.
    x = torch.linspace(-0.25, 1.25, 61).to(backend.device, dtype)
    with backend.scope():
        y = x.logit()
    torch.testing.assert_close(y, x.double().logit().to(dtype), equal_nan=True)
    assert_generated()


@over_cases(named("sin cos tan exp log log1p tanh sqrt"))
def test_math_on_huge_and_denormal_values(backend, case):
    x = torch.tensor([1e-42, 1e-38, 1e-20, -87.5, -95.0, 88.5, 1e6, 1e10, 1e30, 3e38])
    backend.check(case, x, rtol=2e-6, atol=3e-45)


@over_dtypes(*FLOATS, *INTEGERS)
def test_rounding_signs_and_classes(backend, dtype):
    functions = named("abs neg sign sgn signbit ceil floor round trunc isnan isinf isposinf isneginf logical_not relu")
    backend.check(each(functions | named("nan_to_num square")), values(dtype), **EXACT)


@over_dtypes(*FLOATS, *INTEGERS)
def test_arithmetic(backend, dtype):
    backend.check(each(named("add sub rsub mul div maximum minimum fmax fmin heaviside")), *pairs(dtype), **EXACT)


@over_dtypes(*ALL)
def test_comparisons_and_logic(backend, dtype):
    backend.check(each(named("eq ne lt le gt ge logical_and logical_or logical_xor")), *pairs(dtype))


@over_dtypes(*INTEGERS, torch.bool)
def test_bitwise(backend, dtype):
    backend.check(lambda a, b: (a & b, a | b, a ^ b, ~a, a + b, a * b), *pairs(dtype))


@over_dtypes(*INTEGERS)
def test_shifts(backend, dtype):
    counts = torch.arange(64).to(dtype)
    backend.check(lambda a, n: (a << n, a >> n, a << 2, a >> 3), values(dtype), counts)


@over_dtypes(torch.float32, torch.float64, *INTEGERS)
def test_division_with_rounding(backend, dtype):
    def divide(x):
        divisors = (3, 7, -5) if dtype.is_signed else (3, 7)
        return [(x // n, x % n, x.fmod(n), x.div(n, rounding_mode="trunc")) for n in divisors]

    backend.check(divide, values(dtype), **EXACT)


def test_large_integers_do_not_pass_through_floats(backend):
    backend.check(lambda x: (x + 1, x // 3, x * 3, x == 2**62, x.clamp(max=2**62 + 1)), 2**62 + torch.arange(-3, 4))


@over_dtypes(*FLOATS)
def test_binary_math(backend, dtype):
    backend.check(each(named("atan2 copysign logaddexp xlogy pow")), *pairs(dtype))


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, -1, -2, 0.5, -0.5, 1.7])
def test_power_of_a_scalar(backend, exponent):
    backend.check(lambda x: (-x) ** exponent, values(torch.float32))


@over_dtypes(*FLOATS)
def test_scalars_round_as_in_eager(backend, dtype):
    backend.check(lambda x: (x + 0.1, 0.1 - x, x * 0.1, x / 0.3, x > 0.1), values(dtype), **EXACT)


@over_dtypes(*FLOATS)
def test_every_op_of_a_chain_rounds(backend, dtype):
    backend.check(lambda a, b, c: (a * b + c) * a - b / c, *(sample(301, dtype=dtype) for _ in range(3)), **EXACT)


def test_zero_keeps_its_sign(backend):
    def zeros(x):
        return torch.stack([-x, x * -1, x + 0.0, x - 0.0, 0.0 - x, x * 0, x.abs(), (x - 0.25).ceil(), x.trunc()])

    got, want = backend.check(zeros, torch.tensor([0.0, -0.0, 0.125, -0.125]))
    assert got.signbit().tolist() == want.signbit().tolist()


TERNARY = {
    "addcmul": lambda a, b, c: a.addcmul(b, c, value=0.5),
    "addcdiv": lambda a, b, c: a.addcdiv(b, c, value=-2),
    "lerp": lambda a, b, c: (a.lerp(b, 0.25), a.lerp(b, 0.75), a.lerp(b, c)),
    "alpha": lambda a, b, c: (a.add(b, alpha=0.25), a.sub(c, alpha=2)),
    "clamp": lambda a, b, c: (a.clamp(b, c), a.clamp(-1, 1), a.clamp(min=0), a.clamp(max=c)),
    "where": lambda a, b, c: (torch.where(a > 0, b, c), torch.where(a > b, c, 0.0)),
    "masked_fill": lambda a, b, c: a.masked_fill(b > c, -torch.inf),
}


@over_cases(TERNARY)
@over_dtypes(torch.float32, torch.bfloat16)
def test_ternary(backend, case, dtype):
    backend.check(case, sample(5, 19, dtype=dtype), sample(19, dtype=dtype), sample(5, 1, dtype=dtype))


def test_nan_survives_clamps(backend):
    backend.check(TERNARY["clamp"], *pairs(torch.float32), torch.ones(1), **EXACT)


@over_dtypes(*ALL)
def test_casts(backend, dtype):
    # A cast to an integer is undefined outside its range.
    backend.check(
        lambda x: [x.to(to) for to in ALL], (torch.rand(67) * 120).floor_divide(0.95).div(3).to(dtype), **EXACT
    )


@over_dtypes(torch.uint16, torch.uint32, torch.uint64)
def test_casts_of_wide_unsigned_integers(backend, dtype):
    backend.check(
        lambda x: (x.double(), x.long(), x.to(torch.int8)), torch.tensor([0, 1, -1, 40000]).to(dtype), **EXACT
    )


@over_dtypes(torch.bfloat16, torch.float16)
def test_narrowing_casts_round_to_even_and_overflow(backend, dtype):
    x = torch.tensor([*SPECIAL_VALUES, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 65519.0, 65520.0, 3.4e38, 3e-8, 1e-40])
    backend.check(lambda x: x.to(dtype).float(), x, **EXACT)


@pytest.mark.parametrize("op", [operator.add, operator.truediv, operator.lt], ids=lambda op: op.__name__)
def test_type_promotion(backend, op):
    dtypes = [torch.bool, torch.uint8, torch.int8, torch.int64, torch.float16, torch.bfloat16, torch.float64]
    backend.check(
        lambda *xs: [op(*two) for two in itertools.combinations(xs, 2)], *(sample(9, dtype=d) for d in dtypes)
    )


def test_zero_dim_tensors_promote_by_category_alone(backend):
    def mix(halves, integers, real, integer):
        return halves * real, integers * real, integers + integer, halves + integer, integers * 0.5

    inputs = sample(9, dtype=torch.float16), sample(9, dtype=torch.int16), torch.tensor(1.5).double(), torch.tensor(3)
    backend.check(mix, *inputs, **EXACT)


ACTIVATIONS = named("relu relu6 gelu silu elu selu celu softplus mish hardsigmoid hardswish hardtanh", F) | {
    **named("leaky_relu hardshrink softshrink glu sigmoid tanh", F),
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "softplus_scaled": lambda x: F.softplus(x, beta=2, threshold=3),
    "threshold": lambda x: F.threshold(x, 0.5, -1.0),
}


@over_cases(ACTIVATIONS)
@over_dtypes(torch.float32, torch.bfloat16)
def test_activation_and_its_gradient(backend, case, dtype):
    tolerance = {"rtol": 0.016, "atol": 0.008} if dtype == torch.bfloat16 else {}
    backend.check_gradients(case, sample(7, 18, dtype=dtype), **tolerance)


def test_prelu(backend):
    backend.check_gradients(F.prelu, sample(3, 4, 5), sample(4))
