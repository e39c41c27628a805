"""llama_train under DistributedDataParallel with one rank, beside itself: run.py --module distributed"""

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from workloads import Setup, Step, llama, llama_train, training


def llama_ddp_train(s: Setup) -> Step:
    store = dist.HashStore()  # type: ignore[attr-defined]
    dist.init_process_group("nccl" if s.gpu else "gloo", store=store, rank=0, world_size=1)
    model = llama(s).to(s.device).train()
    ids = s.randint(model.config.vocab_size, *s.size((8, 1024), (4, 256)))
    wrapped = DistributedDataParallel(model)
    return training(s, model, lambda: wrapped(ids, labels=ids, use_cache=False).loss)


GROUPS = {"distributed": [llama_train, llama_ddp_train]}
WORKLOADS = {workload.__name__: workload for workload in GROUPS["distributed"]}
