"""One rank for test_distributed.py: trains with AdamW, and checks that collectives are issued during backward."""

import contextlib
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import bide

STEPS, WARM_UP = 20, 6


def with_ddp(model, events):
    def note_and_reduce(group, bucket):
        events.extend(["collective", bucket.index()])
        return allreduce_hook(group, bucket)

    wrapped = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.004)
    wrapped.register_comm_hook(None, note_and_reduce)
    return wrapped


def with_fsdp(model, events):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for block in model:
        fully_shard(block, mesh=mesh).set_all_reduce_hook(lambda _: events.append("collective"))
    return fully_shard(model, mesh=mesh)


def train(wrap, scope):
    torch.manual_seed(0)
    events = []
    model = nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU()) for _ in range(3)))
    model[0][0].register_forward_hook(lambda _, __, y: y.register_hook(lambda _: events.append("first layer")) and None)
    model = wrap(model, events)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    torch.manual_seed(1 + dist.get_rank())
    with scope:
        for step in range(STEPS):
            if step == WARM_UP:
                bide.reset_metrics()
            events.clear()
            x = torch.randn(16, 32)
            (model(x) - x.sin()).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        metrics = bide.metrics()
    assert events.index("collective") < events.index("first layer"), "no collective overlaps the backward pass"
    return [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()], metrics, events


def main(kind, compile):
    dist.init_process_group("gloo")
    wrap = {"ddp": with_ddp, "fsdp": with_fsdp}[kind]
    want, _, eager_events = train(wrap, contextlib.nullcontext())
    got, metrics, events = train(wrap, bide.scope("cpu", compile=compile))
    print(metrics, bide.explain())
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)
    assert events == eager_events
    assert metrics["kernel_launches"] > 0
    assert metrics["replayed_ops"] > 0
    assert metrics["compiles"] == metrics["disk_cache_hits"] == 0
    if compile == "always":  # Under "auto", a graph of one op keeps its eager kernel.
        assert not [op for op in metrics["fallback_ops"] if not op.startswith("c10d::")]
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
