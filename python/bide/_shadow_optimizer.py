"""Runs the step of one of PyTorch's optimizers with no Python for each parameter.

Its own code runs on a shadow, in whose groups one tensor stands for all the parameters that are alike. A foreach op on
such tensors is called on all that they stand for, so the ops, their numbers and the state are eager's.
"""

import collections
import functools
import itertools
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn, optim

from bide import _C

# Each treats all its parameters alike, whatever their shapes.
_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.NAdam, optim.RAdam),
    *(optim.Adamax, optim.Adagrad, optim.Adadelta, optim.RMSprop),
)
# The state that they keep on the host, and read.
_COUNTERS = ("step", "mu_product")
# Making the shadow takes as long as the Python for so many parameters.
MIN_PARAMETERS = 32


class _Many(torch.Tensor):
    """It looks like the first of its members."""

    members: list[torch.Tensor]
    grad: Any = None
    # The members have one value, which is on the host.
    is_counter = False

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function.__name__.startswith(("_foreach_", "_fused_")):
            return _call_on_lists(function, args, kwargs)

        def call(index: int) -> Any:
            return function(*(arg.members[index] if type(arg) is _Many else arg for arg in args), **kwargs)

        if not isinstance(first := call(0), torch.Tensor):
            return first
        count = next(len(arg.members) for arg in args if type(arg) is _Many)
        return _many([first, *map(call, range(1, count))])


def _many(members: list[torch.Tensor]) -> _Many:
    many = torch.Tensor._make_subclass(_Many, members[0])
    many.members = members
    return many


def _call_on_lists(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    is_in_place = function.__name__.endswith("_")
    if is_in_place and args[0][0].is_counter and not any(type(arg) in (list, tuple) for arg in args[1:]):
        function([many.members[0] for many in args[0]], *args[1:], **kwargs)
        for many in args[0]:
            _C.copy_first(many.members)
        return args[0]
    counts = [len(many.members) for many in args[0]]

    def expand(arg: Any) -> Any:
        if type(arg) not in (list, tuple):
            return arg
        parts = (item.members if type(item) is _Many else [item] * n for item, n in zip(arg, counts, strict=False))
        return functools.reduce(operator.add, parts, [])

    results = function(*map(expand, args), **kwargs)
    if is_in_place:
        return args[0]
    return [_many(list(results[end - n : end])) for n, end in zip(counts, itertools.accumulate(counts), strict=True)]


class _State(dict[str, Any]):
    def __init__(self, states: list[dict[str, Any]], values: dict[str, _Many]) -> None:
        super().__init__(values)
        self._states = states

    def __setitem__(self, name: str, value: _Many) -> None:
        if value is not self.get(name):
            super().__setitem__(name, value)
            for state, member in zip(self._states, value.members, strict=True):
                state[name] = member


class _Unalike(Exception):
    pass


def _gather(tensors: Iterable[Any], name: str = "") -> _Many:
    members = list(tensors)
    is_counter = name in _COUNTERS and getattr(members[0], "is_cpu", False)
    if not _C.are_alike(members, torch.Tensor, nn.Parameter, is_counter):
        raise _Unalike
    many = _many(members)
    many.is_counter = is_counter
    return many


def _shadow_group(group: dict[str, Any], states_by_id: dict[int, Any], shadow: optim.Optimizer) -> dict[str, Any]:
    parameters = group["params"]
    has_gradient = map(operator.is_not, map(operator.attrgetter("grad"), parameters), itertools.repeat(None))
    parameters = list(itertools.compress(parameters, has_gradient))
    foreach, fused = group["foreach"], group.get("fused")
    if foreach is None and fused is None:
        foreach = not parameters or parameters[0].is_cuda
    if not (foreach or fused) or group["differentiable"]:
        raise _Unalike
    dtypes = list(map(operator.attrgetter("dtype"), parameters))
    standing_in = []
    for dtype in dict.fromkeys(dtypes):
        members = list(itertools.compress(parameters, map(operator.is_, dtypes, itertools.repeat(dtype))))
        many = _gather(members)
        many.grad = _gather(map(operator.attrgetter("grad"), members))
        standing_in.append(many)
        if type(shadow) is optim.SGD and group["momentum"] == 0:
            continue
        states = list(map(states_by_id.get, map(id, members), itertools.repeat({})))
        # A first step makes the state.
        if len(set(map(len, states))) != 1 or not states[0]:
            raise _Unalike
        values = {name: _gather(map(dict.get, states, itertools.repeat(name)), name) for name in states[0]}
        shadow.state[many] = _State(states, values)
    return group | {"params": standing_in, "foreach": foreach}


def shadow_of(optimizer: optim.Optimizer, min_parameters: int) -> optim.Optimizer | None:
    """It serves for one step. None if the optimizer's own step is to run."""
    groups = optimizer.param_groups
    if type(optimizer) not in _ELEMENTWISE or sum(len(group["params"]) for group in groups) < min_parameters * len(
        groups
    ):
        return None
    shadow = object.__new__(type(optimizer))
    vars(shadow).update(vars(optimizer), state=collections.defaultdict(dict))
    # A tensor's hash is written in Python.
    states_by_id = dict(zip(map(id, optimizer.state), optimizer.state.values(), strict=True))
    try:
        shadow.param_groups = [_shadow_group(group, states_by_id, shadow) for group in groups]
    except _Unalike:
        return None
    return shadow
