"""nnU-Net's dataset fingerprint, in threads and without its 100 million intensity samples."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import DatasetFingerprintExtractor
from nnunetv2.paths import nnUNet_preprocessed

from crswin_nnunet.files import read_json, write_json
from crswin_nnunet.preprocessing.cropping import nonzero_box
from crswin_nnunet.preprocessing.raw_cases import each_case, reader_of
from crswin_nnunet.preprocessing.raw_datasets import case_files

PERCENTILES = {"percentile_00_5": 0.5, "median": 50, "percentile_99_5": 99.5}
_SAMPLES_A_CASE = 10_000  # the fewest
_SAMPLES = 1_000_000  # in all. They put a mean within 0.1% of a deviation, and only CT's normalisation reads them.


class CaseAnalysis(NamedTuple):
    shape: tuple[int, ...]  # after cropping
    spacing: list[float]
    samples: list[Any]  # of the labelled voxels, by channel
    relative_size: float


def analyse_case(images: list[str], label: str, reader: Any, count: int = _SAMPLES_A_CASE) -> CaseAnalysis:
    channels, properties = reader().read_images(images)
    box = (slice(None), *nonzero_box(channels))
    cropped, labels = channels[box], reader().read_seg(label)[0][box]
    samples, _ = DatasetFingerprintExtractor.collect_foreground_intensities(labels, cropped, num_samples=count)
    return CaseAnalysis(
        cropped.shape[1:], list(map(float, properties["spacing"])), samples, cropped.size / channels.size
    )


def intensity_statistics(samples: Any) -> dict[str, float]:
    values = samples if len(samples) else np.zeros(1)  # there may be no tumour at all
    statistics = {"mean": values.mean(), "std": values.std(), "min": values.min(), "max": values.max()}
    statistics |= dict(zip(PERCENTILES, np.percentile(values, list(PERCENTILES.values())), strict=True))
    return {name: float(value) for name, value in statistics.items()}


class CRSwinFingerprintExtractor(DatasetFingerprintExtractor):
    """The same shapes and spacings as nnU-Net's, and intensity statistics from fewer samples."""

    def run(self, overwrite_existing: bool = False) -> dict[str, Any]:
        file = Path(nnUNet_preprocessed) / self.dataset_name / "dataset_fingerprint.json"
        if overwrite_existing or not file.is_file():
            write_json(file, self._extract())
        return read_json(file)

    def _extract(self) -> dict[str, Any]:
        cases = case_files(Path(self.input_folder), self.dataset_json)
        reader = reader_of(self.dataset_json, cases)
        count = max(_SAMPLES_A_CASE, _SAMPLES // len(cases))
        analyses = each_case(
            lambda _, images, label: analyse_case(images, label, reader, count),
            cases,
            self.num_processes,
            self.show_progress_bar,
        )
        shapes, spacings, samples, sizes = zip(*analyses, strict=True)
        channels = map(np.concatenate, zip(*samples, strict=True))
        return {
            "spacings": spacings,
            "shapes_after_crop": shapes,
            "foreground_intensity_properties_per_channel": dict(enumerate(map(intensity_statistics, channels))),
            "median_relative_size_after_cropping": float(np.median(sizes)),
        }
