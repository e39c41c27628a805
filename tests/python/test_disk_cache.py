"""Kernels outlive the process, and a damaged cache does no harm."""

import os

from harness import run_python

SCRIPT = """if True:
    import torch, bide
    x = torch.arange(64.0).view(8, 8)
    with bide.scope("cpu", compile="always"):
        y, z = (x * 2).sum(0), x[1:].amax(1) + 1
    assert torch.equal(y, x.sum(0) * 2) and torch.equal(z, x[1:, -1] + 1)
    print(bide.metrics()["kernels_compiled"], bide.metrics()["disk_cache_hits"])
"""


def compiled_and_hits(folder):
    result = run_python("-c", SCRIPT, env=os.environ | {"BIDE_CACHE_DIR": str(folder)})
    assert (result.returncode, result.stderr) == (0, "")
    return tuple(map(int, result.stdout.split()))


def test_entries_are_reused_unless_damaged_or_open_to_others(tmp_path):
    count, hits = compiled_and_hits(tmp_path)
    assert (count > 1, hits) == (True, 0)
    assert compiled_and_hits(tmp_path) == (0, count)
    first, second, *_ = tmp_path.glob("kernels/llvmcache-*")
    first.write_bytes(first.read_bytes()[:40])
    second.write_bytes(second.read_bytes()[:-9] + b"corrupted")
    assert compiled_and_hits(tmp_path) == (2, count - 2)
    (tmp_path / "kernels").chmod(0o777)
    assert compiled_and_hits(tmp_path) == (count, 0)


def test_a_folder_that_cannot_be_made_costs_only_the_compile(tmp_path):
    (tmp_path / "file").touch()
    assert compiled_and_hits(tmp_path / "file" / "cache") == compiled_and_hits(tmp_path / "file" / "cache")
