"""Splitting a mask into lesions, and the merging of lesions across tissues of BraTS 2024 and 2025."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import cc3d
import numpy as np

from crswin_nnunet.evaluation.voxels import Box, Flags, Integers, Voxels, select

FACES_AND_EDGES = np.array([step for step in itertools.product((-1, 0, 1), repeat=3) if 0 < np.abs(step).sum() < 3])


def _spread(mask: Flags, stride: int) -> Flags:
    wider = mask.copy()
    wider[stride:] |= mask[:-stride]
    wider[:-stride] |= mask[stride:]
    return wider


def _dilated(mask: Flags, box: Box, rounds: int) -> Flags:
    """Dilate with the 18-neighbourhood, which is the union of a 3x3 square in each of the three planes."""
    z, y, x = box.strides
    for _ in range(rounds):
        along_x = _spread(mask, x)
        mask = _spread(along_x | _spread(mask, y), z)
        mask |= _spread(along_x, y)
    return mask


def _distinct_pairs(first: Integers, second: Integers) -> Integers:
    """The distinct (first, second) in ascending order, as (count, 2), leaving out those with a zero."""
    both = (first > 0) & (second > 0)
    both[1:] &= (first[1:] != first[:-1]) | (second[1:] != second[:-1])  # Runs are long, and np.unique is slow.
    packed = np.unique(first[both].astype(np.int64) << 32 | second[both])
    return np.stack([packed >> 32, packed & 0xFFFFFFFF], axis=1)


@dataclass(frozen=True)
class Instances:
    """A mask whose voxels carry ids from 1. Ids may have gaps.

    ``halos`` labels the dilated mask within ``box``, and ``id_of_halo`` says which instance each halo belongs to.
    """

    voxels: Voxels
    ids: Integers
    box: Box
    halos: Integers
    id_of_halo: Integers

    @classmethod
    def of(cls, voxels: Voxels, dilation: int = 0) -> Self:
        """Voxels form one instance if they are 26-connected after ``dilation`` rounds."""
        # cc3d has room for a label per four voxels, and specks in a line or a slice need more unless there is a margin.
        box = Box.around(voxels, margin=max(dilation, 1))
        positions = box.positions(voxels)
        grown = _dilated(box.mask(positions), box, dilation).reshape(box.shape)
        halos, count = cc3d.connected_components(grown, connectivity=26, return_N=True)
        return cls(voxels, halos.take(positions).astype(np.intp), box, halos.ravel(), np.arange(count + 1))

    @cached_property
    def sizes(self) -> Integers:
        """Voxels by id."""
        return np.bincount(self.ids, minlength=1)

    @property
    def present(self) -> Integers:
        return np.flatnonzero(self.sizes)

    @cached_property
    def _members(self) -> list[Integers]:
        return np.split(np.argsort(self.ids, kind="stable"), np.cumsum(self.sizes)[:-1])

    def voxels_of(self, ids: Sequence[int]) -> Voxels:
        if len(ids) == len(self.present):
            return self.voxels
        return self.voxels.take(np.sort(np.concatenate([self._members[one] for one in ids])), axis=1)

    def halo_ids_at(self, voxels: Voxels) -> Integers:
        """For each of ``voxels``, the id of the instance whose dilated form holds it, or 0."""
        inside = self.box.contains(voxels)
        ids = np.zeros(len(inside), np.intp)
        ids[inside] = self.id_of_halo[self.halos.take(self.box.positions(select(voxels, inside)))]
        return ids

    def reaching(self, other: "Instances") -> Integers:
        """The pairs of ids (ours, theirs) where our dilated instance holds a voxel of theirs."""
        return _distinct_pairs(self.halo_ids_at(other.voxels), other.ids)

    def relabelled(self, new_ids: Integers) -> Self:
        """Give each instance the id ``new_ids[id]``, where 0 deletes it."""
        if np.array_equal(new_ids[self.present], self.present):
            return self
        ids = new_ids[self.ids]
        return replace(self, voxels=select(self.voxels, ids > 0), ids=ids[ids > 0], id_of_halo=new_ids[self.id_of_halo])

    def larger_than(self, voxel_count: float) -> Self:
        return self.relabelled(np.arange(len(self.sizes)) * (self.sizes > voxel_count))

    def in_official_order(self, dilation: int) -> Self:
        """Number the instances by the first voxel of their dilated form, with x slowest. Merging depends on it."""
        if len(self.present) < 2:
            return self
        z, y, x = self.voxels
        # The image's sides stop the dilation, and what they save in x and y can be spent in z.
        back_x, back_y = np.minimum(x, dilation), np.minimum(y, dilation)
        back_z = np.minimum(z, np.minimum(2 * dilation - back_x - back_y, dilation))
        keys = (x - back_x).astype(np.int64) << 40 | (y - back_y).astype(np.int64) << 20 | (z - back_z)
        first = np.full(len(self.sizes), np.iinfo(np.int64).max)
        np.minimum.at(first, self.ids, keys)
        first[0] = -1
        return self.relabelled(np.argsort(np.argsort(first)))

    def _touching(self, other: "Instances") -> Integers:
        """The pairs of ids (ours, theirs) that share a face or an edge."""
        box = Box.around(self.voxels, other.voxels, margin=1)
        ours, theirs = box.positions(self.voxels), box.positions(other.voxels)
        their_mask = box.mask(theirs)
        near = _dilated(their_mask, box, 1).take(ours)
        neighbours = ours[near][:, None] + FACES_AND_EDGES @ box.strides
        rows, columns = np.nonzero(their_mask.take(neighbours))
        return _distinct_pairs(self.ids[near][rows], other.ids[np.searchsorted(theirs, neighbours[rows, columns])])

    def merged_through(self, partner: "Instances") -> Self:
        """Join the instances whose first touching ``partner`` instance is the same. This is not transitive."""
        if len(self.present) < 2 or len(touching := self._touching(partner)) < 2:
            return self
        new_ids = np.arange(len(self.sizes))
        fresh = dict(zip(dict.fromkeys(touching[:, 1].tolist()), itertools.count(len(self.sizes)), strict=False))
        for ours, theirs in touching[::-1].tolist():
            new_ids[ours] = fresh[theirs]
        return self.relabelled(new_ids)
