"""Opening scopes, and stepping out of them."""

import atexit
import contextlib
import os
import warnings

import torch

from bide import _C, _report

POLICIES = ("auto", "always", "never")


def device_type(device: torch.device | str | int | None) -> str:
    if device is None:
        return "cuda" if _C.supports_cuda() and torch.cuda.is_available() else "cpu"
    if isinstance(device, str) and device.partition(":")[0] == "bide" and not hasattr(torch, "bide"):
        raise RuntimeError("there is no 'bide' device yet: call bide.register_device first")
    kind = torch.device(device).type
    if kind not in ("cpu", "cuda", "bide"):
        raise ValueError(f"bide.scope defers ops on 'cpu' or 'cuda', not on {kind!r}")
    if kind == "cuda" and not torch.cuda.is_available():
        raise RuntimeError("bide.scope('cuda') needs a CUDA GPU, and PyTorch finds none")
    if kind == "cuda" and not _C.supports_cuda():
        raise RuntimeError("this Bide was built without CUDA: install the CUDA toolkit and build it again")
    return kind


def real_device_type(kind: str) -> str:
    return torch.get_device_module(kind).backing if kind == "bide" else kind


class scope(_C.Scope, contextlib.ContextDecorator):
    """Defers the ops on a device, in the whole process, and runs them as fused kernels.

    It is a context manager and a decorator, and may nest. Leaving it launches what is pending.

    Args:
        device: "cuda", "cpu" or, once it is registered, "bide". The default is CUDA if there is a GPU.
        compile: "auto" runs a graph op by op until it repeats or is big enough to repay compiling, "always" compiles
            every graph, and "never" none. The default is BIDE_COMPILE, or else "auto".
        check: also runs each compiled graph op by op, and warns of the first value that differs.
    """

    def __init__(
        self, device: torch.device | str | int | None = None, *, compile: str | None = None, check: bool = False
    ) -> None:
        if callable(device):
            raise TypeError("write @bide.scope(), with the parentheses")
        if compile is not None and compile not in POLICIES:
            raise ValueError(f"compile must be 'auto', 'always' or 'never', not {compile!r}")
        self._device = None if device is None else device_type(device)
        self._compile = compile
        self._check = bool(check)
        self._warns = True
        self._standing = False
        self._only_replays = False

    def _prepare(self) -> tuple[str, int, bool, bool, bool, bool, tuple[str, int]]:
        """What `__enter__` opens, and what `_finish` is to be given."""
        device = self._device or device_type(None)
        policy = -1 if self._compile is None else POLICIES.index(self._compile)
        note = (device, _report.activity() if self._warns else 0)
        return real_device_type(device), policy, self._check, device == "bide", self._standing, self._only_replays, note

    def _finish(self, note: tuple[str, int]) -> None:
        device, activity = note
        if self._warns and _report.activity() == activity:
            warnings.warn(f"bide.scope recorded nothing: no op ran on {device!r} tensors inside it", stacklevel=2)


_enabled: list[scope] = []


def enable(device: torch.device | str | int | None = None, *, compile: str | None = None, check: bool = False) -> None:
    """Opens a `scope` that lasts until `disable` or the end of the process. A second call replaces it."""
    lasting = scope(device, compile=compile, check=check)
    lasting._warns = False
    disable()
    lasting.__enter__()
    _enabled.append(lasting)


def disable() -> None:
    """Closes the scope of `enable`, if there is one."""
    if _enabled:
        _enabled.pop().__exit__(None, None, None)


atexit.register(_C.await_compiles)
atexit.register(disable)
# A forked child starts outside any scope.
os.register_at_fork(after_in_child=_enabled.clear)


def open_standing_scope() -> None:
    """Defers the ops of the `bide` device whenever no scope is open."""
    standing = scope("bide")
    standing._standing = True
    standing.__enter__()


def implied_scope(device: str | None, only_replays: bool = False) -> scope:
    """A scope that the user did not ask for, and is not warned of. One that only replays regions intercepts no op."""
    implied = scope(device)
    implied._only_replays = only_replays
    implied._warns = False
    return implied


def sync(wait: bool = False) -> None:
    """Launches what is pending. With `wait`, also waits for it, and raises if an index was out of range."""
    _C.sync(wait, "bide.sync() was called")


class eager(_C.Eager, contextlib.ContextDecorator):
    """Launches what is pending, then lets this thread's ops run eagerly."""

    def _prepare(self) -> None:
        _C.sync(False, "bide.eager() was entered")
