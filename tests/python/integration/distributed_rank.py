"""One rank for test_distributed.py: trains eagerly and in a scope, and compares."""

import contextlib
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import bide

STEPS, WARM_UP = 20, 10
WAITING_STEP = 8


def with_ddp(model, device):
    return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.004)


def with_hook(model, device):
    wrapped = with_ddp(model, device)
    wrapped.register_comm_hook(None, fp16_compress_hook)
    return wrapped


def with_fsdp(model, device):
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for block in model:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def with_tensor_parallelism(model, device):
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for block in model:
        parallelize_module(block, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return model


def by_hand(model, device):
    """Of each kind, with results that one rank drops, in order with a collective that is never deferred."""

    def exchange(module, inputs, y):
        ranks, rank = dist.get_world_size(), dist.get_rank()
        statistic = y.detach().mean(0)
        work = dist.all_reduce(statistic, async_op=True)
        gathered, swapped = y.new_empty(ranks * 32), y.new_empty(32)
        dist.all_gather_into_tensor(gathered, y.detach()[0] * 2)
        dist.all_to_all_single(swapped, y.detach()[1] * 2)
        sent = y.detach()[2] * 3
        dist.broadcast(sent, 0)
        work.wait()
        return y + 0.1 * (statistic + gathered[-32:] + swapped + (sent if rank else 0))

    for block in model:
        block.register_forward_hook(exchange)
    return model


def train(wrap, device, scope):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32)) for _ in range(3)))
    model.register_buffer("constant", torch.ones(3))
    model = wrap(model.to(device), device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)
    torch.manual_seed(1 if wrap is with_tensor_parallelism else 1 + dist.get_rank())
    batches = torch.randn(STEPS, 16, 32).to(device)
    store = dist.distributed_c10d._get_default_store()
    with scope:
        for step in range(STEPS):
            if step == WARM_UP:
                bide.reset_metrics()
            x = batches[step].clone()
            (model(x) - x.sin()).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if step == WAITING_STEP:
                # One rank waits, unseen, for the other to have read a result of the step's collectives.
                key = f"read in {type(scope).__name__}"
                store.wait([key]) if dist.get_rank() else (bide.sync(wait=True), store.set(key, "yes"))
        metrics = bide.metrics()
    return [p.to_local() if isinstance(p, DTensor) else p for p in model.parameters()], metrics


def check_order_and_errors(device, compile):
    weight = torch.ones(4, device=device, requires_grad=True)
    with bide.scope(device, compile=compile):
        for _ in range(4):
            y = (weight * (1 + dist.get_rank())).sin()
            pending = y.detach() * 2
            dist.all_reduce(pending)
            # It has nothing in common with the first, and one rank launches that sooner.
            ready = torch.tensor([7 + dist.get_rank()], device=device)
            if dist.get_rank() == 0:
                bide.sync()
            dist.reduce(ready, 0)
            with pytest.raises((RuntimeError, ValueError)):
                dist.all_gather_into_tensor(y.new_empty(3), (weight * 2).detach())
            ranks = torch.arange(1, 1 + dist.get_world_size())
            torch.testing.assert_close(pending.cpu(), (ranks.sin() * 2).sum().expand(4))
            assert dist.get_rank() != 0 or ready.item() == (ranks + 6).sum()


def check_first_sums_wait(device):
    """As DDP's buckets do, each of which has a size of its own."""
    weight = torch.ones(9, device=device, requires_grad=True)
    dist.barrier()
    with bide.scope(device, compile="always"):
        y = (weight * 2).detach()
        for size in (5, 7):
            dist.all_reduce(y[:size])
            assert bide._C.is_pending(y._cdata)
    ranks = dist.get_world_size()
    assert y.tolist() == [2 * ranks**2] * 5 + [2 * ranks] * 2 + [2] * 2


def check_coalescing():
    weight = torch.ones(4, device="cuda", requires_grad=True)
    with bide.scope(compile="always"):
        for _ in range(3):
            first, second, third = ((weight * factor).detach() for factor in (1, 2, 3))
            dist.all_reduce(first)
            with dist._coalescing_manager(device=weight.device):
                dist.all_reduce(second)
                dist.all_reduce(third)
            assert (first + second + third).tolist() == [6 * dist.get_world_size()] * 4


def main(kind, compile, device="cpu", backend="gloo"):
    if device == "cuda":
        torch.cuda.set_device(0)
    dist.init_process_group(backend)
    wrap = {"ddp": with_ddp, "hook": with_hook, "fsdp": with_fsdp, "tensor": with_tensor_parallelism, "hand": by_hand}
    want, _ = train(wrap[kind], device, contextlib.nullcontext())
    got, metrics = train(wrap[kind], device, bide.scope(device, compile=compile))
    print(metrics, bide.explain())
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-3 if kind == "hook" else 1e-5)
    assert metrics["kernel_launches"] > 0
    assert metrics["compiles"] == metrics["disk_cache_hits"] == 0
    assert any(op.startswith("c10d::") for op in metrics["fallback_ops"]) or dist.get_world_size() == 1
    # The stream on which gloo broadcasts DDP's buffers from a GPU ends a graph, and so do FSDP's collectives.
    graphs = 2 if (kind, device, backend) == ("ddp", "cuda", "gloo") else 1
    assert (kind == "fsdp" and dist.get_world_size() > 1) or metrics["flushes"] == graphs * (STEPS - WARM_UP)
    if kind == "hand":
        check_order_and_errors(device, compile)
        check_first_sums_wait(device)
    if kind == "hand" and backend == "nccl":
        check_coalescing()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
