"""The scope of `python -m bide`, and how it reaches the workers that a launcher starts."""

import contextlib
import functools
import importlib
import itertools
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import bide

# The packages whose Python subprocesses are workers. Those of others, such as compilers, are left alone.
_LAUNCHERS = ("torch.distributed.", "accelerate.")
_spawn: Any = importlib.import_module("torch.multiprocessing.spawn")
_run_spawned = _spawn._wrap


class Options(NamedTuple):
    device: str | None
    compile: str | None
    check: bool
    explain: bool

    def as_flags(self) -> list[str]:
        return [
            f"--{name}" if value is True else f"--{name}={value}" for name, value in self._asdict().items() if value
        ]


def _spawned_worker(options: Options, function: Callable[..., Any], *args: Any) -> None:
    _run_spawned(lambda *given: launched(options)(function)(*given), *args)


def _with_bide(command: Any, options: Options) -> Any:
    """`python -u train.py` becomes `python -u -m bide train.py`."""
    if not isinstance(command, (list, tuple)) or len(command) < 2 or command[0] != sys.executable:
        return command
    flags = list(itertools.takewhile(lambda word: word == "-u", command[1:]))
    rest = list(command[1 + len(flags) :])
    is_program = rest and (rest[0] == "-m" or not str(rest[0]).startswith("-"))
    if not is_program or rest[:2] == ["-m", "bide"]:
        return command
    return [command[0], *flags, "-m", "bide", *options.as_flags(), *rest]


@contextlib.contextmanager
def launched(options: Options) -> Iterator[None]:
    scope = bide.scope(options.device, compile=options.compile, check=options.check)
    start_process, wrap, spawn = subprocess.Popen.__init__, _spawn._wrap, _spawn.start_processes

    def start_worker(process: Any, args: Any, *more: Any, **keywords: Any) -> None:
        callers = (frame.f_globals for frame, _ in traceback.walk_stack(sys._getframe(1)))
        caller = next((each for each in callers if each.get("__name__") not in ("subprocess", "psutil")), {})
        if f"{caller.get('__package__')}.".startswith(_LAUNCHERS):
            args = _with_bide(args, options)
            scope._warns = False  # A launcher records nothing itself.
        start_process(process, args, *more, **keywords)

    def start_processes(*args: Any, **kwargs: Any) -> Any:
        scope._warns = False
        return spawn(*args, **kwargs)

    setattr(subprocess.Popen, "__init__", start_worker)  # noqa: B010
    _spawn._wrap = functools.partial(_spawned_worker, options)
    _spawn.start_processes = start_processes
    try:
        with scope:
            yield
    finally:
        setattr(subprocess.Popen, "__init__", start_process)  # noqa: B010
        _spawn._wrap, _spawn.start_processes = wrap, spawn
        if options.explain and bide._report.activity():
            print(bide.explain(), file=sys.stderr)
