"""How much memory is in use, and giving back what is only cached."""

import torch

from bide import _C, _scope


def memory_stats(device: torch.device | str | int | None = None) -> dict[str, int]:
    """The `live_bytes`, `peak_bytes` and `cached_bytes` of a device, and the `planned_bytes` of the largest program.

    On CUDA the first three are those of PyTorch's allocator. On the CPU they count blocks of 64 KiB and more that were
    allocated in a scope. Pending tensors have no memory yet.
    """
    stats = _C.memory_stats()
    if _scope.real_device_type(_scope.device_type(device)) == "cuda":
        index = None if device is None else torch.device(device).index
        live = torch.cuda.memory_allocated(index)
        cached = torch.cuda.memory_reserved(index) - live
        stats.update(live_bytes=live, peak_bytes=torch.cuda.max_memory_allocated(index), cached_bytes=cached)
    return stats


def empty_cache() -> None:
    """Launches what is pending, and gives cached memory back, on the CPU and on CUDA."""
    _C.sync(False, "bide.empty_cache() was called")
    _C.empty_host_pool()
    torch.cuda.empty_cache()
