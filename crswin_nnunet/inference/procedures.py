"""What each quality stands for: tiles, passes over each, and precision. docs/predict.md has the evidence."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from crswin_nnunet.devices import compute_dtype
from crswin_nnunet.errors import CrswinError

QUALITIES = ("fast", "full", "exact")
# How many passes ``fast`` makes over a whole image. Stock U-Nets lose Dice with any fewer than nnU-Net's own.
FAST_PASSES = {"crswin_nnunet.networks.CRSwin2VT": 3, "crswin_nnunet.networks.DoubleAttentionDenseUNet": 2}
# Much of what overlapping tiles gain comes from each meeting the image on another grid of tokens, which are four voxels
# wide. Moving the whole image does the same.
_SHIFTS = (0, 2, 1, 3)
# A tile may outgrow the patch by this factor along each axis. Normalisation layers take their statistics from the
# tile, and memory grows with it, so a larger image gets the patches that the network was trained on.
_MOST_GROWTH = 1.5
_MULTIPLE = 8  # Our networks take any size, but kernels and index tables are prepared for each.


class View(NamedTuple):
    """One pass over a tile: these of its axes are flipped, and it is moved by ``shift`` voxels along all."""

    flipped: tuple[int, ...]
    shift: int = 0


@dataclass(frozen=True)
class Procedure:
    """Tiles overlap by half. Views have shifts only if one tile holds the image under all of them."""

    tile: tuple[int, ...]  # two edges for a network that takes slices
    views: tuple[View, ...]
    dtype: torch.dtype


def check_quality(quality: str) -> None:
    if quality not in QUALITIES:
        raise CrswinError(f"There is no quality {quality!r}. Choose from: {', '.join(QUALITIES)}.")


@dataclass(frozen=True)
class Procedures:
    """The procedures of one trained network."""

    patch: tuple[int, ...]
    mirror_axes: tuple[int, ...]
    fast_passes: int | None

    @classmethod
    def of(cls, configuration: Mapping[str, Any], mirror_axes: tuple[int, ...]) -> Self:
        patch = tuple(map(int, configuration["patch_size"]))
        if len(patch) not in (2, 3) or min(patch) < 1 or not set(mirror_axes) <= set(range(len(patch))):
            raise ValueError(f"there can be no patch {patch} with the mirror axes {mirror_axes}")
        return cls(patch, mirror_axes, FAST_PASSES.get(configuration["architecture"]["network_class_name"]))

    def choose(self, quality: str, shape: Sequence[int], device: torch.device) -> Procedure:
        """The procedure for an image of ``shape``."""
        check_quality(quality)
        axes = self.mirror_axes
        stock_dtype = torch.float16 if device.type == "cuda" else torch.float32
        dtype = stock_dtype if quality == "exact" else compute_dtype(device)
        if quality != "fast" or self.fast_passes is None:
            mirrorings = (some for count in range(len(axes) + 1) for some in itertools.combinations(axes, count))
            return Procedure(self.patch, tuple(map(View, mirrorings)), dtype)
        views = tuple(map(View, ((), axes, axes[-1:], axes[:-1]), _SHIFTS))[: self.fast_passes]
        if whole := self._one_tile(np.add(shape[-len(self.patch) :], max(view.shift for view in views)).tolist()):
            return Procedure(self._round_for_gpu(whole) if device.type == "cuda" else whole, views, dtype)
        return Procedure(self.patch, tuple(dict.fromkeys([View(()), View(axes)])), dtype)

    def _round_for_gpu(self, tile: Sequence[int]) -> tuple[int, ...]:
        """Round up to about a quarter of the patch, so that a dataset has few shapes. cuDNN plans each one anew."""
        multiple = max(_MULTIPLE, 2 ** (max(self.patch) // 4).bit_length() // 2)
        axes = zip(tile, self.patch, strict=True)
        return tuple(edge if length == edge else math.ceil(length / multiple) * multiple for length, edge in axes)

    def _one_tile(self, shape: Sequence[int]) -> tuple[int, ...] | None:
        axes = zip(shape, self.patch, strict=True)
        tile = tuple(max(edge, math.ceil(length / _MULTIPLE) * _MULTIPLE) for length, edge in axes)
        return tile if all(new <= _MOST_GROWTH * old for new, old in zip(tile, self.patch, strict=True)) else None
