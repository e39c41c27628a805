"""Scans, selection and searches."""

import pytest
import torch

from harness import EXACT, over_dtypes, whole


@over_dtypes(torch.float32, torch.int32)
def test_short_scans(backend, dtype):
    backend.check(lambda x: (x.cumsum(0), x.cumsum(1), x[:, :5].cumprod(1)), whole(7, 40, dtype=dtype), **EXACT)


@pytest.mark.parametrize("k", [1, 2, 3, 5, 8])
@pytest.mark.parametrize("largest", [True, False])
@over_dtypes(torch.float32, torch.bfloat16)
def test_top_k_orders_equal_elements_as_eager_does(native, k, largest, dtype):
    x = whole(300, 16, dtype=dtype)
    x[::7, 3] = torch.nan
    x[::5, 1] = -0.0
    run = native.check if native.device == "cuda" else native.compare
    run(lambda x: [(x + x).topk(k, dim, largest, ordered) for dim in (0, 1) for ordered in (True, False)], x, **EXACT)


@over_dtypes(torch.float32, torch.bfloat16, torch.int32)
@pytest.mark.parametrize("length", [1, 8, 37])
def test_searches_give_eagers_answer_even_where_nothing_is_sorted(backend, dtype, length):
    def search(rows, values):
        return (
            torch.searchsorted(rows, values),
            torch.searchsorted(rows[0], values, side="right", out_int32=True),
            torch.searchsorted(rows[1], 0.5),
            torch.bucketize(values, rows[0], right=True),
        )

    rows, values = whole(3, length, dtype=dtype), whole(3, 21, dtype=dtype)
    rows[:2] = rows[:2].sort().values
    if dtype.is_floating_point:
        rows[2, length // 2] = values[:, 0] = torch.nan
    backend.check(search, rows, values)
