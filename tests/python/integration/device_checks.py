"""The `bide` device, against the CPU. test_device.py runs these."""

import copy
import io
import os
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import bide
from harness import assert_generated, over_cases, programs_built

BACKING = os.environ.get("DEVICE_BACKING", "cpu")
os.environ["BIDE_COMPILE"] = "always"
bide.register_device(BACKING)


def assert_like_cpu(function, **tolerance):
    torch.manual_seed(0)
    want = tree_leaves(function("cpu"))
    torch.manual_seed(0)
    bide.reset_metrics()
    got = tree_leaves(function("bide"))
    assert {str(tensor.device) for tensor in got} == {"bide:0"}
    assert [(x.stride(), x.storage_offset()) for x in got] == [(x.stride(), x.storage_offset()) for x in want]
    torch.testing.assert_close([x.cpu() for x in got], want, **tolerance)


def grid(device):
    return torch.arange(24.0, device=device).view(4, 6)


def writes_through_views(device):
    x = grid(device)
    x.t()[1:3].mul_(2)
    x.diagonal().fill_(-1)
    return x, x[1:, ::2]


def resizes(device):
    x, out = grid(device) + 1, torch.empty(0, device=device)
    kept = x.resize_(5, 6)[:4]
    return kept, torch.add(kept, 1, out=out), torch.empty(0, device=device).resize_as_(kept).copy_(kept[0])


GENERATED = {
    "factories": lambda d: [
        torch.zeros(3, device=d),
        torch.full((2, 2), 7, device=d),
        torch.empty(3, device=d).fill_(2),
    ],
    "from_python": lambda d: torch.tensor([[1, 2], [3, 4]], device=d) * 1.5,
    "casts_on_the_way": lambda d: torch.arange(6).view(2, 3).t().to(d, torch.bfloat16).exp().to(torch.float32),
    "channels_last": lambda d: torch.randn(2, 3, 4, 4).to(d, memory_format=torch.channels_last).relu(),
    "cpu_numbers_and_indices": lambda d: grid(d)[torch.tensor([2, 0]).to(d)] * torch.tensor(2.0),
    "writes_through_views": writes_through_views,
    "resizes": resizes,
    "view_in_inference_mode": lambda d: torch.inference_mode()(lambda x: x.view(-1) * 2)(grid(d)),
}


@over_cases(GENERATED)
def test_ops_are_generated(case):
    assert_like_cpu(case)
    assert_generated()


EAGER = {
    "nonzero": lambda d: (grid(d) % 5 == 0).nonzero(),
    "solve": lambda d: torch.linalg.solve(torch.eye(4, device=d) + 0.01 * grid(d)[:, :4], grid(d)),
    "complex": lambda d: torch.fft.fft(grid(d)).conj().imag * 2,
    "gradient_without_memory": lambda d: torch.func.grad(lambda x: x.sgn().sum())(grid(d)) + 1,
    "cpu_mask": lambda d: grid(d)[torch.tensor([True, False, True, False])],
    "deepcopy": lambda d: copy.deepcopy(writes_through_views(d)),
    "pickle": lambda d: pickle.loads(pickle.dumps(grid(d)[1:] * 2)),
}


@over_cases(EAGER)
def test_other_ops_run_on_the_backing_device(case):
    assert_like_cpu(case, rtol=1e-4, atol=1e-4)


def test_tensors_are_lazy_outside_a_scope_and_a_clone_is_free():
    x = torch.ones(1000).to("bide")
    y = (x.clone() * 3).clone() + 1
    assert bide.metrics()["flushes"] == 0
    assert y.sum().item() == 4000
    assert bide.metrics()["kernel_launches"] <= 2
    assert_generated()


def test_plain_tensors_stay_eager():
    with bide.scope("bide", compile="always"):
        torch.ones(8, device="bide")
        recorded = bide.metrics()["recorded_ops"]
        assert (torch.ones(8) * 2).tolist() == [2] * 8
    assert bide.metrics()["recorded_ops"] == recorded > 0


def test_a_cpu_scope_and_the_device_share_values():
    with bide.scope("cpu"):
        x = torch.arange(4.0) * 2
        y = (x.to("bide") * x[1] + 1).cpu() + x
    assert y.tolist() == [1, 7, 13, 19]


def test_a_cpu_number_is_read_at_the_call():
    scale = torch.tensor(2.0)
    y = grid("bide") * scale
    scale.zero_()
    assert y[0].tolist() == [0, 2, 4, 6, 8, 10]


def test_copies_out_broadcast_and_cast():
    host = torch.zeros(2, 6, dtype=torch.int16)
    host.copy_(grid("bide")[1] * 2)
    assert host.tolist() == [[12, 14, 16, 18, 20, 22]] * 2


def test_addresses_tell_aliases_apart():
    x, y = grid("bide"), grid("bide")
    assert x[1].data_ptr() - x.data_ptr() == 24
    assert abs(x.data_ptr() - y.data_ptr()) >= x.nbytes
    assert x.view(-1).untyped_storage() is x.untyped_storage()


def test_a_storage_can_be_resized():
    x = grid("bide") + 1
    x.untyped_storage().resize_(200)
    assert (x.untyped_storage().nbytes(), x[3, 5].item()) == (200, 24)


def test_mistakes_are_named():
    x = grid("bide")
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(6)
    with pytest.raises(RuntimeError, match="same device"):
        x.set_(torch.ones(6))
    with pytest.raises(RuntimeError, match="no device bide:99"):
        torch.ones(2, device="bide:99")
    with pytest.raises(NotImplementedError, match="only dense"):
        x.to_sparse()
    with pytest.raises(IndexError, match="device_checks"):
        x[torch.tensor([4]).to("bide") * 1].cpu()
    with pytest.raises(RuntimeError, match="registered already"):
        bide.register_device("cuda" if BACKING == "cpu" else "cpu")
    bide.register_device(BACKING)


def test_seeds_and_generators_give_the_backing_devices_numbers():
    def draw(device):
        torch.manual_seed(5)
        own = torch.Generator(device).manual_seed(6)
        return torch.randn(9, device=device).cpu(), torch.rand(9, device=device, generator=own).cpu()

    torch.testing.assert_close(draw("bide"), draw(BACKING), rtol=0, atol=0)
    with torch.random.fork_rng(device_type="bide"):
        first = torch.rand(3, device="bide")
    assert torch.equal(first, torch.rand(3, device="bide"))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 16), nn.Linear(16, 11, bias=False)
        self.head.weight = self.embed.weight
        self.conv, self.norm = nn.Conv1d(16, 16, 3, padding=1, bias=False), nn.BatchNorm1d(16)
        self.lstm, self.gru = nn.LSTM(16, 16), nn.GRU(16, 16)

    def forward(self, tokens):
        x = self.norm(self.conv(self.embed(tokens).mT)).mT
        x = self.gru(self.lstm(x)[0])[0].unsqueeze(1)
        return self.head(F.scaled_dot_product_attention(x, x, x, is_causal=True)).flatten(0, 2)


def test_training_keeps_weights_tied_and_finds_its_steps():
    def train(device):
        model = Tagger().to(device)
        assert model.head.weight is model.embed.weight
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for step in range(8):
            if step == 5:
                bide.reset_metrics()
            tokens = torch.randint(11, (3, 5)).to(device)
            F.cross_entropy(model(tokens), tokens.flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()
        if device == "bide":
            assert_generated()
            assert programs_built() == 0
        return [value.contiguous() for value in model.state_dict().values()]

    assert_like_cpu(train, rtol=1e-3, atol=1e-3)


def test_autocast_lowers_matmuls_and_keeps_losses_wide():
    layer = nn.Linear(6, 3).to("bide")
    with torch.autocast("bide", torch.bfloat16):
        y = layer(grid("bide"))
        dtypes = [z.dtype for z in (y, y.softmax(1), y.sum(dtype=torch.half), torch.addcmul(y, y, y.float()))]
        loss = F.mse_loss(y, torch.zeros_like(y))
    loss.backward()
    assert dtypes == [torch.bfloat16, torch.float32, torch.half, torch.float32]
    assert (loss.dtype, layer.weight.grad.dtype) == (torch.float32, torch.float32)


@pytest.mark.parametrize("location", [None, "cpu", "bide"])
def test_saved_views_still_share_memory(location):
    file = io.BytesIO()
    torch.save(writes_through_views("bide"), file)
    file.seek(0)
    whole, part = torch.load(file, map_location=location)
    part.zero_()
    want, wanted_part = writes_through_views("cpu")
    wanted_part.zero_()
    assert (whole.device.type, whole.tolist()) == (location or "bide", want.tolist())


def test_torch_compile_takes_its_tensors():
    compiled = torch.compile(lambda x: x.sin() * 2, backend="bide")
    assert_like_cpu(lambda device: [compiled(grid(device)) for _ in range(3)])
