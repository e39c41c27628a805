"""Shows the graphs that a script records, or that were saved, at any stage of compilation."""

import json
import os
import signal
import sys

from bide.irdump import _dot, _html, _text
from bide.irdump._arguments import Options, parse_arguments
from bide.irdump._graphs import Graph, GraphError, read_saved, record_script


def _select(graphs: list[Graph], numbers: list[int] | None) -> list[Graph]:
    if missing := [number for number in numbers or [] if number >= len(graphs)]:
        raise GraphError(f"there is no graph {missing[0]}: the last is {len(graphs) - 1}")
    return [graphs[number] for number in numbers] if numbers else graphs


def _as_text(graph: Graph, options: Options) -> str:
    if options.list:
        return _text.summary(graph.number, graph.plan(options.target))
    if options.diff:
        body = _text.difference(*graph.around_pass(options.diff, options.target))
    elif options.stage == "plan":
        body = _text.plan(graph.plan(options.target))
    else:
        body = graph.at(options.stage, options.target)
    if graph.has_heading:
        body = f"{';' if options.stage == 'llvm' else '//'} graph-{graph.number:04}\n{body}"
    return _text.coloured(body) if sys.stdout.isatty() and not os.environ.get("NO_COLOR") else body


def _as_json(graph: Graph, options: Options) -> dict[str, object]:
    text = {} if options.stage == "plan" else {"text": graph.at(options.stage, options.target)}
    return {"graph": graph.number, "stage": options.stage, **text, **graph.plan(options.target, with_code=True)}


def _show(graphs: list[Graph], options: Options) -> None:
    if options.format == "html":
        plans = {graph.number: graph.plan(options.target, with_code=True) for graph in graphs}
        print(_html.page(options.file, options.target, plans))
    elif options.format == "json":
        print(json.dumps([_as_json(graph, options) for graph in graphs], indent=1))
    elif options.format == "dot":
        plans = {graph.number: graph.plan(options.target) for graph in graphs}
        print(_dot.digraph(plans, of_ops=options.stage in ("trace", "functional")))
    else:
        for graph in graphs:
            print(_as_text(graph, options).rstrip("\n"), flush=True)


def main() -> int:
    options = parse_arguments(sys.argv[1:])
    try:
        if options.is_saved_graph:
            graphs, succeeded = read_saved(options.file), True
        else:
            graphs, succeeded = record_script(options.file, options.script_arguments)
        if graphs:
            _show(_select(graphs, options.graph), options)
        sys.stdout.flush()
    except GraphError as error:
        print(f"irdump: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:
        # Python flushes stdout once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0 if succeeded else 1
