"""cuDNN's RNNs and the CTC loss wait in the graph."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bide
from harness import EXACT, LOOSE, assert_same, needs_cuda, over_cases, sample

FRAMES, BATCH, CLASSES = 12, 3, 5

LENGTHS = {
    "tuples": lambda lengths, device: tuple(lengths),
    "on the host": lambda lengths, device: torch.tensor(lengths),
    "int32": lambda lengths, device: torch.tensor(lengths, dtype=torch.int32).to(device),
}


@over_cases(LENGTHS)
@pytest.mark.parametrize("joined", [False, True], ids=["padded", "joined"])
@pytest.mark.parametrize("policy", ["always", "never"])
def test_ctc_loss_with_changing_lengths_is_one_program(native, case, joined, policy):
    steps = [([12, 12, 12], [4, 2, 3]), ([12, 9, 7], [2, 4, 3]), ([8, 12, 1], [4, 4, 1]), ([3, 3, 12], [1, 4, 4])]

    def run(x, text):
        results = []
        for frames, letters in steps:
            lengths = case(frames, x.device), case(letters, x.device)
            scores = (x * 2).log_softmax(-1)
            loss = F.ctc_loss(scores, text.flatten()[:9] if joined else text, *lengths, zero_infinity=True)
            results.append((loss.detach(), torch.autograd.grad(loss, x)))
            bide.sync()
        return results

    inputs = sample(FRAMES, BATCH, CLASSES).requires_grad_(), torch.randint(1, CLASSES, (BATCH, 6))
    native.compare(run, *inputs, compile=policy, **LOOSE)
    metrics = bide.metrics()
    # On the CPU, lengths that are cast in the scope are pending when they are read.
    assert metrics["flushes"] == len(steps) or (native.device == "cpu" and case is LENGTHS["int32"])
    assert metrics["reused_nodes"] > metrics["recorded_ops"] / 2


def test_ctc_loss_reads_its_lengths_at_the_call(native):
    def run(x, text):
        frames, letters = torch.tensor([6, 5, 4]) * 2, torch.tensor([4, 2, 3])
        first = F.ctc_loss((x * 2).log_softmax(-1), text, frames, letters, reduction="none")
        letters.sub_(1)
        return first, F.ctc_loss(x.log_softmax(-1), text, frames, letters, reduction="none")

    native.compare(run, sample(FRAMES, BATCH, CLASSES), torch.randint(1, CLASSES, (BATCH, 6)), **LOOSE)


@pytest.mark.parametrize(
    ("frames", "letters", "joined"),
    [
        ([13, 12, 12], [4, 2, 3], False),
        ([-1, 12, 12], [4, 2, 3], False),
        ([12] * 3, [4, -2, 3], False),
        ([12] * 3, [4, 2, 2], True),
        ([12] * 3, [7, 1, 1], False),
        ([12] * 2, [4, 2, 3], False),
    ],
)
def test_wrong_lengths_are_refused_at_the_call(native, frames, letters, joined):
    scores = native.sample(FRAMES, BATCH, CLASSES).log_softmax(-1)
    text = torch.ones((9,) if joined else (BATCH, 6), dtype=torch.int64, device=native.device)
    with pytest.raises(RuntimeError) as eager:
        F.ctc_loss(scores, text, frames, letters)
    with native.scope():
        F.ctc_loss(scores * 1, text, [12] * 3, [4, 2, 3])
        with pytest.raises(RuntimeError) as ours:
            F.ctc_loss(scores * 1, text, frames, letters)
    assert str(ours.value) == str(eager.value)


def test_the_overload_for_tensors_of_lengths_in_a_replayed_backward_pass(native):
    def run(x, text):
        results = []
        for step in range(8):
            lengths = torch.tensor([[12, 9, 5 + step], [4, 2, 1 + step % 3]]).to(x.device)
            losses = torch.ops.aten._ctc_loss.Tensor((x * 2).log_softmax(-1), text, *lengths)[0]
            results.append((losses.detach(), torch.autograd.grad(losses.sum(), x)))
        return results

    inputs = sample(FRAMES, BATCH, CLASSES).requires_grad_(), torch.randint(1, CLASSES, (BATCH, 6))
    native.compare(run, *inputs, **LOOSE)
    assert bide.metrics()["replayed_ops"] > 0


@needs_cuda
def test_cudnns_ctc_loss_on_the_device_is_in_the_graph():
    x, text = sample(FRAMES, BATCH, CLASSES).cuda().requires_grad_(), torch.arange(9).int().cuda() % 3 + 1
    lengths = torch.tensor([[[12] * 3, [4, 2, 3]], [[12] * 3, [1, 4, 4]]] * 2).int().cuda()

    def step(frames, letters):
        loss = F.ctc_loss((x * 2).log_softmax(-1), text, frames, letters, reduction="none")
        return loss.grad_fn.name(), loss.detach(), torch.autograd.grad(loss.sum(), x)

    with bide.scope("cuda", compile="always"):
        got = [step(*lengths[0])]
        bide.sync()
        bide.reset_metrics()
        got += [step(*each) for each in lengths[1:]]
    assert "Cudnn" in got[0][0]
    assert bide.metrics()["flushes"] == 3
    assert_same(got, [step(*each) for each in lengths], **LOOSE)


@needs_cuda
def test_cudnns_ctc_loss_reads_its_targets_at_the_call():
    x = sample(FRAMES, BATCH, CLASSES).cuda()

    def losses():
        text = torch.arange(9, dtype=torch.int32) % 3 + 1
        return [(F.ctc_loss((x * 2).log_softmax(-1), text, [12] * 3, [4, 2, 3]), text[0].add_(1))[0] for _ in range(3)]

    with bide.scope("cuda", compile="always"):
        got = losses()
    assert_same(got, losses(), **LOOSE)


NETWORKS = {
    "lstm": lambda: nn.LSTM(8, 16, 2, bidirectional=True),
    "projected": lambda: nn.LSTM(8, 16, 2, proj_size=4, batch_first=True),
    "gru without bias": lambda: nn.GRU(8, 16, bias=False),
    "relu": lambda: nn.RNN(8, 16, nonlinearity="relu"),
    "dropout": lambda: nn.LSTM(8, 16, 3, dropout=0.5),
}


def train(network, steps, step):
    torch.manual_seed(1)
    rnn, scale = network().cuda(), torch.ones(8, device="cuda", requires_grad=True)
    parameters, seen = [scale, *rnn.parameters()], []
    optimizer = torch.optim.SGD(parameters, 0.05)
    for number, x in enumerate(torch.randn(steps, 6, 4, 8, device="cuda")):
        if number == steps - 4:
            bide.sync()
            bide.reset_metrics()
        optimizer.zero_grad()
        seen.append(step(rnn, x * scale, number).detach())
        nn.utils.clip_grad_norm_(parameters, 1)
        optimizer.step()
    return seen, [parameter.grad for parameter in parameters], parameters


def plain_step(rnn, x, number):
    loss = rnn(x)[0].tanh().square().mean()
    loss.backward()
    return loss


def compare_training(network, step, steps=14, **options):
    want = train(network, steps, step)
    with bide.scope("cuda", **options):
        got = train(network, steps, step)
    metrics = bide.metrics()
    assert_same(got, want, **LOOSE)
    return metrics


@needs_cuda
@over_cases(NETWORKS)
@pytest.mark.parametrize("policy", ["always", "auto", "never"])
def test_a_step_with_an_rnn_is_one_graph(case, policy):
    metrics = compare_training(case, plain_step, compile=policy)
    assert metrics["flushes"] == 4
    assert (metrics["kernel_launches"] > 0) == (policy != "never")
    assert policy != "always" or metrics["fallback_ops"] == {}


def sometimes_retained(rnn, x, number):
    loss = rnn(x)[0].square().mean()
    if number % 7 >= 5:
        loss.backward(retain_graph=True)
    loss.backward()
    return loss


def step_by_step(rnn, x, number):
    state, loss = None, 0
    for frame in x.split(1, int(rnn.batch_first)):
        output, state = rnn(frame.tanh(), state)
        loss = loss + output.square().mean()
    loss.backward()
    return loss


def with_dead_call(rnn, x, number):
    rnn(x * 2)
    return plain_step(rnn, x, number)


def reseeded(rnn, x, number):
    if number % 3 == 0:
        torch.manual_seed(number)
    return plain_step(rnn, F.dropout(x, 0.25), number)


def packed(rnn, x, number):
    lengths = [6, 5, 3, 1 + number % 2]
    loss = rnn(nn.utils.rnn.pack_padded_sequence(x, lengths))[0].data.square().mean()
    loss.backward()
    return loss


def of_changing_length(rnn, x, number):
    return plain_step(rnn, x[: 2 + number % 5], number)


STEPS = {
    step.__name__: step
    for step in (sometimes_retained, step_by_step, with_dead_call, reseeded, packed, of_changing_length)
}


@needs_cuda
@over_cases(STEPS)
@pytest.mark.parametrize("network", ["lstm", "dropout"])
def test_other_steps(case, network):
    assert compare_training(NETWORKS[network], case, steps=21, compile="always")["kernel_launches"] > 0


@needs_cuda
def test_an_rnn_under_autocast():
    def step(rnn, x, number):
        with torch.autocast("cuda", torch.float16):
            loss = rnn(x)[0].float().square().mean()
        loss.backward()
        return loss

    want = train(NETWORKS["lstm"], 8, step)
    with bide.scope("cuda", compile="always"):
        got = train(NETWORKS["lstm"], 8, step)
    assert_same(got, want, rtol=1e-2, atol=1e-3)


@needs_cuda
def test_an_rnn_keeps_the_precision_of_its_call():
    rnn, x = nn.LSTM(256, 256).cuda(), sample(4, 64, 256).cuda()

    @torch.inference_mode()
    def outputs():
        results = []
        for allowed in (True, False) * 2:
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed):
                results.append(rnn(x * 2)[0])
        return results

    with bide.scope("cuda", compile="always"):
        got = outputs()
    assert_same(got, outputs(), **EXACT)


@needs_cuda
def test_scattered_weights_are_warned_of_at_each_call():
    rnn, x = nn.LSTM(8, 8).cuda(), sample(4, 2, 8).cuda()
    whole = copy.deepcopy(rnn)
    whole.flatten_parameters()
    rnn.weight_hh_l0.data = rnn.weight_hh_l0.data.clone()
    with bide.scope("cuda", compile="always"):
        for _ in range(3):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                got = rnn(x * 2)[0]
            assert "contiguous chunk" in str(caught[0].message)
    torch.testing.assert_close(got, whole(x * 2)[0])


@needs_cuda
def test_dropout_keeps_its_order_across_streams():
    rnn, x, side = nn.LSTM(8, 16, 2, dropout=0.5).cuda(), sample(4, 2, 8).cuda(), torch.cuda.Stream()

    @torch.no_grad()
    def outputs():
        torch.manual_seed(1)
        results = []
        for _ in range(4):
            torch.cuda.synchronize()
            torch.cuda._sleep(20_000_000)
            results.append(rnn(x)[0])
            with torch.cuda.stream(side):
                results.append(rnn(x)[0])
        torch.cuda.synchronize()
        return results

    with bide.scope("cuda", compile="always"):
        got = outputs()
    assert_same(got, outputs(), **EXACT)
