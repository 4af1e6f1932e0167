from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from crswin_nnunet.networks import DenseUNetSettings, DoubleAttentionDenseUNet
from crswin_nnunet.networks.convolutions import Layers
from crswin_nnunet.networks.dense_unet_settings import PRESETS
from crswin_nnunet.networks.multiscale_attention import ChannelAttention, SpatialAttention

PAPER_2D = PRESETS["paper"].fitted((224, 224))
SMALL = DenseUNetSettings(
    strides=((2, 2),) * 3,
    stem_width=4,
    dense_layers=(1,),
    growth=2,
    transition_widths=(8,),
    decoder_widths=(4, 8),
    head_width=4,
    dropout=0,
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def parameters(settings):
    with torch.device("meta"):
        return sum(weight.numel() for weight in DoubleAttentionDenseUNet(4, 3, settings).parameters())


def test_the_paper_preset_has_the_published_size():
    assert parameters(PAPER_2D) == pytest.approx(21.89e6, abs=0.005e6)
    assert parameters(PRESETS["paper"]) == pytest.approx(33.99e6, abs=0.005e6)


@pytest.mark.parametrize(
    ("change", "published_millions", "tolerance"),
    [
        ({"attention": ()}, 9.48, 0.03),
        ({"attention": ("mssa", "mssa")}, 21.89, 0.001),
        ({"attention": ("msca", "msca")}, 21.89, 0.001),
        ({"mixer_kernels": (1,)}, 21.52, 0.001),
        ({"mixer_kernels": (3, 3, 3, 3)}, 21.92, 0.01),
        ({"mixer_kernels": (5, 5, 5, 5)}, 21.95, 0.01),
        ({"mixer_kernels": (7, 7, 7, 7)}, 21.99, 0.01),
        ({"last_block_layers": 16}, 28.72, 0.07),
    ],
)
def test_the_ablations_are_settings_of_about_the_published_size(change, published_millions, tolerance):
    assert parameters(replace(PAPER_2D, **change)) == pytest.approx(published_millions * 1e6, rel=tolerance)


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize(
    ("patch", "spacing", "regions"),
    [((67, 50), None, True), ((9, 70), None, False), ((21, 37, 18), None, False), ((3, 40, 35), (6, 1, 1), True)],
)
def test_any_patch_gives_two_outputs_and_a_gradient_for_every_parameter(preset, patch, spacing, regions):
    network = DoubleAttentionDenseUNet(2, 3, PRESETS[preset].fitted(patch, spacing), regions, deep_supervision=True)
    image = torch.randn(2, 2, *patch)
    second, first = network(image)
    assert second.shape == first.shape == (2, 3, *patch)
    second.square().mean().backward()  # the first head gets its gradient through the coupling alone
    assert [name for name, weight in network.named_parameters() if weight.grad is None or not weight.grad.any()] == []
    assert network.eval()(image).shape == second.shape


@pytest.mark.parametrize("regions", [True, False])
def test_the_second_unet_sees_the_image_times_the_first_ones_tumour_probability(regions):
    network, image = DoubleAttentionDenseUNet(2, 3, SMALL, regions, deep_supervision=True), torch.randn(2, 2, 19, 16)
    inputs = []
    network.second.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    first = network(image)[1]
    tumour = first.sigmoid().amax(1, keepdim=True) if regions else first.softmax(1)[:, 1:].sum(1, keepdim=True)
    torch.testing.assert_close(inputs[0], image * tumour)


def naive_mixer(mixer, features):
    """Each of Q, K and V through the four scales, with instance statistics, so that stacking them changes nothing."""
    convolve, mixed = (F.conv2d if features.ndim == 4 else F.conv3d), []
    for group, scale, kernel in zip(features.chunk(4, 1), mixer.scales, (1, 3, 5, 7), strict=True):
        if kernel > 1:
            group = convolve(group, scale[0].weight, padding=kernel // 2, groups=group.shape[1])
            group = torch.einsum("oc,bc...->bo...", scale[1].weight, group)
        mixed.append(group)
    norm = mixer.activation[0]
    return F.instance_norm(torch.cat(mixed, 1), weight=norm.weight, bias=norm.bias).relu().flatten(2)


def naive_attention(module, features):
    projected = torch.einsum("oc,bc...->bo...", module.qkv.weight, features).chunk(3, 1)
    q, k, v = (naive_mixer(module.mixer, part) for part in projected)  # (batch, channels, tokens)
    if isinstance(module, SpatialAttention):
        q, k = q.exp() / q.exp().sum(1, keepdim=True), k.exp() / k.exp().sum(2, keepdim=True)
        token_to_token = torch.einsum("bci,bcj->bij", q, k)
        result = torch.einsum("bij,bcj->bci", token_to_token, v)
    else:  # Eq. 21
        weights = (module.sharpness * F.cosine_similarity(q[:, :, None], k[:, None], dim=-1)).exp()
        result = torch.einsum("bcd,bdi->bci", weights / weights.sum(2, keepdim=True), v)
    return (torch.einsum("oc,bci->boi", module.proj.weight, result) + module.proj.bias[:, None]).view_as(features)


@pytest.mark.parametrize("kind", [SpatialAttention, ChannelAttention])
@pytest.mark.parametrize("size", [(9, 6), (3, 8, 5)])
def test_attention_equals_its_definition_in_values_and_gradients(kind, size):
    module = kind(Layers(replace(PRESETS["paper"].fitted(size), norm="instance")), 8).double()
    for weight in module.parameters():
        torch.nn.init.normal_(weight, mean=0.2, std=0.5)
    features = torch.randn(2, 8, *size, dtype=torch.float64, requires_grad=True)
    fast, slow = module(features), naive_attention(module, features)
    torch.testing.assert_close(fast, slow, rtol=1e-9, atol=1e-9)
    leaves, upstream = [features, *module.parameters()], torch.randn_like(slow)
    gradients = (torch.autograd.grad(output, leaves, upstream) for output in (fast, slow))
    torch.testing.assert_close(*gradients, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("kind", [SpatialAttention, ChannelAttention])
def test_attention_costs_the_same_for_each_token(kind):
    module, costs = kind(Layers(PAPER_2D), 16), []
    for edge in (8, 64):
        with FlopCounterMode(display=False) as counter:
            module(torch.randn(1, 16, edge, edge))
        costs.append(counter.get_total_flops() / edge**2)
    assert costs[0] == costs[1] > 0


@pytest.mark.parametrize(
    ("patch", "spacing", "strides"),
    [
        ((128, 128, 128), (1, 1, 1), [(2, 2, 2)] * 5),
        ((20, 160, 160), (4, 1, 1), [(1, 2, 2), (1, 2, 2), (2, 2, 2), (2, 2, 2), (2, 2, 2)]),
        ((8, 32), (1, 1), [(2, 2), (2, 2), (1, 2), (1, 2)]),
    ],
)
def test_fitting_halves_what_the_patch_and_spacing_allow(patch, spacing, strides):
    fitted = PRESETS["paper"].fitted(patch, spacing)
    assert (list(fitted.strides), len(fitted.dense_layers)) == (strides, len(strides) - 2)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.05), (torch.float16, 0.01)])
@pytest.mark.parametrize("patch", [(64, 48), (24, 32, 32)])
def test_half_precision_stays_close(patch, dtype, tolerance):
    network = DoubleAttentionDenseUNet.from_preset("default", input_channels=2, num_classes=3, patch_size=patch)
    image = torch.randn(2, 2, *patch)
    with torch.no_grad():
        exact = network(image)
        with torch.autocast("cpu", dtype):
            reduced = network(image)
    assert reduced.dtype == torch.float32
    assert (reduced - exact).norm() / exact.norm() < tolerance


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "size",
    [
        (1, 9, 9),
        (2, 6, 5),
        (4, 9, 9),
        (5, 9, 9),
        (6, 9, 9),
        (7, 8, 9),
        (13, 13, 14),
        (5, 5, 5),
        (9, 1, 9),
        (9, 1),
        (2, 9),
    ],
)
def test_convolutions_have_right_gradients_on_axes_shorter_than_their_kernel(size, dtype):
    layers, halve = Layers(PRESETS["paper"].fitted(size)), (2,) * len(size)
    kinds = [
        (3, {}),
        (3, {"dilation": 2}),
        (3, {"stride": 2}),
        (7, {"stride": 2}),
        *((k, {"groups": 4}) for k in (3, 5, 7)),
    ]
    modules = [layers.conv(4, 4, kernel, **options) for kernel, options in kinds]
    features = torch.randn(2, *size, 4).movedim(-1, 1)
    for module in (*modules, *(layers.upsampling(4, 4, kernel, halve, bias=False) for kernel in (2, 5))):
        losses = (module.to(kind)(features.to(kind)).square().sum() for kind in (torch.float64, dtype))
        exact, actual = (torch.autograd.grad(loss, module.weight)[0] for loss in losses)
        assert (actual - exact).norm() / exact.norm() < 0.03, module


def test_the_heads_upsampling_is_the_padded_transposed_convolution():
    up, features = Layers(PAPER_2D).upsampling(3, 2, 5, (2, 2), bias=False), torch.randn(1, 3, 6, 7)
    torch.testing.assert_close(up(features), F.conv_transpose2d(features, up.weight, None, 2, 2, 1))


def test_it_compiles_to_one_graph_under_autocast():
    network, image, results = DoubleAttentionDenseUNet(2, 3, SMALL), torch.randn(2, 2, 19, 16), []
    for module in (network, torch.compile(network, backend="aot_eager", fullgraph=True)):
        with torch.autocast("cpu"):
            logits = module(image)
        gradients = torch.autograd.grad(logits.square().sum(), list(network.parameters()))
        results.append([logits, torch.cat([gradient.flatten() for gradient in gradients])])
    for eager, actual in zip(*results, strict=True):
        assert (actual - eager).norm() <= 0.1 * eager.norm()
