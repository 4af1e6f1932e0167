"""Predicts cases on disk into a folder of masks."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from crswin_nnunet.brats.cases import Case, Found, Problem, find_cases
from crswin_nnunet.brats.editions import CONVENTIONS, Convention
from crswin_nnunet.environment import usable_workers
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.files import locked
from crswin_nnunet.inference.jobs import Job
from crswin_nnunet.inference.pipeline import overlapped
from crswin_nnunet.inference.receipts import OutputFolder, Receipt
from crswin_nnunet.inference.resuming import claim
from crswin_nnunet.inference.segmenter import Models, Segmenter
from crswin_nnunet.progress import Count

__all__ = ["Predictions", "predict"]


@dataclass(frozen=True)
class Predictions:
    """Everything is by case name, and includes the cases that an earlier run had done."""

    masks: dict[str, Path] = field(default_factory=dict)
    conventions: dict[str, Convention] = field(default_factory=dict)  # empty for a model that is not of BraTS
    volumes_ml: dict[str, dict[str, float]] = field(default_factory=dict)
    kept: list[str] = field(default_factory=list)  # done earlier
    problems: list[Problem] = field(default_factory=list)  # these cases were not predicted
    warnings: list[Problem] = field(default_factory=list)  # reasons to doubt a mask, or under "model" all of them
    postprocessing: str = "none"

    def add(self, case: str, mask: Path, receipt: Receipt) -> None:
        self.masks[case], self.volumes_ml[case] = mask, receipt.volumes_ml
        self.warnings.extend(Problem(case, warning) for warning in receipt.warnings)
        if receipt.labels:
            self.conventions[case] = CONVENTIONS[receipt.labels]


def predict(
    source: Path | str | Sequence[Case],
    model: Models,
    output: Path | str,
    *,
    quality: str = "fast",
    postprocess: bool | None = None,
    labels: str | None = None,
    probabilities: bool = False,
    overlays: bool = False,
    overwrite: bool = False,
    mixed: bool = False,
    masks_only: bool = False,
    progress: Count | None = None,
) -> Predictions:
    """Write ``output/CASE.nii.gz`` for each case. A bad case is listed and does not stop the rest.

    Called again, it does only what is missing. Masks made in another way are refused, or with ``overwrite`` replaced.
    ``mixed`` lets the folder hold such masks of other cases, as in a cross-validation. ``masks_only`` writes no
    table, record, receipt or lock, for a challenge's container.
    """
    segmenter, folder = Segmenter(model, quality, postprocess), OutputFolder(Path(output))
    found = find_cases(Path(source), segmenter.sequences) if isinstance(source, Path | str) else Found(list(source))
    job = Job(segmenter, folder, labels, probabilities, overlays, masks_only)
    _refuse_clashes(found.cases, folder)
    result = Predictions(problems=list(found.problems), postprocessing=segmenter.postprocessing.describe())
    result.warnings.extend(Problem("model", warning) for warning in segmenter.warnings)
    with contextlib.nullcontext() if masks_only else locked(folder.path):
        done, missing = claim(job, found, overwrite, mixed)
        for name, receipt in done.items():
            result.add(name, folder.mask(name), receipt)
            result.kept.append(name)
        try:
            _run(job, missing, result, progress)
        finally:
            if not masks_only:
                folder.write_volumes()
    return result


def _refuse_clashes(cases: Sequence[Case], folder: OutputFolder) -> None:
    if folder.path.exists() and not folder.path.is_dir():
        raise CrswinError(f"{folder.path} is a file. Name a folder for the masks.")
    if len({case.name.casefold() for case in cases}) < len(cases):
        raise CrswinError("Two cases have the same name, and so would their masks. Rename one.")
    inputs = {path.resolve() for case in cases for path in (*case.images.values(), case.label) if path}
    if clash := next((path for case in cases if (path := folder.mask(case.name)).resolve() in inputs), None):
        raise CrswinError(f"{clash} is one of the inputs, and a mask would replace it. Choose another output folder.")


def _run(job: Job, cases: Sequence[Case], result: Predictions, progress: Count | None) -> None:
    if not cases:
        return
    progress = progress or (lambda done, total: None)
    progress(0, len(cases))
    # A CPU is busy with the network. A GPU is done with a case sooner than one core can read the next.
    workers = 1 if job.segmenter.models[0].device.type == "cpu" else usable_workers()
    with contextlib.closing(overlapped(cases, job.read, job.compute, job.write, workers)) as outcomes:
        for done, (case, outcome) in enumerate(outcomes, 1):
            if isinstance(outcome, CrswinError):
                result.problems.append(Problem(case.name, str(outcome)))
            else:
                result.add(case.name, job.folder.mask(case.name), outcome)
            progress(done, len(cases))
