"""The `bide` device, whose tensors are always lazy."""

import contextlib
import warnings
from collections.abc import Iterator
from types import ModuleType

import torch
from torch.types import Device
from torch.utils import backend_registration

from bide import _C, _guards, _scope
from bide._memory import empty_cache

_CONFLICT = (
    "PyTorch's autograd serves one kind of accelerator, so now that the 'bide' device is registered, backward() fails "
    "on plain CUDA tensors in this process. bide.scope() needs no device, and has no such limit."
)


class _DeviceModule(ModuleType):
    """`torch.bide`: what PyTorch and other libraries ask of an accelerator, as they ask `torch.cuda`."""

    Event = torch.Event
    Stream = torch.Stream

    def __init__(self, backing: str) -> None:
        super().__init__("torch.bide")
        self.backing = backing

    def is_available(self) -> bool:
        return True

    def is_initialized(self) -> bool:
        return True

    def _is_in_bad_fork(self) -> bool:
        return self.backing == "cuda" and torch.cuda._is_in_bad_fork()

    def device_count(self) -> int:
        return torch.get_device_module(self.backing).device_count()

    def current_device(self) -> int:
        return torch.accelerator.current_device_index()

    def set_device(self, device: Device) -> None:
        torch.accelerator.set_device_index(self._index(device))

    @contextlib.contextmanager
    def device(self, device: Device) -> Iterator[None]:
        with torch.accelerator.device_index(self._index(device)):
            yield

    def current_stream(self, device: Device = None) -> torch.Stream:
        return torch.accelerator.current_stream(self._index(device))

    def synchronize(self, device: Device = None) -> None:
        _scope.sync(wait=True)

    def empty_cache(self) -> None:
        empty_cache()

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    def manual_seed(self, seed: int) -> None:
        self._generator(None).manual_seed(seed)

    def manual_seed_all(self, seed: int) -> None:
        if self.backing == "cuda":
            torch.cuda.manual_seed_all(seed)
        else:
            self.manual_seed(seed)

    def initial_seed(self) -> int:
        return self._generator(None).initial_seed()

    def get_rng_state(self, device: Device = None) -> torch.Tensor:
        return self._generator(device).get_state()

    def set_rng_state(self, new_state: torch.Tensor, device: Device = None) -> None:
        self._generator(device).set_state(new_state)

    def _index(self, device: Device) -> int:
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        return self.current_device() if index is None else index

    def _generator(self, device: Device) -> torch.Generator:
        return torch.cuda.default_generators[self._index(device)] if self.backing == "cuda" else torch.default_generator


def register_device(backing: str | torch.device) -> None:
    """Adds `torch.device("bide")`, whose tensors are always lazy, and live in "cpu" or "cuda" memory.

    It holds for the rest of the process, in which `backward()` on plain CUDA tensors then fails.
    """
    kind = torch.device(backing).type
    if kind not in ("cpu", "cuda"):
        raise ValueError(f"the 'bide' device lives in 'cpu' or 'cuda' memory, not in {kind!r}")
    if hasattr(torch, "bide"):
        if (registered := _scope.real_device_type("bide")) != kind:
            raise RuntimeError(f"the 'bide' device is registered already, in {registered!r} memory")
        return
    if (taken := torch._C._get_privateuse1_backend_name()) != "privateuseone":
        raise RuntimeError(f"PyTorch has room for one added device, and {taken!r} has taken it")
    _scope.device_type(kind)
    if torch.cuda.is_available():
        warnings.warn(_CONFLICT, stacklevel=2)
    if kind == "cuda":
        torch.cuda.init()
    _C.install_device(kind == "cuda")
    backend_registration.rename_privateuse1_backend("bide")
    torch._register_device_module("bide", _DeviceModule(kind))
    backend_registration.generate_methods_for_privateuse1_backend(for_storage=True)
    torch.set_autocast_dtype("bide", torch.get_autocast_dtype(kind))
    _guards.install_for_device()
    _scope.open_standing_scope()
