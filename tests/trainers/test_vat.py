from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Bernoulli, Categorical, kl_divergence

from crswin_nnunet.networks import CRSwin2VT, CRSwin2VTSettings
from crswin_nnunet.plans.settings import VATSettings
from crswin_nnunet.trainers.gradients import ExecutionPath, GradientComputer, Objective
from crswin_nnunet.trainers.vat import Divergence, perturbation

TINY = CRSwin2VTSettings(
    width=8, depths=(1, 1), swin_heads=(2, 2), cswin_heads=(2, 2), stripe_widths=(1, 0), drop_path=0
)
REGIONS, LABELS = Divergence(regions=True, ignore_label=None), Divergence(regions=False, ignore_label=None)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def run_backward(network, image, target, vat, dtype=torch.float32):
    loss_scale = torch.tensor(2.0**16 if dtype == torch.float16 else 1.0, dtype=image.dtype)
    computer = GradientComputer(Objective(network, REGIONS, REGIONS), ExecutionPath(dtype))
    return computer.backward(image, target, vat, loss_scale)[0]


def batch():
    image = torch.randn(2, 2, 16, 16, 16)
    return image, image[:, :1].expand(-1, 3, -1, -1, -1) > 0.5


def passes(network):
    """The inputs and outputs of each forward pass from now on."""
    seen = []
    network.register_forward_hook(lambda _, inputs, output: seen.append((inputs[0].detach(), output.detach())))
    return seen


def test_divergences_are_those_of_torch_distributions():
    p, q = torch.randn(2, 2, 3, 4, 5, 6, dtype=torch.float64)
    torch.testing.assert_close(REGIONS(q, None, p), kl_divergence(Bernoulli(logits=p), Bernoulli(logits=q)).mean())
    first, second = (Categorical(logits=logits.movedim(1, -1)) for logits in (p, q))
    torch.testing.assert_close(LABELS(q, None, p), kl_divergence(first, second).mean())
    truth = p > 0
    torch.testing.assert_close(REGIONS(q, truth), kl_divergence(Bernoulli(truth.double()), Bernoulli(logits=q)).mean())
    labels = p.argmax(1, keepdim=True)
    torch.testing.assert_close(LABELS(q, labels), -second.log_prob(labels[:, 0]).mean())


def test_ignored_voxels_do_not_count():
    logits, labels = torch.randn(1, 3, 4, 4, 4), torch.randint(3, (1, 1, 4, 4, 4))
    labels[:, :, 2:] = 3
    torch.testing.assert_close(Divergence(False, 3)(logits, labels), LABELS(logits[:, :, :2], labels[:, :, :2]))
    regions = F.one_hot(labels[:, 0]).movedim(-1, 1).bool()
    torch.testing.assert_close(Divergence(True, 3)(logits, regions), REGIONS(logits[:, :, :2], regions[:, :3, :2]))


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_each_voxel_moves_by_the_radius_however_small_the_gradient(scale):
    image, direction = 3 * torch.randn(1, 4, 8, 8, 8), torch.randn(1, 4, 8, 8, 8)
    direction[..., 0] = 0
    moved = perturbation(direction * scale, image, 0.1)
    torch.testing.assert_close(moved, 0.1 * image.std() * F.normalize(direction, dim=1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("form", ["labels", "prediction"])
def test_the_adversarial_direction_raises_the_divergence_more_than_random_ones(form, dtype):
    network, (image, target) = CRSwin2VT(2, 3, TINY), batch()
    seen = passes(network)
    run_backward(network, image, target, VATSettings(weight=1, radius=0.1, target=form, every=1), dtype)
    assert len(seen) == {"labels": 2, "prediction": 3}[form]
    adversarial = seen[-1][0]
    with torch.no_grad():
        clean = network(image)
        reference = clean if form == "prediction" else None

        def rise(moved):
            return REGIONS(network(moved), target, reference) - REGIONS(clean, target, reference)

        random = [rise(image + perturbation(torch.randn_like(image), image, 0.1)) for _ in range(5)]
        assert rise(adversarial) > 5 * max(map(abs, random))


@pytest.mark.parametrize("form", ["labels", "prediction"])
def test_the_gradient_is_that_of_equation_10(form):
    network, (image, target) = CRSwin2VT(2, 3, TINY).double(), batch()
    image, seen = image.double(), passes(network)
    loss = run_backward(network, image, target, VATSettings(weight=0.7, radius=0.5, target=form, every=1))
    adversarial, weights = seen[-1][0], list(network.parameters())
    clean = network(image)
    vat = REGIONS(network(adversarial), target, clean.detach() if form == "prediction" else None)
    assert torch.autograd.grad(vat, weights[0], retain_graph=True)[0].any()
    expected = REGIONS(clean, target) + 0.7 * vat
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close([w.grad for w in weights], torch.autograd.grad(expected, weights), rtol=1e-7, atol=1e-12)


def test_all_passes_drop_the_same_paths():
    network, (image, target) = CRSwin2VT(2, 3, replace(TINY, depths=(2, 2), drop_path=0.5)), batch()
    seen = passes(network)
    run_backward(network, image, target, VATSettings(weight=1, radius=1e-12, target="prediction", every=1))
    torch.testing.assert_close(seen[0][1], seen[1][1], rtol=0, atol=1e-7)
    torch.testing.assert_close(seen[0][1], seen[2][1], rtol=0, atol=1e-7)
    assert (network(image) - seen[0][1]).abs().max() > 1e-5
