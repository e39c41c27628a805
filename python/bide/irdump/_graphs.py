"""Gets graphs from a script or a file, and asks the compiler about them."""

import contextlib
import json
import os
import re
import runpy
import sys
import tempfile
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import bide
from bide import _C

MOST_BYTES = 256 << 20
Plan = dict[str, Any]
# Each op's identity, and its text.
Snapshot = list[tuple[int, str]]


class GraphError(Exception):
    """Says all that the user needs."""


@dataclass
class Graph:
    number: int
    name: str
    text: bytes
    has_heading: bool
    lines_before: int = 0

    def at(self, view: str, target: str) -> str:
        try:
            return _C.inspect(b"\n" * self.lines_before + self.text, os.fsencode(self.name), view, target)
        except RuntimeError as error:
            raise GraphError(error) from None

    def plan(self, target: str, with_code: bool = False) -> Plan:
        return json.loads(self.at("plan+code" if with_code else "plan", target))

    def around_pass(self, name: str, target: str) -> list[Snapshot]:
        return json.loads(self.at(name, target))


def read_saved(file: str) -> list[Graph]:
    """The graphs of a file, which has several if irdump printed it."""
    name = "<stdin>" if file == "-" else file
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if file == "-" else open(file, "rb") as stream:
            text = stream.read(MOST_BYTES + 1)
    except OSError as error:
        raise GraphError(f"{name}: {error.strerror}") from None
    if len(text) > MOST_BYTES:
        raise GraphError(f"{name}: larger than {MOST_BYTES >> 20} MiB")
    headers = re.finditer(rb"(?m)^(?:\xef\xbb\xbf)?// bide graph, format ", text)
    starts = [0, *[header.start() for header in headers][1:]]
    graphs = []
    lines = 0
    for number, (start, end) in enumerate(zip(starts, [*starts[1:], len(text)], strict=True)):
        graphs.append(Graph(number, name, text[start:end].removeprefix(b"\xef\xbb\xbf"), len(starts) > 1, lines))
        lines += text.count(b"\n", start, end)
    return graphs


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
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


def _run(script: str, arguments: list[str]) -> bool:
    """Runs a script as Python would. False if it fails."""
    sys.argv = [script, *arguments]
    sys.path.insert(0, str(Path(script).resolve().parent))
    try:
        with _stdout_to_stderr(), bide.scope(compile="always"):
            # What the script leaves in its variables must outlive the scope, or computing it is dead code.
            variables = runpy.run_path(script, run_name="__main__")
        del variables
    except SystemExit as request:
        if request.code not in (None, 0):
            print(f"irdump: {script} exited with: {request.code}", file=sys.stderr)
            return False
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != script:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return False
    return True


def record_script(script: str, arguments: list[str]) -> tuple[list[Graph], bool]:
    """The distinct graphs of a script, and whether it ran to its end."""
    with tempfile.TemporaryDirectory(prefix="irdump-") as dump:
        os.environ["BIDE_DUMP"] = dump
        succeeded = _run(script, arguments)
        paths = sorted(Path(dump).glob("graph-*.mlir"), key=lambda path: (len(path.name), path.name))
        if succeeded and not paths:
            raise GraphError(f"{script} recorded no graph")
        return [Graph(number, path.name, path.read_bytes(), True) for number, path in enumerate(paths)], succeeded
