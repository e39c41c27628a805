"""`%load_ext bide`: a scope round every cell, in which `%time` and `%timeit` include the work that is deferred."""

import ast
import functools
from collections.abc import Callable
from typing import Any

from bide._scope import disable, enable, sync

_TIMERS = [(kind, name) for kind in ("line", "cell") for name in ("time", "timeit")]


def finished(result: Any) -> Any:
    """It holds the result, which would otherwise not be computed."""
    sync(wait=True)
    return result


class _EndsWithSync(ast.NodeTransformer):
    def visit_Module(self, node: ast.Module) -> ast.Module:
        last = node.body.pop() if node.body and isinstance(node.body[-1], ast.Expr) else None
        function = ast.parse("__import__('bide')._notebook.finished", mode="eval").body
        call = ast.Expr(ast.Call(function, [last.value if isinstance(last, ast.Expr) else ast.Constant(None)], []))
        node.body.append(ast.copy_location(call, last) if last else call)
        return ast.fix_missing_locations(node)


def _waits(shell: Any, timer: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(timer)
    def time(*args: Any, **kwargs: Any) -> Any:
        sync(wait=True)
        shell.ast_transformers.append(transformer := _EndsWithSync())
        try:
            return timer(*args, **kwargs)
        finally:
            shell.ast_transformers.remove(transformer)

    return time


def _after_cell(_result: Any) -> None:
    sync(wait=True)


def load_ipython_extension(shell: Any) -> None:
    """IPython calls this for `%load_ext bide`."""
    enable()
    shell.events.register("post_run_cell", _after_cell)
    magics = shell.magics_manager.magics
    for kind, name in _TIMERS:
        magics[kind][name] = _waits(shell, shell.find_magic(name, kind))


def unload_ipython_extension(shell: Any) -> None:
    """IPython calls this for `%unload_ext bide`."""
    shell.events.unregister("post_run_cell", _after_cell)
    magics = shell.magics_manager.magics
    for kind, name in _TIMERS:
        magics[kind][name] = magics[kind][name].__wrapped__
    disable()
