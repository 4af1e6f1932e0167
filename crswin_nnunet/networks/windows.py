"""Partitions a token grid into attention windows, in two ways that give the same result.

Swin pads the grid, rolls it, and masks the pairs of tokens that padding or rolling brought together. That takes one
attention call per layer, and is used on a GPU and under ``torch.compile``.

What the mask leaves is attention inside boxes, which are smaller at the faces of the grid. An axis of 16 tokens with a
window of 7 is cut

    unshifted       7 | 7 | 2
    shifted by 3    3 | 7 | 6

On a CPU the tokens are reordered so that boxes of one shape are adjacent, with one attention call per shape (up to 27).
That spends nothing on masked pairs, which are half of all pairs in the paper's network.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from crswin_nnunet.networks import kernels

Shape = tuple[int, int, int]
WindowAttention = Callable[[Tensor, Shape, Tensor | None], Tensor]
_PADDING_REGION = 8  # regions 0 to 7 have one bit per axis


class Group(NamedTuple):
    """All windows of one shape."""

    shape: Shape
    windows: int


def _get_shift(size: int, window: int, shifted: bool) -> int:
    """Return the shift along one axis. An axis that fits into one window is not shifted."""
    return window // 2 if shifted and size > window else 0


def _starts_by_length(size: int, window: int, shifted: bool) -> dict[int, list[int]]:
    """Cut one axis, and return the start indices of the windows of each length."""
    shift = _get_shift(size, window, shifted)
    edges = [0, *range(shift or window, size, window), size]
    starts: dict[int, list[int]] = {}
    for start, end in itertools.pairwise(edges):
        starts.setdefault(end - start, []).append(start)
    return starts


def _cuts(grid: Shape, window: Shape, shifted: bool) -> list[dict[int, list[int]]]:
    return [_starts_by_length(size, length, shifted) for size, length in zip(grid, window, strict=True)]


def window_groups(grid: Shape, window: Shape, shifted: bool) -> list[Group]:
    depth, height, width = _cuts(grid, window, shifted)
    return [
        Group((d, h, w), len(depth[d]) * len(height[h]) * len(width[w])) for d in depth for h in height for w in width
    ]


@functools.lru_cache(maxsize=256)
def _token_order(grid: Shape, window: Shape, shifted: bool, device: torch.device) -> Tensor:
    """The permutation that lists the tokens group by group and window by window, and its inverse: (2, tokens)."""
    # nnU-Net predicts under inference_mode, and a tensor made there could not be used for training afterwards.
    with torch.inference_mode(False):
        tokens = torch.arange(math.prod(grid), device=device).view(grid)
        cuts = _cuts(grid, window, shifted)
        boxes = [
            tokens[z : z + d, y : y + h, x : x + w].flatten()
            for (d, h, w), _ in window_groups(grid, window, shifted)
            for z, y, x in itertools.product(cuts[0][d], cuts[1][h], cuts[2][w])
        ]
        order = torch.cat(boxes)
        return torch.stack([order, order.argsort()])


class _Permute(torch.autograd.Function):
    """Reorders tokens. Its gradient is a second gather, where autograd would use a slow scatter-add."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return tokens.index_select(1, order)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(1, ctx.saved_tensors[0]), None, None


def map_windows(
    tokens: Tensor, window: Shape, shifted: bool, project: Callable[[Tensor], Tensor], attend: WindowAttention
) -> Tensor:
    """Apply ``attend`` to every window of ``project(tokens)``, and return the results on the token grid.

    Args:
        tokens: (batch, depth, height, width, channels).
        window: The window shape, in tokens.
        shifted: Whether the windows are shifted by half their size.
        project: A function that acts on each token separately.
        attend: Receives (batch * windows, tokens, channels), the window shape, and either None or a boolean mask
            (windows, tokens, tokens) of the pairs that must not attend to each other. Padded tokens are zero.
    """
    map_partition = _map_ragged_windows if kernels.eager_on_cpu(tokens) else _map_padded_windows
    return map_partition(tokens, window, shifted, project, attend)


def _map_ragged_windows(
    tokens: Tensor, window: Shape, shifted: bool, project: Callable[[Tensor], Tensor], attend: WindowAttention
) -> Tensor:
    batch, depth, height, width, _ = tokens.shape
    grid = (depth, height, width)
    groups = window_groups(grid, window, shifted)
    order, inverse = _token_order(grid, window, shifted, tokens.device)
    # Reordering before the projection moves a third of the data.
    projected = project(_Permute.apply(tokens.flatten(1, 3), order, inverse))
    sizes = [group.windows * math.prod(group.shape) for group in groups]
    results = [
        attend(part.reshape(batch * group.windows, -1, part.shape[-1]), group.shape, None).reshape(batch, size, -1)
        for group, size, part in zip(groups, sizes, projected.split(sizes, dim=1), strict=True)
    ]
    return _Permute.apply(torch.cat(results, dim=1), inverse, order).unflatten(1, grid)


def _map_padded_windows(
    tokens: Tensor, window: Shape, shifted: bool, project: Callable[[Tensor], Tensor], attend: WindowAttention
) -> Tensor:
    depth, height, width = grid = tokens.shape[1:4]
    window = (min(window[0], depth), min(window[1], height), min(window[2], width))
    shifts = [_get_shift(size, length, shifted) for size, length in zip(grid, window, strict=True)]
    padding = get_padding(grid, window)
    mask = None
    if any(shifts) or any(padding):
        regions = _partition(_label_regions(grid, shifts, tokens.device), window, shifts, _PADDING_REGION)
        mask = regions != regions.mT
    attended = attend(_partition(project(tokens), window, shifts, 0), window, mask)
    counts = [math.ceil(size / length) for size, length in zip(grid, window, strict=True)]
    blocks = attended.reshape(len(tokens), *counts, *window, -1).permute(0, 1, 4, 2, 5, 3, 6, 7)
    result = blocks.flatten(5, 6).flatten(3, 4).flatten(1, 2)
    if any(shifts):
        result = result.roll(shifts, (1, 2, 3))
    return result[:, :depth, :height, :width] if any(padding) else result


def get_padding(sizes: torch.Size, multiples: Shape) -> list[int]:
    """Return the argument of ``F.pad`` that extends three axes, at their far ends, to ``multiples``."""
    return [n for size, multiple in zip(sizes[::-1], multiples[::-1], strict=True) for n in (0, -size % multiple)]


def _partition(tokens: Tensor, window: Shape, shifts: list[int], padding_value: int) -> Tensor:
    """Pad and roll (batch, depth, height, width, channels), and reshape it to (batch * windows, tokens, channels)."""
    padding = get_padding(tokens.shape[1:4], window)
    if any(padding):
        tokens = F.pad(tokens, [0, 0, *padding], value=padding_value)
    if any(shifts):
        tokens = tokens.roll([-shift for shift in shifts], (1, 2, 3))
    blocks = tokens.unflatten(3, (-1, window[2])).unflatten(2, (-1, window[1])).unflatten(1, (-1, window[0]))
    return blocks.permute(0, 1, 3, 5, 2, 4, 6, 7).reshape(-1, math.prod(window), tokens.shape[-1])


def _label_regions(grid: torch.Size, shifts: list[int], device: torch.device) -> Tensor:
    """Return (1, *grid, 1) labels, in which bit ``axis`` is set for tokens that wrap around along that axis."""
    regions = torch.zeros(1, *grid, 1, dtype=torch.int32, device=device)
    for axis, shift in enumerate(shifts):
        if shift:
            regions.narrow(axis + 1, 0, shift).add_(2**axis)
    return regions
