import os

import pytest
import torch

import bide
from harness import Backend


@pytest.fixture(autouse=True)
def _fresh_state(monkeypatch, tmp_path_factory):
    for name in [name for name in os.environ if name.startswith("BIDE_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("BIDE_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "cache"))
    torch.backends.cudnn.allow_tf32 = False
    torch.manual_seed(0)
    # Or else a test could get a program with symbolic sizes for the sizes of earlier tests.
    bide._C.forget_graphs()
    bide._calls.forget()
    bide.reset_metrics()


CUDA = ["cuda"] if torch.cuda.is_available() else []


@pytest.fixture(params=["cpu", "simulator", *CUDA])
def backend(request, monkeypatch, _fresh_state):
    """Each code generator. The simulator runs GPU kernels on CPU tensors, slowly."""
    if request.param == "simulator":
        monkeypatch.setenv("BIDE_SIMULATE_GPU", "1")
    return Backend("cuda" if request.param == "cuda" else "cpu")


@pytest.fixture(params=["simulator", *CUDA])
def gpu(request, monkeypatch, _fresh_state):
    """Each backend that runs a GPU's programs."""
    if request.param == "simulator":
        monkeypatch.setenv("BIDE_SIMULATE_GPU", "1")
    return Backend("cuda" if request.param == "cuda" else "cpu")


@pytest.fixture(params=["cpu", *CUDA])
def native(request):
    """Each real device, for what does not depend on the code generator or is too big to simulate."""
    return Backend(request.param)
