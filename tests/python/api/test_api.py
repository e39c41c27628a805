"""The public functions and the environment variables."""

import re
import threading
import warnings

import pytest
import torch

import bide
from harness import EXACT, assert_generated, run_python, sample

COUNTERS = {
    "recorded_ops",
    "reused_nodes",
    "graph_captures",
    "graph_launches",
    "graph_steps",
    "waits_skipped",
    "captured_calls",
    "replayed_calls",
    "reused_histories",
    "ops_ahead",
    "flushes",
    "compiles",
    "kernels_compiled",
    "kernel_launches",
    "library_calls",
    "disk_cache_hits",
    "host_ops",
    "replayed_ops",
}


def count(name):
    return bide.metrics()[name]


def test_ops_wait_until_the_scope_ends(native):
    x = native.sample(8)
    with native.scope():
        y = x * 2 + 1
        assert (type(y), y.device, y.shape, y.stride()) == (torch.Tensor, x.device, x.shape, (1,))
        assert (count("recorded_ops"), count("flushes"), count("kernel_launches")) == (2, 0, 0)
    assert (count("flushes"), count("kernel_launches")) == (1, 1)
    assert torch.equal(y, x * 2 + 1)
    assert count("recorded_ops") == 2


def test_the_default_device_is_cuda_if_there_is_one():
    x = torch.ones(8, device="cuda" if torch.cuda.is_available() else "cpu")
    with bide.scope(compile="always"):
        y = x + 1
    assert y.tolist() == [2] * 8
    assert_generated()


def test_the_device_may_be_a_torch_device():
    with bide.scope(torch.device("cpu"), compile="always"):
        y = torch.ones(3) + 1
    assert y.tolist() == [2] * 3
    assert_generated()


def test_a_decorated_function_can_repeat_and_recur(native):
    @native.scope()
    def double(x, times):
        """Doubles."""
        return double(x * 2, times - 1) + 0 if times else x + 0

    x = native.sample(8)
    assert torch.equal(double(x, 2), x * 4)
    assert torch.equal(double(x, 1), x * 2)
    assert (double.__name__, double.__doc__) == ("double", "Doubles.")
    assert_generated()


def test_the_outer_scope_goes_on_after_an_inner_one(native):
    x = native.sample(8)
    with native.scope():
        y = x + 1
        with native.scope(compile="never"):
            y = y * 2
        bide.sync()
        bide.reset_metrics()
        y = y - 3
    assert_generated()
    assert torch.equal(y, (x + 1) * 2 - 3)


def test_an_empty_scope_warns():
    with pytest.warns(UserWarning, match=r"(?i)record"), bide.scope("cpu"):
        pass


def test_a_used_scope_is_quiet(native):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        native.check(lambda x: x + 1, sample(8))
    assert caught == []


@pytest.mark.parametrize(
    ("arguments", "culprit"),
    [({"compile": "sometimes"}, "sometimes"), ({"compile": True}, "True"), ({"device": "meta"}, "meta")],
)
def test_a_bad_argument_is_named_and_opens_nothing(arguments, culprit):
    with pytest.raises((ValueError, TypeError), match=culprit), bide.scope(**arguments):
        pass
    assert (torch.ones(2) + 1).tolist() == [2, 2]
    assert count("recorded_ops") == 0


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_without_a_gpu_is_refused():
    with pytest.raises((RuntimeError, ValueError), match=r"(?i)cuda"), bide.scope("cuda"):
        pass


def test_never_records_and_then_runs_op_by_op(native):
    native.compare(lambda x: (x * 2).sin().sum(0), sample(300, 300), compile="never", **EXACT)
    assert (count("recorded_ops"), count("compiles"), count("kernel_launches")) == (3, 0, 0)


def test_auto_compiles_a_graph_once_it_repeats(native):
    x = native.sample(301, 203)
    launches = []
    with native.scope(compile="auto"):
        for _ in range(8):
            bide.reset_metrics()
            y = (x * 3 - x).abs() + x
            bide.sync()
            launches.append(count("kernel_launches"))
    assert (launches[0], launches[-1]) == (0, 1)
    assert_generated()
    assert torch.equal(y, (x * 3 - x).abs() + x)


def test_zero_dim_ops_on_the_host_cost_no_flush():
    x, step = sample(8), torch.tensor(1.0)
    with bide.scope("cpu", compile="always"):
        y = x * 2
        step += 1
        assert step.item() == 2
        assert count("flushes") == 0
    assert count("host_ops") >= 1
    assert torch.equal(y, x * 2)


def test_a_dropped_result_is_never_computed(native):
    x = native.sample(8)
    with native.scope():
        (x + 1).exp()
    assert (count("recorded_ops"), count("kernel_launches"), count("fallback_ops")) == (2, 0, {})


def test_an_op_with_no_rule_is_counted_and_does_not_cut_the_graph(native):
    native.compare(lambda x: (x.abs() + 1).lgamma() * 2, sample(8))
    assert (count("fallback_ops"), count("flushes")) == ({"aten::lgamma": 1}, 1)


def test_check_accepts_a_sound_graph(backend):
    x = backend.sample(6, 40)
    want = (x + 1).softmax(1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with backend.scope(check=True):
            y = x.add_(1).softmax(1)
    torch.testing.assert_close(y, want)
    assert_generated()


@pytest.mark.parametrize("wait", [False, True])
def test_sync_launches_what_is_pending(native, wait):
    x = native.sample(8)
    with native.scope():
        y = x + 1
        bide.sync(wait=wait)
        assert (count("flushes"), count("kernel_launches")) == (1, 1)
        bide.sync(wait=wait)
        assert count("flushes") == 1
    assert torch.equal(y, x + 1)


def test_sync_and_eager_do_nothing_outside_a_scope():
    bide.sync(wait=True)
    with bide.eager():
        assert (torch.ones(2) + 1).tolist() == [2, 2]
    assert (count("recorded_ops"), count("flushes")) == (0, 0)


def test_eager_flushes_and_then_runs_ops_eagerly(native):
    x = native.sample(8)
    with native.scope():
        y = x + 1
        with bide.eager():
            assert count("flushes") == 1
            with bide.eager():
                y = y * 2
            y = y * 2
            assert count("recorded_ops") == 1
        y = y - 1
        assert count("recorded_ops") == 2
    assert torch.equal(y, (x + 1) * 4 - 1)


@pytest.mark.threads
def test_eager_holds_for_its_own_thread_alone(native):
    x = native.sample(8)
    want = x + 1
    with native.scope(), bide.eager():
        thread = threading.Thread(target=x.add_, args=(1,))
        thread.start()
        thread.join()
        assert count("recorded_ops") == 1
        assert torch.equal(x, want)


def test_metrics_are_a_snapshot_that_reset_clears(native):
    native.compare(lambda x: (x @ x).lgamma() + 1, sample(4, 4))
    before = bide.metrics()
    bide.reset_metrics()
    assert (before["recorded_ops"], before["library_calls"], len(before["fallback_ops"])) == (3, 1, 1)
    assert bide.metrics() == dict.fromkeys(COUNTERS, 0) | {"fallback_ops": {}}


def test_explain_gives_causes_and_source_lines(native):
    def program(x):
        return (x.abs() + 1).lgamma().sum().item()

    x = native.sample(8)
    with native.scope():
        program(x)
    flushes, _, fallbacks = re.split("Compiles:|Fallbacks:", bide.explain())
    line = f"test_api.py:{program.__code__.co_firstlineno + 1}"
    assert line in flushes
    assert "lgamma" in fallbacks
    assert line in fallbacks


def test_bide_compile_is_a_default_that_the_argument_overrides(monkeypatch):
    monkeypatch.setenv("BIDE_COMPILE", "always")
    x = sample(13)
    with bide.scope("cpu", compile="never"):
        x.mul_(2)
    assert count("kernel_launches") == 0
    with bide.scope("cpu"):
        x.sub_(2)
    assert count("kernel_launches") == 1


def test_a_bad_bide_compile_is_named(monkeypatch):
    monkeypatch.setenv("BIDE_COMPILE", "often")
    with pytest.raises(ValueError, match="often"), bide.scope("cpu"):
        pass


def test_bide_disable(native, monkeypatch):
    monkeypatch.setenv("BIDE_DISABLE", "1")
    native.compare(lambda x: x + 1, sample(8), records=False, **EXACT)
    assert count("recorded_ops") == 0


def test_bide_fallback_holds_for_graphs_that_are_already_compiled(native, monkeypatch):
    def program(x):
        return (x + 1).sin().cos() * 2

    native.check(program, sample(8))
    monkeypatch.setenv("BIDE_FALLBACK", "sin,cos")
    native.compare(program, sample(8))
    assert count("fallback_ops") == {"aten::sin": 1, "aten::cos": 1}
    monkeypatch.delenv("BIDE_FALLBACK")
    native.check(program, sample(8))


def test_bide_dump_saves_each_distinct_graph_once(native, monkeypatch, tmp_path):
    monkeypatch.setenv("BIDE_DUMP", str(tmp_path / "graphs"))
    x = native.sample(8)
    with native.scope():
        for op in [x.sin_, x.sin_, x.tanh_, x.sin_]:
            op()
            bide.sync()
    first, second = (path.read_text() for path in sorted((tmp_path / "graphs").glob("graph-*.mlir")))
    assert "sin_" in first
    assert "tanh_" in second
    assert "test_api.py" in first


SCRIPT = """
import sys
import torch
import bide
import neighbour

x = torch.ones(4, device="cuda" if torch.cuda.is_available() else "cpu") * neighbour.FACTOR
print(__name__, sys.argv[1:], x.tolist(), bide.metrics()["kernel_launches"])
sys.exit(7)
"""


def test_python_m_bide_runs_a_script_as_python_would(tmp_path, monkeypatch):
    monkeypatch.setenv("BIDE_COMPILE", "always")
    (tmp_path / "neighbour.py").write_text("FACTOR = 3")
    (tmp_path / "script.py").write_text(SCRIPT)
    result = run_python("-m", "bide", tmp_path / "script.py", "--help", "two words")
    assert result.stdout == "__main__ ['--help', 'two words'] [3.0, 3.0, 3.0, 3.0] 1\n"
    assert (result.returncode, result.stderr) == (7, "")


def test_python_m_bide_names_a_missing_script(tmp_path):
    result = run_python("-m", "bide", tmp_path / "absent.py")
    assert result.returncode == 2
    assert "absent.py" in result.stderr
    assert "Traceback" not in result.stderr
