"""The package as it is installed, and its manual."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import bide
from harness import ROOT, run_python

pytestmark = pytest.mark.other_programs

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# A snippet that starts with an import is a whole program.
PROGRAMS = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(import torch.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.parametrize("code", PROGRAMS)
def test_a_program_in_the_manual_runs(code, tmp_path):
    done = run_python("-c", code, cwd=tmp_path)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("command", re.findall(r"^irdump .*", (ROOT / "docs" / "irdump.md").read_text(), re.MULTILINE))
def test_a_command_in_the_manual_runs(command, tmp_path):
    if "sm_90" in command and not bide._C.supports_cuda():
        pytest.skip("built without the CUDA toolkit")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-o", "pipefail", "-c", command], cwd=tmp_path, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout or any(file.stat().st_size for file in tmp_path.glob("graph.*"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_links_of_the_manual_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https:)([\w./-]+)[)#]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_another_torch_is_named_before_any_library_is_loaded(tmp_path):
    shutil.copytree(Path(bide.__file__).parent, tmp_path / "bide", ignore=shutil.ignore_patterns("*.so*"))
    (tmp_path / "bide" / "lib" / "torch-version.txt").write_text("2.3.4\n")
    done = run_python("-c", "import bide", cwd=tmp_path)
    assert "ImportError: this Bide was built for torch 2.3.4, but torch " in done.stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("del torch._C._to_dlpack", "Bide has to guard torch._C._to_dlpack, which torch"),
        ("del torch.autograd._engine_run_backward", "Bide has to guard torch.autograd._engine_run_backward"),
        ("torch.autograd.backward = lambda *args, **options: None", "Bide cannot guard backward()"),
    ],
    ids=["memory", "engine", "arguments"],
)
def test_a_guard_that_cannot_be_installed_is_an_error(change, message):
    assert f"ImportError: {message}" in run_python("-c", f"import torch; {change}; import bide").stderr
