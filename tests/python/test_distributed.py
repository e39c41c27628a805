"""Two ranks on loopback."""

import os

import pytest

from harness import ROOT, run_python


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
@pytest.mark.parametrize("compile", ["auto", "always"])
def test_training_gives_eagers_parameters(kind, compile):
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    script = ROOT / "tests" / "python" / "distributed_rank.py"
    done = run_python(*launch, script, kind, compile, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"}, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
