"""Layers in 2D or 3D, from one description."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crswin_nnunet.networks import kernels
from crswin_nnunet.networks.dense_unet_settings import DenseUNetSettings, Stride

_LARGEST_SLOW_INPUT = 20480  # batch x channels x depth x height
_MAX_LOOPED_SAMPLES = 4  # off the CPU, a larger batch is normalised in one call
NORM_EPSILON = 1e-5  # PyTorch's default


def move_channels_last(features: Tensor) -> Tensor:
    """Return ``features`` with the same shape, in the memory layout of the fast convolutions on CPUs and GPUs."""
    return features.movedim(1, -1).contiguous().movedim(-1, 1)


class ChannelLinear(nn.Linear):
    """A convolution of kernel 1, as the matrix product that it is on channels-last data."""

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features.movedim(1, -1)).movedim(-1, 1)


class ChannelNorm(nn.LayerNorm):
    """LayerNorm over the channels of each voxel."""

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features.movedim(1, -1)).movedim(-1, 1)


def _takes_slow_kernel(features: Tensor) -> bool:
    """PyTorch keeps oneDNN from one small float32 sample. Padding lifts 4 x 64 x 80 x 64 over its limit."""
    single = features.ndim == 5 and len(features) == 1 and not torch.is_autocast_enabled("cpu")
    return single and math.prod(features.shape[:4]) <= _LARGEST_SLOW_INPUT


class _PaddedByHand:
    """Pads by hand on a CPU where that is faster, and where an axis is not much longer than the kernel.

    On such an axis, with its own padding, PyTorch's convolution gives wrong weight gradients or crashes (seen in 2.14).
    """

    def forward(self: Any, features: Tensor) -> Tensor:
        padding = self.padding
        short = min(features.shape[2:]) <= 4 * max(padding)
        if features.device.type == "cpu" and (short or _takes_slow_kernel(features)):
            features, padding = F.pad(features, self._reversed_padding_repeated_twice), 0
        convolve = F.conv2d if features.ndim == 4 else F.conv3d
        return convolve(features, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)


class Conv2d(_PaddedByHand, nn.Conv2d):
    pass


class Conv3d(_PaddedByHand, nn.Conv3d):
    pass


class _Cropped:
    """A transposed convolution to exactly ``stride`` times the size. It crops by hand, for short axes too."""

    def forward(self: Any, features: Tensor) -> Tensor:
        convolve = F.conv_transpose2d if features.ndim == 4 else F.conv_transpose3d
        axes = zip(self.kernel_size, self.stride, features.shape[2:], strict=True)
        centre = [slice((kernel - 1) // 2, (kernel - 1) // 2 + factor * size) for kernel, factor, size in axes]
        return convolve(features, self.weight, self.bias, self.stride)[slice(None), slice(None), *centre]


class Upsampling2d(_Cropped, nn.ConvTranspose2d):  # type: ignore[misc]  # takes no output_size
    pass


class Upsampling3d(_Cropped, nn.ConvTranspose3d):  # type: ignore[misc]
    pass


class InstanceNorm(nn.Module):
    """Affine instance normalisation over any number of axes. Unlike PyTorch's, it keeps the channels last."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, features: Tensor) -> Tensor:
        samples = features.movedim(1, -1).flatten(1, -2)  # (batch, voxels, channels)
        is_small_eager_batch = len(samples) <= _MAX_LOOPED_SAMPLES and not torch.compiler.is_compiling()
        if not (kernels.eager_on_cpu(features) or is_small_eager_batch):
            result = self._normalize_batch(samples)
        elif len(samples) == 1:  # Stacking would copy the feature map, and its gradient.
            result = self._normalize_sample(samples.squeeze(0))[None]
        else:
            result = torch.stack([self._normalize_sample(sample) for sample in samples])
        return result.unflatten(1, features.shape[2:]).movedim(-1, 1)

    def _normalize_sample(self, sample: Tensor) -> Tensor:
        """Treat the voxels as a batch, because only PyTorch's batch norm has fast kernels with the channels last."""
        return F.batch_norm(sample, None, None, self.weight, self.bias, training=True, eps=NORM_EPSILON)

    def _normalize_batch(self, samples: Tensor) -> Tensor:
        values = kernels.full_precision(samples.contiguous())
        variance, mean = torch.var_mean(values, dim=1, correction=0, keepdim=True)
        scale = self.weight * torch.rsqrt(variance + NORM_EPSILON)
        return torch.addcmul(self.bias, values - mean, scale).to(samples.dtype)


class AveragePool(nn.Module):
    """Halves axes of any length: the last voxel of an odd one stands alone."""

    def __init__(self, stride: Stride) -> None:
        super().__init__()
        self.stride = stride

    def forward(self, features: Tensor) -> Tensor:
        pool = F.avg_pool2d if len(self.stride) == 2 else F.avg_pool3d
        kernel = list(map(min, self.stride, features.shape[2:]))
        # Under autocast this is float32 on a CPU, which has no other kernel for three axes.
        # Nothing is padded, but with count_include_pad Inductor's gradient is wrong at the end of an odd axis.
        return pool(features, kernel, ceil_mode=True, count_include_pad=False).to(features.dtype)


@dataclass(frozen=True)
class Layers:
    """Makes the layers of one network. Convolutions keep the size, and have no bias unless asked."""

    settings: DenseUNetSettings

    def _class(self, name: str) -> Any:
        return getattr(nn, f"{name}{self.settings.dimensions}d")

    def conv(self, inputs: int, outputs: int, kernel: int, bias: bool = False, **options: Any) -> nn.Module:
        if kernel == 1 and not options:
            return ChannelLinear(inputs, outputs, bias)
        padding = options.get("dilation", 1) * (kernel // 2)
        kind = Conv2d if self.settings.dimensions == 2 else Conv3d
        return kind(inputs, outputs, kernel, padding=padding, bias=bias, **options)

    def upsampling(self, inputs: int, outputs: int, kernel: int, stride: Stride, bias: bool) -> nn.Module:
        sizes = [kernel if factor == 2 or kernel % 2 else kernel - 1 for factor in stride]
        kind: Any = Upsampling2d if self.settings.dimensions == 2 else Upsampling3d
        return kind(inputs, outputs, sizes, stride, bias=bias)

    def max_pool(self, stride: Stride) -> nn.Module:
        return self._class("MaxPool")([2 * factor - 1 for factor in stride], stride, [factor - 1 for factor in stride])

    def norm(self, width: int) -> nn.Module:
        if self.settings.norm == "batch" or (self.settings.norm == "auto" and self.settings.dimensions == 2):
            return self._class("BatchNorm")(width)
        return InstanceNorm(width)

    def activation(self, width: int) -> list[nn.Module]:
        return [self.norm(width), nn.ReLU()]

    def unit(self, inputs: int, outputs: int, kernel: int, **options: Any) -> nn.Sequential:
        """Convolution, norm, ReLU."""
        return nn.Sequential(self.conv(inputs, outputs, kernel, **options), *self.activation(outputs))
