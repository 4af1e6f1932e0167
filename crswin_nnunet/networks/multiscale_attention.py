"""The Dense-U-Net's dual multi-scale attention (DMSA). Its cost is linear in the number of tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crswin_nnunet.devices import autocast
from crswin_nnunet.networks.convolutions import ChannelNorm, Layers
from crswin_nnunet.networks.kernels import full_precision


class ScaleMixer(nn.Module):
    """Gives each equal group of channels its own receptive field."""

    def __init__(self, layers: Layers, width: int) -> None:
        super().__init__()
        kernels = layers.settings.mixer_kernels
        part = width // len(kernels)
        self.scales = nn.ModuleList(
            nn.Sequential(layers.conv(part, part, kernel, groups=part), layers.conv(part, part, 1))
            if kernel > 1
            else nn.Identity()
            for kernel in kernels
        )
        self.activation = nn.Sequential(*layers.activation(width))

    def forward(self, features: Tensor) -> Tensor:
        groups = features.chunk(len(self.scales), dim=1)
        return self.activation(torch.cat([scale(group) for scale, group in zip(self.scales, groups, strict=True)], 1))


class MultiScaleAttention(nn.Module):
    """Projects to Q, K and V, mixes their scales, and leaves the attention itself to a subclass."""

    def __init__(self, layers: Layers, width: int) -> None:
        super().__init__()
        self.qkv = layers.conv(width, 3 * width, 1)
        self.mixer = ScaleMixer(layers, width)
        self.proj = layers.conv(width, width, 1, bias=True)

    def forward(self, features: Tensor) -> Tensor:
        mixed = self.mixer(torch.cat(self.qkv(features).chunk(3, dim=1)))  # Q, K and V along the batch axis
        # Sums over all tokens would overflow float16, and vanish in the softmax.
        with autocast(features.device, torch.float32):
            attended = self.attend(*full_precision(mixed).movedim(1, -1).flatten(1, -2).chunk(3))
        return self.proj(attended.unflatten(1, features.shape[2:]).movedim(-1, 1))

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """All are (batch, tokens, channels)."""
        raise NotImplementedError


class SpatialAttention(MultiScaleAttention):
    """MSSA. K'V is formed first, so no token is ever compared with another."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return query.softmax(-1) @ (key.softmax(-2).mT @ value)


class ChannelAttention(MultiScaleAttention):
    """MSCA (Eq. 21): channels attend to channels, by the cosine of their maps."""

    def __init__(self, layers: Layers, width: int) -> None:
        super().__init__(layers, width)
        self.sharpness = nn.Parameter(torch.ones(1))  # 1 / tau

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # After the ReLU a channel can be all zero, where a smaller floor would make its gradient explode.
        similarity = F.normalize(query, dim=1, eps=1e-6).mT @ F.normalize(key, dim=1, eps=1e-6)
        return value @ (self.sharpness * similarity).softmax(-1).mT


class GatedMLP(nn.Module):
    def __init__(self, layers: Layers, width: int) -> None:
        super().__init__()
        self.expand = layers.conv(width, 2 * width, 1, bias=True)
        self.gate = layers.conv(2 * width, 2 * width, 3, bias=True, groups=2 * width)
        self.reduce = nn.Sequential(ChannelNorm(2 * width), nn.GELU(), layers.conv(2 * width, width, 1, bias=True))

    def forward(self, features: Tensor) -> Tensor:
        hidden = self.expand(features)
        return self.reduce(full_precision(hidden) * self.gate(hidden))


class Residual(nn.Sequential):
    def forward(self, features: Tensor) -> Tensor:
        return features + super().forward(features)


_ATTENTIONS = {"mssa": SpatialAttention, "msca": ChannelAttention}


def dmsa_block(layers: Layers, width: int) -> nn.Module:
    """Each attention followed by a gated MLP, all as pre-norm residuals, and a closing norm."""
    kinds = [kind for name in layers.settings.attention for kind in (_ATTENTIONS[name], GatedMLP)]
    residuals = [Residual(ChannelNorm(width), kind(layers, width)) for kind in kinds]
    return nn.Sequential(*residuals, ChannelNorm(width)) if residuals else nn.Identity()
