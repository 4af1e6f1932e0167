"""Exact quantiles of the distances from one surface to another, without measuring most of them.

A score needs one order statistic, or a count within a tolerance. So every distance starts as an interval, and the
intervals are narrowed in steps of rising cost until the answer is certain:

1. look for the other surface at the few nearest offsets, which settles most points of a fair prediction;
2. measure one point in each small cell, which bounds the others by the triangle inequality;
3. measure the points whose interval could still change the answer.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

import numpy as np

from crswin_nnunet.evaluation.voxels import Box, Flags, Floats, Integers, Voxels, coordinates

Spacing: TypeAlias = tuple[float, ...]

PROBE_REACH = 2  # voxels; surfaces keep at least this far from the sides of their box
CELL = 3  # voxels a side
FEW_POINTS = 200  # measuring these costs less than bounding them
ROUNDING = 1e-9


@dataclass(frozen=True)
class Surface:
    """Points of a grid, as ascending positions in a box."""

    box: Box
    positions: Integers
    spacing: Spacing

    @cached_property
    def mask(self) -> Flags:
        return self.box.mask(self.positions)

    @cached_property
    def _points(self) -> Voxels:
        return coordinates(self.positions, self.box.shape)

    @cached_property
    def _tree(self) -> Any:
        from scipy.spatial import KDTree  # slow to import, and the process that only gathers results never needs it

        return KDTree(self._points.T * self.spacing, leafsize=32, balanced_tree=False, compact_nodes=False)

    def distances_from(self, points: Voxels) -> Floats:
        _, nearest = self._tree.query(points.T * self.spacing)
        # Whole offsets keep a distance of exactly one voxel exactly on a tolerance of one voxel.
        return _lengths(points - self._points[:, nearest], self.spacing)


def _lengths(offsets: Voxels, spacing: Spacing) -> Floats:
    return np.sqrt(np.square(offsets * np.array(spacing)[:, None]).sum(axis=0))


@lru_cache(maxsize=64)
def _shells(spacing: Spacing) -> tuple[list[tuple[float, Integers]], float]:
    """The offsets to probe, grouped by length, and the shortest length that they do not cover."""
    offsets = np.array(list(itertools.product(range(-PROBE_REACH - 1, PROBE_REACH + 2), repeat=3)))
    lengths = _lengths(offsets.T, spacing)
    probed = lengths <= PROBE_REACH * min(spacing)
    return [(length, offsets[lengths == length]) for length in np.unique(lengths[probed])], lengths[~probed].min()


class Distances:
    """For each point of ``source``, bounds on its distance to ``target``. Neither surface may be empty."""

    def __init__(self, source: Surface, target: Surface) -> None:
        self._source, self._target = source, target
        self._bounded = False
        shells, beyond = _shells(source.spacing)
        self.lower = np.full(len(source.positions), beyond)
        self.upper = np.full(len(source.positions), np.inf)
        self._probe(shells)

    def _probe(self, shells: list[tuple[float, Integers]]) -> None:
        pending = np.arange(len(self.lower))
        for length, offsets in shells:
            neighbours = (offsets @ self._source.box.strides)[:, None] + self._source.positions[pending]
            found = self._target.mask.take(neighbours).any(axis=0)
            settled, pending = pending.compress(found), pending.compress(~found)
            self.lower[settled] = self.upper[settled] = length

    def _open_points(self, low: float, high: float) -> tuple[Integers, Voxels]:
        chosen = np.flatnonzero((self.lower < self.upper) & (self.upper >= low) & (self.lower <= high))
        return chosen, coordinates(self._source.positions[chosen], self._source.box.shape)

    def _bound_by_cells(self, chosen: Integers, points: Voxels) -> None:
        cells, cell_of = np.unique(self._source.box.positions(points // CELL), return_inverse=True)
        centres = np.empty((3, len(cells)), np.int32)
        centres[:, cell_of] = points // CELL * CELL + CELL // 2
        estimate = self._target.distances_from(centres)[cell_of]
        slack = _lengths(points - centres[:, cell_of], self._source.spacing) + ROUNDING
        self.lower[chosen] = np.maximum(self.lower[chosen], estimate - slack)
        self.upper[chosen] = estimate + slack
        self._bounded = True

    def narrow(self, low: float, high: float) -> None:
        """Take the next step for the points whose distance may lie between ``low`` and ``high``."""
        chosen, points = self._open_points(low, high)
        if len(chosen) > FEW_POINTS and not self._bounded:
            self._bound_by_cells(chosen, points)
        elif len(chosen):
            self.lower[chosen] = self.upper[chosen] = self._target.distances_from(points)

    def exact(self) -> Floats:
        self._bounded = True
        self.narrow(0, np.inf)
        return self.upper

    def share_within(self, tolerance: float) -> float:
        while np.any((self.lower <= tolerance) & (self.upper > tolerance)):
            self.narrow(tolerance, tolerance)
        return np.count_nonzero(self.upper <= tolerance) / len(self.upper)


def pooled_percentile(directions: Sequence[Distances], share: float) -> float:
    """The percentile of all distances together, interpolated as by ``np.percentile``."""
    below, fraction = divmod(share * (sum(len(direction.lower) for direction in directions) - 1), 1)
    ranks = [int(below), int(below) + (fraction > 0)]
    while True:
        lower = np.sort(np.concatenate([direction.lower for direction in directions]))[ranks]
        upper = np.sort(np.concatenate([direction.upper for direction in directions]))[ranks]
        if np.array_equal(lower, upper):
            return float(lower[0] + (lower[1] - lower[0]) * fraction)
        for direction in directions:
            direction.narrow(lower[0], upper[1])


def _first_reaching(values: Floats, weights: Floats, share: float) -> float:
    # Weights are of one magnitude, so the answer nearly always lies among the largest values. Only those are sorted.
    spare = (1 - share) * weights.sum()
    floor = np.sort(values)[int(len(values) * max(1 - 3 * (1 - share), 0))]
    if weights.compress(values >= floor).sum() <= spare:
        floor = values.min()
    above = np.flatnonzero(values > floor)
    descending = above[np.argsort(-values[above])]
    spared = np.searchsorted(np.cumsum(weights[descending]), spare, side="right")
    return float(values[descending[spared]] if spared < len(descending) else floor)


def weighted_percentile(distances: Distances, weights: Floats, share: float) -> float:
    """The smallest distance within which ``share`` of the weight lies."""
    for steps_left in (2, 1, 0):
        low = _first_reaching(distances.lower, weights, share - ROUNDING)
        high = _first_reaching(distances.upper, weights, share + ROUNDING)
        if low == high:
            return low
        if steps_left:
            distances.narrow(low, high)
    # The weight reaches the share exactly, so rounding decides: add it up in the order of the official scorer.
    exact = distances.exact()
    order = np.lexsort((weights, exact))
    return float(exact[order][np.searchsorted(np.cumsum(weights[order]) / weights[order].sum(), share)])
