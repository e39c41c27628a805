import os
import pty
import subprocess
import sys

import pytest
from torch.profiler import ProfilerActivity, profile

import bide

MANY_KERNELS = """
import torch, bide
inputs = [torch.ones(size, 3 + size % 2) for size in range(2, 40)]
with bide.scope("cpu", compile="always"):
    results = [x.sin().sum(0) for x in inputs]
"""


@pytest.mark.filterwarnings("ignore:.*Profiler clears")
def test_a_profile_shows_recording_compiling_and_kernels_by_their_ops(backend):
    x = backend.sample(19, 23)
    with profile(activities=[ProfilerActivity.CPU]) as profiler, backend.scope():
        y = x.erf().softmax(1)
        bide.sync()
    names = {event.name for event in profiler.events()}
    assert {"bide::record", "bide::flush", "bide::compile"} <= names
    assert any(name.startswith("bide_rows_erf_softmax_") for name in names), y


@pytest.mark.parametrize("on_terminal", [True, False])
def test_a_long_compile_shows_progress_only_on_a_terminal(tmp_path, on_terminal):
    reader, writer = pty.openpty() if on_terminal else os.pipe()
    environment = {**os.environ, "BIDE_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", MANY_KERNELS], stderr=writer, env=environment, check=True, timeout=120)
    os.write(writer, b"end")
    shown = b""
    while not shown.endswith(b"end"):
        shown += os.read(reader, 4096)
    os.close(reader)
    os.close(writer)
    assert shown.endswith(b" kernels\r\033[Kend") if on_terminal else shown == b"end"
