"""How much memory a training step needs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

_FLOAT = 4
_WEIGHT_COPIES = 3  # gradients and Adam's two moments; the weights themselves are among the kept tensors
_IMAGE_COPIES = 5  # the image, its gradient and VAT's perturbed copy, with their temporaries
_LOGIT_COPIES = 6  # target, probabilities and gradients in the Dice and cross-entropy losses
_SLACK = 1.6  # temporaries and what the allocator holds back: benchmarks/memory.py compares with measured peaks
RUNTIME_BYTES = 0.8e9  # PyTorch itself, with its kernels and their scratch space


@dataclass(frozen=True)
class MemoryModel:
    """Peak bytes in float32, which is an upper bound for mixed precision. Attention is local, so the cost is linear."""

    fixed: float
    per_voxel: float

    def peak(self, patch_size: Sequence[int], batch_size: int) -> float:
        return self.fixed + self.per_voxel * math.prod(patch_size) * batch_size

    def voxels_within(self, budget: float) -> float:
        return (budget - self.fixed) / self.per_voxel

    @classmethod
    def of(cls, network: nn.Module, input_channels: int, probe_size: Sequence[int]) -> "MemoryModel":
        """Count what two small forward passes of ``network`` keep for their backward pass."""
        (one, classes), (two, _) = (_kept_bytes(network, torch.zeros(n, input_channels, *probe_size)) for n in (1, 2))
        weights = _FLOAT * sum(weight.numel() for weight in network.parameters())
        activations = (two - one) / math.prod(probe_size)
        return cls(
            fixed=RUNTIME_BYTES + _WEIGHT_COPIES * weights + 2 * one - two,
            per_voxel=_SLACK * activations + _FLOAT * (_IMAGE_COPIES * input_channels + _LOGIT_COPIES * classes),
        )


def _kept_bytes(network: nn.Module, image: Tensor) -> tuple[int, int]:
    """The bytes that autograd keeps, and the number of output channels."""
    kept: dict[int, int] = {}

    def count(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        classes = network(image).shape[1]
    return sum(kept.values()), classes
