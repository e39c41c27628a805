"""Code that reaches past the dispatcher sees current values."""

import copy
import ctypes
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import bide
from harness import EXACT, assert_generated, over_cases, whole


def saved_and_loaded(x):
    file = io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    return torch.load(file)


READS = {
    "tolist": lambda x: x.tolist(),
    "tolist_of_a_view": lambda x: x.t()[1].tolist(),
    "item": lambda x: (x[1, 2].item(), float(x[0, 0]), bool(x[2, 2]), int(x[3, 0])),
    "repr": repr,
    "format": lambda x: f"{x[0, 1]:.2f}",
    "numpy": lambda x: x.cpu().numpy().tolist(),
    "asarray": lambda x: np.asarray(x.cpu()).tolist(),
    "dlpack": lambda x: torch.from_dlpack(x.__dlpack__()).tolist(),
    "pickle": lambda x: pickle.loads(pickle.dumps(x)).tolist(),
    "save": lambda x: saved_and_loaded(x).tolist(),
    "deepcopy": lambda x: copy.deepcopy(x).tolist(),
    "storage": lambda x: x.untyped_storage().tolist(),
    "storage_clone": lambda x: x.untyped_storage().clone().tolist(),
    "storage_slice": lambda x: x.untyped_storage()[4:12].tolist(),
    "equal": lambda x: torch.equal(x, x.clone()),
    "nonzero": lambda x: (x > 1).nonzero().tolist(),
    "mask": lambda x: x[x > 1].tolist(),
    "sparse": lambda x: x.to_sparse().values().tolist(),
    "as_sizes": lambda x: [len(part) for part in x.tensor_split((x[0, :1] * 0 + 1).long().cpu())],
    "other_thread": lambda x: ThreadPoolExecutor(1).submit(x.tolist).result(),
}


@over_cases(READS)
@pytest.mark.parametrize("in_place", [False, True], ids=["new", "updated"])
def test_read_of_a_pending_tensor(native, case, in_place):
    native.compare(lambda x: case(x.mul_(2).add_(1) if in_place else x * 2 + 1), whole(4, 3), **EXACT)
    assert bide.metrics()["kernel_launches"] > 0


def floats_at(address, count):
    return (ctypes.c_float * count).from_address(address)


def test_data_ptr_makes_memory_current():
    x = torch.arange(4.0)
    with bide.scope("cpu", compile="always"):
        y = x * 2
        assert list(floats_at(y.data_ptr(), 4)) == [0, 2, 4, 6]
        y.add_(1)
        assert list(floats_at(y[1:].data_ptr(), 3)) == [3, 5, 7]
    assert_generated()


def test_a_write_through_data_ptr_comes_after_pending_reads():
    x = torch.arange(4.0)
    with bide.scope("cpu", compile="always"):
        y = x * 2
        floats_at(x.data_ptr(), 4)[0] = 100
        z = x * 2
    assert (y[0].item(), z[0].item()) == (0, 200)
    assert_generated()


@pytest.mark.parametrize("owner", ["numpy", "torch", "torch_inside"])
def test_memory_shared_with_numpy_is_never_stale(owner):
    if owner == "numpy":
        array = np.ones(4, np.float32)
        x = torch.from_numpy(array)
    else:
        x = torch.ones(4)
        array = x.numpy() if owner == "torch" else None
    with bide.scope("cpu", compile="always"):
        other = torch.ones(4) * 2
        array = x.numpy() if array is None else array
        y = x + other
        array[:] = 10
        x.add_(other)
        assert array.tolist() == [12] * 4
    assert y.tolist() == [3] * 4


def test_a_storage_may_be_freed_right_after_its_use(native):
    x = native.sample(64)
    want = x * 2
    with native.scope():
        y = x * 2
        x.untyped_storage().resize_(0)
    assert torch.equal(y, want)
    assert x.untyped_storage().nbytes() == 0
