"""Weights that are mapped from a file, and other storages that share memory."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import bide
from harness import assert_generated, over_cases, sample


def with_safetensors(weights, path):
    save_file(weights, path)
    return load_file(path)


def with_torch(weights, path):
    torch.save(weights, path)
    return torch.load(path, mmap=True)


@pytest.mark.parametrize("store", [with_safetensors, with_torch])
def test_mapped_weights_are_fused_and_updated_in_place(tmp_path, store):
    weights = {"gain": sample(37), "matrix": sample(5, 37)}
    mapped = store(weights, tmp_path / "weights")
    address, content = mapped["matrix"].data_ptr(), (tmp_path / "weights").read_bytes()

    def step(tensors):
        tensors["matrix"].mul_(tensors["gain"]).tanh_()
        return tensors.pop("gain").exp()

    with bide.scope("cpu", compile="always"):
        got = step(mapped)
    assert_generated()
    torch.testing.assert_close((got, mapped), (step(weights), weights))
    assert (mapped["matrix"].data_ptr(), (tmp_path / "weights").read_bytes()) == (address, content)


def over(storage):
    return torch.empty(0).set_(storage)


OTHER_WAYS_IN = {
    "overlapping_slice": lambda whole, part: over(whole[8:24]),
    "slice_of_the_slice": lambda whole, part: over(part[8:16]),
    "the_whole": lambda whole, part: over(whole)[2:],
    "numpy": lambda whole, part: torch.from_numpy(over(part).numpy())[2:],
    "numpy_of_the_whole": lambda whole, part: torch.from_numpy(over(whole).numpy())[2:],
}


@over_cases(OTHER_WAYS_IN)
@pytest.mark.parametrize("mapped", [True, False])
def test_memory_with_two_storages_keeps_program_order(tmp_path, case, mapped):
    (tmp_path / "zeros").write_bytes(bytes(64))
    whole = (
        torch.UntypedStorage.from_file(str(tmp_path / "zeros"), nbytes=64)
        if mapped
        else torch.zeros(16).untyped_storage()
    )
    part = whole[:16]
    ours, alias = over(part), case(whole, part)
    with bide.scope("cpu", compile="always"):
        ours.add_(1)
        seen = alias[:2] * 1
        before = ours * 1
        alias.add_(1)
        after = ours * 1
    assert (seen.tolist(), before.tolist(), after.tolist()) == ([1, 1], [1] * 4, [1, 1, 2, 2])
