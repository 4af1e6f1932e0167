"""Scoring label arrays under a protocol."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from crswin_nnunet.brats.editions import Convention, convert_labels, get_convention, settle_convention
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.evaluation.columns import is_distance, is_share
from crswin_nnunet.evaluation.instances import Instances
from crswin_nnunet.evaluation.lesions import Lesion, lesionwise_scores, score_lesions
from crswin_nnunet.evaluation.measures import DICE, lesion_surface_measures, overlap_scores, region_surface_measures
from crswin_nnunet.evaluation.pairs import MaskPair
from crswin_nnunet.evaluation.protocols import Lesions, Protocol, Region, get_protocol
from crswin_nnunet.evaluation.voxels import Array, Integers, LabelledVoxels, Voxels

Row: TypeAlias = dict[str, float]
Labels: TypeAlias = str | Convention | None


@dataclass(frozen=True)
class Scores:
    """``scores["ET"]["dice"]`` is a cell of ``cases.csv``."""

    regions: dict[str, Row]
    lesions: list[Lesion]
    confusion: Integers  # voxels by [reference label, predicted label], in the protocol's convention

    def __getitem__(self, region: str) -> Row:
        return self.regions[region]


class _Side:
    """One label volume in the protocol's convention, with its regions split into instances on demand."""

    def __init__(self, labelled: LabelledVoxels, protocol: Protocol, voxel_mm3: float, is_prediction: bool) -> None:
        self.labelled, self._protocol = labelled, protocol
        self._grouped = not is_prediction or protocol.lesions is Lesions.DILATED_BOTH
        self._filtered = is_prediction and protocol.lesions is Lesions.DILATED_BOTH
        self._filter_unit = voxel_mm3 if protocol.filter_unit == "mm3" else 1.0
        self._unmerged: dict[str, Instances] = {}
        self._merged: dict[str, Instances] = {}
        self.filtered_count: dict[str, int] = {}

    def voxels(self, region: Region) -> Voxels:
        """The region as the protocol scores it, which is without the specks that it filters."""
        return self._split(region).voxels if self._filtered else self._all_voxels(region)

    def instances(self, region: Region) -> Instances:
        if region.name not in self._merged:
            instances = self._split(region)
            for partner in region.partners:
                instances = instances.merged_through(self._split(partner))
            self._merged[region.name] = instances
        return self._merged[region.name]

    def _all_voxels(self, region: Region) -> Voxels:
        return self.labelled.region(self._protocol.convention.values_of(region.name))

    def _split(self, region: Region) -> Instances:
        if region.name not in self._unmerged:
            instances = Instances.of(self._all_voxels(region), region.dilation if self._grouped else 0)
            count = len(instances.present)
            if self._filtered:
                instances = instances.larger_than(region.small_mm3 / self._filter_unit)
            self.filtered_count[region.name] = count - len(instances.present)
            if any(region.name in _merging_group(other) for other in self._protocol.regions):
                instances = instances.in_official_order(region.dilation)
            self._unmerged[region.name] = instances
        return self._unmerged[region.name]


def _merging_group(region: Region) -> list[str]:
    return [member.name for member in (region, *region.partners)] if region.partners else []


def _in_convention(volume: Array | LabelledVoxels, labels: Labels, target: Convention, role: str) -> LabelledVoxels:
    labelled = volume if isinstance(volume, LabelledVoxels) else LabelledVoxels.of(np.asarray(volume))
    source = get_convention(labels) if isinstance(labels, str) else labels or target
    settle_convention(labelled.values, [source], f"The {role}")
    if source == target:
        return replace(labelled, labels=labelled.labels.astype(np.uint8))
    values = np.array(labelled.values, np.uint8)
    converted = np.zeros(max(source.values) + 1, np.uint8)
    converted[values] = convert_labels(values, source, target)
    return replace(labelled, labels=converted.take(labelled.labels.astype(np.intp)))


def _confusion(reference: LabelledVoxels, prediction: LabelledVoxels, label_count: int) -> Integers:
    predicted = np.zeros(math.prod(reference.shape), np.uint8)
    predicted[prediction.positions] = prediction.labels
    both = reference.labels * label_count + predicted[reference.positions]
    counts = np.bincount(both, minlength=label_count**2).reshape(label_count, label_count)
    counts[0] = np.bincount(prediction.labels, minlength=label_count) - counts.sum(axis=0)
    counts[0, 0] += predicted.size - counts.sum()
    return counts


class Scorer:
    """Scores any number of predictions against one reference, whose lesions are found only once.

    Arrays and ``spacing`` (mm) are in the order (z, y, x) of SimpleITK and nnU-Net; transpose those of nibabel.
    ``labels`` names the convention of an array where it is not the protocol's. With ``surfaces=False`` the columns of
    HD95 and NSD, which take most of the time, are left out.
    """

    def __init__(
        self,
        reference: Array | LabelledVoxels,
        spacing: Sequence[float],
        protocol: str | Protocol,
        *,
        labels: Labels = None,
        surfaces: bool = True,
    ) -> None:
        self.protocol, self.shape = get_protocol(protocol), reference.shape
        self.spacing = tuple(map(float, spacing))
        if (
            len(self.shape) != 3
            or 0 in self.shape
            or len(self.spacing) != 3
            or not all(0 < step < math.inf for step in self.spacing)
        ):
            raise CrswinError(f"Scoring needs 3-D arrays and 3 positive spacings, not {self.shape} and {self.spacing}.")
        self._voxel_mm3 = math.prod(self.spacing)
        self._reference = self._side(reference, labels, "reference")
        self._region_measures, self._lesion_measures = {"dice": DICE}, {"dice": DICE}
        if surfaces:
            self._region_measures |= region_surface_measures(self.protocol, self.shape, self.spacing)
            self._lesion_measures |= lesion_surface_measures(self.protocol, self.shape, self.spacing)

    def score(self, prediction: Array | LabelledVoxels, *, labels: Labels = None) -> Scores:
        predicted = self._side(prediction, labels, "prediction")
        scored = {region.name: self._score_region(region, predicted) for region in self.protocol.regions}
        confusion = _confusion(self._reference.labelled, predicted.labelled, max(self.protocol.convention.values) + 1)
        lesions = [lesion for _, of_region in scored.values() for lesion in of_region]
        return Scores({name: row for name, (row, _) in scored.items()}, lesions, confusion)

    def masks(self, prediction: Array | LabelledVoxels, *, labels: Labels = None) -> dict[str, MaskPair]:
        """The masks behind each region's whole-region columns."""
        predicted = self._side(prediction, labels, "prediction")
        return {region.name: self._pair(region, predicted) for region in self.protocol.regions}

    def worst(self) -> Scores:
        """The scores of a prediction that is missing or unusable. Counts and volumes are those of an empty one."""
        empty = self.score(np.zeros(self.shape, np.uint8))
        penalty = self.protocol.rejection_penalty(self.shape)
        return replace(empty, regions={name: row | _worst_of(row, penalty) for name, row in empty.regions.items()})

    def _side(self, volume: Array | LabelledVoxels, labels: Labels, role: str) -> _Side:
        if volume.shape != self.shape:
            raise CrswinError(f"The {role} has shape {volume.shape} and the reference {self.shape}. Use one grid.")
        labelled = _in_convention(volume, labels, self.protocol.convention, role)
        return _Side(labelled, self.protocol, self._voxel_mm3, is_prediction=role == "prediction")

    def _pair(self, region: Region, predicted: _Side) -> MaskPair:
        return MaskPair(self._reference.voxels(region), predicted.voxels(region), self.spacing)

    def _score_region(self, region: Region, predicted: _Side) -> tuple[Row, list[Lesion]]:
        pair = self._pair(region, predicted)
        row = self._whole_region_scores(pair)
        if self.protocol.lesions is Lesions.NONE:
            return row, []
        instances = self._reference.instances(region), predicted.instances(region)
        lesions = list(score_lesions(self.protocol, region, instances, pair, self._lesion_measures))
        row |= lesionwise_scores(self.protocol, lesions, self._lesion_measures)
        if self.protocol.lesions is Lesions.DILATED_BOTH:
            row["lesion_filtered"] = predicted.filtered_count[region.name]
        return row, lesions

    def _whole_region_scores(self, pair: MaskPair) -> Row:
        # In 2026, masks that do not overlap are a miss however near they are, and two empty masks have no score.
        is_2026 = self.protocol.lesions is Lesions.ONE_TO_ONE
        row = {
            column: measure.worst if is_2026 and not pair.overlap and column != "hd95_mm" else measure(pair)
            for column, measure in self._region_measures.items()
        }
        row |= overlap_scores(pair, math.prod(self.shape))
        if is_2026 and not pair.reference_size + pair.predicted_size:
            row |= dict.fromkeys([*self._region_measures, "sensitivity", "iou"], math.nan)
        millilitres = self._voxel_mm3 / 1000
        return row | {
            "reference_ml": pair.reference_size * millilitres,
            "predicted_ml": pair.predicted_size * millilitres,
        }


def _worst_of(row: Row, penalty: float) -> Row:
    return {column: 0.0 for column in row if is_share(column)} | dict.fromkeys(filter(is_distance, row), penalty)


def worst_without_reference(protocol: Protocol) -> Scores:
    """The scores of a case whose reference is unusable. Its counts and volumes are unknown."""
    blank = Scorer(np.zeros((1, 1, 1), np.uint8), (1, 1, 1), protocol).worst()
    penalty = protocol.rejection_penalty(None)
    rows = {name: dict.fromkeys(row, math.nan) | _worst_of(row, penalty) for name, row in blank.regions.items()}
    return Scores(rows, [], np.zeros_like(blank.confusion))


def score_arrays(
    prediction: Array,
    reference: Array,
    spacing: Sequence[float],
    protocol: str | Protocol,
    *,
    labels: Labels = None,
) -> Scores:
    """Score one pair of label arrays that share a convention. See ``Scorer`` for the axes, and for many predictions."""
    return Scorer(reference, spacing, protocol, labels=labels).score(prediction, labels=labels)
