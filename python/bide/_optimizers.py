"""Keeps an optimizer's state on the host, such as its step counts, in line with the updates that were applied.

Eager raises before `step()` is reached. In a scope the step may have been called by the time that a graph fails.
"""

import collections
import mmap
import threading
import weakref
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from bide import _C
from bide._shadow_optimizer import MIN_PARAMETERS, shadow_of
from bide._skipping import ALWAYS, NEVER, is_python_watched

# A step that needs more than this share of the free memory is launched before the optimizer's.
_TIGHT_SHARE = 0.8
# An error is known before the next graph updates anything, so only the optimizers of one step are ever undone.
_MAX_STEPS = 16


class _Step(NamedTuple):
    position: int
    optimizer: "weakref.ref[Optimizer]"
    states_before: int
    # For each group, the counters of one parameter. Those of the others nearly always move with them.
    counters: list[dict[Any, float]]


class _History(threading.local):
    def __init__(self) -> None:
        self.steps: collections.deque[_Step] = collections.deque(maxlen=_MAX_STEPS)


_history = _History()


def _counters_of(state: Any) -> dict[Any, float]:
    counters: dict[Any, float] = {}
    for name, value in state.items() if isinstance(state, dict) else ():
        if type(value) in (int, float):
            counters[name] = value
        elif type(value) is torch.Tensor and value.is_cpu and value.dim() == 0 and not _C.is_pending(value._cdata):
            counters[name] = value.item()
    return counters


def _sample_counters(optimizer: Optimizer, group: dict[str, Any]) -> dict[Any, float]:
    # The moments of a 0-dim parameter would pass for counters.
    states = (optimizer.state[p] for p in group["params"] if p in optimizer.state and p.dim() > 0)
    return _counters_of(next(states, None))


def _has_room(size: int, device: torch.device) -> bool:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = min(
            free + torch.cuda.memory_reserved(device), torch.cuda.get_per_process_memory_fraction(device) * total
        )
        return size <= allowed - torch.cuda.memory_allocated(device)
    try:
        mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE).close()
    except OSError:
        return False
    return True


def _begin_update(optimizer: Optimizer) -> None:
    if (work := _C.pending_work()) is None:
        return
    position, unproven_bytes, device = work
    if unproven_bytes and not _has_room(int(unproven_bytes / _TIGHT_SHARE), torch.device(device)):
        _C.raise_errors("a step that may not fit in memory reached its optimizer")
    groups = optimizer.param_groups
    if any(p.device.type == device.partition(":")[0] for group in groups for p in group["params"][:1]):
        counters = [_sample_counters(optimizer, group) for group in groups]
        _history.steps.append(_Step(position, weakref.ref(optimizer), len(optimizer.state), counters))


def _shadow_for(optimizer: Optimizer) -> Optimizer | None:
    if (policy := _C.python_policy()) == NEVER or is_python_watched() or _C.is_intercepted():
        return None
    # Other hooks would be given the shadow, or change what it was made from.
    hooks = (optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks)
    if len(_global_optimizer_pre_hooks) > 1 or len(_global_optimizer_post_hooks) > 1 or any(hooks):
        return None
    return shadow_of(optimizer, 0 if policy == ALWAYS else MIN_PARAMETERS)


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_dynamo_compiling() or not _C.in_scope():
        return None
    closure = kwargs.get("closure", args[1] if len(args) == 2 else None)
    if not callable(closure):
        _begin_update(optimizer)
        shadow = _shadow_for(optimizer)
        return None if shadow is None else ((shadow, *args[1:]), kwargs)

    def evaluate(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        _begin_update(optimizer)
        return loss

    return (args, {**kwargs, "closure": evaluate}) if "closure" in kwargs else ((args[0], evaluate), kwargs)


def _after_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Between two steps, a rank may wait for another in a way that Bide cannot see."""
    if not torch.compiler.is_dynamo_compiling():
        _C.launch_collectives()


def _undo(step: _Step, optimizer: Optimizer) -> None:
    for parameter in list(optimizer.state)[step.states_before :]:
        del optimizer.state[parameter]
    for group, before in zip(optimizer.param_groups, step.counters, strict=False):
        after = _sample_counters(optimizer, group)
        for state in (optimizer.state[p] for p in group["params"] if p in optimizer.state):
            for name, value in _counters_of(state).items():
                if name in before and value == after.get(name):
                    state[name] = state[name].fill_(before[name]) if torch.is_tensor(state[name]) else before[name]


def undo_steps_after(position: int) -> None:
    """Takes back this thread's steps that began after the op at `position`, whose updates were not applied."""
    while _history.steps and _history.steps[-1].position > position:
        step = _history.steps.pop()
        if (optimizer := step.optimizer()) is not None:
            with _C.Eager():
                _undo(step, optimizer)


def install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
