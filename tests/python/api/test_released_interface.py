"""Every name, argument, flag and variable of the first release. Programs use them, so they stay."""

import inspect
import re
from pathlib import Path

import pytest
import torch

import bide
from bide.irdump._arguments import parse_arguments
from harness import run_python

SIGNATURES = {
    "scope": "device=None, *, compile=None, check=False",
    "sync": "wait=False",
    "eager": "",
    "explain": "",
    "metrics": "",
    "reset_metrics": "",
    "memory_stats": "device=None",
    "empty_cache": "",
    "register_device": "backing",
    "ops.replicate": "x, bins, columns, *, out=None",
    "ops.replicate_forward": "x, bins, out",
    "ops.replicate_backward": "grad, bins, out=None",
}
COUNTS = (
    "recorded_ops reused_nodes replayed_ops flushes compiles kernels_compiled disk_cache_hits kernel_launches "
    "library_calls host_ops fallback_ops"
)
IRDUMP_FLAGS = {
    "stage": "trace functional fused plan kernel llvm ptx",
    "format": "text json dot html",
    "target": "cpu sm_80 sm_90",
    "diff": "functionalize decompose resolve-views simplify shape-reductions simplify:2 materialize form-kernels fuse "
    "update-in-place",
}
CPP_DECLARATIONS = [
    "enum class Compile : uint8_t { Auto, Always, Never",
    "std::optional<c10::DeviceType> device;",
    "std::optional<Compile> compile;",
    "bool check = false;",
    "explicit Scope(ScopeOptions options = {});",
    "Eager();",
    "void sync(bool wait = false);",
    "std::map<std::string, int64_t> metrics();",
]


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_function_takes_its_arguments(name):
    function = bide
    for part in name.split("."):
        function = getattr(function, part)
    namespace = {}
    exec(f"def released({SIGNATURES[name]}): pass", namespace)
    released = list(inspect.signature(namespace["released"]).parameters.values())
    current = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    assert current[: len(released)] == released
    assert all(added.default is not added.empty for added in current[len(released) :])
    assert name.partition(".")[0] in bide.__all__


def test_the_reports_have_their_keys():
    assert set(COUNTS.split()) <= bide.metrics().keys()
    assert {"live_bytes", "peak_bytes", "cached_bytes", "planned_bytes"} <= bide.memory_stats("cpu").keys()
    assert re.findall(r"^\w+", bide.explain(), re.MULTILINE)[:3] == ["Flushes", "Compiles", "Fallbacks"]
    assert re.fullmatch(r"\d+\.\d+\.\d+.*", bide.__version__)


def test_the_package_has_its_cpp_interface():
    libraries = Path(bide.cmake_prefix_path).parent
    assert "Bide::Bide" in (libraries / "cmake" / "Bide" / "BideConfig.cmake").read_text()
    header = (libraries / "include" / "bide" / "bide.h").read_text()
    assert [declaration for declaration in CPP_DECLARATIONS if declaration not in header] == []


def test_dynamo_knows_the_backend():
    assert "bide" in torch.compiler.list_backends()


@pytest.mark.parametrize("flag", IRDUMP_FLAGS)
def test_irdump_takes_its_flags(flag):
    for value in IRDUMP_FLAGS[flag].split():
        assert getattr(parse_arguments([f"--{flag}", value, "-"]), flag) == value
    options = parse_arguments(["--list", "--graph", "0,2", __file__, "--", "--list"])
    assert (options.list, options.graph, options.script_arguments) == (True, [0, 2], ["--list"])


@pytest.mark.other_programs
def test_the_module_runs_a_script_in_a_scope(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import sys, bide; print(bide._C.in_scope(), sys.argv[1:])")
    assert run_python("-m", "bide", script, "--steps", 3).stdout == "True ['--steps', '3']\n"


def gelu_under(monkeypatch, **variables):
    for name, value in {"BIDE_COMPILE": "always", **variables}.items():
        monkeypatch.setenv(name, str(value))
    x = torch.randn(3, 41)
    bide.reset_metrics()
    with bide.scope("cpu"), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        y = torch.nn.functional.gelu(x * 2)
        bide.sync()
    torch.testing.assert_close(y, torch.nn.functional.gelu(x * 2))
    return {**bide.metrics(), "events": {event.name for event in profile.events()}}


def test_the_variables_take_effect(monkeypatch, tmp_path):
    plain = gelu_under(monkeypatch, BIDE_DUMP=tmp_path / "graphs", BIDE_CACHE_DIR=tmp_path / "cache")
    assert (plain["kernel_launches"], plain["fallback_ops"]) == (1, {})
    assert {"bide::record", "bide::flush", "bide::compile"} <= plain["events"]
    assert (tmp_path / "graphs" / "graph-0000.mlir").exists()
    assert list((tmp_path / "cache" / "kernels").iterdir())
    assert "aten::new_full" in gelu_under(monkeypatch, BIDE_GUARD=1)["events"] - plain["events"]
    simulated = gelu_under(monkeypatch, BIDE_GUARD=0, BIDE_SIMULATE_GPU=1)["events"]
    assert any(name.startswith("bide_loop") for name in simulated - plain["events"])
    assert gelu_under(monkeypatch, BIDE_FALLBACK="gelu")["fallback_ops"] == {"aten::gelu": 1}
    assert gelu_under(monkeypatch, BIDE_COMPILE="never")["kernel_launches"] == 0
    assert gelu_under(monkeypatch, BIDE_DISABLE=1)["recorded_ops"] == 0
