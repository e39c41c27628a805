import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import bide
from bide.irdump._arguments import PASSES

IRDUMP = Path(sys.executable).with_name("irdump")
needs_toolkit = pytest.mark.skipif(not bide._C.supports_cuda(), reason="built without the CUDA toolkit")


@pytest.mark.parametrize(
    ("options", "present", "absent"),
    [
        ("", "tanh_", "bide.kernel"),
        ("--stage functional", "math.tanh", "tanh_"),
        ("--stage fused", "bide_scatter_mul_tanh_", "bide.run"),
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


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required: file"),
        ("absent.py", "absent.py: no such file"),
        (".", "not a file"),
        ("{} --stage late", "invalid choice"),
        ("{} --target gpu", "such as sm_90"),
        ("{} --stage ptx --target cpu", "needs a GPU target"),
        ("{} --graph one", "such as 0,3"),
        ("{} --list --format dot", "only as text"),
        ("{} --diff fuse --stage fused", "not allowed with"),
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
    assert all(f"\n  {stage} " in out for stage in ["trace", "functional", "fused", "plan", "kernel", "llvm", "ptx"])


def test_the_command_ends_quietly_when_its_reader_has_gone(graph):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        result = subprocess.run([IRDUMP, graph], stdout=pipe, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr) == (128 + signal.SIGPIPE, "")


def test_graphs_are_listed_and_chosen(irdump, script):
    path = script("x.sin_()", "bide.sync()", "y = x.tanh() * 2")
    lines = irdump("--list", path)[1].splitlines()
    assert lines[0] == f"0: 2 ops, 1 kernels, 0 calls; ended: bide.sync() was called, at {path}:4"
    assert len(lines) == 2
    bide._C.forget_graphs()
    _, out, _ = irdump(path, "--graph", 1)
    assert ("sin_" in out, "tanh" in out) == (False, True)


def test_a_graph_that_is_not_there(irdump, graph):
    assert irdump(graph, "--graph", 1) == (1, "", "irdump: there is no graph 1: the last is 0\n")


def test_explain_and_irdump_both_lead_to_a_print_and_an_unsupported_op(irdump, script):
    path = script(
        "for _ in range(3):",
        "    loss = torch.nonzero(x * 2).square().sum()",
        "    print(loss)",
        "print(bide.explain())",
    )
    _, listing, printed = irdump("--list", path)
    for report in (listing, printed):
        assert f"aten::nonzero is not a deferrable op, at {path}:4" in report
        assert f"a tensor was printed, at {path}:5" in report


@pytest.mark.parametrize("name", PASSES.split())
def test_every_pass_has_a_difference(irdump, graph, name):
    status, out, err = irdump(graph, "--diff", name)
    assert (status, err) == (0, "")
    rewrites_every_graph = name in ("functionalize", "decompose", "resolve-views", "form-kernels")
    assert out.startswith("@@ ") or (out == "// no change\n" and not rewrites_every_graph)


def test_a_difference_has_only_what_changed(irdump, graph):
    changes = [line for line in irdump(graph, "--diff", "decompose")[1].splitlines() if line[0] in "+-"]
    assert any(line.startswith("-") and 'bide.aten "tanh_"' in line for line in changes)
    assert any(line.startswith("+") and "math.tanh" in line for line in changes)
    assert not any("bide.extract" in line or "return" in line for line in changes)


def test_its_own_output_can_be_piped_back(script):
    printed = subprocess.run([IRDUMP, script("x.sin_()", "bide.sync()", "x.cos_()")], capture_output=True, check=True)
    again = subprocess.run([IRDUMP, "-", "--stage", "fused", "--graph", "1"], input=printed.stdout, capture_output=True)
    assert (again.returncode, again.stderr) == (0, b"")
    assert (b"math.sin" in again.stdout, b"math.cos" in again.stdout) == (False, True)
    assert b"\033" not in again.stdout


def test_a_terminal_gets_colours(graph):
    reader, writer = pty.openpty()
    subprocess.run([IRDUMP, graph, "--stage", "plan"], stdout=writer, check=True, env={**os.environ, "NO_COLOR": ""})
    assert b"\033[36mbide_scatter" in os.read(reader, 4096)
    os.close(reader)
    os.close(writer)
