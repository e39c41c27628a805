import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import bide
from bide import irdump as tool

IRDUMP = Path(sys.executable).with_name("irdump")
needs_toolkit = pytest.mark.skipif(not bide._C.supports_cuda(), reason="built without the CUDA toolkit")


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
def graph(tmp_path, monkeypatch):
    monkeypatch.setenv("BIDE_DUMP", str(tmp_path))
    x = torch.ones(64, 32)
    with bide.scope("cpu", compile="always"):
        x[1:].mul_(3).tanh_()
    (path,) = tmp_path.glob("*.mlir")
    return path


@pytest.fixture
def script(tmp_path):
    def write(*lines):
        start = ["import sys, torch, bide", "x = torch.ones(8, device='cuda' if torch.cuda.is_available() else 'cpu')"]
        (tmp_path / "script.py").write_text("\n".join([*start, *lines]))
        return tmp_path / "script.py"

    return write


@pytest.mark.parametrize(
    ("options", "present", "absent"),
    [
        ("", "tanh_", "bide.kernel"),
        ("--stage functional", "math.tanh", "tanh_"),
        ("--stage fused", "bide.kernel", "tanh_"),
        ("--stage kernel", "scf.for", "bide.kernel"),
        ("--stage llvm", "define ", "nvptx"),
        pytest.param("--stage llvm --target sm_90", "nvptx", "x86", marks=needs_toolkit),
        pytest.param("--stage ptx", ".target sm_90", "define ", marks=needs_toolkit),
        pytest.param("--stage=ptx --target=sm_80", ".target sm_80", "define ", marks=needs_toolkit),
    ],
)
def test_stage(irdump, graph, options, present, absent):
    status, out, err = irdump(graph, *options.split())
    assert (status, err) == (0, "")
    assert present in out
    assert absent not in out


def test_a_printed_trace_reads_back_unchanged(irdump, graph):
    _, printed, _ = irdump(graph)
    graph.write_text(printed)
    assert irdump(graph) == (0, printed, "")


def test_a_script_gives_its_graphs_in_order_and_keeps_its_output_apart(irdump, script):
    status, out, err = irdump(script("x.sin_()", "bide.sync()", "y = x.tanh()", "print('hello')"))
    assert (status, err) == (0, "hello\n")
    assert out.count("// graph-") == 2
    assert out.index("sin_") < out.index("tanh")


def test_a_script_gets_its_own_arguments(irdump, script):
    status, out, err = irdump(script("print(sys.argv[1:])"), "-h", "--stage", "fused", "3", "--", "--stage", "x")
    assert (status, err) == (0, "['-h', '3', '--stage', 'x']\n")
    assert "bide.kernel" in out


@pytest.mark.parametrize(("ending", "message"), [("1 / 0", "ZeroDivisionError"), ("sys.exit(3)", "exited with: 3")])
def test_a_failed_script_still_shows_its_graphs(irdump, script, ending, message):
    status, out, err = irdump(script("y = x.tanh()", ending))
    assert status == 1
    assert "tanh" in out
    assert message in err
    assert "runpy" not in err


@pytest.mark.filterwarnings("ignore:.*record")
def test_a_script_without_tensors(irdump, tmp_path):
    (tmp_path / "idle.py").write_text("pass")
    status, out, err = irdump(tmp_path / "idle.py")
    assert (status, out) == (1, "")
    assert "recorded no graph" in err


@pytest.mark.parametrize("content", [b"", b"func.func @broken(", b"\xff\xfe", b"[" * 100_000], ids=range(4))
def test_a_broken_graph_is_named(irdump, tmp_path, content):
    (tmp_path / "broken.mlir").write_bytes(content)
    status, out, err = irdump(tmp_path / "broken.mlir")
    assert (status, out) == (1, "")
    assert err.startswith("irdump: ")
    assert "broken.mlir" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required: file"),
        ("absent.py", "absent.py: no such file"),
        (".", "not a file"),
        ("{} --stage late", "invalid choice"),
        ("{} --target gpu", "such as sm_90"),
        ("{} --stage ptx --target cpu", "needs a GPU target"),
        ("{} extra", "takes no arguments"),
    ],
)
def test_a_wrong_command_line(irdump, graph, arguments, message):
    status, out, err = irdump(*(word.format(graph) for word in arguments.split()))
    assert (status, out) == (2, "")
    assert message in err


@needs_toolkit
def test_an_unknown_architecture_is_an_error(irdump, graph):
    status, out, err = irdump(graph, "--stage", "ptx", "--target", "sm_999")
    assert (status, out) == (1, "")
    assert "sm_999" in err


def test_help_describes_every_stage(irdump):
    status, out, _ = irdump("--help")
    assert status == 0
    assert all(f"\n  {stage} " in out for stage in ["trace", "functional", "fused", "kernel", "llvm", "ptx"])


def test_the_command_ends_quietly_when_its_reader_has_gone(graph):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        result = subprocess.run([IRDUMP, graph], stdout=pipe, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr) == (128 + signal.SIGPIPE, "")
