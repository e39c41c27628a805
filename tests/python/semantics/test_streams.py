"""Other streams, pinned memory, pools, contexts and other people's CUDA graphs."""

import time

import pytest
import torch
import torch.nn.functional as F

import bide
from harness import EXACT, LOOSE, Backend, needs_cuda, sample, whole
from side_stream import SideStream

pytestmark = pytest.mark.threads

MILLISECOND = 1_800_000  # In cycles of a GPU.


@pytest.fixture
def cuda():
    return Backend("cuda")


def chain(x):
    for _ in range(6):
        x = (x.abs() + x).clamp(max=5).roll(1, 0).cumsum(0).sign()
    return x


def test_no_launch_outruns_the_wait_for_its_slice(backend):
    def run(ring, feed):
        side, results = SideStream(ring, feed), []
        for step in range(8):
            side.follow_main()
            arrived = [side.copy(row, (row + step) % 4, -1) for row in range(4)]
            for row in range(4):
                side.wait(arrived[row])
                results.append(chain(ring[row]) + ring[row])
                time.sleep(0.002)
        return results

    backend.compare(run, torch.zeros(4, 64), whole(4, 64), **EXACT)
    assert bide.metrics()["kernel_launches"] > 0


WRITES = {
    "copy": lambda half: half.copy_(half.flip(0)),
    "pointwise": lambda half: half.add_(1),
    "indexed": lambda half: half.index_fill_(0, torch.arange(3, device=half.device), 7),
    "with a later reader": lambda half: (half * 2, half.add_(half.flip(0)), half.sum())[0].cumsum(0),
}


@pytest.mark.parametrize("delay", [0, 1, 2, 3])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_leaves_alone_the_half_that_another_stream_fills(backend, write, delay):
    def run(ring, feed):
        side, results = SideStream(ring, feed), []
        for step in range(4):
            side.follow_main()
            arrived = side.copy(1, step % 2, delay)
            results.append(WRITES[write](ring[0]).clone())
            bide.sync()
            side.wait(arrived)
            results.append(ring.clone())
        return results

    backend.compare(run, whole(2, 4096), whole(2, 4096), **EXACT)
    assert bide.metrics()["kernel_launches"] > 0


def test_a_result_never_takes_over_a_dropped_input(backend):
    """Another stream may still read it."""
    rows = torch.arange(2, device=backend.device)
    x = backend.sample(64, 64)
    address = x.data_ptr()
    with backend.scope():
        x = x.index_fill(0, rows, 1)
    assert bide.metrics()["kernel_launches"] > 0
    assert x.data_ptr() != address


@needs_cuda
def test_a_dropped_input_lasts_while_a_recorded_stream_reads_it(cuda):
    def run(base):
        side, hosts, kept = torch.cuda.Stream(), [torch.empty(base.shape, pin_memory=True) for _ in range(6)], []
        for step, host in enumerate(hosts):
            x = base + step
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                torch.cuda._sleep(20 * MILLISECOND)
                host.copy_(x, non_blocking=True)
            x.record_stream(side)
            x = x.index_fill(0, torch.arange(2, device="cuda"), -1)
            kept.append(x * 2)
            torch.cuda.synchronize()
        return hosts, kept

    cuda.compare(run, whole(256, 256), **EXACT)


@needs_cuda
def test_a_pinned_scalar_is_read_in_stream_order(cuda):
    def run(x):
        host, results = torch.zeros((), pin_memory=True), []
        for step in range(6):
            total = (x * step).sum()
            bide.sync()
            torch.cuda._sleep(10 * MILLISECOND)
            host.copy_(total, non_blocking=True)
            results.append(host.to("cuda", non_blocking=True) * 2)
            torch.cuda.synchronize()
        return results

    cuda.compare(run, torch.ones(64), **EXACT)


@needs_cuda
def test_a_prefetch_does_not_wait_for_the_step():
    side, batch, x = torch.cuda.Stream(), torch.ones(64).pin_memory(), torch.ones(64, device="cuda")
    with bide.scope("cuda", compile="always"):
        for _ in range(4):
            torch.cuda.synchronize()
            torch.cuda._sleep(500 * MILLISECOND)
            x = x * 0.5 + 1
            with torch.cuda.stream(side):
                batch.to("cuda", non_blocking=True)
                copied = side.record_event()
            stepped = torch.cuda.current_stream().record_event()
            copied.synchronize()
        assert not stepped.query()


@needs_cuda
def test_memory_comes_from_the_pool_that_was_in_use_at_the_call():
    pool, base = torch.cuda.MemPool(), torch.ones(1 << 18, device="cuda")
    with bide.scope("cuda", compile="always"):
        outside = base * 2
        with torch.cuda.use_mem_pool(pool):
            inside = base * 3
    spans = [range(part["address"], part["address"] + part["total_size"]) for part in pool.snapshot()]
    assert [any(x.data_ptr() in span for span in spans) for x in (inside, outside)] == [True, False]
    del inside


@needs_cuda
def test_the_users_own_graph_draws_what_it_draws_in_eager(cuda):
    def run(static):
        graph, results = torch.cuda.CUDAGraph(), []
        with torch.cuda.graph(graph):
            output = F.dropout(static, 0.5)
        for _ in range(5):
            static.add_(torch.rand_like(static))
            graph.replay()
            results.append(output.clone())
        return results

    cuda.compare(run, sample(256), **EXACT)


@needs_cuda
@pytest.mark.other_programs
def test_inductors_cuda_graphs_work_in_a_scope(cuda):
    def run(x, weight):
        torch._dynamo.reset()
        compiled = torch.compile(lambda x, w: F.conv2d(x.relu(), w), mode="reduce-overhead")
        return [compiled(x * step, weight).cpu() for step in range(5)]

    cuda.compare(run, sample(2, 8, 8, 8), sample(8, 8, 3, 3), **LOOSE)


@needs_cuda
def test_a_backward_formula_that_forbids_tf32_is_obeyed(cuda, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    root = sample(128, 128)

    def run(a, probe):
        return [torch.autograd.grad(torch.linalg.cholesky(a), a, probe)[0] for _ in range(4)]

    cuda.compare(run, (root @ root.T / 512 + torch.eye(128)).requires_grad_(), sample(128, 128), rtol=0, atol=2e-5)


@needs_cuda
def test_deferred_draws_do_not_restart_an_lstms_dropout(cuda):
    lstm = torch.nn.LSTM(8, 8, 2, dropout=0.5).cuda()
    cuda.compare(lambda x: [lstm(F.dropout(x, 0.1))[0].detach() for _ in range(5)], sample(5, 4, 8), **LOOSE)
