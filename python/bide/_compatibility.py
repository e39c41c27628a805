"""Importing this checks that the libraries were built for the PyTorch at hand, and loads that one's."""

from pathlib import Path

import torch

LIBRARIES = Path(__file__).with_name("lib")


def _check_torch() -> None:
    try:
        built_for = (LIBRARIES / "torch-version.txt").read_text().strip()
    except FileNotFoundError:
        raise ImportError("Bide has not been built: run make in its checkout") from None
    # The builds of one release for the CPU and for CUDA share their ABI.
    if torch.__version__.partition("+")[0] != built_for:
        raise ImportError(
            f"this Bide was built for torch {built_for}, but torch {torch.__version__} is installed. Install "
            f"torch=={built_for}, or build Bide again with: pip install --no-build-isolation --no-cache-dir SOURCE"
        )


_check_torch()
