"""Graphs as text for a terminal."""

import collections
import difflib
import re
from typing import Any

from bide.irdump._graphs import Plan, Snapshot

_COLOURS = {
    r"^\+.*": 32,
    r"^-.*": 31,
    r"^\s*(?://|;).*|loc\(.*\)$": 90,
    r'"(?:[^"\\\n]|\\.)*"': 33,
    r"\bbide[._]\w+": 36,
}
_TOKENS = re.compile("|".join(f"({pattern})" for pattern in _COLOURS), re.MULTILINE)
_CONTEXT = 2


def coloured(text: str) -> str:
    codes = list(_COLOURS.values())
    return _TOKENS.sub(lambda token: f"\033[{codes[(token.lastindex or 1) - 1]}m{token[0]}\033[0m", text)


def printable(text: str) -> str:
    """A name from the user, with no character that a terminal would obey."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def amount(count: int | None, unit: str = "") -> str:
    if count is None:
        return "-"
    power = min((len(str(abs(count))) - 1) // 3, 5)
    return f"{count / 1000**power:.{1 if power else 0}f} {' kMGTP'[power].strip()}{unit}".rstrip()


def describe_op(op: dict[str, Any]) -> str:
    return printable(f"{op['op']} ({op['file']}:{op['line']})" if op["file"] else op["op"])


def summary(number: int, report: Plan) -> str:
    kinds = collections.Counter(step["kind"] for step in report["steps"])
    counts = f"{len(report['ops'])} ops, {kinds['kernel']} kernels, {kinds['call']} calls"
    return f"{number}: {counts}" + (f"; ended: {printable(report['ending'])}" if report["ending"] else "")


def plan(report: Plan) -> str:
    ops = {op["node"]: describe_op(op) for op in report["ops"]}
    lines = [f"ended: {printable(report['ending'])}"] if report["ending"] else []
    lines.append(f"{'step':>5} {'moves':>9} {'FLOPs':>8} {'holds':>9}")
    for number, step in enumerate(report["steps"]):
        figures = f"{amount(step['bytes'], 'B'):>9} {amount(step['flops']):>8} {amount(step['held_bytes'], 'B'):>9}"
        lines.append(f"{number:>5} {figures}  {step['kind']} {printable(step['name'])}")
        lines += [f"{'':38}{name}" for name in dict.fromkeys(ops[node] for node in step["ops"] if node in ops)]
    peak = max((step["held_bytes"] for step in report["steps"]), default=0)
    kept = sum(allocation["bytes"] for allocation in report["allocations"] if allocation["last_step"] is None)
    lines.append(
        f"memory, beside the inputs: {len(report['allocations'])} allocations, {amount(peak, 'B')} at the peak, "
        f"{amount(kept, 'B')} kept"
    )
    refusals = collections.Counter(
        f"{refusal['reason']}: {' and '.join(ops[node] for node in refusal['ops'] if node in ops)}"
        for refusal in report["refusals"]
    )
    return "\n".join(lines + [text + (f", {count} times" if count > 1 else "") for text, count in refusals.items()])


def difference(before: Snapshot, after: Snapshot) -> str:
    """The ops that came and went. Those that only got new numbers are the same."""
    old, new = ([(identity, re.sub(r"%\w+", "%", text)) for identity, text in side] for side in (before, after))
    lines = []
    for hunk in difflib.SequenceMatcher(None, old, new, autojunk=False).get_grouped_opcodes(_CONTEXT):
        lines.append(f"@@ op {hunk[0][1]} before, {hunk[0][3]} after @@")
        for change, old_start, old_end, new_start, new_end in hunk:
            gone = [] if change == "equal" else before[old_start:old_end]
            for mark, ops in (("-", gone), (" " if change == "equal" else "+", after[new_start:new_end])):
                lines += [mark + line for _, text in ops for line in text.splitlines()]
    return "\n".join(lines) or "// no change"
