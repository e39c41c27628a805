"""On a GPU, a graph that is not a plain loop's goes on running op by op while another thread compiles it."""

import ctypes
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import bide
from harness import programs_built, run_python
from side_stream import SideStream

pytestmark = pytest.mark.threads

OPS = [torch.sin, torch.cos, torch.tanh, torch.sigmoid, torch.erf, torch.atan, torch.abs, torch.neg]


def chain(x):
    """With so many distinct calls, a user would notice its compile."""
    for columns in (7, 6, 5):
        x = x[:, :columns]
        for op in OPS:
            x = op(x)
    return x.sum().item()


def step(data, number):
    return chain(data[: 2 + number % 40])


def forget_programs(gpu):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BIDE_FALLBACK", "cos")
        with gpu.scope():
            gpu.sample(2).cos()
    bide.reset_metrics()


@pytest.fixture
def data(gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("BIDE_CACHE_DIR", str(tmp_path))
    forget_programs(gpu)
    return gpu.sample(42, 8)


def has_compiled():
    bide._C.await_compiles()
    return any(path.is_file() for path in Path(os.environ["BIDE_CACHE_DIR"]).rglob("*"))


def steps_until(data, is_done):
    sums = []
    while not is_done():
        assert len(sums) < 20_000
        sums.append(step(data, len(sums)))
    return sums


def test_its_kernels_are_made_before_any_step_waits_for_them(gpu, data):
    with gpu.scope(compile="auto"):
        steps_until(data, has_compiled)
        assert programs_built() == 0
        sums = steps_until(data, lambda: bide.metrics()["kernel_launches"])
    assert (programs_built(), len(sums) > 100) == (1, True)
    assert sums == pytest.approx([step(data, number) for number in range(len(sums))], rel=1e-4)


def test_the_change_comes_at_the_same_step_whether_the_compile_is_early_or_late(gpu, data):
    def run(before_step):
        forget_programs(gpu)
        with gpu.scope(compile="auto"):
            return steps_until(data, lambda: before_step() or bide.metrics()["kernel_launches"])

    with gpu.scope(compile="never"):  # The ops are learned only once.
        for number in range(40):
            step(data, number)
    assert run(lambda: None) == run(bide._C.await_compiles)


def test_a_plain_loop_does_not_wait_its_turn(gpu, data):
    with gpu.scope(compile="auto"):
        steps_until(data, has_compiled)
        sums = [chain(data.exp()) for _ in range(5)]
    assert (programs_built(), bide.metrics()["kernel_launches"] > 0) == (1, True)
    assert sums == pytest.approx([chain(data.exp())] * 5, rel=1e-4)


def test_fixed_sizes_among_changing_ones_are_no_plain_loop(gpu, data):
    def double(number):
        return (data[: 2 + number % 40] * 2).sum().item()

    with gpu.scope(compile="auto"):
        for number in range(40):
            double(number)
        bide.reset_metrics()
        sums = []
        while not programs_built():
            assert len(sums) < 20_000
            double(len(sums))
            sums.append(chain(data))
    assert len(sums) > 100
    assert sums == pytest.approx([chain(data)] * len(sums), rel=1e-4)


def test_always_takes_the_program_at_once(gpu, data):
    with gpu.scope(compile="auto"):
        steps_until(data, has_compiled)
        with gpu.scope(compile="always"):
            got = step(data, 10)
    assert (programs_built(), got) == (1, pytest.approx(step(data, 10), rel=1e-4))


def test_threads_go_on_across_the_change(gpu, data):
    want = [step(data, number) for number in range(40)]

    def work(_):
        return steps_until(data, lambda: bide.metrics()["kernel_launches"])

    with gpu.scope(compile="auto"):
        steps_until(data, has_compiled)
        assert programs_built() == 0
        with ThreadPoolExecutor(3) as pool:
            runs = list(pool.map(work, range(3)))
    assert bide.metrics()["kernel_launches"] > 0
    for sums in runs:
        assert sums == pytest.approx([want[number % 40] for number in range(len(sums))], rel=1e-4)


def test_a_bad_index_meanwhile_changes_nothing(gpu, data):
    total, bad = torch.zeros(8, device=gpu.device), torch.tensor([len(data)], device=gpu.device)
    with gpu.scope(compile="auto"):
        steps_until(data, has_compiled)
        with pytest.raises(IndexError):
            total.add_(data[bad.abs()][0]).tolist()
        assert programs_built() == 0
        sums = steps_until(data, lambda: bide.metrics()["kernel_launches"])
    assert total.tolist() == [0] * 8
    assert sums == pytest.approx([step(data, number) for number in range(len(sums))], rel=1e-4)


def test_rows_are_read_only_after_the_wait_for_another_stream(gpu, data):
    ring, feed = torch.zeros(4, 8, device=gpu.device), gpu.sample(4, 8)
    want = [chain(data[: 2 + number] + feed[number % 4]) for number in range(40)]
    sums, meanwhile, after_change = [], 0, 0
    with gpu.scope(compile="auto"):
        side = SideStream(ring, feed)
        while after_change < 8:
            number = len(sums) % 40
            assert len(sums) < 20_000
            side.follow_main()
            side.wait(side.copy(0, number % 4, -1))
            sums.append(chain(data[: 2 + number] + ring[0]))
            meanwhile += has_compiled() and not programs_built()
            after_change += bide.metrics()["kernel_launches"] > 0
    assert meanwhile > 100
    assert sums == pytest.approx([want[number % 40] for number in range(len(sums))], rel=1e-4)


def fork():
    if (child := os.fork()) == 0:
        with bide.scope(compile="always"):
            is_right = (torch.ones(8) * 2).sum().item() == 16
        os._exit(0 if is_right and bide.metrics()["kernel_launches"] else 1)
    assert os.waitpid(child, 0)[1] == 0


ENDINGS = {"return": lambda: None, "exit": lambda: ctypes.CDLL(None).exit(0), "fork": fork}


def run_script(cache, *arguments):
    variables = {"BIDE_SIMULATE_GPU": "1", "BIDE_CACHE_DIR": str(cache), "CUDA_VISIBLE_DEVICES": ""}
    result = run_python(
        __file__, *arguments, env=os.environ | variables | {"PYTHONPATH": ":".join(sys.path)}, timeout=120
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def steps_to_begin(tmp_path_factory):
    return int(run_script(tmp_path_factory.mktemp("cache")))


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_process_may_fork_or_end_meanwhile(steps_to_begin, ending, tmp_path):
    run_script(tmp_path, steps_to_begin, ending)
    assert any(path.is_file() for path in tmp_path.rglob("*"))


def main(steps=None, ending=None):
    torch.set_num_threads(1)
    data = torch.ones(42, 8)
    with bide.scope():
        if steps is None:
            print(len(steps_until(data, has_compiled)))
            return
        for number in range(int(steps)):
            step(data, number)
        assert programs_built() == 0
        time.sleep(0.002)  # By now the compiler has made statics of its own.
        ENDINGS[ending]()


if __name__ == "__main__":
    main(*sys.argv[1:])
