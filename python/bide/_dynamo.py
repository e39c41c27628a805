"""The backend for `torch.compile(f, backend="bide")`."""

import contextlib
import itertools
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


def _split(values: Sequence[Any]) -> tuple[list[Tensor], list[int]] | None:
    """The tensors and the integers, if there is nothing else but None."""
    tensors = [value for value in values if isinstance(value, Tensor)]
    if len(tensors) == len(values):
        return tensors, []
    numbers = [value for value in values if type(value) is int]
    others = sum(value is not None for value in values) - len(tensors) - len(numbers)
    return None if others else (tensors, numbers)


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
        # For each output: 0 for a tensor, 1 for an integer, 2 for None.
        self._kinds: list[int] = []

    def __call__(self, arguments: list[Any]) -> Sequence[Any]:
        needs_scope = self._device is not None and not _C.in_scope()
        with implied_scope(self._device) if needs_scope else contextlib.nullcontext():
            inputs = _split(arguments + self._constants) if self._replayable else None
            outputs = self._run(arguments, *inputs) if inputs else self._module(*arguments)
            # The caller gives the inputs away, and what is dropped need not be stored.
            del inputs
            arguments.clear()
        return outputs

    def _run(self, arguments: list[Any], tensors: list[Tensor], numbers: list[int]) -> Sequence[Any]:
        ops = torch.ops.bide_regions
        replayed, made, counted = ops.replay.default(self._number, tensors, numbers, self._tracks_gradients)
        if replayed:
            sources = iter(made), iter(counted), itertools.repeat(None)
            return [next(sources[kind]) for kind in self._kinds]
        results = None
        try:
            outputs = self._module(*arguments)
            self._kinds = [0 if isinstance(value, Tensor) else 1 if value is not None else 2 for value in outputs]
            results = _split(outputs)
            return outputs
        finally:
            ops.finish.default(tensors, *(results or ([], [])), results is not None)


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
