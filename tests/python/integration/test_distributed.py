"""Two ranks on loopback."""

import pytest

from harness import ROOT, run_two_ranks


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
@pytest.mark.parametrize("compile", ["auto", "always"])
def test_training_gives_eagers_parameters(kind, compile):
    script = ROOT / "tests" / "python" / "distributed_rank.py"
    done = run_two_ranks(script, kind, compile)
    assert done.returncode == 0, done.stdout + done.stderr
