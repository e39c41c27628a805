"""Guards for the parts of PyTorch that reach memory, or the GPU's queue, without calling an op."""

import bisect
import functools
import gc
import itertools
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from bide import _C, _events
from bide._backward import check_engine_call, shortens_backward, shows_real_node, shows_real_order

_Function = Callable[..., Any]

_STORAGE_REASON = "a storage was read, written or resized"
_STORAGE_METHODS = (
    "__setitem__ _byteswap _set_from_file _share_cuda_ _share_fd_cpu_ _share_filename_cpu_ _write_file copy_ fill_ new"
)


_ALLOCATOR_FUNCTIONS = (
    "_cuda_emptyCache _cuda_releasePool _cuda_getCheckpointState _cuda_setCheckpointPoolState "
    "_cuda_checkPoolLiveAllocations _has_Standard_Deleter _free_And_Remove_DeleterFn "
    "_set_storage_access_error_msg _set_storage_data_ptr_access_error_msg"
)

# For each file that is mapped privately, the ranges that have been sliced from it, in order.
_slices: "weakref.WeakKeyDictionary[torch.UntypedStorage, list[tuple[int, int]]]" = weakref.WeakKeyDictionary()
# The process groups that are gathering collectives into one.
_coalescing: set[Any] = set()


def never_compiled(guard: _Function) -> _Function:
    """Dynamo may trace through a guard, which then does nothing. But where it gives up, the guard must run as it is."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(guard.__code__, frames._FrameExecStrategy(skip, frames._FrameAction.DEFAULT))
    return guard


def _replace(owner: Any, names: str, wrap: Callable[[_Function], _Function]) -> None:
    """Wraps each of the functions. Without its guard a function would see stale memory, so none may be missing."""
    for name in names.split():
        original = getattr(owner, name, None)
        if original is None:
            where = getattr(owner, "__qualname__", owner.__name__)
            raise ImportError(f"Bide has to guard {where}.{name}, which torch {torch.__version__} does not have")
        wrapper = functools.wraps(original)(never_compiled(wrap(original)))
        try:
            setattr(owner, name, wrapper)
        except TypeError:  # A type written in C refuses, but its dictionary can be reached.
            gc.get_referents(owner.__dict__)[0][name] = wrapper
            _C.type_modified(owner)


def _reads_first(
    reason: str = "raw memory was accessed", keeps_pointer: bool = False
) -> Callable[[_Function], _Function]:
    """For a function that reads the memory of its tensor and storage arguments."""

    def wrap(original: _Function) -> _Function:
        def guarded(*args: Any, **kwargs: Any) -> Any:
            for value in () if torch.compiler.is_dynamo_compiling() else args:
                if isinstance(value, torch.Tensor):
                    with torch._C.DisableTorchFunction():
                        _C.materialize_tensor(value._cdata, keeps_pointer, reason)
                elif isinstance(value, torch.UntypedStorage):
                    _C.materialize_storage(value._cdata, keeps_pointer, reason)
            return original(*args, **kwargs)

        return never_compiled(guarded)

    return wrap


def _flushes_first(reason: str, wait: bool = False) -> Callable[[_Function], _Function]:
    def wrap(original: _Function) -> _Function:
        def guarded(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_dynamo_compiling():
                _C.sync(wait, reason)
            return original(*args, **kwargs)

        return never_compiled(guarded)

    return wrap


def _runs_eagerly(guard: Callable[[_Function], _Function]) -> Callable[[_Function], _Function]:
    """For a function that needs the results of its own ops, or whose memory another thread must not hide."""

    def wrap(original: _Function) -> _Function:
        inner = guard(original)

        def guarded(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return original(*args, **kwargs)
            with _C.Eager():
                return inner(*args, **kwargs)

        return never_compiled(guarded)

    return wrap


def _aliases_on_cpu(original: _Function) -> _Function:
    reason = "numpy() read a tensor"
    lend_for_good, read = (_reads_first(reason, keeps_pointer)(original) for keeps_pointer in (True, False))

    def guarded(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if not tensor.is_cpu or torch.compiler.is_dynamo_compiling():
            return read(tensor, *args, **kwargs)
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or _C.is_intercepted():
            return lend_for_good(tensor, *args, **kwargs)
        # This stands for the array until that exists.
        borrower = tensor.data
        _C.note_lent(borrower)
        array = read(tensor, *args, **kwargs)
        if not isinstance(array.base, torch.Tensor):
            return lend_for_good(tensor, *args, **kwargs)
        _C.note_lent(array.base)
        return array

    return guarded


def _reads_record(original: _Function) -> _Function:
    def guarded(*args: Any, **kwargs: Any) -> Any:
        tensor = original(*args, **kwargs)
        _C.note_owned(tensor)
        return tensor

    return guarded


def _maps_file(original: _Function) -> _Function:
    def guarded(filename: str, shared: bool = False, nbytes: int = 0) -> torch.UntypedStorage:
        storage = original(filename, shared, nbytes)
        if not shared:
            _C.note_private_file(storage._cdata)
            _slices[storage] = []
        return storage

    return guarded


def _is_new_slice_of_file(storage: torch.UntypedStorage, part: slice) -> bool:
    taken = _slices.get(storage)
    if taken is None:
        return False
    start, end, _ = part.indices(storage.nbytes())
    if start >= end:
        return True
    place = bisect.bisect(taken, (start, end))
    taken.insert(place, (start, end))
    return all(first[1] <= second[0] for first, second in itertools.pairwise(taken[max(place - 1, 0) : place + 2]))


def _indexes_storage(original: _Function) -> _Function:
    """A slice is a second storage over the same memory, so from then on ops on the first cannot be deferred."""

    def guarded(storage: torch.UntypedStorage, index: Any) -> Any:
        keeps_pointer = isinstance(index, slice) and not _is_new_slice_of_file(storage, index)
        with _C.Eager():
            _C.materialize_storage(storage._cdata, keeps_pointer, "a storage was indexed")
            return original(storage, index)

    return guarded


def _resizes(original: _Function) -> _Function:
    """FSDP frees a parameter's memory, and takes it again, several times in a step."""
    resize_now = _runs_eagerly(_reads_first(_STORAGE_REASON))(original)

    def guarded(storage: torch.UntypedStorage, size: Any, /) -> Any:
        is_usual = type(size) is int and 0 <= size <= sys.maxsize and not torch.compiler.is_dynamo_compiling()
        return storage if is_usual and _C.resize_lazily(storage._cdata, size) else resize_now(storage, size)

    return guarded


def _suspends(original: _Function) -> _Function:
    def guarded(*args: Any, **kwargs: Any) -> Any:
        _C.set_suspended(True)
        try:
            return original(*args, **kwargs)
        except BaseException:
            _C.set_suspended(False)
            raise

    return guarded


def _resumes(original: _Function) -> _Function:
    def guarded(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        finally:
            _C.set_suspended(False)

    return guarded


def _changes_stream(original: _Function) -> _Function:
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            _C.before_stream_change()
        return original(*args, **kwargs)

    return guarded


def _registers_kernel(original: _Function) -> _Function:
    """What was recorded for one of ATen's kernels must neither run, nor be replayed, with another."""

    def guarded(library: Any, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> Any:
        key = dispatch_key or library.dispatch_key
        if library.ns == "aten" and (key in ("CPU", "CUDA") or key.startswith("CompositeExplicit")):
            _C.forget_graphs()
        return original(library, op_name, fn, dispatch_key, **options)

    return guarded


def _guard_memory() -> None:
    _replace(torch.Tensor, "tolist", _runs_eagerly(_reads_first("tolist() read a tensor")))
    _replace(torch._tensor_str, "_str", _runs_eagerly(_reads_first("a tensor was printed")))
    if hasattr(torch.Tensor, "const_data_ptr"):  # Later than torch 2.11.
        _replace(torch.Tensor, "const_data_ptr", _reads_first())
    _replace(torch.Tensor, "numpy", _aliases_on_cpu)
    _replace(torch._C.PyTorchFileReader, "get_storage_from_record", _reads_record)
    _replace(torch.UntypedStorage, "__getitem__", _indexes_storage)
    _replace(torch.UntypedStorage, "from_file", _maps_file)
    setattr(torch.UntypedStorage, "from_file", staticmethod(torch.UntypedStorage.from_file))  # noqa: B010
    _replace(torch.UntypedStorage, _STORAGE_METHODS, _runs_eagerly(_reads_first(_STORAGE_REASON)))
    _replace(torch.UntypedStorage, "resize_", _resizes)
    _replace(torch.Generator, "set_state", _runs_eagerly(_reads_first("a generator's state was set")))
    _replace(torch._C, "_is_cow_tensor", _reads_first())
    for owner, names in (
        (torch._C, "_to_dlpack _to_dlpack_versioned"),
        (torch.utils.dlpack, "to_dlpack"),
        (torch, "to_dlpack"),
    ):
        _replace(owner, names, _reads_first(keeps_pointer=True))
    interface = torch.Tensor.__dict__["__cuda_array_interface__"].fget
    lend = _reads_first(keeps_pointer=True)(interface)
    # hasattr() asks CPU tensors too, which have nothing to lend.
    guarded = property(lambda tensor: lend(tensor) if tensor.is_cuda else interface(tensor), doc=interface.__doc__)
    setattr(torch.Tensor, "__cuda_array_interface__", guarded)  # noqa: B010
    saving = _flushes_first("tensors were saved", wait=True)
    _replace(torch.serialization, "_open_zipfile_writer _save _legacy_save", _runs_eagerly(saving))
    _replace(torch._C.ScriptModule, "save save_to_buffer", _runs_eagerly(saving))
    _replace(torch._C.ScriptFunction, "save save_to_buffer", _runs_eagerly(saving))


def _guard_queues() -> None:
    ordering = _flushes_first(_events.REASON)
    # No CUDA graph is captured while another thread runs eagerly. Such a wait would fail during one.
    awaiting = _runs_eagerly(_flushes_first("the GPU was awaited", wait=True))
    _replace(torch._C, "_accelerator_synchronizeDevice", awaiting)
    if torch.backends.cuda.is_built():
        _replace(torch._C, "_cuda_synchronize", awaiting)
    _replace(torch.cuda.Stream, "synchronize query", ordering)
    _replace(torch.cuda.Event, "record", _events.records)
    _replace(torch.cuda.Event, "wait", _events.is_waited_for)
    _replace(torch.cuda.Event, "query synchronize", _events.is_seen_by_host)
    _replace(torch.Stream, "wait_event", _events.waits_for)
    _replace(torch.Stream, "synchronize query record_event wait_stream", ordering)
    _replace(torch.Event, "record", ordering)
    _replace(torch._C, "_accelerator_setStream", _changes_stream)
    _replace(torch.Stream, "__enter__ __exit__", _changes_stream)
    if torch.backends.cuda.is_built():
        _replace(torch._C, "_cuda_setStream", _changes_stream)


def _guard_graphs_and_pools() -> None:
    # A replay sets its generators' states with ops.
    _replace(torch.cuda.CUDAGraph, "replay", _runs_eagerly(_flushes_first("a CUDA graph was replayed")))
    _replace(torch.cuda.CUDAGraph, "capture_begin", _suspends)
    _replace(torch.cuda.CUDAGraph, "capture_end", _resumes)
    if not torch.backends.cuda.is_built():
        return
    for owner in (torch._C, torch.cuda.memory):
        _replace(owner, "_cuda_beginAllocateToPool _cuda_beginAllocateCurrentThreadToPool", _suspends)
        _replace(owner, "_cuda_endAllocateToPool", _resumes)
    # A graph holds the inputs that the user has dropped, and has its own deleter on the others.
    _replace(torch._C, _ALLOCATOR_FUNCTIONS, _flushes_first("the allocator was asked to give back or check memory"))


def _starts_coalescing(original: _Function) -> _Function:
    """NCCL starts nothing until the end, and needs the collectives between to be called by then."""

    def guarded(group: Any, *args: Any, **kwargs: Any) -> Any:
        _C.launch_collectives()
        result = original(group, *args, **kwargs)
        _coalescing.add(group)
        _C.set_coalescing(True)
        return result

    return guarded


def _ends_coalescing(reason: str) -> Callable[[_Function], _Function]:
    """The collectives start now or never, and come after the ops since their calls."""

    def wrap(original: _Function) -> _Function:
        def guarded(group: Any, *args: Any, **kwargs: Any) -> Any:
            _coalescing.discard(group)
            _C.set_coalescing(bool(_coalescing))
            try:
                _C.sync(False, reason)
            finally:
                result = original(group, *args, **kwargs)
            return result

        return guarded

    return wrap


def _guard_process_groups() -> None:
    group = torch.distributed.ProcessGroup
    _replace(group, "abort shutdown", _ends_coalescing("a process group was shut down"))
    _replace(group, "_start_coalescing", _starts_coalescing)
    _replace(group, "_end_coalescing", _ends_coalescing("collectives were coalesced"))
    # DistributedDataParallel's copies of its buffers would be a graph of their own.
    _replace(torch.distributed, "_broadcast_coalesced", _runs_eagerly(lambda original: original))


def _by_way_of_host(original: _Function) -> _Function:
    def guarded(storage: torch.UntypedStorage, *args: Any) -> Any:
        if storage.device.type != "bide":
            return original(storage, *args)
        host = storage.cpu()
        return storage.copy_(host) if original(host, *args) is host else None

    return guarded


def install_for_device() -> None:
    """Pickling reaches a storage's memory by its address, which the `bide` device does not allow."""
    _replace(torch.UntypedStorage, "_set_from_file _write_file", _by_way_of_host)


def install() -> None:
    _guard_memory()
    _guard_queues()
    _guard_graphs_and_pools()
    _guard_process_groups()
    _replace(torch.library.Library, "impl", _registers_kernel)
    _replace(torch._C, "_current_graph_task_execution_order", shows_real_order)
    _replace(torch._C, "_current_autograd_node", shows_real_node)
    _replace(torch.autograd, "_engine_run_backward", shortens_backward)
    check_engine_call()
    _replace(torch, "set_flush_denormal", _flushes_first("the denormal mode changed"))
    os.register_at_fork(
        before=_C.before_fork, after_in_parent=lambda: _C.after_fork(False), after_in_child=lambda: _C.after_fork(True)
    )
