"""One prediction with its reference, held sparsely so that many settings can be tried on it."""

import zipfile
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from crswin_nnunet.brats.datasets import read_dataset_json
from crswin_nnunet.brats.filenames import stem_of
from crswin_nnunet.brats.grids import Grid
from crswin_nnunet.brats.volumes import Volume, read_labels
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.evaluation.conventions import dataset_near
from crswin_nnunet.evaluation.jobs import Job, MaskFile, on_grid_of, usable
from crswin_nnunet.evaluation.protocols import Protocol
from crswin_nnunet.evaluation.scoring import Scorer
from crswin_nnunet.evaluation.voxels import Array, LabelledVoxels, select
from crswin_nnunet.files import read_json
from crswin_nnunet.inference.outputs import Outputs
from crswin_nnunet.inference.postprocessing import Components, Postprocessing
from crswin_nnunet.inference.probabilities import read_probabilities
from crswin_nnunet.inference.receipts import OutputFolder

THRESHOLDS = (0.3, 0.4, 0.5, 0.6, 0.7)
_MOST_DISAGREEMENT = 0.02  # between a mask and its probabilities, as a share of the tumour


@dataclass(frozen=True)
class Sample:
    """A case's files. ``nnunet`` is the ``dataset.json`` of probabilities in nnU-Net's layout, and None for ours."""

    job: Job
    probabilities: Path | None = None
    nnunet: Path | None = None

    @classmethod
    def of(cls, job: Job) -> "Sample":
        if not isinstance(job.prediction, MaskFile):
            return cls(job)
        mask = job.prediction.path
        if (ours := OutputFolder(mask.parent).probabilities(stem_of(mask))).is_file():
            return cls(job, ours)
        if (theirs := mask.with_name(f"{stem_of(mask)}.npz")).is_file() and (dataset := dataset_near(mask.parent)):
            return cls(job, theirs, dataset) if Outputs.of(read_dataset_json(dataset)).painted else cls(job)
        return cls(job)


def refuse_filtered(samples: Iterable[Sample]) -> None:
    """Settings that are tuned on filtered masks would replace the very filter that they count on."""
    for mask in (sample.job.prediction.path for sample in samples if isinstance(sample.job.prediction, MaskFile)):
        if (receipt := OutputFolder(mask.parent).receipt(stem_of(mask))) and receipt.postprocessed:
            raise CrswinError(f"{mask} is post-processed already. Predict with --no-postprocess or --probabilities.")


@dataclass(frozen=True)
class _Likely:
    """The voxels that some threshold would label, and their probabilities as (channel, voxel)."""

    voxels: LabelledVoxels
    probabilities: Array
    outputs: Outputs


def relabelled(voxels: LabelledVoxels, labels: Array) -> LabelledVoxels:
    kept = labels != 0
    return LabelledVoxels(voxels.shape, voxels.positions[kept], select(voxels.voxels, kept), labels[kept])


class LoadedCase:
    def __init__(self, sample: Sample, protocol: Protocol) -> None:
        reference_file = usable(sample.job.reference)
        file = usable(sample.job.prediction or "There is no prediction. Predict it, or pass --only-predicted.")
        reference, mask = read_labels(reference_file.path), read_labels(file.path)
        self._reference = reference_file.labelled(reference.array, protocol)
        self._reference_labels, self.spacing = reference_file.reading.convention, reference.grid.spacing[::-1]
        self._mask = file.labelled(on_grid_of(mask, reference.grid, reference.path), protocol)
        self.convention, self._likely = file.reading.convention, None
        if sample.probabilities and sample.nnunet:
            self._likely = _read_nnunet(sample.probabilities, sample.nnunet, mask, reference)
            self._check_agreement(sample.probabilities)
        elif sample.probabilities:
            stored = read_probabilities(sample.probabilities)
            self._likely = _sparse(
                stored.cropped, stored.box, stored.outputs, replace(mask, grid=stored.grid), reference
            )
        if self._likely and self._likely.outputs.convention:
            self.convention = self._likely.outputs.convention

    @property
    def has_thresholds(self) -> bool:
        return self._likely is not None and self._likely.outputs.painted is not None

    def scorer(self, protocol: Protocol, surfaces: bool) -> Scorer:
        return Scorer(self._reference, self.spacing, protocol, labels=self._reference_labels, surfaces=surfaces)

    def components(self, thresholds: Mapping[str, float]) -> Components:
        mask = self._mask
        if self._likely:
            settings = Postprocessing.model_validate({"thresholds": thresholds})
            mask = relabelled(self._likely.voxels, settings.painted(self._likely.probabilities, self._likely.outputs))
        return Components(mask, self.convention, self.spacing)

    def mask(self, settings: Postprocessing) -> LabelledVoxels:
        """What ``settings.mask`` makes of the prediction."""
        components = self.components({str(region): value for region, value in settings.thresholds.items()})
        return relabelled(components.labelled, components.labels_after(settings))

    def _check_agreement(self, path: Path) -> None:
        ours, theirs = self.mask(Postprocessing()).positions, self._mask.positions
        if len(np.setxor1d(ours, theirs, assume_unique=True)) > _MOST_DISAGREEMENT * max(len(ours), len(theirs)) + 1:
            raise CrswinError(f"{path} does not give the mask beside it. Predict again, or pass --masks-only.")


def _sparse(array: Array, box: tuple[slice, ...], outputs: Outputs, source: Volume, reference: Volume) -> _Likely:
    """``array`` holds the probabilities within ``box`` of the grid of ``source``."""
    likely = (array > min(THRESHOLDS)).any(axis=0) if outputs.painted else Postprocessing().painted(array, outputs) > 0
    # Numbering the voxels lets them be turned to the reference's orientation without turning every channel.
    numbers = np.zeros(source.grid.shape, np.int32)
    numbers[box][likely] = np.arange(1, np.count_nonzero(likely) + 1)
    voxels = LabelledVoxels.of(on_grid_of(replace(source, array=numbers), reference.grid, reference.path))
    return _Likely(voxels, array[:, likely][:, voxels.labels - 1], outputs)


def _read_nnunet(path: Path, dataset: Path, mask: Volume, reference: Volume) -> _Likely:
    try:
        with np.load(path) as stored:
            array = stored["probabilities"]
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise CrswinError(f"{path} cannot be read ({error}). Predict again, or pass --masks-only.") from None
    dataset_json = read_dataset_json(dataset)
    outputs, grid = Outputs.of(dataset_json), mask.grid
    if _reader_of(dataset, dataset_json).endswith("WithReorient"):  # It turns only the mask back, not these.
        grid = Grid.of(sitk.DICOMOrient(grid.image(mask.array), "RAS"))
    if array.shape != (len(outputs.values), *grid.shape):
        raise CrswinError(f"{path} has another shape than the mask beside it. Predict again, or pass --masks-only.")
    return _sparse(array, (slice(None),) * 3, outputs, replace(mask, grid=grid), reference)


def _reader_of(dataset: Path, dataset_json: Mapping[str, object]) -> str:
    plans = dataset.with_name("plans.json")
    planned = read_json(plans).get("image_reader_writer") if plans.is_file() else None
    return str(planned or dataset_json.get("overwrite_image_reader_writer"))
