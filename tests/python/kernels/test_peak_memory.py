"""Large temporaries are made a part at a time, overwritten, or made again, and the results stay eager's."""

import math

import pytest
import torch
import torch.nn.functional as F

import bide
from harness import EXACT, LOOSE, assert_generated, over_cases, over_dtypes, sample, whole

WIDTH = 8


def sizes_for(backend):
    """Rows and words enough for four parts, whose size follows the device."""
    return (16384, 16392) if backend.device == "cuda" else (256, 2104) if backend.runs_gpu_kernels else (4096, 4104)


def logits_held(backend):
    """The most memory that a program took, in tensors of float32 logits."""
    return planned_bytes(backend) / (4 * math.prod(sizes_for(backend)))


def planned_bytes(backend):
    return bide.memory_stats(backend.device)["planned_bytes"]


def head(backend):
    rows, words = sizes_for(backend)
    x, weight, bias = (sample(*shape) / 4 for shape in [(rows, WIDTH), (words, WIDTH), (words,)])
    return x, weight, bias, torch.randint(words, (rows,))


def training(loss_of):
    def step(x, weight, bias, labels):
        leaves = [leaf.requires_grad_() for leaf in (x, weight, bias)]
        loss = loss_of(x, weight, bias, labels)
        gradients = torch.autograd.grad(loss.sum(), leaves, allow_unused=True)
        return loss.detach(), [gradient for gradient in gradients if gradient is not None]

    return step


def shifted(x, weight, bias, labels):
    logits = F.linear(x.unflatten(0, (8, -1)), weight)
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels.view(8, -1)[:, 1:].flatten())


def penalized(x, weight, bias, labels):
    logits = F.linear(x, weight)
    return F.cross_entropy(logits, labels) + 1e-3 * logits.logsumexp(1).square().mean()


LOSSES = {
    "mean": lambda x, w, b, labels: F.cross_entropy(F.linear(x, w), labels),
    "each row's": lambda x, w, b, labels: F.cross_entropy(F.linear(x, w), labels, reduction="none") / 64,
    "ignored": lambda x, w, b, labels: F.cross_entropy(F.linear(x, w), labels % 5, ignore_index=2),
    "smoothed": lambda x, w, b, labels: F.cross_entropy(F.linear(x, w), labels, label_smoothing=0.1),
    "capped": lambda x, w, b, labels: F.cross_entropy(30 * (F.linear(x, w) / 30).tanh(), labels),
    "weight by columns": lambda x, w, b, labels: F.cross_entropy(x @ w.T.contiguous(), labels),
    "gathered": lambda x, w, b, labels: -F.linear(x, w).log_softmax(1).gather(1, labels[:, None]).mean(),
    "shifted": shifted,
    "penalized": penalized,
}


@over_cases(LOSSES)
def test_logits_are_never_whole(backend, case):
    backend.check(training(case), *head(backend), rtol=1e-4, atol=1e-6)
    assert logits_held(backend) < 1


def test_a_bias_is_summed_over_the_parts(backend):
    x, weight, bias, labels = head(backend)
    step = training(lambda x, w, b, labels: F.cross_entropy(F.linear(x, w, b), labels))
    backend.check(step, torch.cat([x, -x]), weight, bias, labels.repeat(2), rtol=1e-4, atol=1e-6)
    assert logits_held(backend) < 1


def test_a_loss_of_so_many_rows_that_it_is_summed_in_pieces(native):
    rows, words = 9 * 4096, 4096 if native.device == "cuda" else 512
    inputs = sample(rows, WIDTH) / 4, sample(words, WIDTH) / 4, sample(words), torch.randint(words, (rows,))
    native.check(training(LOSSES["mean"]), *inputs, rtol=1e-4, atol=1e-6)
    assert planned_bytes(native) < rows * words * 2


def test_logits_are_never_whole_with_no_gradients(backend):
    def evaluate(x, weight, bias, labels):
        logits = F.linear(x, weight, bias)
        return F.cross_entropy(logits, labels), logits.amax(1)

    backend.check(evaluate, *head(backend), **LOOSE)
    assert logits_held(backend) < 0.5


@over_dtypes(torch.bfloat16, torch.float16)
@pytest.mark.parametrize("odd", [0, 1])
def test_a_weights_gradient_is_rounded_once(gpu, dtype, odd):
    """The first rows' share cancels that of the last, and either is too large for 16 bits to keep the rest."""

    def step(x, weight, probe):
        gradient = (probe @ weight.T).sign()
        return gradient.T @ x

    rows, words = sizes_for(gpu)
    words += odd
    x, weight, probe = whole(rows, WIDTH), whole(words, WIDTH), whole(rows // 2, WIDTH).abs().repeat(2, 1)
    x[: rows // 4] += 64
    x[rows // 2 : -rows // 4] -= 64
    inputs = [tensor.to(gpu.device, dtype) for tensor in (x, weight, probe)]
    with gpu.scope():
        got = step(*inputs)
    assert_generated()
    assert planned_bytes(gpu) < rows * words * 2
    torch.testing.assert_close(got.cpu(), step(x, weight, probe).to(dtype), **EXACT)


def keeps_logits(x, weight, bias, labels):
    logits = F.linear(x, weight)
    return logits, F.cross_entropy(logits, labels)


WHOLE = {
    "the user holds them": keeps_logits,
    "the gradient needs the loss": training(lambda x, w, b, labels: F.cross_entropy(F.linear(x, w), labels).square()),
    "rows are mixed": training(lambda x, w, b, labels: F.cross_entropy(F.linear(x, w).roll(1, 0), labels)),
    "columns are normalized": training(lambda x, w, b, labels: F.nll_loss(F.linear(x, w).log_softmax(0), labels)),
}


@over_cases(WHOLE)
def test_logits_that_are_needed_whole(backend, case):
    backend.check(case, *head(backend), rtol=1e-3, atol=1e-5)
    assert logits_held(backend) >= 1


def test_a_matmul_that_is_left_to_eager_is_not_split(backend, monkeypatch):
    monkeypatch.setenv("BIDE_FALLBACK", "mm")
    backend.compare(training(LOSSES["mean"]), *head(backend), **LOOSE)
    assert logits_held(backend) >= 1


def test_distances_are_never_whole(backend):
    def step(source, target):
        apart = (source.requires_grad_()[:, :, None] - target[:, None]).square().sum(-1)
        loss = apart.amin(1).mean() + apart.amin(2).mean()
        return loss.detach(), torch.autograd.grad(loss, source)

    points = sizes_for(backend)[0] // (2 if backend.device == "cuda" else 8)
    backend.check(step, whole(4, points, 3), whole(4, 4096, 3), **LOOSE)
    assert planned_bytes(backend) < 4 * points * 4096 * 4


def test_matmuls_of_batches_are_split(backend):
    def attend(q, k, v):
        return (q @ k.mT).softmax(-1) @ v

    batches = sizes_for(backend)[0] // (32 if backend.device == "cuda" else 64)
    backend.check(attend, *(sample(batches, 512, 4) / 2 for _ in range(3)), **LOOSE)
    assert planned_bytes(backend) < batches * 512 * 512 * 4


def descend(loss_of, x, weight, labels):
    loss = loss_of(x, weight, None, labels)
    loss.sum().backward()
    with torch.no_grad():
        weight -= weight.grad
    weight.grad = None
    return loss.detach()


@pytest.mark.threads
def test_a_split_step_is_replayed(gpu):
    held = []

    def loop(x, weight, bias, labels):
        losses = []
        for _ in range(6):
            losses.append(descend(LOSSES["mean"], x, weight.requires_grad_(), labels))
            bide.sync()
            held.append(logits_held(gpu))
        return losses

    gpu.check(loop, *head(gpu), **LOOSE)
    assert bide.metrics()["graph_launches"] > 0
    assert 0 < held[6] < 1


@pytest.mark.parametrize("loss", ["mean", "each row's"])
@pytest.mark.parametrize("row", [0, -1], ids=["first part", "last part"])
def test_a_bad_label_in_any_part_stops_the_update(backend, loss, row):
    x, weight, _, labels = (tensor.to(backend.device) for tensor in head(backend))
    labels[row] = len(weight)
    before = weight.clone()
    with pytest.raises(IndexError), backend.scope():  # noqa: PT012
        kept = descend(LOSSES[loss], x, weight.requires_grad_(), labels)
        bide.sync(wait=True)
        del kept
    assert torch.equal(weight, before)


def test_a_gradient_overwrites_logits_of_few_rows(backend):
    x, weight, bias, labels = head(backend)
    rows = len(x) // 4
    backend.check(training(LOSSES["mean"]), x[:rows], weight, bias, labels[:rows], rtol=1e-4, atol=1e-6)
    assert 1 <= logits_held(backend) * 4 < 1.5


def test_values_are_made_again_when_memory_is_short(gpu):
    """The simulated GPU has 64 MiB. Each layer saves its activation's input and output."""
    if gpu.device == "cuda":
        pytest.skip("would fill a real card")
    layers, rows, width = 18, 8192, 64

    def step(x, *weights):
        for weight in weights:
            x = F.gelu(x @ weight.requires_grad_())
        return torch.autograd.grad(x.mean(), weights)

    gpu.check(step, sample(rows, width), *(sample(width, width) / 12 for _ in range(layers)), **LOOSE)
    assert planned_bytes(gpu) < 1.6 * layers * rows * width * 4
