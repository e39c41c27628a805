"""Runs an unchanged script inside a scope: python -m bide script.py ARGS."""

import argparse
import os
import runpy
import sys

import bide
from bide._scope import POLICIES


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bide", description="Runs a Python script inside bide.scope().")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU")
    parser.add_argument("--compile", choices=POLICIES, help="default: BIDE_COMPILE, or auto")
    parser.add_argument("--check", action="store_true", help="compare each compiled graph with eager")
    parser.add_argument("script")
    parser.add_argument("args", nargs=argparse.REMAINDER, help="passed on to the script")
    options = parser.parse_args()
    if not os.path.exists(options.script):
        parser.error(f"cannot open {options.script}: no such file")
    sys.argv = [options.script, *options.args]
    sys.path[0] = os.path.dirname(os.path.abspath(options.script))
    with bide.scope(options.device, compile=options.compile, check=options.check):
        runpy.run_path(options.script, run_name="__main__")


if __name__ == "__main__":
    main()
