"""Sets of voxels as lists of coordinates. A tumour fills about 1% of a scan, so no work is spent on the rest.

Axes are those of SimpleITK and nnU-Net: (z, y, x).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Flags: TypeAlias = NDArray[np.bool_]
Floats: TypeAlias = NDArray[np.float64]
Integers: TypeAlias = NDArray[np.signedinteger[Any]]
Voxels: TypeAlias = Integers  # (3, count)

_CHUNK = 1 << 18  # voxels; stays in the processor's cache


def select(voxels: Voxels, chosen: Flags) -> Voxels:
    return voxels.compress(chosen, axis=1)


def coordinates(positions: Integers, shape: Sequence[int]) -> Voxels:
    """``np.unravel_index`` as one array of half the size."""
    voxels = np.empty((3, len(positions)), np.int32)
    positions = positions.astype(np.int32) if math.prod(shape) < 1 << 31 else positions  # divides faster
    rows = positions // shape[2]
    voxels[2] = positions - rows * shape[2]
    voxels[0] = rows // shape[1]
    voxels[1] = rows - voxels[0] * shape[1]
    return voxels


@dataclass(frozen=True)
class Box:
    """A block of the image, addressed by flat positions. Within its margin, a neighbour is one addition away."""

    corner: Integers
    shape: tuple[int, ...]

    @classmethod
    def around(cls, *sets: Voxels, margin: int) -> Self:
        """The smallest box that holds all ``sets``, with ``margin`` empty voxels on every side."""
        filled = [voxels for voxels in sets if voxels.size] or [np.zeros((3, 1), np.int32)]
        low = np.min([voxels.min(axis=1) for voxels in filled], axis=0) - margin
        high = np.max([voxels.max(axis=1) for voxels in filled], axis=0) + margin
        return cls(low, tuple((high - low + 1).tolist()))

    @property
    def strides(self) -> tuple[int, int, int]:
        return self.shape[1] * self.shape[2], self.shape[2], 1

    def positions(self, voxels: Voxels) -> Integers:
        z, y, x = voxels
        flat = (z * self.shape[1] + y).astype(np.intp)
        flat *= self.shape[2]
        flat += x
        flat -= int(np.dot(self.corner.astype(np.intp), self.strides))
        return flat

    def contains(self, voxels: Voxels) -> Flags:
        low = self.corner[:, None]
        return np.logical_and.reduce((voxels >= low) & (voxels < low + np.array(self.shape, np.int32)[:, None]))

    def mask(self, positions: Integers) -> Flags:
        """A flat mask of the box that is true at ``positions``."""
        mask = np.zeros(math.prod(self.shape), bool)
        mask[positions] = True
        return mask


@dataclass(frozen=True)
class LabelledVoxels:
    """The non-zero voxels of a label volume, in scanning order."""

    shape: tuple[int, ...]
    positions: Integers
    voxels: Voxels
    labels: Array

    @classmethod
    def of(cls, volume: Array) -> Self:
        flat = volume.ravel()
        starts = range(0, flat.size, _CHUNK)
        positions = np.concatenate([np.flatnonzero(flat[start : start + _CHUNK] != 0) + start for start in starts])
        return cls(volume.shape, positions, coordinates(positions, volume.shape), flat[positions])

    @cached_property
    def values(self) -> list[int]:
        """The distinct labels, ascending. Labels come in long runs, and the start of each is enough."""
        starts = np.flatnonzero(self.labels[1:] != self.labels[:-1]) + 1
        return np.union1d(self.labels[:1], self.labels[starts]).tolist()

    def region(self, labels: Sequence[int]) -> Voxels:
        if set(labels) >= set(self.values):
            return self.voxels
        return select(self.voxels, np.logical_or.reduce([self.labels == label for label in labels]))
