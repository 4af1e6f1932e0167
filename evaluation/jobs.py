"""Scoring one case from its files. Whatever is wrong with them ends in that case's result."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from crswin_nnunet.brats.editions import convert_labels
from crswin_nnunet.brats.grids import Grid, align
from crswin_nnunet.brats.volumes import Volume, read_labels
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.evaluation.conventions import Reading
from crswin_nnunet.evaluation.crosscheck import disagreements
from crswin_nnunet.evaluation.protocols import Protocol
from crswin_nnunet.evaluation.results import CaseResult
from crswin_nnunet.evaluation.scoring import Scorer, worst_without_reference
from crswin_nnunet.evaluation.voxels import Array, LabelledVoxels

REORIENTED = "The prediction is stored in another orientation and was aligned. The official scorer would reject it."
ROUNDED = "The prediction's header differs from the reference's by rounding. An official scorer may reject it."


@dataclass(frozen=True)
class MaskFile:
    path: Path
    reading: Reading

    def labelled(self, array: Array, protocol: Protocol) -> LabelledVoxels:
        labelled = LabelledVoxels.of(array)
        self.reading.check(labelled.values, self.path)
        try:
            convert_labels(np.array(labelled.values, np.uint8), self.reading.convention, protocol.convention)
        except CrswinError as error:
            raise CrswinError(f"{self.path} does not fit --protocol {protocol.name}. {error}") from None
        return labelled


@dataclass(frozen=True)
class Job:
    """Each side is its file, or the reason why it has no usable one. A prediction that is None is missing."""

    name: str
    reference: MaskFile | str
    prediction: MaskFile | str | None


def usable(side: MaskFile | str) -> MaskFile:
    if isinstance(side, str):
        raise CrswinError(side)
    return side


def on_grid_of(prediction: Volume, grid: Grid, owner: Path) -> Array:
    """The prediction as indexed on the ``grid`` of the file ``owner``, which may differ in orientation only."""
    aligned = align(prediction.array, prediction.grid, grid)
    if aligned is not None:
        return aligned
    if prediction.grid.size != grid.size:
        cause, remedy = "has another shape than", "Resample it to the grid of its scan"
    else:
        lost = not any(prediction.grid.origin) and any(grid.origin)
        cause = "has lost the affine of" if lost else "has another affine than"
        remedy = "Save it with the header of its scan"
    difference = prediction.grid.difference(grid)
    raise CrswinError(f"{prediction.path} {cause} {owner}: {difference}. {remedy}.")


def _scorer(file: MaskFile, reference: Volume, protocol: Protocol) -> Scorer:
    labelled = file.labelled(reference.array, protocol)
    return Scorer(labelled, reference.grid.spacing[::-1], protocol, labels=file.reading.convention)


def _scored(job: Job, file: MaskFile, reference: Volume, scorer: Scorer, cross_check: bool) -> CaseResult:
    prediction = read_labels(file.path)
    array = on_grid_of(prediction, reference.grid, reference.path)
    labelled, labels = file.labelled(array, scorer.protocol), file.reading.convention
    result = CaseResult(job.name, scorer.score(labelled, labels=labels))
    if prediction.grid != reference.grid:
        result = replace(result, note=REORIENTED if array is not prediction.array else ROUNDED)
    if cross_check:
        sides = (array, labels), (reference.array, usable(job.reference).reading.convention)
        found = disagreements(scorer.protocol, result.scores, scorer.masks(labelled, labels=labels), *sides)
        result = replace(result, disagreements=tuple(found))
    return result


def score_job(job: Job, protocol: Protocol, cross_check: bool) -> CaseResult:
    try:
        reference_file = usable(job.reference)
        reference = read_labels(reference_file.path)
        scorer = _scorer(reference_file, reference, protocol)
    except CrswinError as error:
        return CaseResult(job.name, worst_without_reference(protocol), "failed", str(error))
    if job.prediction is None:
        return CaseResult(job.name, scorer.worst(), "missing", "There is no prediction.")
    try:
        return _scored(job, usable(job.prediction), reference, scorer, cross_check)
    except CrswinError as error:
        return CaseResult(job.name, scorer.worst(), "failed", str(error))
