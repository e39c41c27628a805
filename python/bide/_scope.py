"""Opening scopes, and stepping out of them."""

import contextlib
import threading
import warnings
from collections.abc import Iterator
from types import TracebackType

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


def _open(device: str, compile: str | None = None, check: bool = False, standing: bool = False) -> int | None:
    policy = -1 if compile is None else POLICIES.index(compile)
    return _C.open_scope(real_device_type(device), policy, check, device == "bide", standing)


def open_standing_scope() -> None:
    """Defers the ops of the `bide` device whenever no scope is open."""
    _open("bide", standing=True)


class scope(contextlib.ContextDecorator):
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
        self._entries: dict[int, list[tuple[int, str, int] | None]] = {}

    def __enter__(self) -> None:
        device = self._device or device_type(None)
        token = _open(device, self._compile, self._check)
        entry = None if token is None else (token, device, _report.activity())
        self._entries.setdefault(threading.get_ident(), []).append(entry)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        # A generator may be resumed on another thread than the one that it began on.
        thread = threading.get_ident() if threading.get_ident() in self._entries else next(iter(self._entries))
        entry = self._entries[thread].pop()
        if not self._entries[thread]:
            del self._entries[thread]
        if entry is None:
            return
        token, device, activity = entry
        _C.close_scope(token)
        if self._warns and kind is None and _report.activity() == activity:
            warnings.warn(f"bide.scope recorded nothing: no op ran on {device!r} tensors inside it", stacklevel=2)


def implied_scope(device: str | None) -> scope:
    """A scope that the user did not ask for, and is not warned of."""
    implied = scope(device)
    implied._warns = False
    return implied


def sync(wait: bool = False) -> None:
    """Launches what is pending. With `wait`, also waits for it, and raises if an index was out of range."""
    _C.sync(wait, "bide.sync() was called")


@contextlib.contextmanager
def eager() -> Iterator[None]:
    """Launches what is pending, then lets this thread's ops run eagerly."""
    _C.sync(False, "bide.eager() was entered")
    before = _C.exchange_eager(True)
    try:
        yield
    finally:
        _C.exchange_eager(before)
