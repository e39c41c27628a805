"""Bide makes existing PyTorch code faster by deferring, fusing and compiling it: `with bide.scope(): ...`."""

import os

import torch

from bide._compatibility import LIBRARIES

# isort: split
from bide import _C, _calls, _checkpoints, _custom_ops, _guards, _optimizers, ops
from bide._device import register_device
from bide._explain import explain
from bide._memory import empty_cache, memory_stats
from bide._notebook import load_ipython_extension, unload_ipython_extension
from bide._report import metrics, reset_metrics
from bide._scope import disable, eager, enable, scope, sync

__all__ = [
    "cmake_prefix_path",
    "disable",
    "eager",
    "empty_cache",
    "enable",
    "explain",
    "load_ipython_extension",
    "memory_stats",
    "metrics",
    "ops",
    "register_device",
    "reset_metrics",
    "scope",
    "sync",
    "unload_ipython_extension",
]
__version__ = "0.1.0"
# For CMake's find_package(Bide).
cmake_prefix_path = str(LIBRARIES / "cmake")

_C.connect(
    [os.path.join(os.path.dirname(path), "") for path in (torch.__file__, __file__)],
    _optimizers.undo_steps_after,
    _custom_ops.watch,
)
_guards.install()
_optimizers.install()
_calls.install()
_checkpoints.install()
