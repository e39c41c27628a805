import sys

import pytest
import torch

from bide import irdump as tool
from harness import dump_graph


@pytest.fixture
def irdump(monkeypatch, capfd):
    """Runs the tool in this process, which saves importing PyTorch each time. Returns (status, stdout, stderr)."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setenv("BIDE_DUMP", "")

    def run(*arguments):
        sys.argv = ["irdump", *map(str, arguments)]
        try:
            status = tool.main()
        except SystemExit as request:
            status = request.code
        return status, *capfd.readouterr()

    return run


@pytest.fixture
def graph(tmp_path):
    return dump_graph(tmp_path, lambda x: x[1:].mul_(3).tanh_(), torch.ones(64, 32))


@pytest.fixture
def script(tmp_path):
    def write(*lines):
        start = ["import sys, torch, bide", "x = torch.ones(8, device='cuda' if torch.cuda.is_available() else 'cpu')"]
        (tmp_path / "script.py").write_text("\n".join([*start, *lines]))
        return tmp_path / "script.py"

    return write
