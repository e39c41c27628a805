"""A device stays registered, so its checks get a process of their own."""

import os
from pathlib import Path

import pytest

import bide
from harness import run_python


def test_the_device(native):
    checks = Path(__file__).with_name("device_checks.py")
    done = run_python("-m", "pytest", checks, env={**os.environ, "DEVICE_BACKING": native.device})
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_scope_needs_the_device_to_be_registered():
    with pytest.raises(RuntimeError, match="register_device"):
        bide.scope("bide")


def test_only_real_memory_can_back_it():
    with pytest.raises(ValueError, match="'cpu' or 'cuda' memory"):
        bide.register_device("meta")
