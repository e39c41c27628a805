"""Replays the calls of modules that keep doing the same, without their Python.

One call is surveyed for the lines that it runs. From those comes a pattern, which checks all that they can read. The
next call is captured: its ops, what it stores, and its result. A call that matches the pattern is then replayed.
"""

import dis
import functools
import sys
from typing import Any

import torch
from torch import nn

from bide import _C
from bide._calls.sites import FOR_EVER, find_site, forget, site_of
from bide._guards import never_compiled
from bide._skipping import ALWAYS, NEVER, is_python_watched

__all__ = ["forget", "install"]

_SLOT = "_compiled_call_impl"
_CALLER = nn.Module._wrapped_call_impl.__code__
# It reads the slot to see whether it is None, and if not, again to call it.
_READS = [instruction.offset for instruction in dis.get_instructions(_CALLER) if instruction.argval == _SLOT]


class _Hook:
    """Stands in `nn.Module` for the None that says that `Module.compile` has not been called."""

    @never_compiled
    def __get__(self, module: nn.Module | None, _owner: type | None = None) -> Any:
        if torch.compiler.is_dynamo_compiling() or module is None:
            return None
        site = find_site(id(module))
        if site is not None and site.sleep == FOR_EVER:
            return None
        caller = sys._getframe(1)
        if caller.f_code is not _CALLER:
            return None
        policy = _C.python_policy()
        if caller.f_lasti >= _READS[1]:
            return functools.partial((site or site_of(module, policy == ALWAYS)).call, self, module, policy == ALWAYS)
        if policy == NEVER:
            return None
        site = site or site_of(module, policy == ALWAYS)
        if site.sleep > 0:
            site.sleep -= 1
            return None
        return None if is_python_watched() else self


def install() -> None:
    if len(_READS) != 2 or vars(nn.Module).get(_SLOT, False) is not None:
        raise ImportError(f"Bide cannot replay modules: torch {torch.__version__} calls them in another way")
    setattr(nn.Module, _SLOT, _Hook())
