"""The first lines of the report give the cause, the user's line and the remedy."""

import time

import torch

import bide


def lead_of(device, step, steps=12):
    with bide.scope(device):
        for number in range(steps):
            result = step(number)
            bide.sync()
    del result
    return bide.explain().partition("Flushes:")[0]


def line_of(function):
    return f"test_explain.py:{function.__code__.co_firstlineno + 1}"


def test_a_print(native, capsys):
    def step(number):
        print(loss := (x * 2).sin().sum())
        return loss + 1

    x = native.sample(8)
    verdict, cause, remedy, *_ = lead_of(native.device, step).splitlines()
    assert verdict.startswith("A steady step waits most for")
    assert cause.endswith(f"{line_of(step)}: a tensor was printed.")
    assert "every so many steps" in remedy


def test_a_numpy_view():
    def step(number):
        return (x * 2).sin()

    x = torch.ones(3, 5)
    view = x.numpy()
    _, cause, remedy, *_ = lead_of("cpu", step).splitlines()
    assert f"{line_of(step)}: aten::mul" in cause
    assert cause.endswith(f"`self`, float32{list(view.shape)}, shares its memory with a NumPy array.")
    assert "clone()" in remedy


def test_an_op_that_cannot_be_deferred(native):
    def step(number):
        return (x * 2).sin().nonzero() + 1

    x = native.sample(8)
    _, cause, remedy, *_ = lead_of(native.device, step).splitlines()
    assert cause.endswith(f"{line_of(step)}: aten::nonzero is not a deferrable op.")
    assert "out of the loop" in remedy


def test_changing_shapes(native):
    def step(number):
        return (x[: number + 2] * 2).sin().sum().item()

    x = native.sample(50, 4)
    _, cause, remedy, *_ = lead_of(native.device, step, 30).splitlines()
    assert f"{line_of(step)}: " in cause
    assert "sizes" in cause
    assert "Pad to a few sizes" in remedy


def test_a_loop_bound_by_python(native):
    def step(number):
        time.sleep(0.02)
        return (x * 2).sin()

    x = native.sample(8)
    verdict, cause, remedy = lead_of(native.device, step).splitlines()
    assert verdict.startswith("A steady step waits most for Python")
    assert "test_explain.py:" in cause
    assert 'backend="bide"' in remedy


def test_a_backward_pass_that_is_not_replayed(native):
    x = native.sample(8).requires_grad_()
    lead_of(native.device, lambda _: torch.autograd.grad(x.sin().sum(), x, create_graph=True))
    assert "a backward pass is not replayed, since it has create_graph=True" in bide.explain()


def test_a_long_report_is_cut_but_can_be_searched_and_its_html_is_text():
    x = torch.ones(4)
    with bide.scope("cpu", compile="never"):
        for number in range(30):
            exec(compile("(x * 2).tolist()", f"<b>cell {number}", "exec"), {"x": x})
    report = bide.explain()
    assert len(report.splitlines()) < 30
    assert all(f"cell {number}:1" in report for number in range(30))
    assert "&lt;b&gt;cell" in report._repr_html_()
    assert "<b>cell" not in report._repr_html_()
