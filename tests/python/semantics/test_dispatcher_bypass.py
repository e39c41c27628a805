"""Parts of PyTorch that reach a tensor's memory, or the GPU's queue, without an ordinary op."""

import io
import signal

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bide
from harness import EXACT, needs_cuda, over_cases, run_python, sample


def through_dlpack(x):
    lender = x * 2
    borrower = torch.from_dlpack(lender)
    first = borrower + 0
    lender.neg_()
    second = borrower + 0
    borrower.add_(1)
    return first, second, lender + 0


def through_storage(x):
    grown, filled = x + 1, x + 2
    grown.untyped_storage().resize_(2 * grown.nbytes)
    before = filled * 1
    filled.untyped_storage().fill_(0)
    return grown, before, filled, (x * 3).untyped_storage()[4:12].tolist()


def through_torchscript(x):
    if not hasattr(torch.jit, "save"):
        pytest.skip("this PyTorch has no TorchScript files")
    module = nn.Linear(3, 3).to(x.device).requires_grad_(False)
    module.weight.mul_(x[0])
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(module), file)
    return torch.jit.load(io.BytesIO(file.getvalue())).weight


def as_lengths(x):
    lengths = 5 - torch.arange(3)
    packed = nn.utils.rnn.pack_padded_sequence(x.view(6, 3, 2) * 2, lengths)
    scores = x.view(6, 3, 2).log_softmax(-1)
    loss = F.ctc_loss(scores, torch.ones(3, 1, dtype=torch.long, device=x.device), lengths.int() + 1, lengths * 0 + 1)
    return nn.utils.rnn.pad_packed_sequence(packed), (x + 1).tensor_split(lengths.flip(0) * 2), loss


def as_sparse(x):
    values = x[:6] + 1
    places = torch.arange(6, device=x.device).expand(2, 6) + 0
    matrix = torch.sparse_coo_tensor(places, values, check_invariants=False)
    values.mul_(2)
    return matrix @ (x.view(6, 6) * 3), (x.view(6, 6) > 0).float().to_sparse_csr().to_dense()


DOORS = {
    "dlpack": through_dlpack,
    "storage": through_storage,
    "torchscript": through_torchscript,
    "lengths": as_lengths,
    "sparse": as_sparse,
    "nested": lambda x: [part + 0 for part in torch.nested.as_nested_tensor((x * 2).view(3, 4, 3)).unbind()],
    "transforms": lambda x: (torch.vmap(torch.func.grad(torch.sin))(x + 1), torch.func.jacfwd(torch.exp)(x[:3] / 4)),
    "composites_with_kernels": lambda x: (
        F.max_pool1d(x.view(1, 2, 18) * 2, 3),
        torch.kaiser_window(36, device=x.device) * x,
        torch._stack([x + 1, x + 2]),
    ),
    "lazy_clone": lambda x: ((copy := (x + 1)._lazy_clone()).mul_(2) + 0, copy + 0),
    "other_dtype": lambda x: (x * 2).view(torch.int32) >> 23,
    "negative_view": lambda x: (x + 1)._neg_view().tolist(),
    "complex": lambda x: torch.view_as_real(torch.view_as_complex((x * 2).view(18, 2)).conj() * 1j),
}


@over_cases(DOORS)
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
def test_pending_values_are_seen(native, case):
    for _ in range(2):
        native.compare(case, sample(36))


def test_an_op_that_is_defined_inside_the_scope(native):
    x = native.sample(8)
    with native.scope():
        hidden = x * 5

        @torch.library.custom_op(f"bide_tests::negate_on_{native.device}", mutates_args={"target"})
        def negate(target: torch.Tensor) -> torch.Tensor:
            target.neg_()
            return target + hidden

        doubled = x * 2
        before = doubled + 0
        result = negate(doubled)
    torch.testing.assert_close((before, doubled, result), (x * 2, x * -2, x * -2 + x * 5), **EXACT)


@pytest.mark.own_address_space
def test_a_stray_read_stops_the_program_with_a_message():
    script = """if True:
        import ctypes, torch, bide
        with bide.scope("cpu", compile="always"):
            x = torch.ones(64) * 2
            print(ctypes.c_float.from_address(torch._C._data_address(x)).value)
    """
    result = run_python("-c", script)
    assert (result.returncode, result.stdout) == (-signal.SIGSEGV, "")
    assert "belongs in `with bide.eager():`" in result.stderr
    assert "the read was at <string>:5" in result.stderr


@needs_cuda
def test_streams_and_events_see_pending_work():
    x, side, done = torch.ones(1 << 22, device="cuda"), torch.cuda.Stream(), torch.cuda.Event()
    with bide.scope(compile="always"):
        torch.cuda._sleep(50_000_000)
        first = x * 2
        done.record()
        assert bide.metrics()["kernel_launches"] == 1
        with torch.cuda.stream(side):
            side.wait_event(done)
            second = first + 1
        torch.cuda.current_stream().wait_stream(side)
        assert (second * 2).min() == 6


@needs_cuda
def test_the_users_own_cuda_graph():
    x, graph = torch.ones(64, device="cuda"), torch.cuda.CUDAGraph()
    with bide.scope(compile="always"):
        with torch.cuda.graph(graph):
            y = x * 2
        x.add_(4)
        graph.replay()
        before = y + 1
        x.add_(1)
        graph.replay()
        assert (before[0].item(), y[0].item()) == (11, 12)
