"""Complex numbers fuse as pairs of real ones, and ops with no rule for them wait in the graph."""

import pytest
import torch

import bide
from harness import EXACT, SPECIAL_VALUES, over_cases, over_dtypes, sample, with_gradients

GENERATED = {
    "arithmetic": lambda z, w, x: (z + w, z - w, z * w, z / w, -z, 1 - z),
    "with_real": lambda z, w, x: (z * x, x + z, x / z, z / 3, x * 2j, x - (1 + 2j), z * x[0, 0].double()),
    "alpha": lambda z, w, x: (z.add(w, alpha=2.5), z.sub(x, alpha=1j)),
    "conjugates": lambda z, w, x: (z.conj() * w, z.conj().clone(), z.conj_physical(), z.mH.contiguous()),
    "parts": lambda z, w, x: ((z * w).real * 2, (z * w).imag + x, z.angle(), torch.complex(x, -x), torch.polar(x, x)),
    "casts": lambda z, w, x: (z.cdouble(), z.cfloat(), x.cfloat(), z.bool(), (x > 0).to(z.dtype)),
    "fills": lambda z, w, x: (torch.zeros_like(z), torch.full_like(z, 2 - 1j), torch.full_like(z, 3), z.fill_(w[1, 1])),
    "where": lambda z, w, x: (torch.where(x > 0, z, w), torch.where(x > 0, x, w)),
    "sums": lambda z, w, x: (z.sum(), z.sum(-1), z.mean(0, keepdim=True), z[0, 0].sum(0), x.sum(0, dtype=z.dtype)),
    "updates": lambda z, w, x: (z[1:, ::2].mul_(w[:-1, ::2]), w.imag.neg_(), w.real.copy_(w.imag), z + w),
    "empty": lambda z, w, x: (z[:0] * w[0], z * 2),
}
EAGER_NODES = {
    "functions": lambda z, w, x: (z.exp() * 2, z.sqrt(), z**2, z.sgn(), z == w, x == 1j),
    "moves": lambda z, w, x: (torch.cat([z, x]) * 2, z.flip(0), z[x.argmax(0)], z.conj().triu()),
    "matmuls": lambda z, w, x: (z @ w.mH * 2, torch.einsum("ab,cb->ac", z.conj(), w), z[0].vdot(w[0].conj())),
    "transforms": lambda z, w, x: (torch.fft.irfft2(torch.fft.rfft2(x * 2) * z[:, :4]), torch.fft.ifft(z.conj())),
}


def operands(dtype):
    real = dtype.to_real()
    return *(torch.view_as_complex(sample(5, 6, 2, dtype=real)) for _ in range(2)), sample(5, 6, dtype=real)


@over_dtypes(torch.complex64, torch.complex128)
@over_cases(GENERATED)
def test_generated(backend, case, dtype):
    backend.check(case, *operands(dtype), rtol=1e-5, atol=1e-5)
    assert bide.metrics()["flushes"] == 1


@over_cases(EAGER_NODES)
@pytest.mark.parametrize("policy", ["always", "never"])
def test_eager_nodes(native, case, policy):
    native.compare(case, *operands(torch.complex64), compile=policy, rtol=1e-4, atol=1e-4)
    assert bide.metrics()["flushes"] == 1


def test_magnitudes_and_quotients_neither_overflow_nor_underflow(backend):
    z = torch.tensor([3e30 + 4e30j, 3e-30 - 4e-30j, 2j, -5])
    backend.check(lambda z: (z.abs(), z / z, z / 0), z, rtol=1e-6, atol=0.0 if backend.device == "cpu" else 1e-37)


def test_special_values_keep_their_parts_apart(backend):
    parts = torch.cartesian_prod(*[torch.tensor(SPECIAL_VALUES)] * 2)
    backend.check(lambda x: torch.view_as_real(-torch.view_as_complex(x).conj_physical()), parts, **EXACT)


def rotate(x, angles):
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.view_as_complex(angles)).flatten(-2).type_as(x)


def test_a_rotary_embedding_is_one_kernel(backend):
    backend.check(rotate, sample(3, 7, 16, dtype=torch.bfloat16), sample(7, 8, 2), rtol=1e-2, atol=1e-2)
    assert bide.metrics()["kernel_launches"] == 1


def test_gradients(backend):
    backend.check(with_gradients(rotate), sample(3, 7, 16), sample(7, 8, 2), sample(336), rtol=1e-4, atol=1e-4)


def test_sizes_and_offsets_change(native):
    def loop(x, angles):
        return [rotate(x[start : 2 * start + 2], angles).sum().item() for start in range(8)]

    x, angles = native.sample(16, 7, 16), native.sample(7, 8, 2)
    with native.scope():
        got = loop(x, angles)
    assert got == pytest.approx(loop(x, angles), abs=1e-2)
    assert bide.metrics()["fallback_ops"] == {}
    assert bide.metrics()["compiles"] < 4


def test_a_replayed_call_sees_another_offset_as_complex(native, monkeypatch):
    class Square(torch.nn.Module):
        def forward(self, x):
            return torch.view_as_complex(x) * torch.view_as_complex(x)

    monkeypatch.setenv("BIDE_SKIP_PYTHON", "always")
    square = Square()
    native.check(lambda x: [square(x[row // 6]) for row in range(24)], sample(4, 5, 2), rtol=1e-5, atol=1e-5)
    assert bide.metrics()["replayed_ops"] > 0


def test_a_magnitude_has_eagers_bits(native):
    """The gradient of a maximum norm finds its element by comparing the two."""
    scales = 10.0 ** torch.arange(-42, 38, 4)[:, None]
    special = torch.cartesian_prod(*[torch.tensor(SPECIAL_VALUES)] * 2)
    parts = torch.cat([(sample(20, 500) * scales).view(-1, 2), special])
    tolerance = EXACT if native.device == "cuda" else {}
    native.check(lambda parts: torch.view_as_complex(parts).abs(), parts, **tolerance)


def test_the_gradient_of_a_maximum_norm(native):
    def gradient(parts):
        z = torch.view_as_complex(parts).requires_grad_()
        return torch.autograd.grad(torch.linalg.vector_norm(z, torch.inf, dim=1).sum(), z)

    native.compare(gradient, sample(200, 5, 2))
