"""One case's scans in memory, cropped to the head. No torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from crswin_nnunet.brats.editions import SEQUENCE_OF_SPELLING
from crswin_nnunet.brats.grids import Grid, align
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.preprocessing.cropping import Box, nonzero_region

Images = Mapping[str, sitk.Image] | Sequence[sitk.Image]
"""SimpleITK images by sequence, or in the order of the model's channels."""


@dataclass(frozen=True, eq=False)
class Scans:
    """``arrays`` and the mask ``inside`` are indexed z, y, x, and cover ``box`` of ``grid``."""

    arrays: dict[str, NDArray[Any]]
    inside: NDArray[np.bool_]
    box: Box
    grid: Grid

    @classmethod
    def of_arrays(cls, arrays: Mapping[str, NDArray[Any]], grid: Grid) -> Self:
        box, inside = nonzero_region(arrays.values())
        cropped = {sequence: array[box].copy() for sequence, array in arrays.items()}
        for sequence, array in cropped.items():
            if array.min() == array.max():
                raise CrswinError(f"The {sequence} scan is blank. The model needs all of {', '.join(arrays)}.")
        return cls(cropped, inside, box, grid)

    @classmethod
    def of_images(cls, images: Images, sequences: Sequence[str]) -> Self:
        """The images of ``sequences``, on the grid of the first. They may differ in orientation only."""
        named = _by_sequence(images, sequences)
        grid = Grid.of(named[sequences[0]])
        return cls.of_arrays({sequence: _voxels(named[sequence], sequence, grid) for sequence in sequences}, grid)

    def whole(self, sequence: str) -> NDArray[Any]:
        array = np.zeros(self.grid.shape, self.arrays[sequence].dtype)
        array[self.box] = self.arrays[sequence]
        return array


def _by_sequence(images: Images, sequences: Sequence[str]) -> dict[str, sitk.Image]:
    if isinstance(images, Mapping):
        named = {SEQUENCE_OF_SPELLING.get(key.lower(), key): image for key, image in images.items()}
    else:
        named = dict(zip(sequences, images, strict=True)) if len(images) == len(sequences) else {}
    for sequence in sequences:
        image = named.get(sequence)
        if not (
            isinstance(image, sitk.Image) and (image.GetDimension(), image.GetNumberOfComponentsPerPixel()) == (3, 1)
        ):
            raise CrswinError(
                f"There is no 3-D SimpleITK image of {sequence}. Give one of each of {', '.join(sequences)}, "
                "by name or in that order. SimpleITK.GetImageFromArray makes one of an array; set its spacing."
            )
    return named


def _voxels(image: sitk.Image, sequence: str, grid: Grid) -> NDArray[Any]:
    array = align(sitk.GetArrayViewFromImage(image), Grid.of(image), grid)
    if array is None:
        raise CrswinError(
            f"The {sequence} image is on another grid than the first: {Grid.of(image).difference(grid)}. "
            "Register and resample them to one grid."
        )
    if not np.isfinite(array).all():
        raise CrswinError(f"The {sequence} image has NaN or infinite voxels. Replace them, with 0 if background.")
    return array
