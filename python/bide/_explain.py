"""What Bide has done, in words."""

import html
import os
import re

from bide import _C
from bide._verdict import Event, Kind, judge, read_events

_ALWAYS_SHOWN = {Kind.FLUSH: "Flushes", Kind.COMPILE: "Compiles", Kind.FALLBACK: "Fallbacks"}
_HEADINGS = _ALWAYS_SHOWN | {
    Kind.WAIT: "Waits for the GPU",
    Kind.UNCAPTURED: "Not in CUDA graphs",
    Kind.BACKWARD: "Backward passes that are not replayed",
    Kind.PYTHON: "Calls whose Python runs",
}
_LEARNING = "an op was new for these shapes, and ran eagerly so that it could be learned"
_ROWS_SHOWN = 6


class Report(str):
    """Text that fits a screen. `full` has every row with its whole path, and `in` searches that too."""

    full: str

    def __contains__(self, part: object) -> bool:
        return super().__contains__(part) or self.full.__contains__(part)  # type: ignore[operator]

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        verdict, rest = html.escape(self).split("Flushes:", 1)
        first, _, advice = verdict.partition("\n")
        details = f"<details><summary>Details</summary><pre>Flushes:{rest}</pre></details>"
        return f'<p><b>{first}</b></p><div style="white-space: pre-wrap">{advice}</div>{details}'


def _rows(events: list[Event], kind: Kind) -> list[str]:
    sums: dict[str, tuple[int, float]] = {}
    for event in events:
        if event.kind == kind:
            # A first step has hundreds of these, and there is nothing to do about them.
            text = _LEARNING if event.is_learning else f"{event.cause}, at {event.source}"
            times, seconds = sums.get(text, (0, 0.0))
            sums[text] = times + event.times, seconds + event.seconds
    if kind == Kind.FLUSH:
        # Their time is that of the graph, which had to run in any case.
        return [f"  {times:>6}x  {text}" for text, (times, _) in sorted(sums.items(), key=lambda row: -row[1][0])]
    ordered = sorted(sums.items(), key=lambda row: (-row[1][1], -row[1][0]))
    return [f"  {times:>6}x {seconds * 1e3:>9.1f} ms  {text}" for text, (times, seconds) in ordered]


def _shorten(text: str) -> str:
    return re.sub(r"/\S*/(?:site|dist)-packages/", "", text).replace(" " + os.path.join(os.getcwd(), ""), " ")


def explain() -> str:
    """What a steady step waits for and what would help, and then each cause since `reset_metrics`, with its line."""
    events = read_events()
    verdict, advice = judge(events, _C.runs_on_gpu())
    lead = [verdict] if verdict else []
    for number, (cause, source, remedy) in enumerate(advice, 1):
        lead += [f"  {number}. At {source}: {cause}.", f"     {remedy}"]
    short, full = [*lead], [*lead]
    for kind, heading in _HEADINGS.items():
        rows = _rows(events, kind)
        if rows or kind in _ALWAYS_SHOWN:
            title = f"{heading}:" if rows else f"{heading}: none"
            more = [f"  and {len(rows) - _ROWS_SHOWN} more, in explain().full"] if len(rows) > _ROWS_SHOWN else []
            short += [title, *rows[:_ROWS_SHOWN], *more]
            full += [title, *rows]
    report = Report(_shorten("\n".join(short)))
    report.full = "\n".join(full)
    return report
