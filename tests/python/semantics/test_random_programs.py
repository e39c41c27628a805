"""Random programs agree with eager. For a long run: pytest -k "agree and cpu" --programs 20000 --first-seed 1000"""

import contextlib

import pytest
import torch

import bide
from harness import run_python
from random_programs.definedness import is_defined, is_ordinary
from random_programs.generator import generate, generate_over_lengths
from random_programs.loops import generate_loop
from random_programs.modules import generate_module
from random_programs.program import as_script, difference, shrink

BATCH = 10
# The generator uses these to put eager kernels between generated ones.
EAGER_OPS = {"aten::cumsum", "aten::sort", "aten::uniform_"}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def pytest_generate_tests(metafunc):
    if "seeds" in metafunc.fixturenames:
        first = metafunc.config.getoption("first_seed")
        seeds = range(first, first + metafunc.config.getoption("programs"))
        batches = [seeds[start : start + BATCH] for start in range(0, len(seeds), BATCH)]
        metafunc.parametrize("seeds", batches, ids=lambda batch: f"{batch[0]}to{batch[-1]}")


def check_program(backend, seed, generate=generate, policy=None):
    """Returns the number of kernels that the program launched."""
    policy = policy or {7: "auto", 8: "never"}.get(seed % 10, "always")

    def differs(statements):
        return difference(statements, backend.device, lambda: backend.scope(compile=policy))

    statements = generate(seed)
    bide.reset_metrics()
    if problem := differs(statements):
        smallest = shrink(statements, lambda shorter: is_defined(shorter) and differs(shorter))
        script = as_script(smallest, backend.device, policy)
        pytest.fail(f"--programs 1 --first-seed {seed}: {differs(smallest) or problem}\n\n{script}", pytrace=False)
    if policy == "always" and is_ordinary(statements):
        assert bide.metrics()["fallback_ops"].keys() <= EAGER_OPS, f"seed {seed}"
    return bide.metrics()["kernel_launches"]


def test_programs_agree_with_eager(backend, seeds):
    launches = sum(check_program(backend, seed) for seed in seeds)
    # A few programs compute nothing, but never a whole batch.
    assert launches > 0 or len(seeds) < BATCH


@pytest.mark.threads
def test_loops_agree_with_eager(backend, seeds):
    assert sum(check_program(backend, seed, generate_loop) for seed in seeds) > 0


def test_loops_over_lengths_agree_with_eager(backend, seeds):
    bodies = 0
    for seed in seeds[::3]:
        bide._C.forget_graphs()
        launches = check_program(backend, seed, generate_over_lengths, "auto")
        bodies += launches > 0 and "apart from the body of a loop" in bide.explain().full
    assert bodies > 0 or len(seeds) < BATCH


def test_replayed_modules_agree_with_eager(native, seeds, monkeypatch):
    monkeypatch.setenv("BIDE_SKIP_PYTHON", "always")
    replays = 0
    for seed in seeds:
        check_program(native, seed, generate_module)
        replays += bide.metrics()["replayed_calls"]
    assert replays > 0


def test_a_seed_always_gives_the_same_defined_program():
    assert generate(5) == generate(5) != generate(6)
    assert is_defined(generate(5))


@pytest.mark.parametrize(
    "statement",
    ["a[:, 1:].add_(a[:, :-1])", "a.as_strided((2, 2), (1, 1)).mul_(2)", "(a * 1e30).int()", "b + 1", "a.view(7)"],
)
def test_an_undefined_program_is_refused(statement):
    start = "a = torch.ones(3, 4)"
    assert is_defined([start, "a.add_(a)", "a[0].add_(a[1])"])
    assert not is_defined([start, statement])


class WrongFlip(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return args[0].clone() if function is torch.Tensor.flip else function(*args, **(kwargs or {}))


def test_a_planted_fault_is_found_and_shrunk_to_a_script():
    needed = ["p = data(3, [5], torch.float32)", "q = p.flip(0)"]
    statements = [needed[0], *generate(1), needed[1], "r = q + 1"]
    assert difference(statements, "cpu", contextlib.nullcontext) is None
    smallest = shrink(statements, lambda shorter: is_defined(shorter) and difference(shorter, "cpu", WrongFlip))
    assert smallest == needed
    result = run_python("-c", as_script(smallest, "cpu", "always"))
    assert (result.returncode, result.stderr) == (0, "")
    assert "'q': (tensor(" in result.stdout
