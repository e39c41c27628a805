"""Kernels and programs outlive the process, and a damaged cache does no harm."""

import os
import signal

from harness import run_python

SCRIPT = """if True:
    import torch, bide
    x = torch.arange(64.0).view(8, 8)
    with bide.scope("cpu", compile="always"):
        y, z = (x * 2).sum(0), x[1:].amax(1) + 1
    assert torch.equal(y, x.sum(0) * 2) and torch.equal(z, x[1:, -1] + 1)
    print(*map(bide.metrics().get, ["compiles", "kernels_compiled", "disk_cache_hits"]))
"""


def compiled_and_hits(folder):
    result = run_python("-c", SCRIPT, env=os.environ | {"BIDE_CACHE_DIR": str(folder)})
    assert (result.returncode, result.stderr) == (0, "")
    return tuple(map(int, result.stdout.split()))


def test_entries_are_reused_unless_damaged_or_open_to_others(tmp_path):
    graphs, kernels, hits = compiled_and_hits(tmp_path)
    assert (graphs, kernels > 1, hits) == (1, True, 0)
    assert compiled_and_hits(tmp_path) == (0, 0, kernels + 1)
    first, second, *_ = (path for path in tmp_path.glob("kernels/llvmcache-*") if b"ELF" in path.read_bytes())
    first.write_bytes(first.read_bytes()[:40])
    second.write_bytes(second.read_bytes()[:-9] + b"corrupted")
    assert compiled_and_hits(tmp_path)[:2] == (1, 2)
    (plan,) = (path for path in tmp_path.glob("kernels/llvmcache-*") if b"ELF" not in path.read_bytes())
    plan.write_bytes(plan.read_bytes()[:-1])
    assert compiled_and_hits(tmp_path) == (1, 0, kernels)
    (tmp_path / "kernels").chmod(0o777)
    assert compiled_and_hits(tmp_path) == (1, kernels, 0)


def test_a_folder_that_cannot_be_made_costs_only_the_compile(tmp_path):
    (tmp_path / "file").touch()
    assert compiled_and_hits(tmp_path / "file" / "cache") == compiled_and_hits(tmp_path / "file" / "cache")


# A limit on the size of files stops a process in the middle of a write: by a signal, or as a full disk would.
SHARING = """if True:
    import os, resource, signal, torch, bide

    def work(number):
        if number % 2:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN if number == 1 else signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (100 * number,) * 2)
        x = torch.arange(64.0).view(8, 8)
        for shift in range(1, 5):
            with bide.scope("cpu", compile="always"):
                y = (x.roll(shift + number % 2 * 4) * 2).sum(0)
            assert torch.equal(y, x.roll(shift + number % 2 * 4).sum(0) * 2)
        assert bide.metrics()["kernel_launches"] >= 4 and not bide.metrics()["fallback_ops"]

    def run_together(numbers):
        children = []
        for number in numbers:
            if not (child := os.fork()):
                work(number)
                os._exit(0)
            children.append(child)
        print(*(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children))

    run_together(range(8))
    resource.setrlimit = lambda *arguments: None
    run_together(range(8))
"""


def test_eight_processes_share_a_cache_while_some_are_killed_mid_write(tmp_path):
    result = run_python("-c", SHARING, env=os.environ | {"BIDE_CACHE_DIR": str(tmp_path)})
    killed = -signal.SIGXFSZ
    assert (result.stdout, result.stderr) == (f"0 0 0 {killed} 0 {killed} 0 {killed}\n0 0 0 0 0 0 0 0\n", "")
