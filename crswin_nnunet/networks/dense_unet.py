"""The Double Attention Multiscale Dense-U-Net (Alphonse et al.): two U-Nets, the second looking where the first points.

The paper leaves much of it open. docs/dense-unet.md gives our reading.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crswin_nnunet.networks.convolutions import AveragePool, Layers, move_channels_last
from crswin_nnunet.networks.dense_unet_settings import PRESETS, DenseUNetSettings
from crswin_nnunet.networks.kernels import full_precision
from crswin_nnunet.networks.multiscale_attention import dmsa_block
from crswin_nnunet.networks.settings import as_settings, preset_named


def _cropped(features: Tensor, like: Tensor) -> Tensor:
    """Halving rounds an odd length up, so doubling it again overshoots by one."""
    return features[slice(None), slice(None), *(slice(size) for size in like.shape[2:])]


class DenseBlock(nn.Module):
    """Each layer appends ``growth`` channels to all that came before."""

    def __init__(self, layers: Layers, width: int, count: int) -> None:
        super().__init__()
        growth = layers.settings.growth
        self.width = width + count * growth
        self.layers = nn.ModuleList(
            nn.Sequential(
                *layers.activation(inputs), layers.unit(inputs, 4 * growth, 1), layers.conv(4 * growth, growth, 3)
            )
            for inputs in range(width, self.width, growth)
        )

    def forward(self, features: Tensor) -> Tensor:
        for layer in self.layers:
            features = torch.cat([features, layer(features)], dim=1)
        return features


class Encoder(nn.Module):
    """A DenseNet with attention after each transition. Returns every skip, finest first, and then the bottleneck."""

    def __init__(self, layers: Layers, channels: int) -> None:
        super().__init__()
        settings = layers.settings
        width, self.widths = settings.stem_width, [settings.stem_width]
        self.levels = nn.ModuleList([layers.unit(channels, width, settings.stem_kernel, stride=settings.strides[0])])
        descent = [layers.max_pool(settings.strides[1])]
        for block, count in enumerate(settings.dense_layers):
            dense = DenseBlock(layers, width, count)
            self.levels.append(nn.Sequential(*descent, dense))
            self.widths.append(dense.width)
            width = settings.transition_widths[block]
            # The paper pools after the convolution. Both are linear, so pooling first gives the same for less.
            pool = AveragePool(settings.strides[block + 2])
            descent = [*layers.activation(dense.width), pool, layers.conv(dense.width, width, 1)]
            descent.append(dmsa_block(layers, width))
        last = DenseBlock(layers, width, settings.last_block_layers)
        self.levels.append(nn.Sequential(*descent, last, nn.Dropout(settings.dropout)))
        self.widths.append(last.width)

    def forward(self, features: Tensor) -> list[Tensor]:
        outputs = []
        for level in self.levels:
            features = level(features)
            outputs.append(features)
        return outputs


class AttentionGate(nn.Module):
    """Weighs each voxel of a skip by how well it agrees with what comes up from below."""

    def __init__(self, layers: Layers, width: int) -> None:
        super().__init__()
        self.from_skip = layers.conv(width, width // 2, 1)
        self.from_below = layers.conv(width, width // 2, 1, bias=True)
        self.score = layers.conv(width // 2, 1, 1, bias=True)

    def forward(self, skip: Tensor, below: Tensor) -> Tensor:
        return skip * self.score((self.from_skip(skip) + self.from_below(below)).relu()).sigmoid()


class DecoderStage(nn.Module):
    """Eqs. 19 and 20: the second U-Net also takes the first one's gated skip."""

    def __init__(self, layers: Layers, level: int, below: int, skip: int, coupled: bool) -> None:
        super().__init__()
        settings = layers.settings
        width = settings.decoder_widths[level]
        self.up = layers.upsampling(below, width, 2, settings.strides[level + 1], bias=True)
        self.skip = layers.unit(skip, width, 1)
        self.gate = AttentionGate(layers, width)
        self.join = layers.unit((3 if coupled else 2) * width, width, 1)
        dilated = layers.conv(width, width, 3, dilation=2)
        self.residual = nn.Sequential(layers.unit(width, width, 3), dilated, layers.norm(width))
        self.attention = dmsa_block(layers, width) if settings.decoder_attends(level) else nn.Identity()

    def forward(self, below: Tensor, skip: Tensor, of_first: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The stage's output, and its gated skip."""
        below = _cropped(self.up(below), skip)
        gated = self.gate(self.skip(skip), below)
        joined = self.join(torch.cat([below, *of_first, gated], dim=1))
        return self.attention((joined + self.residual(joined)).relu()), gated


class Head(nn.Module):
    """Averages all decoder depths at half size, and brings that to full size."""

    def __init__(self, layers: Layers, channels: int, classes: int) -> None:
        super().__init__()
        settings = layers.settings
        width, detail = settings.head_width, settings.full_resolution_width
        self.mode = "bilinear" if settings.dimensions == 2 else "trilinear"
        self.scales = [
            [float(math.prod(axis)) for axis in zip(*settings.strides[1 : level + 1], strict=True)]
            for level in range(1, len(settings.decoder_widths))
        ]
        self.projections = nn.ModuleList(layers.conv(inputs, width, 1) for inputs in settings.decoder_widths)
        self.up = layers.upsampling(width, detail or width, settings.head_kernel, settings.strides[0], bias=False)
        self.detail = layers.conv(channels, detail, 3) if detail else None  # not in the paper
        self.activation = nn.Sequential(*layers.activation(detail or width))
        # nnU-Net's -pretrained_weights leaves out layers of this name, so the classes may differ.
        self.seg_layers = layers.conv(detail or width, classes, 1, bias=True)

    def forward(self, depths: Sequence[Tensor], image: Tensor) -> Tensor:
        merged, *deeper = (project(depth) for project, depth in zip(self.projections, depths, strict=True))
        for features, scale in zip(deeper, self.scales, strict=True):
            merged = merged + _cropped(F.interpolate(features, scale_factor=scale, mode=self.mode), merged)
        features = _cropped(self.up(merged / len(depths)), image)
        if self.detail is not None:
            features = features + self.detail(image)
        return full_precision(self.seg_layers(self.activation(features)))


class DenseUNet(nn.Module):
    """One of the two U-Nets."""

    def __init__(self, layers: Layers, channels: int, classes: int, coupled: bool) -> None:
        super().__init__()
        self.encoder = Encoder(layers, channels)
        *skips, bottleneck = self.encoder.widths
        belows = [*layers.settings.decoder_widths[1:], bottleneck]
        self.decoder = nn.ModuleList(
            DecoderStage(layers, level, belows[level], skip, coupled) for level, skip in enumerate(skips)
        )
        self.head = Head(layers, channels, classes)

    def forward(self, image: Tensor, gated_of_first: Sequence[Tensor] = ()) -> tuple[Tensor, list[Tensor]]:
        """Logits, and the gated skips, finest first."""
        *skips, features = self.encoder(image)
        depths: list[Tensor] = []
        gated: list[Tensor] = []
        for level in reversed(range(len(skips))):
            features, gated_skip = self.decoder[level](features, skips[level], gated_of_first[level : level + 1])
            depths.insert(0, features)
            gated.insert(0, gated_skip)
        return self.head(depths, image), gated


class DoubleAttentionDenseUNet(nn.Module):
    """Maps a batch of 2D or 3D images of any size to the second U-Net's float32 logits.

    With ``deep_supervision``, and in training mode only, it returns the logits of both: the second's, then the first's.
    ``regions`` says whether the outputs are independent sigmoids, or a softmax whose first class is the background.
    """

    def __init__(
        self,
        input_channels: int,
        num_classes: int,
        settings: DenseUNetSettings | Mapping[str, Any],
        regions: bool = True,
        deep_supervision: bool = False,
    ) -> None:
        super().__init__()
        self.settings = as_settings(DenseUNetSettings, settings)
        self.regions, self.deep_supervision = regions, deep_supervision
        self.first = DenseUNet(Layers(self.settings), input_channels, num_classes, coupled=False)
        self.second = DenseUNet(Layers(self.settings), input_channels, num_classes, coupled=True)
        self.apply(_he_normal)
        for head in (self.first.head, self.second.head):
            nn.init.normal_(head.get_parameter("up.weight"), std=0.02)
            nn.init.constant_(head.get_parameter("seg_layers.bias"), self.settings.output_bias)

    @classmethod
    def from_preset(
        cls, name: str, *, input_channels: int, num_classes: int, patch_size: Sequence[int], regions: bool = True
    ) -> Self:
        """The ``default`` or ``paper`` network, fitted to an isotropic patch of two or three axes."""
        return cls(input_channels, num_classes, preset_named(PRESETS, name).fitted(patch_size), regions)

    def forward(self, image: Tensor) -> Tensor | list[Tensor]:
        image = move_channels_last(image)  # Every layer keeps this layout.
        first, gated = self.first(image)
        first = first.contiguous()
        tumour = first.amax(1, keepdim=True).sigmoid() if self.regions else 1 - first.softmax(1)[:, :1]
        second = self.second(image * tumour, gated)[0].contiguous()
        return [second, first] if self.deep_supervision and self.training else second


def _he_normal(module: nn.Module) -> None:
    if isinstance(module, nn.Linear | nn.Conv2d | nn.Conv3d | nn.ConvTranspose2d | nn.ConvTranspose3d):
        nn.init.kaiming_normal_(module.weight)
        if module.bias is not None:
            nn.init.zeros_(module.bias)
