"""Runs an unchanged script inside a scope: python -m bide script.py ARGS, or python -m bide -m module ARGS."""

import argparse
import importlib.util
import os
import runpy
import sys

from bide._launch import Options, launched
from bide._scope import POLICIES


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bide", description="Runs a Python script inside bide.scope().")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU")
    parser.add_argument("--compile", choices=POLICIES, help="default: BIDE_COMPILE, or auto")
    parser.add_argument("--check", action="store_true", help="compare each compiled graph with eager")
    parser.add_argument("--explain", action="store_true", help="print bide.explain() to stderr at the end")
    parser.add_argument("-m", dest="is_module", action="store_true", help="the script is a module's name")
    parser.add_argument("script")
    parser.add_argument("args", nargs=argparse.REMAINDER, help="passed on to the script")
    options = parser.parse_args()
    if options.is_module and importlib.util.find_spec(options.script.partition(".")[0] or "-") is None:
        parser.error(f"there is no module named {options.script}")
    if not options.is_module and not os.path.exists(options.script):
        parser.error(f"cannot open {options.script}: no such file")
    sys.argv = [options.script, *options.args]
    with launched(Options(options.device, options.compile, options.check, options.explain)):
        if options.is_module:
            runpy.run_module(options.script, run_name="__main__", alter_sys=True)
        else:
            sys.path[0] = os.path.dirname(os.path.abspath(options.script))
            runpy.run_path(options.script, run_name="__main__")


if __name__ == "__main__":
    main()
