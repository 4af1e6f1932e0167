"""A thin convolutional path around the transformers, at full and half resolution. The paper has none.

A token stands for 64 voxels, and a linear layer learns slowly where in it a border runs. Convolutions see that at once.
"""

import math

from einops import rearrange
from torch import Tensor, nn

from crswin_nnunet.networks.convolutions import ChannelLinear, Conv3d, InstanceNorm, move_channels_last
from crswin_nnunet.networks.kernels import Linear, full_precision
from crswin_nnunet.networks.windows import Shape


def _unit(inputs: int, outputs: int, stride: Shape = (1, 1, 1)) -> nn.Sequential:
    return nn.Sequential(Conv3d(inputs, outputs, 3, stride, 1, bias=False), InstanceNorm(outputs), nn.ReLU())


class DetailEncoder(nn.Module):
    def __init__(self, channels: int, widths: tuple[int, ...], stride: Shape) -> None:
        super().__init__()
        self.fine = _unit(channels, widths[0])
        self.coarse = nn.Sequential(_unit(widths[0], widths[1], stride), _unit(widths[1], widths[1]))

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        fine = self.fine(move_channels_last(image))
        return fine, self.coarse(fine)


class _Step(nn.Module):
    """Expands by ``factors``, adds the encoder's features of that size, and convolves."""

    def __init__(self, inputs: int, outputs: int, factors: Shape) -> None:
        super().__init__()
        self.factors = factors
        self.expansion = Linear(inputs, math.prod(factors) * outputs)
        self.unit = _unit(outputs, outputs)

    def forward(self, features: Tensor, skip: Tensor) -> Tensor:
        (z, y, x), (depth, height, width) = self.factors, skip.shape[2:]
        expanded = rearrange(self.expansion(features), "b d h w (z y x c) -> b (d z) (h y) (w x) c", z=z, y=y, x=x)
        return self.unit(skip + expanded[:, :depth, :height, :width].movedim(-1, 1))


class DetailHead(nn.Module):
    """From tokens to logits, by way of the two sizes of ``DetailEncoder``."""

    def __init__(self, width: int, classes: int, widths: tuple[int, ...], strides: tuple[Shape, Shape]) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.coarse = _Step(width, widths[1], strides[1])
        self.fine = _Step(widths[1], widths[0], strides[0])
        self.seg_layers = ChannelLinear(widths[0], classes)  # the name that nnU-Net's -pretrained_weights leaves out

    def forward(self, tokens: Tensor, fine: Tensor, coarse: Tensor) -> Tensor:
        features = self.fine(self.coarse(self.norm(tokens), coarse).movedim(1, -1), fine)
        return full_precision(self.seg_layers(features).contiguous())
