"""Ranks on loopback."""

from pathlib import Path

import pytest
import torch

from harness import run_ranks

KINDS = ["ddp", "hook", "fsdp", "tensor", "hand"]
CASES = [(2, kind, "auto", "cpu", "gloo") for kind in KINDS] + [
    (2, kind, "always", "cpu", "gloo") for kind in ("ddp", "fsdp")
]
CASES += [(1, "fsdp", "auto", "cpu", "gloo")]
if torch.cuda.is_available():
    CASES += [(2, kind, "auto", "cuda", "gloo") for kind in ("ddp", "fsdp", "hand")]
    CASES += [(1, kind, "auto", "cuda", "nccl") for kind in KINDS]


@pytest.mark.parametrize(("ranks", "kind", "compile", "device", "backend"), CASES)
def test_training_gives_eagers_parameters(ranks, kind, compile, device, backend):
    done = run_ranks(ranks, Path(__file__).with_name("distributed_rank.py"), kind, compile, device, backend)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("compile", ["auto", "always"])
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_collectives_are_issued_during_backward(kind, compile):
    done = run_ranks(2, Path(__file__).with_name("overlap_rank.py"), kind, compile)
    assert done.returncode == 0, done.stdout + done.stderr
