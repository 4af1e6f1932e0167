"""Overlap and surface metrics of one reference mask against one predicted mask."""

from functools import cached_property, lru_cache

import numpy as np

from crswin_nnunet.evaluation.distances import (
    PROBE_REACH,
    Distances,
    Spacing,
    Surface,
    pooled_percentile,
    weighted_percentile,
)
from crswin_nnunet.evaluation.voxels import Box, Flags, Floats, Integers, Voxels

HAUSDORFF_SHARE = 0.95


@lru_cache(maxsize=64)
def _surfel_areas(spacing: Spacing) -> Floats:
    """The marching-cubes area in mm² for each of the 256 fillings of the eight voxels round a corner."""
    from surface_distance import lookup_tables  # type: ignore[import-untyped]

    return lookup_tables.create_table_neighbour_code_to_surface_area(spacing[::-1])


class _Mask:
    def __init__(self, voxels: Voxels, box: Box, spacing: Spacing) -> None:
        self._box, self._spacing = box, spacing
        self.positions: Integers = box.positions(voxels)
        self.filled: Flags = box.mask(self.positions)

    def border(self) -> Surface:
        """The voxels with a face neighbour outside the mask."""
        reach = self._box.strides[0]
        start = self.positions - reach
        inner = np.ones(len(start), bool)
        for stride in self._box.strides:
            inner &= self.filled[reach - stride :].take(start) & self.filled[reach + stride :].take(start)
        return Surface(self._box, self.positions.compress(~inner), self._spacing)

    def surfels(self) -> tuple[Surface, Floats]:
        """The voxel corners that the surface passes, and the area of the surface at each."""
        codes = self.filled.astype(np.uint8)
        # The area table gives the voxel a step back in z, y and x the weights 2, 4 and 16.
        for stride, weight in zip(self._box.strides, (2, 4, 16), strict=True):
            codes[stride:] += codes[:-stride] * np.uint8(weight)
        corners = np.flatnonzero(codes + np.uint8(1) > 1)  # neither 0 nor 255
        return Surface(self._box, corners, self._spacing), _surfel_areas(self._spacing)[codes[corners]]


class MaskPair:
    """Two masks on one grid. The surface metrics need both to be non-empty."""

    def __init__(self, reference: Voxels, prediction: Voxels, spacing: Spacing) -> None:
        self.reference, self.prediction, self.spacing = reference, prediction, spacing
        self.reference_size, self.predicted_size = reference.shape[1], prediction.shape[1]
        self._respaced: dict[Spacing, MaskPair] = {}

    @cached_property
    def _masks(self) -> tuple[_Mask, _Mask]:
        box = Box.around(self.reference, self.prediction, margin=PROBE_REACH + 1)
        return _Mask(self.reference, box, self.spacing), _Mask(self.prediction, box, self.spacing)

    @cached_property
    def _border_distances(self) -> tuple[Distances, Distances]:
        reference, prediction = (mask.border() for mask in self._masks)
        return Distances(reference, prediction), Distances(prediction, reference)

    @cached_property
    def overlap(self) -> int:
        reference, prediction = self._masks
        return int(np.count_nonzero(prediction.filled.take(reference.positions)))

    @property
    def dice(self) -> float:
        return 2 * self.overlap / (self.reference_size + self.predicted_size)

    @cached_property
    def pooled_hd95(self) -> float:
        """The 95th percentile of the border distances of both directions together, as in MedPy and CaPTk."""
        return pooled_percentile(self._border_distances, HAUSDORFF_SHARE)

    @cached_property
    def surfel_hd95(self) -> float:
        """The larger of the two directions' area-weighted 95th percentiles, as in DeepMind's surface-distance."""
        (reference, reference_areas), (prediction, predicted_areas) = (mask.surfels() for mask in self._masks)
        return max(
            weighted_percentile(Distances(reference, prediction), reference_areas, HAUSDORFF_SHARE),
            weighted_percentile(Distances(prediction, reference), predicted_areas, HAUSDORFF_SHARE),
        )

    def nsd(self, tolerance: float) -> float:
        """The mean, over both directions, of the share of border voxels within ``tolerance`` of the other border."""
        return sum(direction.share_within(tolerance) for direction in self._border_distances) / 2

    def with_spacing(self, spacing: Spacing) -> "MaskPair":
        if spacing == self.spacing:
            return self
        if spacing not in self._respaced:
            self._respaced[spacing] = MaskPair(self.reference, self.prediction, spacing)
        return self._respaced[spacing]

    def part(self, reference: Voxels, prediction: Voxels) -> "MaskPair":
        """The pair of two subsets of these masks. A lone lesion shares the region's results."""
        if (reference.shape[1], prediction.shape[1]) == (self.reference_size, self.predicted_size):
            return self
        return MaskPair(reference, prediction, self.spacing)
