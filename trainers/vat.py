"""Virtual adversarial training: the divergence of Eq. 9, and the perturbation that raises it."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


def perturbation(direction: Tensor, image: Tensor, radius: float) -> Tensor:
    """Move each voxel along ``direction`` by ``radius`` standard deviations of its patch.

    A length for each voxel, not for the patch, makes one radius right for any patch size and normalisation.
    """
    direction = direction.nan_to_num(0, 0, 0)  # float16 overflows while its scale settles
    # Gradients of a mean over millions of voxels are tiny, and their squares would underflow.
    direction = direction / direction.abs().amax(1, keepdim=True).clamp_min(torch.finfo(direction.dtype).tiny)
    length = direction.square().sum(1, keepdim=True).clamp_min(1).sqrt()
    spread = image.std(dim=tuple(range(1, image.ndim)), keepdim=True)
    return direction * (radius * spread / length)


@dataclass(frozen=True)
class Divergence:
    """The mean Kullback-Leibler divergence a voxel: Bernoulli for each region, categorical for labels."""

    regions: bool
    ignore_label: int | None

    def __call__(self, logits: Tensor, target: Tensor, reference: Tensor | None = None) -> Tensor:
        """From the ground truth (Eq. 9), or from the ``reference`` logits (Miyato et al.), to ``logits``."""
        if reference is not None:
            return self._from_prediction(logits, reference).mean()  # needs no labels, so no voxel is ignored
        # The ground truth has no entropy, so its divergence is the cross-entropy.
        if self.ignore_label is None:
            return self._cross_entropy(logits, target).mean()
        if self.regions:
            target, labelled = target[:, :-1], target[:, -1] == 0
        else:
            labelled = target[:, 0] != self.ignore_label
            target = target * labelled[:, None]
        return (self._cross_entropy(logits, target) * labelled).sum() / labelled.sum().clamp_min(1)

    def _cross_entropy(self, logits: Tensor, target: Tensor) -> Tensor:
        if self.regions:
            return F.binary_cross_entropy_with_logits(logits, target.to(logits.dtype), reduction="none").mean(1)
        return F.cross_entropy(logits, target[:, 0].long(), reduction="none")

    def _from_prediction(self, logits: Tensor, reference: Tensor) -> Tensor:
        if self.regions:
            probabilities = reference.sigmoid()
            return self._cross_entropy(logits, probabilities) - self._cross_entropy(reference, probabilities)
        return F.kl_div(logits.log_softmax(1), reference.log_softmax(1), reduction="none", log_target=True).sum(1)
