"""Views and writes mean inside a graph what they mean in eager."""

import pytest
import torch

import bide
from harness import EXACT, assert_generated, over_cases, over_dtypes, sample, whole

VIEWS = {
    "row": lambda x: x[2],
    "column": lambda x: x[:, 3],
    "element": lambda x: x[1, 2],
    "block": lambda x: x[1:4, 2:5],
    "steps": lambda x: x[::2, 1::3],
    "transpose": lambda x: x.t(),
    "diagonal": lambda x: x.diagonal(-1),
    "flat_range": lambda x: x.view(-1)[5:23],
    "view_of_views": lambda x: x.view(3, 2, 6).permute(2, 0, 1)[1:, :, 0].t()[1:],
    "chunk": lambda x: x.chunk(3, 1)[1],
    "unsafe_split": lambda x: x.unsafe_split(2)[1],
    "as_strided": lambda x: x.as_strided((3, 4), (1, 7), 2),
    "detach": lambda x: x.detach(),
    "data": lambda x: x.data,
}


@over_cases(VIEWS)
@pytest.mark.parametrize("pending", [False, True], ids=["input", "pending"])
def test_writes_pass_between_a_view_and_its_base(backend, case, pending):
    def program(x):
        base = x * 2 if pending else x
        view = case(base)
        base.add_(1)
        before = base + 0.5
        view.mul_(3)
        between = base - view.sum()
        base.neg_()
        return base, view, before, between

    backend.check(program, whole(6, 6), **EXACT)


def swap_rows(x):
    x[0], x[1] = x[1].clone(), x[0].clone()


def shift(x):
    x[1:] = x[:-1] * 2


def transpose_in_place(x):
    x.copy_(x.t() + 0)


def normalize_in_place(x):
    x -= x.amax(0)
    x *= x[0].clone()


def stencil(x):
    for _ in range(3):
        x[1:-1, 1:-1] += x[2:, 1:-1] + x[:-2, 1:-1] - x[1:-1, 2:]
        x[0], x[-1] = x[1], x[-2]


def overlapping_writes(x):
    x[:4] = 1
    x[2:, 1:] += 2
    x[:, 2] *= 5


def equal_results_stay_distinct(x):
    first, second, third = x + 1, x + 1, x + 1
    first.zero_()
    return first, second, third


def clone_is_a_snapshot(x):
    before = x.clone()
    x.add_(1)
    return before, x.clone()


def expanded_view_follows_its_base(x):
    wide = x[0].expand(4, 6)
    x.mul_(2)
    return wide, wide + 1


def base_is_dropped(x):
    return (x + 1)[2:, 1].mul_(2)


def as_strided_reaches_outside_its_view(x):
    return (x + 1)[2].as_strided((4, 4), (5, 2), 1) * 2


def metadata_changes_after_use(x):
    y = x[:4] + 1
    z = y * 2
    y.t_().unsqueeze_(0)
    return z, y, y + 1


def storage_is_swapped_after_use(x):
    y = x + 1
    old, doubled = y[0], y * 2
    y.data = x - 1
    return old.add_(1), doubled, y.mul_(3)


def grows_after_a_write(x):
    y = x[0] + 1
    y.resize_(10)[6:] = 4
    return y


def out_arguments(x):
    fresh = torch.add(x, 1, out=x.new_empty(0))
    wider = torch.mul(x, x, out=x.new_empty(6, 6, dtype=torch.float64))
    torch.sum(fresh, 0, out=x[:, 1])
    torch.neg(x, out=x)
    return fresh, wider, torch.cat([x[:2], x[3:]], out=fresh[1:])


PROGRAMS = [
    swap_rows,
    shift,
    transpose_in_place,
    normalize_in_place,
    stencil,
    overlapping_writes,
    equal_results_stay_distinct,
    clone_is_a_snapshot,
    expanded_view_follows_its_base,
    base_is_dropped,
    as_strided_reaches_outside_its_view,
    metadata_changes_after_use,
    storage_is_swapped_after_use,
    grows_after_a_write,
    out_arguments,
]


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_program(backend, program):
    backend.check(program, whole(6, 6), **EXACT)


def test_one_program_under_each_aliasing_of_its_inputs(backend):
    def program(a, b):
        a.add_(1)
        product = a * b
        b.mul_(2)
        return product, a + b

    x, y = whole(16), whole(16)
    for a, b in [(x[:8], y[:8]), (x[:8], x[:8]), (x[:8], x[8:]), (x[:8], x[4:12]), (x[:8], y[:8])]:
        backend.check(program, a, b, **EXACT)


@over_dtypes(torch.float32, torch.float64)
@pytest.mark.parametrize("width", [8, 16, 32])
def test_shift_within_half_of_each_row(backend, dtype, width):
    def program(x, y):
        z = x / y
        right = z[:, width // 2 :]
        right[1:] = right[:-1].clone()
        return z

    backend.check(program, sample(3, width, dtype=dtype), sample(3, width, dtype=dtype), **EXACT)


def test_view_as_another_dtype(backend):
    def program(x):
        y = x + 1
        y.view(torch.int32).bitwise_and_(0x7FFFFFFF)
        return y * 2, y.view(torch.uint8) + 1

    backend.compare(program, sample(4, 6), **EXACT)


def test_conjugate_and_negative_views(native):
    def program(x):
        z = torch.view_as_complex(x * 2)
        return z.conj() + 1, z.conj().imag * 3

    native.compare(program, whole(5, 2), **EXACT)


def test_an_update_keeps_its_address(backend):
    x = backend.sample(8, 8)
    address, want = x.data_ptr(), x.t() * 2 + 1
    with backend.scope():
        x.copy_(x.t() * 2).add_(1)
    assert x.data_ptr() == address
    assert torch.equal(x, want)
    assert_generated()


def test_a_view_lasts_across_flushes(backend):
    def program(x):
        base = x + 1
        row = base[1]
        for _ in range(3):
            row.mul_(2)
            bide.sync()
            base.add_(1)
        return base, row

    backend.check(program, whole(3, 4), **EXACT)


def test_autograd_notices_a_write_to_a_saved_tensor(native):
    x = native.sample(4).requires_grad_()
    with native.scope():
        y = x.exp()
        y[0] = 0
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def test_gradient_through_a_write_to_a_view(backend):
    def program(x, w):
        y = x * 2
        y[:, 1:3].mul_(w)
        return y

    backend.check_gradients(program, sample(4, 5), sample(2))


def test_the_same_elements_under_other_strides_are_updated_in_a_kernel(backend):
    backend.check(lambda x: x[:, :1][:, ::3].mul_(x[:, :1]), sample(4, 2, 7))


def test_dense_tensors_that_differ_only_in_a_stride_get_eagers_error(native):
    x = native.sample(1, 3, 2)
    with native.scope(), pytest.raises(RuntimeError, match="single memory location"):
        x.mul_(x[::3])
