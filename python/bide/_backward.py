"""Stands before PyTorch's autograd engine, to make a backward pass in a scope cheap to record."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from bide import _C


def _is_plain_backward(outputs: Sequence[Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> bool:
    """Whether it is `loss.backward()`, with no `create_graph`, no `inputs` and no compiled autograd."""
    if len(outputs) != 1 or type(outputs[0]) is not torch.Tensor or len(arguments) != 4:
        return False
    _, _, create_graph, inputs = arguments
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    compiled = module is not None and module.compiled_autograd_enabled
    return options.get("accumulate_grad", False) and not (create_graph or inputs or compiled)


def check_engine_call() -> None:
    """Raises unless `backward()` calls the engine in the way that `_is_plain_backward` reads."""
    calls: list[tuple[Any, ...]] = []
    engine = vars(torch.autograd)["_engine_run_backward"]
    vars(torch.autograd)["_engine_run_backward"] = lambda *args, **options: calls.append(
        (args, options.get("accumulate_grad"))
    )
    try:
        torch.autograd.backward((), retain_graph=False, create_graph=True)
    finally:
        vars(torch.autograd)["_engine_run_backward"] = engine
    if calls != [(((), (), False, True, ()), True)]:
        raise ImportError(f"Bide cannot guard backward(): torch {torch.__version__} calls its engine in another way")


def shortens_backward(original: Callable[..., Any]) -> Callable[..., Any]:
    def run_backward(outputs: Sequence[Any], *arguments: Any, **options: Any) -> Any:
        if torch.compiler.is_compiling() or not _C.in_scope():
            return original(outputs, *arguments, **options)
        if _is_plain_backward(outputs, arguments, options):
            stand_in = outputs[0].data
            if _C.stand_in_for_root(outputs[0]._cdata, stand_in._cdata):
                outputs = (stand_in,)
        # Recording takes one thread at a time anyway, and is much faster on the core that has the forward pass cached.
        with torch.autograd.set_multithreading_enabled(False):
            return original(outputs, *arguments, **options)

    return run_backward
