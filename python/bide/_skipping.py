"""When Python may be skipped."""

import sys

import torch

from bide._scope import POLICIES

# What `_C.python_policy` returns.
ALWAYS, NEVER = POLICIES.index("always"), POLICIES.index("never")

_dynamo_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback


def is_python_watched() -> bool:
    """By a debugger, a coverage tool, a profiler or Dynamo."""
    if sys.gettrace() or sys.getprofile() or _dynamo_callback():
        return True
    return sys.version_info >= (3, 12) and any(map(sys.monitoring.get_tool, range(3)))
