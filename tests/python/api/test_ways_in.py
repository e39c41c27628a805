"""Each way to switch Bide on without a `with` statement."""

import re

import nbclient
import nbformat
import pytest
import torch

import bide
from harness import ROOT, run_python

WORKER = """
import os
import torch
import bide

class Rows(torch.utils.data.Dataset):
    __len__ = lambda self: 1
    __getitem__ = lambda self, index: bide._C.in_scope()

def work(rank=0):
    (in_loader,) = torch.utils.data.DataLoader(Rows(), batch_size=None, num_workers=1)
    total = (torch.ones(4) * 2).sum().item()
    os.write(1, f"{total} {bide.metrics()['kernel_launches'] > 0} {in_loader}\\n".encode())

if __name__ == "__main__":
    START
"""
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


def test_enable_lasts_until_disable():
    bide.enable("cpu", compile="never")
    try:
        bide.enable("cpu", compile="always")
        with pytest.raises(ValueError, match="compile must be"):
            bide.enable(compile="sometimes")
        x = torch.ones(4) * 2
    finally:
        bide.disable()
    bide.disable()
    assert not bide._C.in_scope()
    assert (x.tolist(), bide.metrics()["kernel_launches"]) == ([2] * 4, 1)


@pytest.mark.parametrize(
    ("start", "launcher", "workers"),
    [
        ("torch.multiprocessing.spawn(work, nprocs=2)", [], 2),
        ("work()", TORCHRUN, 2),
        ("work()", ["-m", "accelerate.commands.launch", "--cpu", "--num_processes=1"], 1),
    ],
    ids=["spawn", "torchrun", "accelerate"],
)
def test_workers_run_in_a_scope_and_a_loaders_do_not(tmp_path, start, launcher, workers):
    (script := tmp_path / "train.py").write_text(WORKER.replace("START", start))
    done = run_python("-m", "bide", "--device=cpu", "--compile=always", "--explain", *launcher, script)
    assert done.stdout == "8.0 True False\n" * workers, done.stderr
    assert done.stderr.count("Flushes:") == workers
    assert "recorded nothing" not in done.stderr


def test_a_missing_module_is_named():
    done = run_python("-m", "bide", "-m", "absent.part")
    assert (done.returncode, "no module named absent.part" in done.stderr) == (2, True)


def run_cells(notebook):
    nbclient.NotebookClient(notebook, timeout=120).execute()
    return [
        "".join(out.get("text") or out["data"]["text/plain"] for out in cell.get("outputs", []))
        for cell in notebook.cells
    ]


@pytest.mark.other_programs
def test_the_notebook_trains_and_its_timers_include_the_work():
    notebook = nbformat.read(ROOT / "examples/train_in_notebook.ipynb", as_version=4)
    counted = "bide.reset_metrics()\n%timeit -q -n 3 -r 2 x.sin().cos()\nprint(bide.metrics()['flushes'])"
    notebook.cells += map(nbformat.v4.new_code_cell, [counted, "%unload_ext bide\nprint(bide._C.in_scope())"])
    *_, trained, report, flushes, is_on = run_cells(notebook)
    assert float(re.search(r"tensor\(([^,)]+)", trained)[1]) < 0.05
    assert "a training step ended" in report
    assert (flushes, is_on) == ("6\n", "False\n")
