"""Which metrics a protocol takes of a whole region and of a lesion, with each scorer's handling of spacing."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

from crswin_nnunet.evaluation.distances import Spacing
from crswin_nnunet.evaluation.pairs import MaskPair
from crswin_nnunet.evaluation.protocols import Lesions, Protocol

VOXEL_UNITS = (1.0, 1.0, 1.0)


@dataclass(frozen=True)
class Measure:
    """A metric of two non-empty masks, and the values that stand in for it when both are empty or one is."""

    take: Callable[[MaskPair], float]
    best: float = 1.0
    worst: float = 0.0

    def __call__(self, pair: MaskPair) -> float:
        if pair.reference_size and pair.predicted_size:
            return self.take(pair)
        return self.worst if pair.reference_size or pair.predicted_size else self.best


DICE = Measure(attrgetter("dice"))


def _nsd(pair: MaskPair, tolerance: float) -> float:
    return pair.nsd(tolerance)


def _respaced(pair: MaskPair, take: Callable[[MaskPair], float], spacing: Spacing) -> float:
    return take(pair.with_spacing(spacing))


def _surface_measures(
    protocol: Protocol, shape: Sequence[int], spacing: Spacing, tolerances: dict[str, float]
) -> dict[str, Measure]:
    """HD95 and NSD as if the voxels had ``spacing``."""
    hd95 = attrgetter(f"{protocol.hd95}_hd95")
    measures = {"hd95": Measure(partial(_respaced, take=hd95, spacing=spacing), 0.0, protocol.penalty_for(shape))}
    for column, tolerance in tolerances.items():
        measures[column] = Measure(partial(_respaced, take=partial(_nsd, tolerance=tolerance), spacing=spacing))
    return measures


def _true_hd95(shape: Sequence[int], spacing: Spacing) -> Measure:
    diagonal = math.hypot(*(count * step for count, step in zip(shape, spacing, strict=True)))
    return Measure(attrgetter("pooled_hd95"), 0.0, diagonal)


def region_surface_measures(protocol: Protocol, shape: Sequence[int], spacing: Spacing) -> dict[str, Measure]:
    if protocol.hd95 == "surfel":
        return _surface_measures(protocol, shape, spacing, dict(protocol.tolerances))
    # The scorers with a pooled HD95 ignore the spacing, so the value in mm gets a column beside it.
    official = _surface_measures(protocol, shape, VOXEL_UNITS, dict(protocol.tolerances))
    return official | {"hd95_mm": _true_hd95(shape, spacing)}


def lesion_surface_measures(protocol: Protocol, shape: Sequence[int], spacing: Spacing) -> dict[str, Measure]:
    if protocol.lesions is not Lesions.ONE_TO_ONE:
        return region_surface_measures(protocol, shape, spacing)
    # The 2026 scorer swaps the spacings of x and z, and takes the smallest as the tolerance.
    official = _surface_measures(protocol, shape, spacing[::-1], dict.fromkeys(protocol.tolerances, min(spacing)))
    return official | {"hd95_mm": _true_hd95(shape, spacing)}


def ratio(part: float, whole: float, otherwise: float = math.nan) -> float:
    return part / whole if whole else otherwise


def overlap_scores(pair: MaskPair, image_size: int) -> dict[str, float]:
    """The metrics of the confusion matrix. True negatives are counted over the whole image."""
    union = pair.reference_size + pair.predicted_size - pair.overlap
    return {
        "sensitivity": ratio(pair.overlap, pair.reference_size, otherwise=float(not pair.predicted_size)),
        "specificity": ratio(image_size - union, image_size - pair.reference_size),
        "precision": ratio(pair.overlap, pair.predicted_size),
        "iou": ratio(pair.overlap, union, otherwise=1.0),
        "accuracy": (image_size - union + pair.overlap) / image_size,
    }
