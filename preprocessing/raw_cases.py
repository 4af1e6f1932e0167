"""The training cases of an nnU-Net raw dataset: checked, and worked through in threads."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from nnunetv2.experiment_planning.verify_dataset_integrity import check_cases
from nnunetv2.imageio.reader_writer_registry import determine_reader_writer_from_dataset_json
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from tqdm import tqdm

from crswin_nnunet.brats.cases import describe_problems
from crswin_nnunet.brats.datasets import DATASET_JSON
from crswin_nnunet.brats.nifti import NoGrid, read_header
from crswin_nnunet.brats.threads import for_each_case
from crswin_nnunet.brats.volumes import read_scan
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.preprocessing.raw_datasets import NIFTI_ENDINGS, CaseFiles, case_files

Result = TypeVar("Result")


def each_case(
    work: Callable[[str, list[str], str], Result],
    cases: Mapping[str, CaseFiles],
    workers: int | None = None,
    bar: bool = False,
) -> list[Result]:
    """``work`` gets a case's name, image files and label file. One error lists all the cases that it failed on."""

    def attempt(name: str) -> Result:
        images, label = cases[name]
        try:
            return work(name, list(map(str, images)), str(label))
        except (AssertionError, RuntimeError, ValueError, IndexError) as error:  # nnU-Net's ways to refuse a case
            raise CrswinError(f"nnU-Net cannot use the case of {label}. Mend or remove it. {error}") from None

    with tqdm(total=len(cases), unit="case", disable=not bar) as shown:  # as nnU-Net's commands show theirs
        results, problems = for_each_case({name: name for name in cases}, attempt, lambda *_: shown.update(), workers)
    if problems:
        raise CrswinError(f"The dataset has {len(problems)} bad case(s).\n{describe_problems(problems)}")
    return list(results.values())


def reader_of(dataset_json: dict[str, Any], cases: Mapping[str, CaseFiles]) -> Any:
    """nnU-Net's reader class for this dataset. Two readers take TIFF files, and it finds the right one by trying."""
    example = None if dataset_json["file_ending"] in NIFTI_ENDINGS else str(next(iter(cases.values())).images[0])
    return determine_reader_writer_from_dataset_json(dataset_json, example, verbose=False)


def check_dataset(folder: Path, dataset_json: dict[str, Any], labels_option: str | None = None) -> None:
    """nnU-Net's checks, and for NIfTI files those of an import: nnU-Net trains on truncated and misaligned ones."""
    if labels_option:
        raise CrswinError(f"{folder / DATASET_JSON} says what the labels mean. Leave out --labels.")
    cases, known = case_files(folder, dataset_json), _known_labels(folder / DATASET_JSON, dataset_json)
    if (declared := dataset_json.get("numTraining")) != len(cases):
        raise CrswinError(
            f'{folder / DATASET_JSON} gives "numTraining" as {declared}, but there are {len(cases)} cases. '
            "Add the missing ones, or correct the number."
        )
    reader = reader_of(dataset_json, cases)

    def check(name: str, images: list[str], label: str) -> None:
        if missing := [file for file in (*images, label) if not Path(file).is_file()]:
            raise CrswinError(f"{missing[0]} is missing. Add it, or remove its case.")
        checked = dataset_json["file_ending"] in NIFTI_ENDINGS and _check_nifti(
            cases[name], "Reorient" in reader.__name__
        )
        if not (checked or check_cases(images, label, len(dataset_json["channel_names"]), reader)):
            raise ValueError("Its files differ in size or spacing, lack a channel, or hold NaN.")
        if unknown := set(np.unique(reader().read_seg(label)[0]).tolist()) - known:
            values = ", ".join(f"{value:g}" for value in sorted(unknown)[:5])
            raise CrswinError(f"{label} has the label(s) {values}, which {DATASET_JSON} does not list. Mend either.")

    each_case(check, cases)


def _known_labels(file: Path, dataset_json: dict[str, Any]) -> set[int]:
    try:
        labels = LabelManager(dataset_json["labels"], dataset_json.get("regions_class_order"))
    except (AssertionError, RuntimeError, KeyError) as error:
        raise CrswinError(f"nnU-Net refuses the labels in {file}: {error}") from None
    known = {*labels.all_labels, *([labels.ignore_label] if labels.has_ignore_label else [])}
    if known != set(range(len(known))):
        raise CrswinError(f"The labels in {file} must be 0, 1, 2, ... without gaps. Renumber them.")
    return known


def _check_nifti(files: CaseFiles, reorients: bool) -> bool:
    """False for files that only nnU-Net can check."""
    first = files.images[0]
    try:
        grid, *_ = [read_header(path).grid for path in (*files.images, files.label)]
    except NoGrid:
        return False
    for path in (*files.images, files.label):
        volume = read_scan(path)
        volume.on_grid(grid, first)
        if not reorients and volume.grid.orientation != grid.orientation:
            raise CrswinError(
                f"{path} is stored as {volume.grid.orientation} and {first.name} as {grid.orientation}, which nnU-Net "
                f'would not notice. Set "overwrite_image_reader_writer" to "SimpleITKIOWithReorient" in {DATASET_JSON}.'
            )
    return True
