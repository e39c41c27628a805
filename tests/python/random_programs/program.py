"""A program is a list of Python statements. This runs one, compares it with eager, shrinks it and prints it."""

import inspect

import torch

import side_stream
from harness import EXACT, assert_same

PRELUDE = (
    inspect.getsource(side_stream)
    + '''
import random
from concurrent.futures import ThreadPoolExecutor

def data(seed, shape, dtype):
    rng = random.Random(seed)
    if dtype.is_floating_point:
        edges = [0.0, -0.0, torch.inf, -torch.inf, torch.nan, torch.finfo(dtype).max, torch.finfo(dtype).tiny / 4]
        draw = lambda: rng.choice(edges) if rng.random() < seed % 3 / 10 else rng.uniform(-9, 9)
    elif dtype == torch.bool:
        draw = lambda: rng.random() < 0.5
    else:
        edges = [torch.iinfo(dtype).min, torch.iinfo(dtype).max]
        draw = lambda: rng.choice(edges) if rng.random() < seed % 3 / 20 else rng.randint(max(edges[0], -9), 9)
    values = [draw() for _ in range(torch.Size(shape).numel())]
    return torch.tensor(values, dtype=dtype, device=device).view(shape)

def whole(x):
    """Small whole numbers, whose sum is the same in any order."""
    return x.float().nan_to_num().clamp(-4, 4).round()

def ints(*values):
    return torch.tensor(values, dtype=torch.int64, device=device)

def error_of(call):
    try:
        call()
    except (RuntimeError, IndexError) as error:
        return type(error).__name__

def in_thread(statement):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(exec, statement, globals()).result()

def start_bystander():
    def work():
        x = torch.arange(6, device=device)
        return [x.mul_(3).remainder_(11).tolist() for _ in range(3)]
    return ThreadPoolExecutor(1).submit(work)

def update_by_lookup(x, is_good):
    """Updates a total with some of x, unless the index is bad. That would end eager's CUDA context."""
    try:
        if not is_good and not bide._C.in_scope():
            raise IndexError
        picked = whole(x).flatten()[ints(0, 0 if is_good else 10**6) * 1]
        totals[0].data.add_(picked.sum()).neg_()
        seen.append(picked.tolist())
    except IndexError:
        seen.append("IndexError")
    seen.append(totals[0] + 0)

totals = [torch.tensor([0.0, 1.0], device=device)]
seen = []  # Must equal eager's.
rough = []  # Must be close to eager's, and feeds nothing else.
torch.default_generator.manual_seed(0)
'''
)
COMPILED_PRELUDE = compile(PRELUDE, "<prelude>", "exec")


def new_variables(device):
    variables = {"device": device}
    exec(COMPILED_PRELUDE, variables)
    if device == "cuda":
        torch.cuda.manual_seed(0)
    return variables


def tensors_of(variables):
    return {name: value for name, value in variables.items() if torch.is_tensor(value)}


def run(statements, variables):
    exec(compile("\n".join(statements), "<program>", "exec"), variables)
    return variables


def difference(statements, device, scope):
    """How the program differs inside `scope()` from eager; None if it does not."""
    want = run(statements, new_variables(device))
    try:
        got = new_variables(device)
        with scope():
            run(statements, got)
        assert_same((tensors_of(got), got["seen"]), (tensors_of(want), want["seen"]), **EXACT)
        assert_same(got["rough"], want["rough"], rtol=1e-4, atol=1e-3)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def shrink(statements, fails):
    """Removes runs of statements, then single ones, for as long as `fails` holds."""
    length = len(statements)
    while length:
        before = len(statements)
        for start in reversed(range(0, before, length)):
            if (shorter := statements[:start] + statements[start + length :]) and fails(shorter):
                statements = shorter
        if length > 1 or len(statements) == before:
            length //= 2
    return statements


def as_script(statements, device, policy):
    """A script that prints the same with and without BIDE_DISABLE=1, unless Bide is at fault."""
    return "\n".join(
        [
            f"device = {device!r}",
            PRELUDE,
            f"with bide.scope(device, compile={policy!r}):",
            *(f"    {statement}" for statement in statements),
            "print(seen, rough, {k: (v, v.stride(), v._version) for k, v in vars().items() if torch.is_tensor(v)})",
        ]
    )
