"""Gradient inversion: search for the image whose gradient points the way that an observed one does.

The attacker is given every advantage: the weights, the masks, a first guess from similar phantoms, and the truth
itself for choosing the best of all its iterates.
"""

import contextlib
from collections.abc import Iterator
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from crswin_nnunet.networks import attention
from crswin_nnunet.trainers.base import RunTrainer


def psnr(guess: Tensor, truth: Tensor) -> Tensor:
    """In dB for each image, with that image's own range as the peak."""
    guess, truth = guess.flatten(1), truth.flatten(1)
    return 10 * torch.log10((truth.amax(1) - truth.amin(1)) ** 2 / (guess - truth).square().mean(1))


@contextlib.contextmanager
def _twice_differentiable() -> Iterator[None]:
    """The same attention in plain operations, since the fast kernels have no second derivative."""
    with mock.patch.object(attention, "chunked_attention", attention.fused_attention), sdpa_kernel(SDPBackend.MATH):
        yield


def gradient(trainer: RunTrainer, images: Tensor, masks: Tensor) -> Tensor:
    """The mean of each image's own gradient."""
    pairs = zip(trainer.network(images).split(1), masks.split(1), strict=True)
    loss = torch.stack([trainer.loss(logits, mask) for logits, mask in pairs]).mean()
    parts = torch.autograd.grad(loss, list(trainer.network.parameters()), create_graph=images.requires_grad)
    return torch.cat([part.flatten() for part in parts])


def attack(trainer: RunTrainer, observed: Tensor, start: Tensor, masks: Tensor, truth: Tensor, steps: int) -> Tensor:
    """The best PSNR of each image. Only directions are matched, so neither clipping nor a learning rate hinders it."""
    layers = observed.split([weight.numel() for weight in trainer.network.parameters()])
    scale = torch.cat([(layer.norm() + 1e-3 * observed.norm()).expand(len(layer)) for layer in layers])
    wanted, guess, scores = F.normalize(observed / scale, dim=0), start.clone().requires_grad_(), []

    def mismatch() -> Tensor:
        scores.append(psnr(guess.detach(), truth))
        loss = 1e4 * (F.normalize(gradient(trainer, guess, masks) / scale, dim=0) - wanted).square().sum()
        (guess.grad,) = torch.autograd.grad(loss, guess)
        return loss.detach()

    with _twice_differentiable():
        search = torch.optim.LBFGS(
            [guess], max_iter=steps, tolerance_grad=0, tolerance_change=0, line_search_fn="strong_wolfe"
        )
        search.step(mismatch)
    return torch.stack(scores).amax(0)
