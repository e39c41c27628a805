"""Checks that a switch changes no bit of a workload's results, wherever two runs with the switch set agree.

python tools/bench/same_bits.py [--switch BIDE_NO_CUDA_GRAPHS] [--module suite] WORKLOAD ...
"""

import argparse
import hashlib
import importlib
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor


def digest(module: str, name: str, steps: int, switches: str) -> str:
    for switch in filter(None, switches.split(",")):
        variable, _, value = switch.partition("=")
        os.environ[variable] = value or "1"
    import torch
    from torch.utils._pytree import tree_leaves

    import bide
    from workloads import Setup

    gpu = torch.cuda.is_available()
    torch.manual_seed(0)
    setup = Setup("cuda" if gpu else "cpu", gpu, lambda function: function, None)
    step = importlib.import_module(module).WORKLOADS[name](setup)
    with bide.scope():
        results = [step() for _ in range(steps)]
    tensors = [*tree_leaves(results[-1]), *(parameter for parameter, _ in setup.trained)]
    return hashlib.sha256(b"".join(tensor.cpu().double().numpy().tobytes() for tensor in tensors)).hexdigest()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="+")
    parser.add_argument("--switch", default="BIDE_NO_CUDA_GRAPHS", help="VARIABLE[=VALUE],...; default: %(default)s")
    parser.add_argument("--module", default="workloads")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--at-once", type=int, default=1, help="how many processes")
    args = parser.parse_args()
    differs = False
    with ProcessPoolExecutor(args.at_once, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        switches = (args.switch, args.switch, "")
        runs = {
            name: [pool.submit(digest, args.module, name, args.steps, switch) for switch in switches]
            for name in args.workloads
        }
        for name, futures in runs.items():
            first, second, unswitched = (future.result() for future in futures)
            verdict = "varies from run to run" if first != second else "same" if first == unswitched else "DIFFERS"
            differs |= verdict == "DIFFERS"
            print(f"{name:20} {verdict}", flush=True)
    return int(differs)


if __name__ == "__main__":
    sys.exit(main())
