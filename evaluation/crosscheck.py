"""Recomputing a case with MedPy. MedPy is GPL and optional, so nothing else imports it."""

import importlib.util
from collections.abc import Iterator, Mapping

import numpy as np

from crswin_nnunet.brats.editions import Convention
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.evaluation.pairs import MaskPair
from crswin_nnunet.evaluation.protocols import Lesions, Protocol
from crswin_nnunet.evaluation.scoring import Row, Scores
from crswin_nnunet.evaluation.voxels import Array, Flags

TOLERANCE = 1e-6


def require_medpy() -> None:
    if importlib.util.find_spec("medpy") is None:
        raise CrswinError("The cross-check needs MedPy, which is not installed. Run: pip install medpy")


def _by_medpy(prediction: Flags, reference: Flags, spacing: tuple[float, ...]) -> Row:
    from medpy.metric import binary
    from scipy.ndimage import find_objects

    scores = {"specificity": binary.specificity(prediction, reference)} if not reference.all() else {}
    # Empty space round the masks changes nothing below, and would cost seconds.
    for box in find_objects((prediction | reference).view(np.uint8)):
        prediction, reference = prediction[box], reference[box]
        scores |= {"dice": binary.dc(prediction, reference), "iou": binary.jc(prediction, reference)}
        if prediction.any() and reference.any():
            scores["precision"] = binary.precision(prediction, reference)
            scores["sensitivity"] = binary.sensitivity(prediction, reference)
            scores["hd95_mm"] = binary.hd95(prediction, reference, spacing)
            scores["hd95"] = scores["hd95_mm"] if set(spacing) == {1} else binary.hd95(prediction, reference)
    return scores


def _ours(protocol: Protocol, row: Row, pair: MaskPair) -> Row:
    """The reported scores that MedPy defines alike, with the pooled HD95 even where another kind is reported."""
    ours = dict(row)
    if protocol.hd95 == "surfel" or (protocol.lesions is Lesions.ONE_TO_ONE and not pair.overlap):
        del ours["hd95"]
    if "hd95_mm" not in ours and pair.reference_size and pair.predicted_size:
        ours["hd95_mm"] = pair.pooled_hd95
    return ours


def disagreements(
    protocol: Protocol,
    scores: Scores,
    pairs: Mapping[str, MaskPair],
    prediction: tuple[Array, Convention],
    reference: tuple[Array, Convention],
) -> Iterator[str]:
    """A line for each score that MedPy, starting from the label arrays, finds otherwise."""
    for region, pair in pairs.items():
        predicted, actual = (np.isin(array, labels.values_of(region)) for array, labels in (prediction, reference))
        if protocol.lesions is Lesions.DILATED_BOTH:  # MedPy does not know this protocol's filter.
            predicted = np.zeros_like(predicted)
            predicted[tuple(pair.prediction)] = True
        ours = _ours(protocol, scores[region], pair)
        for column, theirs in _by_medpy(predicted, actual, pair.spacing).items():
            if column in ours and not abs(ours[column] - theirs) <= TOLERANCE:
                yield f"{region} {column} is {ours[column]:.7f}, but MedPy gives {theirs:.7f}. Please report this."
