"""A step that fails raises once, on its own thread, and changes nothing."""

import contextlib
import copy
import pickle
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bide
from harness import LOOSE, over_cases, run_python

OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9, weight_decay=0.1),
    "adamw": lambda parameters: torch.optim.AdamW(parameters, 0.01, eps=1e-3),
    "foreach_adam": lambda parameters: torch.optim.Adam(parameters, 0.01, eps=1e-3, foreach=True),
}


def loss_of(model, step, is_bad):
    device = model[0].weight.device
    tokens = torch.tensor([1, 2, 3, step % 10], device=device)
    # Computed, so that the CPU cannot check them at the call.
    labels = torch.tensor([0, 1, 2, 7 if is_bad else 3], device=device) * 1
    return F.cross_entropy(model(tokens), labels)


@over_cases(OPTIMIZERS)
@pytest.mark.parametrize("bad_step", [0, 1, 7])
@pytest.mark.parametrize("policy", ["always", "auto"])
def test_a_bad_batch_is_skipped_as_in_eager(backend, case, bad_step, policy):
    model = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 5)).to(backend.device)
    reference = copy.deepcopy(model)
    ours, theirs, skipped = case(model.parameters()), case(reference.parameters()), []
    for step in set(range(10)) - {bad_step}:
        theirs.zero_grad()
        loss_of(reference, step, False).backward()
        theirs.step()
    with backend.scope(compile=policy):
        for step in range(10):
            try:
                ours.zero_grad()
                loss = loss_of(model, step, step == bad_step)
                loss.backward()
                ours.step()
                loss.item()
            except IndexError:
                skipped.append(step)
    assert skipped == [bad_step]
    assert bide.metrics()["kernel_launches"] > 0
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), **LOOSE)
    torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"], **LOOSE)


def test_updates_before_a_bad_index_are_all_applied(backend):
    def update(x, y):
        x.index_copy_(0, first, x[:1] * 2)
        y.add_(x.flip(0))
        x.copy_(x.flip(0) * 2)

    x, y, total = backend.sample(5), backend.sample(5), backend.sample(2)
    first, bad = torch.tensor([0], device=backend.device), torch.tensor([9], device=backend.device)
    want = [x.clone(), y.clone(), total.clone()]
    update(*want[:2])
    with backend.scope():
        sums = x.cumsum(0)
        update(x, y)
        with pytest.raises(IndexError):
            total.add_(sums[bad * 1].sum()).tolist()
    assert bide.metrics()["kernel_launches"] > 0
    torch.testing.assert_close([x, y, total], want)


def test_what_depends_on_a_failed_op_cannot_be_read(backend):
    x = backend.sample(4)
    with backend.scope():
        picked = x[torch.tensor([9], device=backend.device) * 1]
        later = picked * 2
        with pytest.raises(IndexError):
            picked.tolist()
        with pytest.raises(RuntimeError, match=r"has no values.*index out of range"):
            later.tolist()


def pickle_to(state, path):
    with open(path, "wb") as file:
        pickle.dump(state, file)


@pytest.mark.parametrize("save", [torch.save, pickle_to])
def test_a_pending_error_is_raised_before_a_checkpoint_is_overwritten(backend, tmp_path, save):
    x, path = backend.sample(4), tmp_path / "last.pt"
    path.write_bytes(b"the last good state")
    with backend.scope():
        x.add_(x[torch.tensor([9], device=backend.device) * 1])
        with pytest.raises(IndexError):
            save({"x": x}, path)
    assert path.read_bytes() == b"the last good state"


@pytest.mark.threads
def test_an_error_goes_to_the_thread_that_caused_it(backend):
    x, seen = torch.ones(5, device=backend.device), []

    def innocent():
        with backend.scope():
            seen.append((x * 2).sum().item())

    with backend.scope():
        result = x[torch.tensor([1, 99], device=backend.device) * 1]
        thread = threading.Thread(target=innocent)
        thread.start()
        thread.join()
        with pytest.raises(IndexError):
            result.tolist()
    assert seen == [10]


def test_a_bad_write_to_a_cache_touches_nothing_outside_it(backend):
    pool = torch.zeros(2, 4, device=backend.device)
    with contextlib.suppress(IndexError), backend.scope():
        pool[0].index_fill_(0, torch.tensor([5], device=backend.device) * 1, 1)
        bide.sync(wait=True)
        pytest.fail("no error")
    assert not pool.any()


LIMIT_MEMORY = """
import resource, torch, bide
torch.set_num_threads(1)
model = torch.nn.Sequential(torch.nn.Linear(4, 256), torch.nn.Tanh(), torch.nn.Linear(256, 4)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
if device == "cuda":
    torch.cuda.set_per_process_memory_fraction((900 << 20) / torch.cuda.mem_get_info()[1])
else:
    used = next(int(line.split()[1]) << 10 for line in open("/proc/self/status") if line.startswith("VmData"))
    resource.setrlimit(resource.RLIMIT_DATA, (used + (900 << 20), -1))

def step(rows):
    optimizer.zero_grad()
    loss = model(torch.ones(rows, 4, device=device)).square().mean()
    loss.backward()
    optimizer.step()
    return loss
"""


def run_with_little_memory(device, script):
    result = run_python("-c", f"device = {device!r}\n{LIMIT_MEMORY}\n{script}")
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


@pytest.mark.own_address_space
def test_a_batch_that_does_not_fit_takes_no_step(native):
    script = """
with bide.scope(device):
    for rows in [300, 301, 302, 303, 304, 2_000_000, 300]:
        try:
            step(rows).item()
        except RuntimeError:
            print(rows)
print(int(optimizer.state[model[0].weight]["step"]), bide.metrics()["kernel_launches"] > 0)
"""
    assert run_with_little_memory(native.device, script) == ["2000000", "6", "True"]


@pytest.mark.own_address_space
def test_a_loop_that_is_served_by_its_body_and_does_not_fit_takes_no_step(native):
    script = """
def recur(length):
    optimizer.zero_grad()
    x = torch.ones(20_000, 4, device=device)
    for _ in range(length):
        x = (model(x) + x).sin() * 0.5
    loss = x.square().mean()
    loss.backward()
    optimizer.step()
    return loss

with bide.scope(device):
    for length in [8, 9, 10, 11, 12, 60, 13]:
        bide.reset_metrics()
        try:
            assert recur(length).isfinite().item()
        except RuntimeError:
            print(length, "body of a loop" in bide.explain().full, bide.metrics()["kernel_launches"] > 0)
print(int(optimizer.state[model[0].weight]["step"]), model[0].weight.isfinite().all().item())
"""
    assert run_with_little_memory(native.device, script) == ["60", "True", "True", "6", "True"]


@pytest.mark.own_address_space
def test_a_batch_that_does_not_fit_while_its_ops_run_ahead_takes_no_step(gpu):
    script = """
calls, bends = torch.zeros(1, device=device), [torch.sin, torch.cos, torch.tanh, torch.erf, torch.atan, torch.neg]
def count_and_bend(module, inputs):
    calls.add_(1)
    x = inputs[0]
    for bend in bends * 2:
        x = bend(x)
    return x
model.register_forward_pre_hook(count_and_bend)

with bide.scope(device):
    for rows in [*range(300, 310), 500_000, 300]:
        bide.reset_metrics()
        try:
            step(rows).item()
        except RuntimeError:
            print(rows, bide.metrics()["ops_ahead"] > 0)
print(int(optimizer.state[model[0].weight]["step"]), int(calls))
"""
    assert run_with_little_memory(gpu.device, script) == ["500000", "True", "11", "12"]


@pytest.mark.own_address_space
@pytest.mark.other_programs
def test_a_batch_size_finder_finds_a_size_that_trains(native):
    script = """
from accelerate.utils import find_executable_batch_size

@find_executable_batch_size(starting_batch_size=1_500_000)
def train(rows):
    for _ in range(4):
        loss = step(rows)
    return rows, loss

with bide.scope(device):
    rows, loss = train()
    print(100_000 < rows < 1_500_000, step(rows).isfinite().item(), loss.isfinite().item())
"""
    assert run_with_little_memory(native.device, script) == ["True"] * 3


@pytest.mark.own_address_space
def test_the_address_reservation_leaves_room_under_a_limit():
    script = """if True:
        import resource, torch, bide
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (4500 << 20),) * 2)
        with bide.scope("cpu", compile="always"):
            print((torch.ones(8) * 2).sum().item(), torch.empty(2 << 30, dtype=torch.uint8).numpy().size >> 30)
    """
    assert run_python("-c", script).stdout == "16.0 2\n"
