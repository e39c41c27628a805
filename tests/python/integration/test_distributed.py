"""Two ranks on loopback."""

from pathlib import Path

import pytest

from harness import run_two_ranks


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
@pytest.mark.parametrize("compile", ["auto", "always"])
def test_training_gives_eagers_parameters(kind, compile):
    script = Path(__file__).with_name("distributed_rank.py")
    done = run_two_ranks(script, kind, compile)
    assert done.returncode == 0, done.stdout + done.stderr
