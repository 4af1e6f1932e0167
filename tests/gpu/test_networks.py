import pytest
import torch

from crswin_nnunet.devices import autocast
from crswin_nnunet.networks import CRSwin2VT, DoubleAttentionDenseUNet
from crswin_nnunet.networks.attention import attend
from crswin_nnunet.networks.convolutions import AveragePool

pytestmark = pytest.mark.gpu
# The relative error of the logits, and of all gradients as one vector.
TOLERANCES = {torch.float32: (0.002, 0.02), torch.float16: (0.02, 0.15), torch.bfloat16: (0.1, 0.4)}
LOSS_SCALE = 1024  # or float16 gradients underflow


def compute_outputs(network, image, dtype):
    with autocast(image.device, dtype):
        logits = network(image)
    logits = logits - logits.detach().mean()  # the output bias would dominate any error
    gradients = torch.autograd.grad(LOSS_SCALE * logits.square().mean(), list(network.parameters()))
    return logits.detach().cpu(), torch.cat([gradient.flatten() for gradient in gradients]).cpu()


@pytest.mark.parametrize("preset", ["default", "paper"])
@pytest.mark.parametrize("network_class", [CRSwin2VT, DoubleAttentionDenseUNet])
def test_every_precision_agrees_with_cpu_float32(device, exact_float32, network_class, preset):
    torch.manual_seed(0)
    network = network_class.from_preset(preset, input_channels=4, num_classes=3, patch_size=[128] * 3).eval()
    image = torch.randn(2, 4, 36, 44, 68)  # uneven, so that windows are padded
    expected = compute_outputs(network, image, torch.float32)
    errors = {}
    for dtype in TOLERANCES if device.type == "cuda" else [torch.float32]:  # a CPU emulates half precision slowly
        actual = compute_outputs(network.to(device), image.to(device), dtype)
        errors[dtype] = [float((a - e).norm() / e.norm()) for a, e in zip(actual, expected, strict=True)]
    assert all(e < t for dtype in errors for e, t in zip(errors[dtype], TOLERANCES[dtype], strict=True)), errors


@pytest.mark.parametrize("has_bias", [False, True])
def test_attention_takes_more_windows_than_a_cuda_grid(device, has_bias):
    torch.manual_seed(0)
    qkv = torch.randn(70_000, 8, 48)
    bias = torch.randn(2, 8, 8) if has_bias else None
    actual = attend(qkv.to(device).half(), 2, bias.to(device) if has_bias else None)
    torch.testing.assert_close(actual.float().cpu(), attend(qkv, 2, bias), rtol=0, atol=0.02)


@pytest.mark.parametrize("token_count", [27, 64, 343])
def test_masked_attention_has_the_gradients_of_float64(device, token_count):
    torch.manual_seed(0)
    qkv = torch.randn(6, token_count, 96)
    bias = torch.randn(2, token_count, token_count)
    upstream = torch.randn(6, token_count, 32)
    regions = torch.randint(3, (3, token_count, 1)).sort(1).values

    def compute_gradients(device, dtype):
        leaves = [tensor.to(device, dtype).requires_grad_() for tensor in (qkv, bias)]
        output = attend(leaves[0], 2, leaves[1], (regions != regions.mT).to(device))
        return [gradient.cpu().double() for gradient in torch.autograd.grad(output, leaves, upstream.to(output))]

    pairs = zip(compute_gradients(device, torch.bfloat16), compute_gradients("cpu", torch.float64), strict=True)
    assert max((actual - expected).norm() / expected.norm() for actual, expected in pairs) < 0.03


@pytest.mark.parametrize("shape", [(5, 6), (5, 4, 3)])
def test_compiled_pooling_of_odd_axes_has_the_eager_gradient(device, shape):
    pool = AveragePool((2,) * len(shape))
    features = torch.randn(2, 3, *shape, device=device, requires_grad=True)
    gradients = [torch.autograd.grad(module(features).sum(), features) for module in (torch.compile(pool), pool)]
    torch.testing.assert_close(*gradients)
