"""A read waits only for its value and an upload for nothing, while all else that eager's waits order stays ordered."""

import pytest
import torch
import torch.distributed as dist

import bide
from harness import assert_generated, needs_cuda, over_cases, programs_built

LONG_CYCLES = 400_000_000


def has_full_rows(mask):
    return bool(mask.bool().all())


def test_check_on_a_ready_mask_needs_no_flush(gpu):
    x, full = gpu.sample(4, 8), torch.ones(4, 8, dtype=torch.long, device=gpu.device)
    padded = full.tril()
    with gpu.scope():
        for _ in range(3):
            bide.reset_metrics()
            y = x.sin()
            assert (has_full_rows(full), has_full_rows(padded)) == (True, False)
            assert (bide.metrics()["flushes"], bide.metrics()["waits_skipped"]) == (0, 2)
            y = (y * full).cpu()
    torch.testing.assert_close(y, x.sin().cpu())


def through_pointer(mask):
    """As a kernel of the user's would write it."""
    storage = torch._C._construct_storage_from_data_pointer(mask.data_ptr(), mask.device, mask.nbytes)
    with bide.eager():
        mask.new_empty(0).set_(storage).zero_()


WRITES = {
    "deferred op": lambda mask: mask[1].zero_(),
    "deferred op that has run": lambda mask: (mask[1].zero_(), mask.float().sum().item()),
    "eager op": lambda mask: mask.put_(mask.new_zeros(1), mask.new_zeros(1)),
    "copy from the host": lambda mask: mask.copy_(torch.zeros(mask.shape, dtype=mask.dtype)),
    "copy into a part": lambda mask: mask[2].copy_(torch.zeros(8, dtype=mask.dtype)),
    "storage": lambda mask: mask.untyped_storage().fill_(0),
    "raw pointer": through_pointer,
}


@over_cases(WRITES)
@pytest.mark.parametrize("uploads", [False, True], ids=["ready", "uploaded"])
def test_mask_that_was_checked_and_then_changed(gpu, case, uploads):
    mask = torch.ones(4, 8, dtype=torch.long, device=gpu.device)
    with gpu.scope():
        assert has_full_rows(mask)
        if uploads:
            mask = torch.ones(4, 8, dtype=torch.long).to(gpu.device)
        for _ in range(2):
            assert has_full_rows(mask)
            assert (mask * 0.5).sum().item() == 16
        assert bide.metrics()["waits_skipped"] >= 2
        case(mask)
        assert not has_full_rows(mask)


def test_what_is_kept_now_and_then_costs_no_other_program(gpu):
    x, weight = gpu.sample(64, 8), gpu.sample(8, 8) / 8

    def step(keeps):
        y = x
        for _ in range(24):
            y = (y @ weight).tanh()
        row = y[0] * 2
        return y + 1, row if keeps else None

    launches = []
    with gpu.scope():
        for number in range(16):
            bide.reset_metrics()
            result, row = step(number % 4 == 0)
            bide.sync()
            launches.append(bide.metrics()["library_calls"])
            assert_generated()
        assert programs_built() == 0
        bide.reset_metrics()
        result, row = step(True)
        bide.sync()
    assert [*launches[-4:], bide.metrics()["library_calls"]] == [24] * 5
    torch.testing.assert_close((result, row), step(True), rtol=1e-3, atol=1e-3)


class SlowTail:
    """A step whose loss is ready long before the rest."""

    def __init__(self):
        self.x, self.square = torch.randn(64, device="cuda"), torch.eye(8192, device="cuda")

    def __call__(self, scale=1.0):
        loss = (self.x * scale).sum()
        self.tail = self.square * loss
        for _ in range(28):
            self.tail = self.tail @ self.square
        return loss

    def warm_up(self):
        for _ in range(3):
            self().item()
        bide.reset_metrics()


def is_busy(stream):
    """Asks without the guard, which would wait for what was skipped."""
    return not torch.cuda.Stream.query.__wrapped__(stream)


@needs_cuda
def test_read_and_upload_leave_the_rest_running():
    step, stream, batch = SlowTail(), torch.cuda.current_stream(), torch.arange(4096)
    want = step.x.sum().item()
    with bide.scope("cuda", compile="always"):
        step.warm_up()
        loss = step()
        assert loss.item() == pytest.approx(want, abs=1e-4)
        assert loss.cpu().item() == pytest.approx(want, abs=1e-4)
        uploaded = batch.cuda()
        batch.zero_()
        assert is_busy(stream)
        assert bide.metrics()["waits_skipped"] == 3
        torch.cuda.synchronize()
        assert not is_busy(stream)
    assert torch.equal(uploaded.cpu(), torch.arange(4096))


@needs_cuda
def test_read_still_ends_the_users_own_copies():
    step, source = SlowTail(), torch.arange(4096, device="cuda")
    target = torch.zeros(4096, dtype=torch.long).pin_memory()
    with bide.scope("cuda", compile="always"):
        step.warm_up()
        mask = torch.ones(8, dtype=torch.long).cuda()
        assert has_full_rows(mask)
        torch.cuda._sleep(LONG_CYCLES)
        target.copy_(source, non_blocking=True)
        assert has_full_rows(mask)
        assert torch.equal(target, torch.arange(4096))


@needs_cuda
def test_a_check_on_the_host_does_not_wait_for_a_collective(monkeypatch):
    """DistributedDataParallel sends a model's buffers just before the model tests its mask."""
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    step, buffer = SlowTail(), torch.ones(4, device="cuda")
    try:
        with bide.scope("cuda", compile="always"):
            for _ in range(4):
                torch.cuda.synchronize()
                step()
                bide.sync()
                dist.broadcast(buffer, 0)
                assert has_full_rows(torch.arange(1, 5, device="cuda"))
            assert is_busy(torch.cuda.current_stream())
    finally:
        dist.destroy_process_group()


@needs_cuda
@pytest.mark.parametrize("leaves_scope", [False, True])
def test_another_stream_may_rely_on_a_read(leaves_scope):
    step, side = SlowTail(), torch.cuda.Stream()

    def read_on_side():
        with torch.cuda.stream(side):
            return step.tail[-1, -1].item()

    with bide.scope("cuda", compile="always"):
        step.warm_up()
        loss = step(3.0).item()
        assert bide.metrics()["waits_skipped"] == 1
        got = None if leaves_scope else read_on_side()
    assert (read_on_side() if leaves_scope else got) == pytest.approx(loss, rel=1e-2)
