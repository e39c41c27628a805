"""A chain of convolutions runs with channels last, and on a GPU a bias is added apart."""

import pytest
import torch
import torch.nn.functional as F

import bide
from harness import EXACT, over_cases, over_dtypes, sample, whole, with_gradients

pytestmark = pytest.mark.threads

CONVOLUTIONS = {
    "plain": lambda x, weight, bias: F.conv2d(x, weight, bias),
    "channels last": lambda x, weight, bias: F.conv2d(x.contiguous(memory_format=torch.channels_last), weight, bias),
    "depthwise": lambda x, weight, bias: F.conv2d(x, weight[:, :1], bias, groups=4),
    "transposed": lambda x, weight, bias: F.conv_transpose2d(x, weight[:, :2], bias, groups=2),
    "one dimension": lambda x, weight, bias: F.conv1d(x[:, :, 0], weight[:, :, 0], bias),
    "no batch": lambda x, weight, bias: F.conv2d(x[0], weight, bias),
}


@over_cases(CONVOLUTIONS)
def test_a_convolutions_bias(backend, case):
    inputs = whole(2, 4, 6, 6), whole(4, 4, 3, 3), whole(4)
    backend.check_gradients(lambda *inputs: case(*inputs).relu(), *inputs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("channels_last", ["none", "input", "weight"])
@pytest.mark.parametrize(("window", "dilation"), [((3, 3), 1), ((3, 5), 2), ((7, 7), 1)], ids=str)
@over_dtypes(torch.float32, torch.bfloat16)
def test_a_depthwise_gradient_is_a_convolution(backend, channels_last, window, dilation, dtype):
    def run(x, weight):
        padding = [dilation * (size // 2) for size in window]
        return F.conv2d(x, weight, padding=padding, dilation=dilation, groups=8) * 2

    inputs = {"input": whole(2, 8, 6, 5, dtype=dtype), "weight": whole(8, 1, *window, dtype=dtype).sign()}
    if channels_last in inputs:
        inputs[channels_last] = inputs[channels_last].to(memory_format=torch.channels_last)
    backend.check(with_gradients(run), *inputs.values(), whole(480).sign(), **EXACT)
    gpu_calls = 3 if window == (7, 7) else {"none": 3, "weight": 1, "input": 0}[channels_last]
    assert bide.metrics()["library_calls"] == (gpu_calls if backend.runs_gpu_kernels else 2)


DEPTHWISE = {
    "3x3": ((3, 3), {"padding": 1}),
    "3x3, strided": ((3, 3), {"padding": 1, "stride": 2}),
    "5x5": ((5, 5), {"padding": 2}),
    "5x5, strided": ((5, 5), {"padding": 2, "stride": 2}),
    "no padding": ((3, 3), {}),
    "padding wider than the window": ((2, 2), {"padding": 3}),
    "stride wider than the window": ((2, 1), {"stride": (3, 2)}),
    "unlike axes": ((2, 5), {"padding": (0, 3), "stride": (1, 2), "dilation": (3, 2)}),
    "lists of one": ((3, 3), {"padding": [1], "stride": [2], "dilation": [2]}),
}


@over_cases(DEPTHWISE)
@pytest.mark.parametrize(
    ("channels", "dtype"), [(16, torch.bfloat16), (3, torch.float32), (12, torch.float16)], ids=str
)
def test_a_depthwise_convolution_with_channels_last_is_generated_for_a_gpu(backend, case, channels, dtype):
    window, options = case
    x = whole(3, channels, 10, 11, dtype=dtype).sign().to(memory_format=torch.channels_last)
    parameters = whole(channels, 1, *window, dtype=dtype), whole(channels, dtype=dtype)
    run = with_gradients(lambda *inputs: F.conv2d(*inputs, groups=channels, **options) * 2)
    backend.check(run, x, *parameters, whole(12000).sign(), **EXACT)
    assert (bide.metrics()["library_calls"] == 0) == backend.runs_gpu_kernels


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_other_groups_are_not_taken_for_depthwise(backend, groups):
    x = whole(2, 4, 6, 6).to(memory_format=torch.channels_last)
    run = with_gradients(lambda x, weight: F.conv2d(x, weight, groups=groups) * 2)
    backend.check(run, x, whole(8, 4 // groups, 3, 3), whole(256), **EXACT)
    assert bide.metrics()["library_calls"] == 2


def test_an_infinite_gradient_reaches_only_its_own_window(backend):
    x = whole(1, 8, 9, 9).to(memory_format=torch.channels_last).requires_grad_()
    upstream = torch.ones(1, 8, 5, 5)
    upstream[0, :, 2, 2] = torch.inf
    with backend.scope():
        y = F.conv2d(x.to(backend.device), torch.ones(8, 1, 3, 3, device=backend.device), None, 2, 1, groups=8)
        y.backward(upstream.to(backend.device))
    assert x.grad[0, :, 3:6, 3:6].isposinf().all()
    assert x.grad.isfinite().sum() == 8 * (81 - 9)
    assert bide.metrics()["fallback_ops"] == {}
    assert (bide.metrics()["library_calls"] == 0) == backend.runs_gpu_kernels


def test_a_wrong_bias_is_an_error_at_the_call(backend):
    with backend.scope(), pytest.raises(RuntimeError, match="expected bias to be 1-dimensional with 4 elements"):
        F.conv2d(backend.sample(2, 4, 6, 6), backend.sample(4, 4, 3, 3), backend.sample(1))


def shuffled(x):
    return x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


def with_depth(x, weight):
    return F.conv3d(x.unflatten(2, (2, -1)), weight[:, :, None], padding=(0, 1, 1)).flatten(2, 3)


MIDDLES = {
    "activation": lambda x, weight: x.tanh(),
    "batch norm": lambda x, weight: F.batch_norm(x, None, None, weight[0, :, 0, 0], training=True),
    "group norm": lambda x, weight: F.group_norm(x, 2, weight[0, :, 0, 0], weight[1, :, 0, 0]),
    "dropout": lambda x, weight: F.dropout(x, 0.25),
    "gate": lambda x, weight: x * F.conv2d(x.mean((2, 3), keepdim=True), weight[:, :, :1, :1]).sigmoid(),
    "cat": lambda x, weight: torch.cat([x[:, 3:], x[:, :3].cos()], 1),
    "shuffle": lambda x, weight: shuffled(x),
    "down and up": lambda x, weight: F.interpolate(F.avg_pool2d(x, 2), scale_factor=2),
    "depthwise": lambda x, weight: F.conv2d(x, weight[:, :1], padding=1, groups=8),
    "grouped": lambda x, weight: F.conv2d(x, weight[:, :4], padding=2, dilation=2, groups=2),
    "transposed": lambda x, weight: F.conv_transpose2d(x[:, :, ::2, ::2], weight[:, :, :2, :2], stride=2),
    "one channel": lambda x, weight: x + F.conv2d(F.conv2d(x, weight[:1], padding=1), weight[:, :1], padding=1),
    "three dimensions": with_depth,
}


def chain(middle):
    def run(x, weight):
        x = F.conv2d(x, weight, padding=1)
        for _ in range(3):
            x = F.conv2d(middle(x, weight), weight, padding=1)
        return F.conv2d(x, weight[:2], stride=2)

    return with_gradients(run)


def transposed_calls(folder, backend):
    """How many operands and results of the saved graphs' calls have channels last."""
    target = "sm_90" if backend.device == "cuda" else "cpu"
    stages = (bide._C.inspect(path.read_bytes(), b"", "functional", target) for path in folder.glob("*.mlir"))
    return sum(text.count("[8, 8, 16, 16] strides [2048, 1, 128, 8]") for text in stages)


@pytest.fixture
def tensor_cores(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    monkeypatch.setenv("BIDE_DUMP", str(tmp_path))


@over_cases(MIDDLES)
@pytest.mark.usefixtures("tensor_cores")
def test_a_chain_of_convolutions(backend, case, tmp_path):
    inputs = sample(8, 8, 16, 16) / 2, sample(8, 8, 3, 3) / 16, sample(800) / 8
    tolerance = 2e-2 if backend.device == "cuda" else 2e-4
    backend.check(chain(case), *inputs, rtol=tolerance, atol=tolerance)
    assert transposed_calls(tmp_path, backend) > 0


@pytest.mark.parametrize("name", ["batch norm", "group norm", "gate", "depthwise", "cat"])
@pytest.mark.usefixtures("tensor_cores")
def test_a_chain_over_changing_sizes(backend, name):
    def run(data, weight, upstream):
        results = []
        for step in range(6):
            x = data[: 8 + step % 3, :, : 16 + 2 * step].clone()
            results.append(chain(MIDDLES[name])(x, weight.detach(), upstream))
            del x
            bide.sync()
        return results

    tolerance = 3e-2 if backend.device == "cuda" else 4e-4
    inputs = sample(10, 8, 26, 16) / 2, sample(8, 8, 3, 3) / 16, sample(2000) / 8
    backend.check(run, *inputs, rtol=tolerance, atol=tolerance)
    assert "its sizes changed" in str(bide.explain())


@pytest.mark.usefixtures("tensor_cores")
def test_convolutions_whose_tensors_are_all_kept_stay_as_they_are(native, tmp_path):
    def run(x, weight):
        return [x := F.conv2d(x, weight, padding=1) for _ in range(24)]

    native.compare(run, sample(8, 8, 16, 16), sample(8, 8, 3, 3) / 16, rtol=2e-2, atol=2e-2)
    assert list(tmp_path.glob("*.mlir"))
    assert transposed_calls(tmp_path, native) == 0


@pytest.mark.parametrize("weights", [(3, 5), (1, 5), (3, 1)])
def test_the_weight_gradient_of_few_channels_on_large_images(backend, weights):
    def gradients(x, weight, upstream):
        leaves = [x.requires_grad_(), weight.requires_grad_()]
        return torch.autograd.grad(F.conv2d(x, weight), leaves, upstream)

    inputs = whole(2, weights[1], 64, 64), whole(*weights, 1, 1), whole(2, weights[0], 64, 64)
    backend.compare(gradients, *inputs, **EXACT)
    assert bide.metrics()["library_calls"] == (2 if backend.runs_gpu_kernels else 1)


def test_a_backward_pass_inside_autocast_keeps_a_float32_convolutions_precision(backend):
    def gradients(x, weight, upstream):
        leaves = [x.requires_grad_(), weight.requires_grad_()]
        y = F.conv2d(x, weight)
        with torch.autocast(x.device.type, torch.bfloat16):
            return torch.autograd.grad(y, leaves, upstream)

    backend.compare(gradients, whole(2, 5, 64, 64) + 300, whole(3, 5, 1, 1), whole(2, 3, 64, 64), **EXACT)


def with_channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


# The sizes of the images and of the weight, and a function that lays each out.
PATCHES = {
    "plain": ((2, 3, 16, 24), (16, 3, 4, 4), torch.clone, torch.clone),
    "input with channels last": ((2, 3, 16, 24), (16, 3, 4, 4), with_channels_last, torch.clone),
    "weight with channels last": ((2, 3, 16, 24), (16, 3, 4, 4), torch.clone, with_channels_last),
    "edges left over": ((3, 3, 15, 11), (8, 3, 2, 3), torch.clone, torch.clone),
    "one channel": ((2, 1, 16, 20), (5, 1, 4, 5), torch.clone, torch.clone),
    "one patch": ((12, 3, 4, 4), (16, 3, 4, 4), torch.clone, torch.clone),
    "transposed images": ((2, 3, 16, 16), (16, 3, 4, 4), lambda x: x.mT, torch.clone),
    "video": ((2, 3, 4, 8, 8), (16, 3, 2, 4, 4), torch.clone, torch.clone),
}


@over_cases(PATCHES)
@pytest.mark.parametrize("trains_input", [False, True])
@over_dtypes(torch.bfloat16, torch.float16)
def test_a_patch_embedding_is_a_matmul(gpu, case, trains_input, dtype, tmp_path, monkeypatch):
    images, window, lay_out_images, lay_out_weight = case

    def run(x, weight, bias, upstream):
        leaves = [tensor.requires_grad_() for tensor in (weight, bias, x)[: 2 + trains_input]]
        y = (F.conv2d if x.dim() == 4 else F.conv3d)(x, weight, bias, stride=window[2:])
        return y, torch.autograd.grad(y, leaves, upstream[: y.numel()].view(y.shape))

    monkeypatch.setenv("BIDE_DUMP", str(tmp_path))
    x, weight = lay_out_images(whole(*images, dtype=dtype).sign()), lay_out_weight(whole(*window, dtype=dtype))
    gpu.check(run, x, weight, whole(window[0], dtype=dtype), whole(2000, dtype=dtype), **EXACT)
    graphs = "".join(path.read_text() for path in tmp_path.glob("*.mlir"))
    assert '"mm"' in graphs
    assert '"convolution"' not in graphs
    assert ('"convolution_backward"' in graphs) == trains_input


def test_the_user_can_keep_a_patch_embeddings_own_kernel(gpu, monkeypatch):
    monkeypatch.setenv("BIDE_FALLBACK", "convolution")
    inputs = sample(2, 3, 16, 16, dtype=torch.bfloat16), sample(8, 3, 4, 4, dtype=torch.bfloat16)
    gpu.compare(lambda x, weight: F.conv2d(x, weight, stride=4), *inputs, **EXACT)
    assert bide.metrics()["recorded_ops"] == 1


@pytest.mark.parametrize(
    ("images", "message"), [((2, 3, 3, 8), "Kernel size can't be greater"), ((2, 5, 8, 8), "to have 3 channels")]
)
def test_a_patch_embedding_that_does_not_fit_is_eagers_error(gpu, images, message):
    x, weight = (gpu.sample(*sizes, dtype=torch.bfloat16) for sizes in (images, (8, 3, 4, 4)))
    with gpu.scope(), pytest.raises(RuntimeError, match=message):
        F.conv2d(x, weight, stride=4)


@pytest.mark.parametrize("width", [2, 4, 6, 8])
@pytest.mark.parametrize("stride", [1, 2])
def test_a_grouped_convolution_takes_the_layout_that_suits_its_width(gpu, width, stride):
    torch.backends.cudnn.allow_tf32 = True

    def run(x, weight):
        return F.conv2d(x, weight, stride=stride, padding=1, groups=24 // width)

    x = whole(3, 24, 64, 64).to(memory_format=torch.channels_last)
    gpu.compare(with_gradients(run), x, whole(24, width, 3, 3), whole(x.numel()), rtol=1e-3, atol=1e-2)
    assert bide.metrics()["fallback_ops"] == {}
    gpu.compare(run, x, whole(24, width, 3, 3).to(memory_format=torch.channels_last), rtol=1e-3, atol=1e-2)
    assert (bide.metrics()["kernel_launches"] > 0) == (width in (2, 6))
