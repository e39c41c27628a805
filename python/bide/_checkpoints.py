"""Cheaper hooks for the tensors that `torch.utils.checkpoint` saves.

They fill in PyTorch's own frame, so its hooks can take over wherever these do not apply, and raise its errors.
"""

import contextlib
import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils import checkpoint

from bide import _C
from bide._guards import never_compiled
from bide._skipping import NEVER, is_python_watched

_FRAME_FIELDS = {
    *("early_stop", "forward_completed", "input_saver", "is_recomputed", "metadata_fn"),
    *("recompute_fn", "unpack_error_cb", "weak_holders", "x_metadatas"),
}

_pytorch_hooks = checkpoint._checkpoint_hook
_describe = operator.attrgetter("shape", "dtype", "device")


class _Holder(dict[Any, Any]):
    """For each backward pass: the recomputed tensor or PyTorch's handle to it, and None once it has been unpacked."""

    __slots__ = ("__weakref__",)

    @property
    def handles(self) -> "_Holder":
        return self


class FirstPass:
    def __init__(self, frame: Any) -> None:
        self._holders, self._descriptions = frame.weak_holders, frame.x_metadatas
        # Equal descriptions are kept once, or their number would set off Python's full collections.
        self._distinct: dict[Any, Any] = {}
        # While it is not empty, it gets each holder and its tensor. A replay learns from that what its call saves.
        self.watched: list[Any] = []

    def pack(self, tensor: torch.Tensor) -> _Holder:
        holder = _Holder()
        self._holders.append(weakref.ref(holder))
        description = _describe(tensor)
        self._descriptions.append(self._distinct.setdefault(description, description))
        if self.watched:
            self.watched += holder, tensor
        return holder


class Recomputation:
    """A checkpoint's second pass, which ends once it has saved `count` tensors."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.saved: list[torch.Tensor] = []

    def pack(self, tensor: torch.Tensor) -> torch.Tensor:
        self.saved.append(tensor.detach() if tensor.requires_grad else tensor)
        self.stop_if_done()
        return self.saved[-1]

    def stop_if_done(self) -> None:
        if len(self.saved) == self.count:
            raise checkpoint._StopRecomputationError


def current_pass() -> object:
    """Whatever the hook that packs saved tensors is a method of."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return getattr(hooks[0], "__self__", None) if hooks else None


def _is_in_autocast() -> bool:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


def _recompute(frame: Any, task: int) -> None:
    # An outer autocast keeps its casts of weights, which a replay of the second pass would not make.
    if task == -1 or not frame.forward_completed or torch._C._get_graph_exec_group() is not None or _is_in_autocast():
        return
    context = frame.input_saver.grad_fn
    arguments = context.get_args(context.saved_tensors)
    recomputation = Recomputation(len(frame.weak_holders))
    hooks = saved_tensors_hooks(recomputation.pack, lambda tensor: tensor)
    try:
        with contextlib.suppress(checkpoint._StopRecomputationError), hooks, torch.enable_grad():
            checkpoint._run_fn_with_dynamo_disabled(frame.recompute_fn, *arguments)
        if list(map(_describe, recomputation.saved)) != frame.x_metadatas:
            return
        for reference, tensor in zip(frame.weak_holders, recomputation.saved, strict=True):
            if (holder := reference()) is not None:
                holder[task] = tensor
        frame.is_recomputed[task] = True
    finally:
        # The second pass's own graph holds the hook, and may live on in a module's attribute.
        recomputation.saved.clear()


def _hooks_of(frame: Any, pytorch_unpack: Callable[[Any], torch.Tensor]) -> saved_tensors_hooks:
    frame.metadata_fn = _describe
    is_recomputed, current_task = frame.is_recomputed, torch._C._current_graph_task_id

    def unpack(holder: _Holder) -> torch.Tensor:
        task = current_task()
        if not is_recomputed[task]:
            _recompute(frame, task)
        tensor = holder.get(task)
        if not isinstance(tensor, torch.Tensor):
            return pytorch_unpack(holder)
        holder[task] = None
        return tensor

    # The replay of backward passes knows a checkpoint by this.
    unpack.__qualname__ = pytorch_unpack.__qualname__
    return saved_tensors_hooks(FirstPass(frame).pack, unpack)


@never_compiled
def _choose_hooks(frame: Any) -> saved_tensors_hooks:
    hooks = _pytorch_hooks(frame)
    if torch.compiler.is_dynamo_compiling() or _C.python_policy() == NEVER:
        return hooks
    is_usual = (
        frame.early_stop and not frame.unpack_error_cb and frame.metadata_fn is checkpoint._default_meta_extractor
    )
    return (
        _hooks_of(frame, hooks.unpack_hook)
        if is_usual and not is_python_watched() and not _C.is_intercepted()
        else hooks
    )


def install() -> None:
    """A release whose frames differ keeps its own hooks, which are only slower."""
    if _FRAME_FIELDS.issubset(checkpoint._CheckpointFrame.__init__.__code__.co_names):
        vars(checkpoint)["_checkpoint_hook"] = _choose_hooks
