"""Pictures of the worst, the median and the best case."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from crswin_nnunet.brats.cases import Case, find_cases
from crswin_nnunet.brats.grids import Grid
from crswin_nnunet.brats.volumes import Volume, read_labels, read_scans
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.evaluation.jobs import Job, MaskFile, on_grid_of
from crswin_nnunet.evaluation.pairing import Pair
from crswin_nnunet.evaluation.results import Evaluation
from crswin_nnunet.reports.overlays import comparison_png

_SEQUENCES_TO_SHOW = ("flair", "t1ce", "t2", "t1")


@dataclass(frozen=True)
class Example:
    kind: str
    case: str
    score: float
    png: bytes | None
    caption: str


def find_scans(pairs: Sequence[Pair], references: Path, scans: Path | None) -> dict[str, Case]:
    """The cases that have scans, by lower-case name: under ``scans``, with the references, or in their ``imagesTr``."""
    found = [pair.reference.case for pair in pairs if pair.reference.case]
    references = references.absolute()
    if scans:
        found += find_cases(scans).cases
    elif references.name.startswith("labels"):
        with suppress(CrswinError):
            found += find_cases(references.with_name(references.name.replace("labels", "images", 1))).cases
    return {case.name.casefold(): case for case in found if case.images}


def _picture(job: Job, scanned: Case) -> tuple[bytes, str]:
    assert isinstance(job.reference, MaskFile) and isinstance(job.prediction, MaskFile)
    sequence = next(name for name in (*_SEQUENCES_TO_SHOW, *scanned.images) if name in scanned.images)
    (image,) = read_scans(scanned, [sequence])
    reference = read_labels(job.reference.path)
    scan = Volume(sitk.GetArrayViewFromImage(image), Grid.of(image), scanned.images[sequence])
    png = comparison_png(
        scan.on_grid(reference.grid, reference.path),
        (reference.array, job.reference.reading.convention),
        (
            on_grid_of(read_labels(job.prediction.path), reference.grid, reference.path),
            job.prediction.reading.convention,
        ),
        reference.grid,
    )
    return png, sequence.upper()


def draw_examples(evaluation: Evaluation, jobs: Sequence[Job], scanned: Mapping[str, Case]) -> list[Example]:
    """Chosen by the first ranked score among the scored cases that have scans."""
    scores = evaluation.values(evaluation.headline[0])[:, -1]
    order = [
        index
        for index in np.argsort(scores, kind="stable").tolist()
        if evaluation.cases[index].status == "scored" and jobs[index].name.casefold() in scanned
        if not np.isnan(scores[index])
    ]
    kinds = {order[len(order) // 2]: "Median", order[-1]: "Best", order[0]: "Worst"} if order else {}
    examples = []
    for index in sorted(kinds, key=order.index):
        job, kind = jobs[index], kinds[index] if len(order) > 1 else "Case"
        try:
            examples.append(Example(kind, job.name, scores[index], *_picture(job, scanned[job.name.casefold()])))
        except CrswinError as error:  # A bad scan says nothing about the scores.
            examples.append(Example(kind, job.name, scores[index], None, str(error)))
    return examples
