from dataclasses import replace

import pytest
import torch

from crswin_nnunet.networks import CRSwin2VT, CRSwin2VTSettings
from crswin_nnunet.networks.cr_swin2_vt_settings import PRESETS

SMALL = CRSwin2VTSettings(
    width=8, depths=(2, 1), swin_heads=(2, 2), cswin_heads=(2, 2), stripe_widths=(2, 0), window=(3, 3, 3), drop_path=0
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_paper_preset_has_the_published_size_and_stages():
    network = CRSwin2VT.from_preset("paper", input_channels=4, num_classes=3, patch_size=(128, 128, 128))
    assert network.settings == CRSwin2VTSettings()
    assert sum(weight.numel() for weight in network.parameters()) == pytest.approx(8.3e6, rel=0.01)
    assert network.settings.grids((128, 128, 128)) == [(32, 32, 32), (32, 16, 16), (32, 8, 8), (32, 4, 4)]


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize(
    ("patch", "channels", "classes"), [((37, 45, 33), 4, 3), ((5, 70, 18), 1, 2), ((1, 3, 2), 2, 5)]
)
def test_any_patch_gives_logits_of_its_size_and_a_gradient_for_every_parameter(preset, patch, channels, classes):
    network = CRSwin2VT.from_preset(preset, input_channels=channels, num_classes=classes, patch_size=patch).eval()
    logits = network(torch.randn(2, channels, *patch))
    assert logits.shape == (2, classes, *patch)
    logits.square().mean().backward()
    assert [name for name, weight in network.named_parameters() if weight.grad is None or not weight.grad.any()] == []


@pytest.mark.parametrize("token_size", [(4, 4, 4), (2, 4, 4)])
@pytest.mark.parametrize("merging", [(1, 2, 2), (2, 2, 2)])
def test_a_voxel_acts_most_on_its_own_token_and_not_on_other_samples(token_size, merging):
    network = CRSwin2VT(2, 3, replace(SMALL, token_size=token_size, merging=merging, depths=(1, 1)))
    image = torch.randn(2, 2, 21, 26, 19)
    changed = image.clone()
    changed[0, :, 13, 22, 5] += 10
    effect = (network(changed) - network(image)).abs().sum(1)
    strongest = torch.unravel_index(effect[0].argmax(), effect[0].shape)
    assert [int(at) // edge for at, edge in zip(strongest, token_size, strict=True)] == [13 // token_size[0], 5, 1]
    assert not effect[1].any()


def test_float32_on_several_threads_equals_float64():
    network, image = CRSwin2VT(2, 3, replace(SMALL, width=16)), torch.randn(2, 2, 44, 52, 36)
    threads, results = torch.get_num_threads(), []
    torch.set_num_threads(2)  # with one, PyTorch does not hand the linear layers' convolutions to oneDNN
    for dtype in (torch.float32, torch.float64):
        logits = network.to(dtype)(image.to(dtype))
        results.append([logits, *torch.autograd.grad(logits.square().sum(), list(network.parameters()))])
    torch.set_num_threads(threads)
    for actual, exact in zip(*results, strict=True):
        assert (actual - exact).norm() <= 1e-4 * exact.norm()


def test_fusion_is_equation_6():
    stage = CRSwin2VT(1, 2, replace(SMALL, fusion_alpha=0.3)).encoder[0]
    tokens = torch.randn(1, 4, 5, 6, 8)
    torch.testing.assert_close(stage(tokens), 0.3 * stage.swin(tokens) + 0.7 * stage.cswin(tokens))


def test_stochastic_depth_rises_to_its_limit_and_keeps_the_mean():
    network = CRSwin2VT(1, 2, CRSwin2VTSettings())
    rates = [block.drop_path for stage in network.encoder for block in stage.swin]
    assert rates == pytest.approx(torch.linspace(0, 0.2, 7).tolist())
    added = network.encoder[-1].swin[0]._add(torch.zeros(20_000, 1, 1, 1, 1), torch.ones(20_000, 1, 1, 1, 1))
    assert ((added == 0).float().mean().item(), added.mean().item()) == pytest.approx((0.2, 1), abs=0.02)


def test_it_trains_after_predicting_under_inference_mode():
    network, image = CRSwin2VT(1, 2, SMALL), torch.randn(1, 1, 44, 12, 28)  # a grid that no other test has cached
    with torch.inference_mode():
        network(image)
    network(image).sum().backward()
    assert network.embedding.proj.weight.grad.any()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.03), (torch.float16, 0.005)])
def test_half_precision_stays_close_even_when_features_grow_large(dtype, tolerance):
    network, image = CRSwin2VT(2, 3, SMALL), torch.randn(1, 2, 16, 20, 24)
    with torch.no_grad():
        network.decoder[0].expanding.join.weight *= 1e4  # the squares of the head's features now overflow float16
        network.head.expansion.weight *= 10
        exact = network(image)
        with torch.autocast("cpu", dtype):
            reduced = network(image)
    assert reduced.dtype == torch.float32
    assert (reduced - exact).norm() / exact.norm() < tolerance


@pytest.mark.parametrize("token_size", [(4, 4, 4), (1, 2, 4)])
def test_the_convolutional_path_and_the_transformers_stay_aligned_with_the_image(token_size):
    network = CRSwin2VT(2, 3, replace(SMALL, token_size=token_size, detail_widths=(4, 8)))
    image = torch.randn(2, 2, 21, 26, 19)
    changed = image.clone()
    changed[0, :, 13, 22, 5] += 10
    effect = (network(changed) - network(image)).abs().sum(1)
    strongest = torch.tensor(torch.unravel_index(effect[0].argmax(), effect[0].shape))
    assert (strongest - torch.tensor([13, 22, 5])).abs().max() <= 2
    assert not effect[1].any()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_one_patch_of_a_2_mm_scan_is_convolved_by_the_fast_kernel():
    first = CRSwin2VT(4, 3, replace(SMALL, detail_widths=(4, 8))).detail.fine[0]
    image = torch.randn(1, 4, 64, 80, 8)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        features = first(image)
    assert "aten::mkldnn_convolution" in {event.name for event in profile.events()}
    torch.testing.assert_close(features, torch.conv3d(image, first.weight, padding=1))


# In bfloat16, rounding alone puts the smallest gradients up to 5% from float32's, compiled or not.
@pytest.mark.parametrize(("detail", "autocast", "tolerance"), [((4, 8), False, 1e-3), ((), True, 0.1)])
def test_it_compiles_to_one_graph_with_the_same_values_and_gradients(detail, autocast, tolerance):
    network = CRSwin2VT(2, 3, replace(SMALL, detail_widths=detail))
    compiled = torch.compile(network, backend="aot_eager", fullgraph=True)
    image = torch.randn(2, 2, 12, 20, 12, requires_grad=True)
    with torch.autocast("cpu", enabled=autocast):
        outputs = [module(image) for module in (network, compiled)]
    gradients = (torch.autograd.grad(output.square().sum(), [image, *network.parameters()]) for output in outputs)
    for eager, actual in (outputs, *zip(*gradients, strict=True)):
        assert (actual - eager).norm() <= tolerance * eager.norm()


@pytest.mark.parametrize(
    ("patch", "spacing", "token_size", "stages", "window"),
    [
        ((128, 128, 128), (1, 1, 1), (4, 4, 4), 4, (7, 7, 7)),
        ((20, 256, 224), (5, 1.5, 1.5), (1, 4, 4), 4, (7, 7, 7)),
        ((64, 160, 160), (2, 1, 1), (2, 4, 4), 4, (7, 7, 7)),
        ((4, 32, 24), (1, 1, 1), (1, 4, 2), 3, (4, 7, 7)),
    ],
)
def test_fitting_follows_the_spacing_and_the_patch(patch, spacing, token_size, stages, window):
    fitted = PRESETS["paper"].fitted(patch, spacing)
    assert (fitted.token_size, len(fitted.depths), fitted.window) == (token_size, stages, window)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"width": 50}, "head counts"), ({"depths": (2, 2)}, "one value a stage"), ({"window": (0, 4, 4)}, "at least 1")],
)
def test_impossible_settings_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        CRSwin2VTSettings(**change)
