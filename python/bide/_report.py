"""What Bide has done, in numbers."""

from typing import Any

from bide import _C

_activity_before_reset = 0


def metrics() -> dict[str, Any]:
    """The counts since `reset_metrics`. `fallback_ops` maps each op that an eager kernel ran to its count."""
    totals, fallbacks = _C.metrics()
    return {**totals, "fallback_ops": fallbacks}


def reset_metrics() -> None:
    """Sets the counts of `metrics` to zero, and empties `explain`."""
    global _activity_before_reset
    _activity_before_reset = activity()
    _C.reset_metrics()


def activity() -> int:
    """A number that grows with every op that a scope sees."""
    totals, fallbacks = _C.metrics()
    seen = totals["recorded_ops"] + totals["library_calls"] + totals["host_ops"] + sum(fallbacks.values())
    return _activity_before_reset + seen
