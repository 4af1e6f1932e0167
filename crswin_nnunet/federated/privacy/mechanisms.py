"""Clipping, and randomness that nobody can repeat.

The run's seed is public, and PyTorch's CPU generator keeps 32 bits of any seed, which can be searched. So noise and
sampling come from OpenSSL's cryptographic generator.
"""

import math
import secrets
import ssl
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
_BLOCK = 1 << 20
_LONGEST = 1e20  # counts as infinite, since float32 would round the factor that shortens it too coarsely


def poisson_sample(items: Sequence[T], rate: float) -> list[T]:
    """Each item by its own coin, so the sample may be empty."""
    coins = secrets.SystemRandom()
    return [item for item in items if coins.random() < rate]


def clipped(vector: Tensor, norm: float) -> Tensor:
    """``vector`` at a length of at most ``norm``, or zeros if it is not finite: a NaN would show through any noise."""
    length = torch.linalg.vector_norm(vector, dtype=_exact_type(vector))
    scale = (norm * (1 - 1e-6) / length).clamp(max=1)  # the margin covers the rounding of the product
    return torch.where(length < _LONGEST, vector * scale.to(vector.dtype), 0)


def noised(vector: Tensor, deviation: float) -> Tensor:
    """``vector`` plus Gaussian noise.

    Noise is drawn and added in float64. Rounding the sum to float32 hides the gaps between floating-point samples,
    which could otherwise tell two inputs apart.
    """
    device = "cpu" if vector.is_mps else vector.device
    blocks = [
        _standard_normal(len(block), device).mul_(deviation).add_(block.to(device)).float()
        for block in vector.split(_BLOCK)
    ]
    return torch.cat(blocks).to(vector.device)


def _standard_normal(count: int, device: torch.device | str) -> Tensor:
    bits = torch.frombuffer(bytearray(ssl.RAND_bytes(8 * count)), dtype=torch.int64).to(device)
    uniform = ((bits >> 10) | 1).double() * 2.0**-53  # odd multiples: symmetric, and never -1 or 1
    return uniform.erfinv_().mul_(math.sqrt(2))


def _exact_type(vector: Tensor) -> torch.dtype:
    """Millions of float32 squares do not add up to six digits."""
    return torch.float32 if vector.is_mps else torch.float64
