"""nnU-Net's sliding window, with tiles, slices and mirrorings in batches and the sums in float32."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crswin_nnunet.devices import autocast, autotune_convolutions
from crswin_nnunet.inference.procedures import Procedure

Window = tuple[int | slice, ...]
Pass = tuple[Window, list[int]]  # a tile, and the axes to flip of (channel, *tile)
_CPU_BATCH_VOXELS = 2**18  # more would leave the processor's cache
_GPU_BATCH_VOXELS = 2**24
_GPU_BYTES_A_VOXEL = 1500  # of the card's memory. If that is too little, the batch is halved.


@torch.inference_mode()
def mean_logits(networks: Sequence[nn.Module], image: Tensor, procedure: Procedure) -> Tensor:
    """The logits for ``image`` (channel, z, y, x): the weighted mean over tiles, views and ``networks``."""
    tile, views = procedure.tile, procedure.views
    lengths, margin = image.shape[-len(tile) :], max(view.shift for view in views)
    gaps = [max(0, edge - length) for edge, length in zip(tile, lengths, strict=True)]
    sides = [((gap + margin) // 2, (gap + margin + 1) // 2) for gap in gaps]
    padded = F.pad(image, [side for pair in reversed(sides) for side in pair])
    slices = [(index,) for index in range(image.shape[1])] if len(tile) == 2 else [()]
    corners = list(itertools.product(*map(_starts, lengths, tile)))
    passes: list[Pass] = [
        ((*index, *_box(corner, tile, view.shift)), [axis + 1 for axis in view.flipped])
        for index, corner, view in itertools.product(slices, corners, views)
    ]
    weight = gaussian(tile, image.device) if len(corners) > 1 else None
    with autocast(image.device, procedure.dtype), autotune_convolutions(False):
        total = _sum_in_batches(networks, padded, passes, weight, _batch_voxels(image.device) // math.prod(tile))
    if weight is not None:
        weights = total.new_zeros(total.shape[-len(tile) :])
        for corner in corners:
            weights[_box(corner, tile)] += weight
        total /= weights
    return total[..., *_box([before for before, _ in sides], lengths)] / (len(networks) * len(views))


def gaussian(tile: Sequence[int], device: torch.device) -> Tensor:
    """nnU-Net's weight of each voxel of a tile: a Gaussian whose deviation is an eighth of each edge."""
    lines = [torch.exp(-(((torch.arange(edge, device=device) - edge // 2) / (edge / 8)) ** 2) / 2) for edge in tile]
    return functools.reduce(lambda product, line: product[..., None] * line, lines)


def round_batch_size(size: int) -> int:
    """Round up to a number with at most three significant bits. Slice counts differ from case to case."""
    step = 2 ** max(0, size.bit_length() - 3)
    return math.ceil(size / step) * step


def _starts(length: int, edge: int) -> list[int]:
    """Tiles are spread evenly from end to end, and overlap by at least half."""
    spare = max(0, length - edge)
    return np.linspace(0, spare, math.ceil(spare / (edge / 2)) + 1).round().astype(int).tolist()


def _box(corner: Sequence[int], edges: Sequence[int], shift: int = 0) -> Window:
    return tuple(slice(start + shift, start + shift + edge) for start, edge in zip(corner, edges, strict=True))


def _batch_voxels(device: torch.device) -> int:
    if device.type != "cuda":
        return _CPU_BATCH_VOXELS
    # By the card and not by what is free now, so that a rerun rounds alike.
    return min(_GPU_BATCH_VOXELS, torch.cuda.get_device_properties(device).total_memory // _GPU_BYTES_A_VOXEL)


def _sum_in_batches(
    networks: Sequence[nn.Module], image: Tensor, passes: Sequence[Pass], weight: Tensor | None, size: int
) -> Tensor:
    while size > 1:
        try:
            return _sum(networks, image, [passes[at : at + size] for at in range(0, len(passes), size)], weight)
        except torch.OutOfMemoryError:
            size = min(size, len(passes)) // 2
    return _sum(networks, image, [[one] for one in passes], weight)


def _sum(
    networks: Sequence[nn.Module], image: Tensor, batches: Sequence[Sequence[Pass]], weight: Tensor | None
) -> Tensor:
    total = torch.empty(0)
    for network, batch in itertools.product(networks, batches):
        inputs = [_flipped(image[:, *window], axes) for window, axes in batch]
        if image.is_cuda:
            inputs += inputs[:1] * (round_batch_size(len(batch)) - len(batch))
        outputs = network(torch.stack(inputs))[: len(batch)]
        del inputs
        if not total.numel():
            total = image.new_zeros(outputs.shape[1], *image.shape[1:])
        for logits, (window, axes) in zip(outputs.float(), batch, strict=True):
            if weight is None:
                total[:, *window].add_(_flipped(logits, axes))
            else:
                total[:, *window].addcmul_(_flipped(logits, axes), weight)
        del outputs, logits  # before the next pass needs the room
    return total


def _flipped(tile: Tensor, axes: list[int]) -> Tensor:
    return tile.flip(axes) if axes else tile
