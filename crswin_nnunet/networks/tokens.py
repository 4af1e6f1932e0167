"""Layers that change the token grid: embedding, merging and expanding. Their outputs are always float32."""

import math

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from crswin_nnunet.networks.kernels import Linear, full_precision
from crswin_nnunet.networks.windows import Shape, get_padding


class PatchEmbedding(nn.Module):
    """Maps (batch, channels, depth, height, width) voxels to tokens."""

    def __init__(self, channels: int, width: int, token_size: Shape) -> None:
        super().__init__()
        self.token_size = token_size
        self.proj = Linear(channels * math.prod(token_size), width)
        self.norm = nn.LayerNorm(width)

    def forward(self, image: Tensor) -> Tensor:
        z, y, x = self.token_size
        padding = get_padding(image.shape[2:], self.token_size)
        padded = F.pad(image, padding) if any(padding) else image
        patches = rearrange(padded, "b c (d z) (h y) (w x) -> b d h w (c z y x)", z=z, y=y, x=x)
        return self.norm(full_precision(self.proj(patches)))


class PatchMerging(nn.Module):
    """Joins neighbouring tokens and doubles the width."""

    def __init__(self, width: int, factors: Shape) -> None:
        super().__init__()
        self.factors = factors
        self.norm = nn.LayerNorm(math.prod(factors) * width)
        self.reduction = Linear(math.prod(factors) * width, 2 * width, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        z, y, x = self.factors
        padding = get_padding(tokens.shape[1:4], self.factors)
        padded = F.pad(tokens, [0, 0, *padding]) if any(padding) else tokens
        # Swin-T's order of the neighbours, so that its weights fit.
        joined = rearrange(padded, "b (d z) (h y) (w x) c -> b d h w (z x y c)", z=z, y=y, x=x)
        return full_precision(self.reduction(self.norm(joined)))


class PatchExpanding(nn.Module):
    """Reverses a merging, and joins the result with the encoder's tokens of that size."""

    def __init__(self, width: int, factors: Shape) -> None:
        super().__init__()
        self.factors = factors
        self.expansion = Linear(2 * width, math.prod(factors) * width, bias=False)
        self.norm = nn.LayerNorm(width)
        self.join = Linear(2 * width, width)

    def forward(self, tokens: Tensor, skip: Tensor) -> Tensor:
        z, y, x = self.factors
        depth, height, width = skip.shape[1:4]
        expanded = rearrange(self.expansion(tokens), "b d h w (z y x c) -> b (d z) (h y) (w x) c", z=z, y=y, x=x)
        expanded = self.norm(full_precision(expanded[:, :depth, :height, :width]))
        return full_precision(self.join(torch.cat([expanded, skip], dim=-1)))
