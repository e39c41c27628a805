"""Graphs for Graphviz."""

from typing import Any

from bide.irdump._graphs import Plan
from bide.irdump._text import amount, describe_op, printable


def _label(*lines: str) -> str:
    """Graphviz gives backslashes and HTML entities a meaning, even in a quoted label."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(line.translate(escapes) for line in lines) + '"'


def _op(op: dict[str, Any]) -> str:
    return f"label={_label(describe_op(op), ', '.join(op['results']))}"


def _step(step: dict[str, Any]) -> str:
    label = _label(printable(step["name"]), f"{amount(step['bytes'], 'B')}, {amount(step['flops'])} FLOPs")
    return f"label={label}" + (", style=filled" if step["kind"] == "kernel" else "")


def digraph(plans: dict[int, Plan], of_ops: bool) -> str:
    lines = ["digraph bide {", '  node [shape=box, fontname="monospace", fillcolor="#dcebfa"];']
    for graph, plan in plans.items():
        lines.append(f'  subgraph cluster_{graph} {{\n    label="graph {graph}";')
        nodes = {op["node"]: op for op in plan["ops"]} if of_ops else dict(enumerate(plan["steps"]))
        for number, node in nodes.items():
            lines.append(f'    "{graph}.{number}" [{_op(node) if of_ops else _step(node)}];')
            lines += [f'    "{graph}.{source}" -> "{graph}.{number}";' for source in node["inputs"]]
        lines.append("  }")
    return "\n".join([*lines, "}"])
