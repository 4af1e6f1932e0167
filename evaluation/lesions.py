"""Matching predicted lesions to those of the reference, and the lesion-wise scores."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from crswin_nnunet.evaluation.instances import Instances
from crswin_nnunet.evaluation.measures import Measure, ratio
from crswin_nnunet.evaluation.pairs import MaskPair
from crswin_nnunet.evaluation.protocols import Lesions, Protocol, Region
from crswin_nnunet.evaluation.voxels import Voxels, select

Matches: TypeAlias = dict[int, list[int]]  # reference id: predicted ids
SMALLEST_MATCH_DICE = 1e-6


class Lesion(NamedTuple):
    """A lesion of the reference, or a false positive."""

    region: str
    outcome: Literal["matched", "missed", "false_positive"]
    small: bool  # a reference lesion under the protocol's size limit
    reference_ml: float
    predicted_ml: float
    centre: tuple[int, ...]  # voxel index (z, y, x)
    scores: Mapping[str, float]


def match_by_reach(reference: Instances, prediction: Instances) -> Matches:
    """Each lesion takes every predicted instance that has a voxel in its dilated form."""
    matches: Matches = {}
    for lesion, predicted in reference.reaching(prediction).tolist():
        matches.setdefault(lesion, []).append(predicted)
    return matches


def match_one_to_one(reference: Instances, prediction: Instances) -> Matches:
    """The assignment of overlapping instances with the largest total Dice."""
    from scipy.optimize import linear_sum_assignment

    overlap = np.zeros((len(reference.sizes), len(prediction.sizes)))
    np.add.at(overlap, (reference.halo_ids_at(prediction.voxels), prediction.ids), 1)
    dice = 2 * overlap[1:, 1:] / np.add.outer(reference.sizes[1:], prediction.sizes[1:])
    cost = np.where(dice >= SMALLEST_MATCH_DICE, 1 - dice, 1 + SMALLEST_MATCH_DICE)
    assigned = zip(*linear_sum_assignment(cost), strict=True)
    return {int(row) + 1: [int(column) + 1] for row, column in assigned if cost[row, column] < 1}


def _centre(voxels: Voxels) -> tuple[int, ...]:
    return tuple(round(total / voxels.shape[1]) for total in voxels.sum(axis=1).tolist())


def _false_positives(prediction: Instances, matches: Matches) -> Iterator[tuple[int, tuple[int, ...]]]:
    """The size and centre of each predicted instance that no lesion has taken. There may be many thousands."""
    is_stray = prediction.sizes > 0
    is_stray[[one for taken in matches.values() for one in taken]] = False
    chosen, sizes = is_stray[prediction.ids], prediction.sizes[is_stray]
    sums = [np.bincount(prediction.ids[chosen], axis, len(is_stray)) for axis in select(prediction.voxels, chosen)]
    centres = np.rint(np.array(sums)[:, is_stray] / sizes).astype(int)
    return zip(sizes.tolist(), map(tuple, centres.T.tolist()), strict=True)


def score_lesions(
    protocol: Protocol,
    region: Region,
    instances: tuple[Instances, Instances],
    whole: MaskPair,
    measures: Mapping[str, Measure],
) -> Iterator[Lesion]:
    """Every lesion of the reference, then every false positive. ``whole`` is the region's own pair of masks."""
    reference, prediction = instances
    match = match_one_to_one if protocol.lesions is Lesions.ONE_TO_ONE else match_by_reach
    matches = match(reference, prediction)
    voxel_mm3 = math.prod(whole.spacing)
    worst = {column: measure.worst for column, measure in measures.items()}

    for lesion in reference.present.tolist():
        voxels = reference.voxels_of([lesion])
        small = voxels.shape[1] * voxel_mm3 <= region.small_mm3
        volume, centre = voxels.shape[1] * voxel_mm3 / 1000, _centre(voxels)
        if lesion not in matches:
            yield Lesion(region.name, "missed", small, volume, 0.0, centre, worst)
            continue
        pair = whole.part(voxels, prediction.voxels_of(matches[lesion]))
        scores = {column: measure(pair) for column, measure in measures.items()}
        yield Lesion(region.name, "matched", small, volume, pair.predicted_size * voxel_mm3 / 1000, centre, scores)
    for size, centre in _false_positives(prediction, matches):
        yield Lesion(region.name, "false_positive", False, 0.0, size * voxel_mm3 / 1000, centre, worst)


def _averaged(protocol: Protocol, lesions: Sequence[Lesion]) -> list[Lesion]:
    """The lesions over which the protocol takes its mean."""
    if protocol.lesions is Lesions.ONE_TO_ONE and protocol.detection_dice is None:
        return [lesion for lesion in lesions if lesion.outcome == "matched"]
    large = [lesion for lesion in lesions if not lesion.small]
    scored = [lesion for lesion in large if lesion.outcome != "false_positive"]
    if protocol.lesions is Lesions.ONE_TO_ONE and not scored:
        return []
    return large if protocol.charges_false_positives else scored


def _without_lesions(protocol: Protocol, lesions: Sequence[Lesion], measure: Measure) -> float:
    if protocol.lesions is not Lesions.ONE_TO_ONE:
        return measure.best
    if not lesions or protocol.detection_dice is not None:
        return math.nan
    return math.inf if measure.worst > measure.best else measure.worst


def _f1(found: int, false: int, missed: int) -> float:
    return ratio(2 * found, 2 * found + false + missed)


def _detection_f1(lesions: Sequence[Lesion], small: bool, least_dice: float, false: int) -> float:
    group = [lesion for lesion in lesions if lesion.small == small and lesion.outcome != "false_positive"]
    found = sum(lesion.scores["dice"] >= least_dice for lesion in group)
    return _f1(found, false, len(group) - found) if group else math.nan


def lesionwise_scores(
    protocol: Protocol, lesions: Sequence[Lesion], measures: Mapping[str, Measure]
) -> dict[str, float]:
    """The lesion-wise columns of one region."""
    outcomes = [lesion.outcome for lesion in lesions if not lesion.small]
    found, false, missed = (outcomes.count(outcome) for outcome in ("matched", "false_positive", "missed"))
    scores: dict[str, float] = {"lesion_tp": found, "lesion_fp": false, "lesion_fn": missed}
    scores |= {"lesion_small": len(lesions) - len(outcomes), "lesion_f1": _f1(found, false, missed)}
    averaged = _averaged(protocol, lesions)
    for column, measure in measures.items():
        total = math.fsum(lesion.scores[column] for lesion in averaged)
        scores[f"lesionwise_{column}"] = ratio(total, len(averaged), _without_lesions(protocol, lesions, measure))
    if protocol.detection_dice is not None:
        scores["large_lesion_f1"] = _detection_f1(lesions, False, protocol.detection_dice, false)
        scores["small_lesion_f1"] = _detection_f1(lesions, True, protocol.detection_dice, false)
    return scores
