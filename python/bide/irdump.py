"""Prints the graphs that a script records, or one that was saved, at any stage of compilation."""

import argparse
import contextlib
import os
import re
import runpy
import signal
import sys
import tempfile
import traceback
from collections.abc import Iterator
from pathlib import Path

import bide
from bide import _C

STAGES = {
    "trace": "the ops as recorded, with their views, writes and source lines",
    "functional": "pure primitives, with no view or write left",
    "fused": "the primitives grouped into kernels",
    "kernel": "each kernel as loops or GPU threads",
    "llvm": "each kernel as optimized LLVM IR",
    "ptx": "each kernel as PTX, which needs no GPU",
}
EPILOG = "\n".join(
    [
        "stages:",
        *(f"  {name:12}{meaning}" for name, meaning in STAGES.items()),
        "",
        "examples:",
        "  irdump --stage fused train.py --steps 1",
        "  BIDE_DUMP=graphs python -m bide train.py",
        "  irdump graphs/graph-0001.mlir --stage ptx --target sm_90",
        "",
        "A script runs inside bide.scope(compile='always'), and its own output goes to stderr.",
        "irdump takes --stage and --target wherever they stand; to give them to the script, put them after --.",
        "Exit status: 0 on success, 1 if the script or a graph fails, 2 for a wrong command line.",
    ]
)


def target_name(text: str) -> str:
    if not re.fullmatch(r"cpu|sm_[1-9][0-9]{1,2}", text):
        raise argparse.ArgumentTypeError(f"'{text}' is neither cpu nor a GPU architecture such as sm_90")
    return text


def split_arguments(words: list[str]) -> tuple[list[str], list[str]]:
    """irdump's own words, and the script's."""
    ours: list[str] = []
    theirs: list[str] = []
    has_file = False
    rest = iter(words)
    for word in rest:
        if word == "--":
            theirs += rest
        elif word in ("--stage", "--target"):
            ours.append(f"{word}={next(rest, '')}")
        elif has_file and not word.startswith(("--stage=", "--target=")):
            theirs.append(word)
        else:
            ours.append(word)
            has_file = has_file or not word.startswith("-")
    if theirs and not has_file:
        ours += ["--", theirs.pop(0)]
    return ours, theirs


def parse_arguments(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="irdump",
        usage="irdump [--stage STAGE] [--target TARGET] (script.py [ARGS ...] | graph.mlir)",
        description=__doc__,
        epilog=EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("file", type=Path, help="a Python script, or a .mlir graph that BIDE_DUMP saved")
    parser.add_argument("--stage", choices=STAGES, default="trace", metavar="STAGE", help="see below; default: trace")
    parser.add_argument("--target", type=target_name, help="cpu or sm_NN; default: cpu, but sm_90 for ptx")
    ours, theirs = split_arguments(words)
    args = parser.parse_args(ours, argparse.Namespace(script_arguments=theirs))
    args.target = args.target or ("sm_90" if args.stage == "ptx" else "cpu")
    if args.stage == "ptx" and args.target == "cpu":
        parser.error("--stage ptx needs a GPU target, such as sm_90")
    if not args.file.is_file():
        parser.error(f"{args.file}: {'not a file' if args.file.exists() else 'no such file'}")
    if args.file.suffix == ".mlir" and theirs:
        parser.error(f"a saved graph takes no arguments, but got: {' '.join(theirs)}")
    return args


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Redirects the descriptor, so that the output of extensions and child processes follows."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def run_script(script: Path, arguments: list[str], dump: str) -> bool:
    """Runs a script as Python would, saving its graphs in `dump`. False if it fails."""
    os.environ["BIDE_DUMP"] = dump
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        with stdout_to_stderr(), bide.scope(compile="always"):
            # What the script leaves in its variables must outlive the scope, or computing it is dead code.
            variables = runpy.run_path(str(script), run_name="__main__")
        del variables
    except SystemExit as request:
        if request.code not in (None, 0):
            print(f"irdump: {script} exited with: {request.code}", file=sys.stderr)
            return False
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != str(script):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return False
    return True


def show(graph: Path, name: str, args: argparse.Namespace, heading: str = "") -> bool:
    try:
        text = _C.inspect(graph.read_text(encoding="utf-8"), name, args.stage, args.target)
    except UnicodeDecodeError:
        problem = f"{name}: not a text file"
    except OSError as error:
        problem = f"{name}: {error.strerror}"
    except (RuntimeError, ValueError) as error:
        problem = str(error)
    else:
        print(heading + text.rstrip("\n"), flush=True)
        return True
    print(f"irdump: {problem}", file=sys.stderr)
    return False


def show_script(args: argparse.Namespace) -> bool:
    with tempfile.TemporaryDirectory(prefix="irdump-") as dump:
        succeeded = run_script(args.file, args.script_arguments, dump)
        graphs = sorted(Path(dump).glob("graph-*.mlir"), key=lambda path: (len(path.name), path.name))
        if succeeded and not graphs:
            print(f"irdump: {args.file} recorded no graph", file=sys.stderr)
        comment = ";" if args.stage == "llvm" else "//"
        shown = [show(graph, graph.name, args, f"{comment} {graph.stem}\n") for graph in graphs]
    return succeeded and bool(graphs) and all(shown)


def main() -> int:
    args = parse_arguments(sys.argv[1:])
    try:
        return 0 if (show(args.file, str(args.file), args) if args.file.suffix == ".mlir" else show_script(args)) else 1
    except BrokenPipeError:
        # Python flushes stdout once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


if __name__ == "__main__":
    sys.exit(main())
