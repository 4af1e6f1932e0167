"""What defines a Double Attention Dense-U-Net, its two presets, and the rule that fits one to a patch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

Stride = tuple[int, ...]
_STEM_LEVELS = 2  # the stem's convolution and its pooling each halve the size


@dataclass(frozen=True)
class DenseUNetSettings:
    """The architecture. The values here are the paper's, in 3D. All tuples run from the finest level down."""

    strides: tuple[Stride, ...] = ((2, 2, 2),) * 5  # stem, pooling, then one a transition; 2 or 3 axes
    stem_width: int = 64
    stem_kernel: int = 7
    dense_layers: tuple[int, ...] = (8, 8, 8)
    last_block_layers: int = 0  # Table 8: the paper replaces this block with attention
    growth: int = 32
    transition_widths: tuple[int, ...] = (128, 256, 448)
    decoder_widths: tuple[int, ...] = (32, 64, 128, 256)
    attention: tuple[Literal["mssa", "msca"], ...] = ("mssa", "msca")  # Tables 7 and 9
    mixer_kernels: tuple[int, ...] = (1, 3, 5, 7)  # Table 6; 1 is no convolution
    head_width: int = 32
    head_kernel: int = 5
    full_resolution_width: int = 0  # of a skip that the paper does not have
    norm: Literal["auto", "batch", "instance"] = "auto"  # auto is batch in 2D and instance in 3D
    dropout: float = 0.2
    output_bias: float = 0.0

    def __post_init__(self) -> None:
        blocks = len(self.dense_layers)
        lengths = (len(self.transition_widths), len(self.decoder_widths) - 1, len(self.strides) - _STEM_LEVELS)
        if not blocks or set(lengths) != {blocks}:
            raise ValueError("n dense_layers need n transition_widths, n + 1 decoder_widths and n + 2 strides")
        if {len(stride) for stride in self.strides} not in ({2}, {3}) or set(sum(self.strides, ())) - {1, 2}:
            raise ValueError("strides must all have 2 axes or all have 3, with values of 1 or 2")
        kernels = (self.stem_kernel, *self.mixer_kernels)
        sizes = (self.stem_width, self.growth, self.head_width, *self.dense_layers, *self.transition_widths, *kernels)
        if min(sizes) < 1 or min(*self.decoder_widths, self.head_kernel) < 2:
            raise ValueError("sizes must be at least 1, and decoder_widths and head_kernel at least 2")
        if min(self.last_block_layers, self.full_resolution_width) < 0 or not 0 <= self.dropout < 1:
            raise ValueError("last_block_layers and full_resolution_width must be at least 0, and dropout in [0, 1)")
        if not self.mixer_kernels or any(kernel % 2 == 0 for kernel in kernels):
            raise ValueError("stem_kernel and mixer_kernels must be odd")
        attended = (*self.transition_widths, *self.decoder_widths[_STEM_LEVELS:])
        if self.attention and any(width % len(self.mixer_kernels) for width in attended):
            raise ValueError(f"the widths with attention, {attended}, must divide by the number of mixer_kernels")

    @property
    def dimensions(self) -> int:
        return len(self.strides[0])

    def decoder_attends(self, level: int) -> bool:
        """The decoder has attention from 1/8 of the size down, as the encoder has."""
        return level >= _STEM_LEVELS

    def fitted(self, patch_size: Sequence[int], spacing: Sequence[float] | None = None) -> "DenseUNetSettings":
        """Take the patch's number of axes, halve each as far as it allows, and drop levels that halve none."""
        if len(patch_size) not in (2, 3):
            raise ValueError(f"the Dense-U-Net is a 2D or 3D network, but the patch size is {list(patch_size)}")
        strides = _strides(patch_size, spacing or [1] * len(patch_size), len(self.strides))
        blocks = max(1, sum(2 in stride for stride in strides) - _STEM_LEVELS)
        return replace(
            self,
            strides=strides[: blocks + _STEM_LEVELS],
            dense_layers=self.dense_layers[:blocks],
            transition_widths=self.transition_widths[:blocks],
            decoder_widths=self.decoder_widths[: blocks + 1],
        )


def _strides(sizes: Sequence[int], spacing: Sequence[float], levels: int) -> tuple[Stride, ...]:
    """Halve the axes that stay at least two voxels long. A coarse axis waits until the others have caught up."""
    if not levels:
        return ()
    finest = min((step for size, step in zip(sizes, spacing, strict=True) if size >= 4), default=0)
    stride = tuple(2 if size >= 4 and step < 2 * finest else 1 for size, step in zip(sizes, spacing, strict=True))
    smaller = [math.ceil(size / factor) for size, factor in zip(sizes, stride, strict=True)]
    coarser = [step * factor for step, factor in zip(spacing, stride, strict=True)]
    return (stride, *_strides(smaller, coarser, levels - 1))


PRESETS = {
    "paper": DenseUNetSettings(),
    "default": DenseUNetSettings(
        stem_width=16,
        stem_kernel=3,
        dense_layers=(2, 2, 2),
        growth=16,
        transition_widths=(48, 64, 96),
        decoder_widths=(16, 32, 48, 64),
        head_width=16,
        head_kernel=2,
        full_resolution_width=16,
        dropout=0.0,
        output_bias=-3.0,
    ),
}
