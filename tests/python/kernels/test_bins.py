"""Scatters whose rows each add to their own row of zeros, which a GPU does in shared memory."""

import pytest
import torch

import bide
from harness import EXACT, over_dtypes, whole


def bin_rows(values, places, bins):
    return values.new_zeros(*values.shape[:-1], bins).scatter_add_(-1, places.expand(values.shape), values)


@pytest.mark.parametrize(("rows", "values", "bins"), [(37, 50, 7), (16, 300, 512), (3, 40, 8192)], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_rows_add_to_their_own_bins(gpu, rows, values, bins, transposed):
    x = whole(2, values, rows).mT if transposed else whole(2, rows, values)
    gpu.check(lambda x, places: bin_rows(x, places, bins), x, torch.randint(bins, (rows, values)), **EXACT)
    assert bide.metrics()["kernel_launches"] == 1


@over_dtypes(torch.bfloat16, torch.float16)
def test_narrow_sums_are_rounded_once(gpu, dtype):
    x = whole(1024, 256, dtype=dtype).sign()
    gpu.check(lambda x, places: bin_rows(x, places, 64), x, torch.randint(64, (256,)), **EXACT)
    assert bide.metrics()["kernel_launches"] == 1


def test_a_base_that_is_not_zeros_is_kept(gpu):
    gpu.check(
        lambda x, places: torch.ones_like(x).scatter_add(1, places, x), whole(20, 32), torch.randint(32, (20, 32))
    )
    assert bide.metrics()["kernel_launches"] == 2


def test_a_bad_index_is_reported(gpu):
    places = torch.tensor([0] * 31 + [8], device=gpu.device)
    with pytest.raises((IndexError, RuntimeError), match="out of"), gpu.scope():
        bin_rows(gpu.sample(20, 32), places, 8).tolist()
