"""Notices scans that are plainly unlike a model's training data. No torch.

The limits lie well outside what 42 training cases showed: brains of 1.2 to 1.8 L without gaps, a T1 rim at most
1.03 times as bright as the rest, and every sequence covering at least two thirds of the brain.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from crswin_nnunet.inference.allowed import READERS
from crswin_nnunet.inference.scans import Scans

_BRAIN_BOX_LITRES = 4.5  # the box round a brain holds about 3.3, and that round a head over 5
_BRAIN_LITRES = (0.7, 2.1)
_MOST_GAPS = 0.03
_BRIGHTEST_RIM = 1.25
_LEAST_COVERAGE = 0.5
_LEAST_SIZE = 0.15  # of the box round a training case, which a brain half fills
_STEP_MM = 4


@dataclass(frozen=True)
class TrainingData:
    """What plans tell of the scans that a model was trained on."""

    box_litres: float  # round the median case
    reoriented: bool

    @classmethod
    def of(cls, plans: Mapping[str, Any]) -> Self:
        sizes = [*plans["original_median_shape_after_transp"], *plans["original_median_spacing_after_transp"]]
        return cls(math.prod(sizes) / 1e6, READERS[plans["image_reader_writer"]] is not None)


def peculiarities(scans: Scans, training: TrainingData) -> Iterator[str]:
    """Reasons to doubt the mask that a BraTS model gives."""
    steps = [max(1, round(_STEP_MM / spacing)) for spacing in scans.grid.spacing[::-1]]
    coarse = tuple(slice(None, None, step) for step in steps)
    inside, arrays = scans.inside[coarse], {sequence: array[coarse] for sequence, array in scans.arrays.items()}
    litres = np.count_nonzero(scans.inside) * math.prod(scans.grid.spacing) / 1e6
    if training.box_litres < _BRAIN_BOX_LITRES and (sign := _sign_of_skull(arrays, inside, litres)):
        yield (
            f"The skull seems to be present, or the background is not 0: {sign}. The model was trained on brains "
            "alone. Strip the skull, for example with HD-BET."
        )
    if litres < _LEAST_SIZE * training.box_litres:
        yield f"The scans fill only {litres * 1000:.3g} mL, far less than in training. Check their voxel size."
    yield from _odd_sequences(arrays, inside)
    letters = scans.grid.orientation
    if not training.reoriented and not (letters[0] in "LR" and letters[1] in "AP"):
        yield (
            f"The scans are stored as {letters}, not in axial slices as BraTS's are, and this model's reader does "
            "not turn them. Store them as its training cases were."
        )


def _sign_of_skull(arrays: Mapping[str, NDArray[Any]], inside: NDArray[np.bool_], litres: float) -> str | None:
    if litres > _BRAIN_LITRES[1]:
        return f"the scans fill {litres:.1f} L, and a brain under 2 L"
    if litres < _BRAIN_LITRES[0]:
        return None
    gaps = np.all([array[inside] == 0 for array in arrays.values()], axis=0).mean()
    if gaps > _MOST_GAPS:
        return f"{gaps:.0%} of the head is a gap inside it"
    core = _eroded(_eroded(inside))
    # The scalp's fat is brighter in T1 than any of the brain, whose own surface is dark.
    if "t1" in arrays and core.any():
        rim, rest = (np.percentile(arrays["t1"][part], 90) for part in (inside & ~core, core))
        if rim > _BRIGHTEST_RIM * rest > 0:
            return "T1 has a bright rim"
    return None


def _eroded(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    padded = np.pad(mask, 1)
    neighbours = [np.roll(padded, shift, axis) for axis in range(3) for shift in (-1, 1)]
    return mask & np.all(neighbours, axis=0)[1:-1, 1:-1, 1:-1]


def _odd_sequences(arrays: Mapping[str, NDArray[Any]], inside: NDArray[np.bool_]) -> Iterator[str]:
    for sequence, array in arrays.items():
        if np.count_nonzero(array) < _LEAST_COVERAGE * np.count_nonzero(inside):
            yield f"The {sequence} scan is empty in over half of what the others cover. Check the file."
        elif len(np.unique(array[inside])) < min(8, inside.sum() // 100):
            yield f"The {sequence} scan has only a few grey values, like a mask. Check the file."
    for one, other in itertools.combinations(arrays, 2):
        if np.array_equal(arrays[one], arrays[other]):
            yield f"The {one} and {other} scans are the same image. Check the files."
