"""Watches a custom op's Python, whose ops are recorded for as long as it stays within PyTorch.

A compiled extension may read memory in ways that have no hook, and a pointer does not follow later ops.
"""

import contextlib
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from bide import _C
from bide._skipping import is_python_watched

_KNOWN_PACKAGES = sys.stdlib_module_names | {"torch", "bide"}
_GIVE_POINTERS = {"data_ptr", "const_data_ptr", "_data_address", "numpy"}


def watch() -> Callable[[], bool] | None:
    """Returns a function that ends the watch and says whether the op has left PyTorch, or None if it cannot watch."""
    outer = sys.getprofile()
    if getattr(outer, "__module__", None) == __name__:
        return lambda: sys.getprofile() is None
    if is_python_watched():
        return None
    eager = contextlib.ExitStack()

    def on_event(frame: FrameType, event: str, function: Any) -> None:
        if event != "c_call":
            return
        package = (function.__module__ or "torch").partition(".")[0]
        if package not in _KNOWN_PACKAGES or function.__name__ in _GIVE_POINTERS:
            sys.setprofile(None)
            eager.enter_context(_C.Eager())
            _C.sync(False, f"a custom op called {function.__name__}()")

    def finish() -> bool:
        has_left = sys.getprofile() is None
        sys.setprofile(None)
        eager.close()
        return has_left

    sys.setprofile(on_event)
    return finish
