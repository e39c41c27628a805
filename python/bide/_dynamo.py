"""The backend for `torch.compile(f, backend="bide")`."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from bide import _C
from bide._scope import implied_scope

_region_numbers = itertools.count()


def _devices(module: GraphModule) -> set[torch.device]:
    values = tree_leaves([node.meta.get("val") for node in module.graph.nodes])
    return {value.device for value in values if isinstance(value, Tensor)}


def _only_computes(module: GraphModule) -> bool:
    """Whether the tracer sees all that the graph does: it changes no input's shape or storage, and nests no graph."""
    for node in module.graph.nodes:
        op = node.target
        if isinstance(op, torch._ops.HigherOrderOperator):
            return False
        if isinstance(op, torch._ops.OpOverload) and (
            op.namespace not in ("aten", "prims") or (op._schema.is_mutable and op is not torch.ops.aten.copy_.default)
        ):
            return False
    return True


def _picker(indices: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Takes the items at these places, with no Python for each."""
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return operator.itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


class _Signature:
    """Where the tensors and the integers stand among some values. A graph's guards keep that so from call to call."""

    def __init__(self, values: Sequence[Any]) -> None:
        tensors = [index for index, value in enumerate(values) if isinstance(value, Tensor)]
        numbers = [index for index, value in enumerate(values) if type(value) is int]
        nones = [index for index, value in enumerate(values) if value is None]
        order = tensors + numbers + nones
        self.has_nothing_else = len(order) == len(values)
        self.tensors, self.numbers = _picker(tensors), _picker(numbers)
        self._nones = [None] * len(nones)
        self._interleave = _picker(sorted(range(len(order)), key=order.__getitem__))

    def join(self, tensors: list[Tensor], numbers: list[int]) -> list[Any]:
        return list(self._interleave([*tensors, *numbers, *self._nones]))


class _Region:
    """An ATen graph, which Python runs only for inputs of new shapes."""

    def __init__(self, module: GraphModule, tracks_gradients: bool) -> None:
        # AOTAutograd then passes the arguments as one list. Its wrappers copy only what the instance has.
        self._boxed_call = True
        self._module = module
        self._number = next(_region_numbers)
        self._tracks_gradients = tracks_gradients
        devices = _devices(module)
        kinds = {device.type for device in devices}
        self._device = next((kind for kind in ("cuda" * _C.supports_cuda(), "cpu") if kind in kinds), None)
        self._replayable = self._device is not None and len(devices) == 1 and _only_computes(module)
        attributes = [getattr(module, node.target, None) for node in module.graph.nodes if node.op == "get_attr"]
        self._constants = [value for value in attributes if isinstance(value, Tensor)]
        self._inputs: _Signature | None = None
        self._outputs: _Signature | None = None
        self._scope = implied_scope(self._device) if self._device else contextlib.nullcontext()
        self._replay_scope = implied_scope(self._device, only_replays=True) if self._device else None

    def __call__(self, arguments: list[Any]) -> Sequence[Any]:
        if _C.in_scope():
            return self._run(arguments)
        if self._outputs and self._replay_scope:
            with self._replay_scope:
                if (outputs := self._replay(arguments, alone=True)) is not None:
                    return outputs
        with self._scope:
            return self._run(arguments)

    def _replay(self, arguments: list[Any], alone: bool) -> Sequence[Any] | None:
        assert self._inputs
        replayed, tensors, numbers = torch.ops.bide_regions.replay.default(
            self._number, self._tensors(arguments), self._inputs.numbers(arguments), self._tracks_gradients, alone
        )
        if not replayed:
            return None
        assert self._outputs
        # The caller gives the inputs away, and what is dropped need not be stored.
        arguments.clear()
        return self._outputs.join(tensors, numbers)

    def _tensors(self, arguments: list[Any]) -> list[Tensor]:
        assert self._inputs
        return [*self._inputs.tensors(arguments), *self._constants]

    def _run(self, arguments: list[Any]) -> Sequence[Any]:
        self._inputs = self._inputs or _Signature(arguments)
        if not self._replayable or not self._inputs.has_nothing_else:
            outputs = self._module(*arguments)
        elif (outputs := self._replay(arguments, alone=False)) is None:
            outputs = self._capture(arguments)
        arguments.clear()
        return outputs

    def _capture(self, arguments: list[Any]) -> Sequence[Any]:
        results: tuple[Sequence[Tensor], Sequence[int], bool] = (), (), False
        try:
            outputs = self._module(*arguments)
            if (signature := _Signature(outputs)).has_nothing_else:
                self._outputs = signature
                results = signature.tensors(outputs), signature.numbers(outputs), True
            return outputs
        finally:
            torch.ops.bide_regions.finish.default(self._tensors(arguments), *results)


def backend(module: GraphModule, inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """Compiles a graph that Dynamo has captured."""
    if settings:
        raise ValueError(f"torch.compile(backend='bide') takes no {' or '.join(settings)}")
    return aot_autograd(
        fw_compiler=lambda graph, _: _Region(graph, tracks_gradients=True),
        bw_compiler=lambda graph, _: _Region(graph, tracks_gradients=False),
        inference_compiler=lambda graph, _: _Region(graph, tracks_gradients=False),
        keep_inference_input_mutations=True,
    )(module, inputs)
