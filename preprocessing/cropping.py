"""nnU-Net's crop to the non-zero region, with the same box and mask in a fraction of the time."""

import functools
from collections.abc import Iterable
from typing import Any

import cc3d
import numpy as np
from numpy.typing import NDArray

Box = tuple[slice, ...]


def nonzero_region(channels: Iterable[NDArray[Any]]) -> tuple[Box, NDArray[np.bool_]]:
    """The box round the voxels that are non-zero in any 3-D channel, and inside it their mask with its holes filled.

    As in nnU-Net, the box of a blank image is all of it.
    """
    nonzero = _nonzero(channels)
    box = _bounding_box(nonzero)
    return box, _filled(nonzero[box])


def nonzero_box(channels: Iterable[NDArray[Any]]) -> Box:
    return _bounding_box(_nonzero(channels))


def _nonzero(channels: Iterable[NDArray[Any]]) -> NDArray[np.bool_]:
    return functools.reduce(np.logical_or, (channel != 0 for channel in channels))


def _bounding_box(mask: NDArray[np.bool_]) -> Box:
    plane = np.logical_or.reduce(mask)
    occupied = (np.flatnonzero(line) for line in (mask.any(axis=(1, 2)), plane.any(axis=1), plane.any(axis=0)))
    return tuple(
        slice(int(at[0]), int(at[-1]) + 1) if at.size else slice(0, length)
        for at, length in zip(occupied, mask.shape, strict=True)
    )


def _filled(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """One labelling finds the outside, which SciPy's ``binary_fill_holes`` grows a voxel at a time."""
    zeros = cc3d.connected_components(np.pad(~mask, 1, constant_values=True), connectivity=6)
    return zeros[1:-1, 1:-1, 1:-1] != zeros[0, 0, 0]
