"""What Bide has done, in numbers and in words."""

from typing import Any

from bide import _C

_ALWAYS_SHOWN = ("Flushes", "Compiles", "Fallbacks")
_HEADINGS = (*_ALWAYS_SHOWN, "Not in CUDA graphs", "Calls whose Python runs")
_LEARNING = "an op was new for these shapes, and ran eagerly so that it could be learned"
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
    """Each flush, compile, fallback and obstacle to a replay since `reset_metrics`, with its cause and line."""
    sections: list[dict[str, tuple[int, float]]] = [{} for _ in _HEADINGS]
    for kind, cause, source, count, seconds in _C.event_log():
        # A first step has hundreds of these, and there is nothing to do about them.
        text = _LEARNING if cause.endswith("was new for these shapes") else f"{cause}, at {source}"
        count_before, seconds_before = sections[kind].get(text, (0, 0.0))
        sections[kind][text] = count_before + count, seconds_before + seconds
    lines = []
    for heading, section in zip(_HEADINGS, sections, strict=True):
        if section or heading in _ALWAYS_SHOWN:
            lines.append(f"{heading}:" if section else f"{heading}: none")
        for text, (count, seconds) in sorted(section.items(), key=lambda row: -row[1][1]):
            lines.append(f"  {count:>6}x {seconds * 1e3:>9.1f} ms  {text}")
    return "\n".join(lines)
