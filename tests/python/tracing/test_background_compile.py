"""On a GPU, a graph that is not a plain loop's goes on running op by op while another thread compiles it."""

import os
import textwrap
import time

import pytest

import bide
from harness import programs_built, run_python

pytestmark = pytest.mark.threads


def forget_programs(gpu):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BIDE_FALLBACK", "cos")
        with gpu.scope():
            gpu.sample(2).cos()
    bide.reset_metrics()


@pytest.fixture
def data(gpu):
    forget_programs(gpu)
    return gpu.sample(42, 8)


def step(data, number):
    x = data[: 2 + number % 40]
    return (x.sin() * x + 1).tanh().sum().item()


def steps_until_compiled(data, before_step=lambda: None):
    sums = []
    while not bide.metrics()["kernel_launches"]:
        assert len(sums) < 20_000
        before_step()
        sums.append(step(data, len(sums)))
    return sums


def test_the_change_comes_at_the_same_step_however_long_the_compile_takes(gpu, data):
    def run(before_step):
        forget_programs(gpu)
        with gpu.scope(compile="auto"):
            return steps_until_compiled(data, before_step)

    run(lambda: None)  # The ops are learned only once.
    hasty, slow = run(lambda: None), run(lambda: time.sleep(0.001))
    assert hasty == slow
    assert hasty == pytest.approx([step(data, number) for number in range(len(hasty))], rel=1e-4)


def test_its_kernels_are_made_before_any_step_waits_for_them(gpu, data, tmp_path, monkeypatch):
    monkeypatch.setenv("BIDE_CACHE_DIR", str(tmp_path))
    with gpu.scope(compile="auto"):
        for number in range(10):
            step(data, number)
        bide._C.await_compiles()
        assert any(path.is_file() for path in tmp_path.rglob("*"))
        assert programs_built() == 0
        steps_until_compiled(data)
    assert programs_built() == 1


def test_a_plain_loop_does_not_wait_its_turn_behind_it(gpu, data):
    with gpu.scope(compile="auto"):
        for number in range(10):
            step(data, number)
        assert programs_built() == 0
        sums = [(data.cos() * data).exp().sum().item() for _ in range(4)]
    assert (programs_built(), bide.metrics()["kernel_launches"] > 0) == (1, True)
    assert sums == pytest.approx([(data.cos() * data).exp().sum().item()] * 4, rel=1e-4)


def test_always_takes_the_program_at_once(gpu, data):
    with gpu.scope(compile="auto"):
        for number in range(10):
            step(data, number)
        assert programs_built() == 0
        with gpu.scope(compile="always"):
            got = step(data, 10)
    assert (programs_built(), got) == (1, pytest.approx(step(data, 10), rel=1e-4))


ENDINGS = {
    "return": "pass",
    "exit": "time.sleep(0.002); ctypes.CDLL(None).exit(0)",
    "fork": """
if (child := os.fork()) == 0:
    with bide.scope(compile="always"):
        right = (data * 2).sum().item() == 2 * data.numel()
    os._exit(0 if right and bide.metrics()["kernel_launches"] else 1)
assert os.waitpid(child, 0)[1] == 0
""",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_process_may_fork_or_end_meanwhile(ending, tmp_path):
    script = f"""
import ctypes, os, time, torch, bide
torch.set_num_threads(1)
data = torch.ones(42, 8)
with bide.scope():
    for rows in range(2, 6):
        (data[:rows].sin() + 1).sum().item()
    assert bide.metrics()["compiles"] == 0
{textwrap.indent(ENDINGS[ending], "    ")}
"""
    environment = {"BIDE_SIMULATE_GPU": "1", "BIDE_CACHE_DIR": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    result = run_python("-c", script, env=os.environ | environment, timeout=120)
    assert result.returncode == 0, result.stderr
    assert any(path.is_file() for path in tmp_path.rglob("*"))
