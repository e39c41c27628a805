"""What FSDP does between its collectives: storages that come and go, events that are put off, and its copies."""

import contextlib
import itertools

import pytest
import torch
import torch.distributed as dist

import bide
from bide import _events
from harness import EXACT, assert_generated, over_cases, sample, whole


def test_a_storage_is_freed_and_taken_again_in_one_graph(backend):
    def run(shard, full):
        results, storage = [], full.untyped_storage()
        for step in range(3):
            results.append(full[1:] + step)
            assert storage.resize_(0) is storage
            results.append(storage.nbytes())
            storage.resize_(full.nbytes)
            full.copy_(shard * step)
        return results

    backend.check(run, whole(6), whole(6), **EXACT)
    assert bide.metrics()["flushes"] == 1


RESIZES = {
    "grown": (8, 2),
    "shrunk": (2, 2),
    "the same": (4, 4),
    "freed twice": (0, 0, 4, 0),
    "taken twice": (0, 4, 8, 4),
}


@over_cases(RESIZES)
def test_other_resizes(backend, case):
    def run(x):
        y = x * 2
        kept = y + 1
        for size in case[:-1]:
            y.untyped_storage().resize_(4 * size)
            if 0 in case and size:
                y.copy_(x)
        return kept, y[: case[-1]].clone(), y.untyped_storage().nbytes()

    backend.compare(run, whole(4), **EXACT)


def test_a_storage_that_was_left_freed_is_an_ordinary_one(native):
    x = native.sample(4)
    with native.scope():
        y = x * 2
        z = y + 1
        y.untyped_storage().resize_(0)
    assert y.untyped_storage().data_ptr() == 0
    y.untyped_storage().resize_(y.nbytes)
    assert torch.equal(y.copy_(x) * 2 + 1, z)


def test_a_resize_is_refused_as_in_eager():
    with bide.scope("cpu"):
        y = torch.ones(4) * 2
        for size in (1.0, None):
            with pytest.raises(RuntimeError, match="expects an int"):
                y.untyped_storage().resize_(size)
        lent = y.numpy()
        with pytest.raises(RuntimeError, match="not resizable"):
            y.untyped_storage().resize_(0)
        assert lent.tolist() == [2] * 4


@pytest.mark.parametrize("dtypes", [(torch.float32, torch.float32), (torch.bfloat16, torch.float32)], ids=str)
@pytest.mark.parametrize(("dim", "chunks"), [(0, 1), (0, 4), (1, 3)])
@pytest.mark.parametrize("copies", [1, 4])
def test_chunks_are_joined(backend, dtypes, dim, chunks, copies):
    def run(*pieces):
        joined = torch._chunk_cat([piece * 2 for piece in pieces], dim, chunks)
        return joined, torch._chunk_cat(pieces, dim, chunks, out=torch.empty_like(joined, dtype=dtypes[1]))

    shapes = [(5, 7), (5, 2, 3), (5, 300)] if dim else [(8, 3), (5,), (1, 2, 700)]
    backend.check(run, *(sample(*shape, dtype=dtypes[0]) for shape in shapes * copies), **EXACT)


@pytest.mark.parametrize("dim", [1, -2])
def test_a_split_is_copied_out(backend, dim):
    def run(x):
        parts = [torch.empty_like(part, memory_format=torch.contiguous_format) for part in x.split([1, 4, 2], dim)]
        torch.split_with_sizes_copy(x * 2, [1, 4, 2], dim, out=parts)
        return parts

    backend.check(run, sample(7, 7), **EXACT)


class SimulatedStream:
    device_index = -1
    numbers = itertools.count(100)

    def __init__(self, stream_id=None):
        self.stream_id = next(self.numbers) if stream_id is None else stream_id

    @contextlib.contextmanager
    def entered(self):
        bide._C.before_stream_change()
        before = bide._C.simulated_set_stream(self.stream_id)
        yield
        bide._C.before_stream_change()
        bide._C.simulated_set_stream(before)


class SimulatedEvent:
    @_events.records
    def record(self, stream):
        self.mark = bide._C.simulated_record(stream.stream_id)

    @_events.is_waited_for
    def wait(self, stream):
        bide._C.simulated_wait(stream.stream_id, self.mark)

    @_events.is_seen_by_host
    def synchronize(self):
        bide._C.simulated_synchronize(self.mark)


class Streams:
    """The default stream and two more, on CUDA or in the simulator."""

    def __init__(self, device):
        self.is_real = device == "cuda"
        new = torch.cuda.Stream if self.is_real else SimulatedStream
        self.main, self.side, self.other = torch.cuda.current_stream() if self.is_real else new(0), new(), new()

    def on(self, stream):
        return torch.cuda.stream(stream) if self.is_real else stream.entered()

    def record(self, stream):
        event = torch.cuda.Event() if self.is_real else SimulatedEvent()
        event.record(stream)
        return event

    def copy_late(self, stream, to, source):
        """For tensors that are ready."""
        if self.is_real:
            with bide.eager(), self.on(stream):
                torch.cuda._sleep(30_000_000)
                to.copy_(source)
        else:
            bide._C.simulated_copy(stream.stream_id, to.data_ptr(), source.data_ptr(), to.nbytes, -1)


@pytest.fixture
def streams(gpu, monkeypatch):
    monkeypatch.setattr(_events, "_KNOWN_CODE", __name__)
    return Streams(gpu.device)


def test_a_stream_that_follows_all_pending_ops_joins_their_graph(gpu, streams):
    x, late, feed = gpu.sample(64), gpu.sample(64), gpu.sample(64)
    with gpu.scope():
        streams.copy_late(streams.side, late, feed)
        y = x * 2
        streams.record(streams.main).wait(streams.side)
        with streams.on(streams.side):
            z = torch.empty_like(y).copy_(y + late)
        streams.record(streams.side).wait(streams.main)
        got = z * 3
    assert_generated()
    assert bide.metrics()["flushes"] == 1
    assert torch.equal(got, (x * 2 + feed) * 3)


@pytest.mark.parametrize("waiter", ["side", "other"])
@pytest.mark.parametrize("launched_first", [False, True])
def test_a_wait_covers_the_ops_that_the_event_missed(gpu, streams, waiter, launched_first):
    late, feed, stream = gpu.sample(64), gpu.sample(64), getattr(streams, waiter)
    unrelated = gpu.sample(64)
    with gpu.scope():
        streams.copy_late(streams.main, late, feed)
        y = late * 2
        event = streams.record(streams.main)
        if waiter == "other":
            event.wait(streams.side)
            event = streams.record(streams.side)
        later = unrelated * 2
        assert bide.metrics()["flushes"] == 0
        if launched_first:
            bide.sync()
        event.wait(stream)
        with streams.on(stream):
            got = (y + 1).tolist()
    assert bide.metrics()["flushes"] == 2
    assert got == (feed * 2 + 1).tolist()
    assert torch.equal(later, unrelated * 2)


def test_the_host_waits_for_the_ops_that_the_event_missed(gpu, streams):
    x = gpu.sample(64)
    with gpu.scope():
        y = x * 2
        event = streams.record(streams.main)
        assert bide._C.is_pending(y._cdata)
        event.synchronize()
        assert not bide._C.is_pending(y._cdata)


def test_the_users_own_event_is_not_put_off(gpu):
    streams, x = Streams(gpu.device), gpu.sample(64)
    with gpu.scope():
        y = x * 2
        streams.record(streams.main)
        assert not bide._C.is_pending(y._cdata)


def test_a_joining_streams_result_lasts_while_that_stream_reads_it(gpu, streams):
    x, got = gpu.sample(1 << 16), gpu.sample(1 << 16)
    with gpu.scope():
        y = x * 2
        streams.record(streams.main).wait(streams.side)
        with streams.on(streams.side):
            z = y + 1
        streams.copy_late(streams.side, got, z)
        # The simulator's allocator knows no streams.
        z = None if streams.is_real else z
        with bide.eager():
            spoilers = [torch.zeros_like(x) for _ in range(8)]
        streams.record(streams.side).synchronize()
    assert torch.equal(got, x * 2 + 1 + spoilers[0])


def test_ops_are_still_deferred_after_an_exception_among_coalesced_collectives():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        x = torch.ones(4)
        with bide.scope("cpu", compile="always"):
            with pytest.raises(KeyError), dist._coalescing_manager(device=x.device):
                raise KeyError
            y = x * 2
            assert bide._C.is_pending(y._cdata)
    finally:
        dist.distributed_c10d._world.pg_coalesce_state.clear()
        dist.destroy_process_group()
