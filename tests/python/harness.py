"""Runs a function eagerly and under Bide, and compares all that a caller can see."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

import bide

ROOT = Path(__file__).resolve().parents[2]
FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
SPECIAL_VALUES = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, torch.inf, -torch.inf, torch.nan]
EXACT = {"rtol": 0, "atol": 0}
LOOSE = {"rtol": 1e-4, "atol": 1e-4}
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def over_dtypes(*dtypes):
    return pytest.mark.parametrize("dtype", dtypes, ids=lambda dtype: str(dtype).removeprefix("torch."))


def over_cases(cases):
    """Gives the test each value of a dict as `case`, under its key's name."""
    return pytest.mark.parametrize("case", cases.values(), ids=cases.keys())


def sample(*shape, dtype=torch.float32):
    if dtype == torch.bool:
        return torch.rand(shape) < 0.5
    if dtype.is_floating_point:
        return (2 * torch.randn(shape, dtype=torch.float64)).to(dtype)
    return torch.randint(-100 if dtype.is_signed else 0, 100, shape).to(dtype)


def whole(*shape, dtype=torch.float32):
    """Small whole numbers, whose sum is the same in any order."""
    return torch.randint(-3, 4, shape).to(dtype)


def copies(tensors, device):
    """Copies with the same strides, offsets and sharing of storage."""
    storages = {}
    results = []
    for tensor in tensors:
        storage = tensor.untyped_storage()
        copy = storages.setdefault(storage.data_ptr(), storage.clone().to(device=torch.device(device)))
        view = torch.empty(0, dtype=tensor.dtype, device=device)
        view.set_(copy, tensor.storage_offset(), tensor.shape, tensor.stride())
        results.append(view.requires_grad_(tensor.requires_grad))
    return results


def layouts(tensors):
    """All but the values. A storage goes by the first tensor that uses it."""
    first_user = {}
    return [
        {
            "dtype": tensor.dtype,
            "device": tensor.device,
            "shape": tuple(tensor.shape),
            "strides": tensor.stride(),
            "offset": tensor.storage_offset(),
            "version": None if tensor.is_inference() else tensor._version,
            "requires_grad": tensor.requires_grad,
            "storage": first_user.setdefault(tensor.untyped_storage()._cdata, number),
        }
        for number, tensor in enumerate(tensors)
    ]


def assert_same(got, want, **tolerance):
    """Compares nests of tensors and numbers. Only floating-point tensors get a tolerance."""
    got, want = tree_leaves(got), tree_leaves(want)
    assert [type(leaf) for leaf in got] == [type(leaf) for leaf in want]
    assert layouts(filter(torch.is_tensor, got)) == layouts(filter(torch.is_tensor, want))
    for number, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        if not torch.is_tensor(theirs):
            assert ours == theirs or repr(ours) == repr(theirs) == "nan"
            continue
        torch.testing.assert_close(
            ours,
            theirs,
            equal_nan=True,
            msg=lambda text, number=number: f"value {number}: {text}",
            **(tolerance if theirs.is_floating_point() or theirs.is_complex() else {}),
        )


def assert_generated():
    metrics = bide.metrics()
    assert metrics["fallback_ops"] == {}
    assert metrics["kernel_launches"] > 0


def programs_built(metrics=None):
    """The tests share a disk cache, so a program that is needed anew may be read and not compiled."""
    metrics = metrics or bide.metrics()
    return metrics["compiles"] + metrics["disk_cache_hits"]


def dump_graph(folder, function, *inputs):
    """Returns the path of the last graph that `function` records on the CPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BIDE_DUMP", str(folder))
        with bide.scope("cpu", compile="never"):
            results = function(*inputs)
    del results
    return max(folder.glob("*.mlir"))


def with_gradients(function):
    """Makes `function` also return the gradients of its floating-point arguments."""

    def forward_and_backward(*inputs):
        leaves = [x.requires_grad_() for x in inputs[:-1] if x.is_floating_point()]
        result = function(*inputs[:-1])
        upstream = inputs[-1][: result.numel()].view(result.shape).to(result.dtype)
        return result, torch.autograd.grad(result, leaves, upstream)

    return forward_and_backward


@dataclass(frozen=True)
class Backend:
    device: str

    @property
    def runs_gpu_kernels(self):
        return self.device == "cuda" or "BIDE_SIMULATE_GPU" in os.environ

    def scope(self, **options):
        return bide.scope(self.device, **{"compile": "always", **options})

    def sample(self, *shape, dtype=torch.float32):
        return sample(*shape, dtype=dtype).to(self.device)

    def compare(self, function, *inputs, compile="always", records=True, **tolerance):
        """Checks the results, and what became of the inputs. Afterwards the metrics are this run's."""
        theirs, ours = copies(inputs, self.device), copies(inputs, self.device)
        torch.manual_seed(1)
        want = function(*theirs)
        torch.manual_seed(1)
        bide.reset_metrics()
        with self.scope(compile=compile):
            got = function(*ours)
        assert_same((got, ours), (want, theirs), **tolerance)
        assert bide.metrics()["recorded_ops"] > 0 or not records
        return got, want

    def check(self, function, *inputs, **tolerance):
        """Like compare, for a function that must run as generated kernels and library calls alone."""
        results = self.compare(function, *inputs, **tolerance)
        assert_generated()
        return results

    def check_gradients(self, function, *inputs, **tolerance):
        upstream = sample(function(*inputs).numel()) / 2
        self.check(with_gradients(function), *inputs, upstream, **tolerance)


def run_python(*arguments, **options):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)


def run_ranks(count, *arguments, **options):
    """Under torchrun, on loopback."""
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={count}"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    return run_python(*launch, *arguments, env=environment, timeout=300, **options)


def pytest_addoption(parser):
    parser.addoption(
        "--opinfo-share", type=float, default=0.25, help="the share of PyTorch's ops to compare with eager"
    )
