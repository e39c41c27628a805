"""What Bide has done, in numbers and in words."""

from typing import Any

from bide import _C

_HEADINGS = ("Flushes", "Compiles", "Fallbacks")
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


def explain() -> str:
    """Each flush, compile and fallback since `reset_metrics`, with its count, time, cause and source line."""
    entries = sorted(_C.journal(), key=lambda entry: -entry[4])
    lines = []
    for kind, heading in enumerate(_HEADINGS):
        rows = [
            f"  {count:>6}x {seconds * 1e3:>9.1f} ms  {cause}, at {source}"
            for entry_kind, cause, source, count, seconds in entries
            if entry_kind == kind
        ]
        lines += [f"{heading}:", *rows] if rows else [f"{heading}: none"]
    return "\n".join(lines)
