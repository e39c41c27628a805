"""irdump's command line."""

import argparse
import os
import re
from dataclasses import dataclass

STAGES = {
    "trace": "the ops as recorded, with their views, writes and source lines",
    "functional": "pure primitives, with no view or write left",
    "fused": "the primitives grouped into kernels",
    "plan": "each step with its bytes, FLOPs and memory, and the fusions that were refused",
    "kernel": "each kernel as loops or GPU threads",
    "llvm": "each kernel as optimized LLVM IR",
    "ptx": "each kernel as PTX, which needs no GPU",
}
FORMATS = {
    "text": "the stage; coloured on a terminal, unless NO_COLOR is set",
    "json": "the stage, with the ops, steps, kernels, refusals and allocations",
    "dot": "for Graphviz: the ops or, from the stage 'fused' on, the steps",
    "html": "one page, in which source lines, ops, kernels and their code link to each other",
}
PASSES = (
    "functionalize decompose resolve-views simplify shape-reductions simplify:2 materialize form-kernels fuse "
    "update-in-place"
)
_EPILOG = "\n".join(
    [
        "stages:",
        *(f"  {name:12}{meaning}" for name, meaning in STAGES.items()),
        "\nformats:",
        *(f"  {name:12}{meaning}" for name, meaning in FORMATS.items()),
        "\npasses, in order:",
        *(f"  {name}" for name in PASSES.split()),
        "\nexamples:",
        "  irdump --list train.py --steps 3",
        "  irdump --graph 2 --format html --target sm_90 train.py --steps 3 > step.html",
        "  BIDE_DUMP=graphs python -m bide train.py",
        "  irdump graphs/graph-0001.mlir --diff fuse",
        "",
        "A script runs inside bide.scope(compile='always'), and its own output goes to stderr.",
        "irdump takes its options wherever they stand; to give them to the script, put them after --.",
        "Exit status: 0 on success, 1 if the script or a graph fails, 2 for a wrong command line.",
    ]
)
_WITH_VALUE = ("--stage", "--target", "--format", "--diff", "--graph")


@dataclass
class Options:
    file: str
    script_arguments: list[str]
    stage: str
    target: str
    format: str
    diff: str | None
    graph: list[int] | None
    list: bool

    @property
    def is_saved_graph(self) -> bool:
        return self.file == "-" or self.file.lower().endswith(".mlir") or not os.path.isfile(self.file)


def _target(text: str) -> str:
    if not re.fullmatch(r"cpu|sm_[1-9][0-9]{1,2}", text):
        raise argparse.ArgumentTypeError(f"'{text}' is neither cpu nor a GPU architecture such as sm_90")
    return text


def _numbers(text: str) -> list[int]:
    if not re.fullmatch(r"[0-9]{1,9}(,[0-9]{1,9})*", text):
        raise argparse.ArgumentTypeError(f"'{text}' is not a list of numbers, such as 0,3")
    return [int(number) for number in text.split(",")]


def _split(words: list[str]) -> tuple[list[str], list[str]]:
    """irdump's own words, and the script's."""
    ours: list[str] = []
    theirs: list[str] = []
    has_file = False
    rest = iter(words)
    for word in rest:
        if word == "--":
            theirs += rest
        elif word in _WITH_VALUE:
            ours.append(f"{word}={next(rest, '')}")
        elif has_file and word != "--list" and word.partition("=")[0] not in _WITH_VALUE:
            theirs.append(word)
        else:
            ours.append(word)
            has_file = has_file or word == "-" or not word.startswith("-")
    if theirs and not has_file:
        ours += ["--", theirs.pop(0)]
    return ours, theirs


def parse_arguments(words: list[str]) -> Options:
    parser = argparse.ArgumentParser(
        prog="irdump",
        usage="irdump [OPTIONS] (script.py [ARGS ...] | graph.mlir | -)",
        description="Shows the graphs that a script records, or that were saved, at any stage of compilation.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("file", help="a Python script, a .mlir graph that BIDE_DUMP saved, or - for graphs on stdin")
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--stage", choices=STAGES, metavar="STAGE", help="see below; default: trace")
    what.add_argument("--diff", choices=PASSES.split(), metavar="PASS", help="the difference that one pass makes")
    what.add_argument("--list", action="store_true", help="a line for each graph, with what ended it")
    parser.add_argument("--graph", type=_numbers, metavar="N[,N]", help="only these graphs, counted from 0")
    parser.add_argument("--format", choices=FORMATS, default="text", metavar="FORMAT", help="see below; default: text")
    parser.add_argument("--target", type=_target, help="cpu or sm_NN; default: cpu, but sm_90 for ptx")
    ours, theirs = _split(words)
    options = Options(script_arguments=theirs, **vars(parser.parse_args(ours)))
    options.stage = options.stage or "trace"
    options.target = options.target or ("sm_90" if options.stage == "ptx" else "cpu")
    if options.stage == "ptx" and options.target == "cpu":
        parser.error("--stage ptx needs a GPU target, such as sm_90")
    if (options.diff or options.list) and options.format != "text":
        parser.error("--diff and --list come only as text")
    if options.file != "-" and (os.path.isdir(options.file) or not os.path.exists(options.file)):
        parser.error(f"{options.file}: {'not a file' if os.path.exists(options.file) else 'no such file'}")
    if options.is_saved_graph and theirs:
        parser.error(f"a saved graph takes no arguments, but got: {' '.join(theirs)}")
    return options
