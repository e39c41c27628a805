import re

from harness import ROOT, run_python


def test_bias_gelu():
    result = run_python(ROOT / "examples" / "bias_gelu.py")
    assert (result.stdout, result.stderr) == ("2 ops ran as 1 kernel\nmatches eager: True\n", "")


def test_train_transformer():
    result = run_python(ROOT / "examples" / "train_transformer.py", "--steps", 6)
    assert (result.returncode, result.stderr) == (0, "")
    ops, kernels, fallbacks = map(int, re.search(r"(\d+) ops ran as (\d+) .* (\d+) eager", result.stdout).groups())
    assert ops > kernels > 0
    assert fallbacks == 0
