"""A reference is never scored or packed as a prediction."""

import shutil
import zipfile

import numpy as np
import pytest

from crswin_nnunet.brats.volumes import read_labels, write_mask
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.evaluation import compare, evaluate
from crswin_nnunet.preprocessing.dataset_import import import_dataset
from crswin_nnunet.preprocessing.phantoms import write_phantoms
from crswin_nnunet.submission.packing import pack


@pytest.fixture
def cases(tmp_path):
    return write_phantoms(tmp_path / "cases", 5, (16, 16, 16), name="BraTS2021_{:05d}")


def write_empty_masks(cases, directory):
    for case in cases:
        reference = case / f"{case.name}_seg.nii.gz"
        write_mask(np.zeros_like(read_labels(reference).array), reference, directory / f"{case.name}.nii.gz")


def make_run(cases, directory):
    import_dataset(cases[0].parent, directory / "nnunet/nnUNet_raw/Dataset001_Run")
    (directory / "run.json").write_text("{}")
    write_empty_masks(cases[:2], directory / "validation")
    return directory


def test_run_directory_stands_for_its_validation_masks(cases, tmp_path):
    runs = [make_run(cases, tmp_path / name) for name in ("first", "second")]
    for evaluation in (evaluate(runs[0], tmp_path / "cases"), compare(runs, tmp_path / "cases").leader):
        assert (len(evaluation.cases), evaluation.mean("dice"), evaluation.problems) == (2, 0, [])


def test_run_directory_is_no_reference(cases, tmp_path):
    with pytest.raises(CrswinError, match="is a run"):
        evaluate(make_run(cases, tmp_path / "first"), make_run(cases, tmp_path / "second"))


def test_labels_of_a_nested_dataset_are_no_predictions(cases, tmp_path):
    import_dataset(tmp_path / "cases", tmp_path / "project/nnUNet_raw/Dataset001_Run")
    with pytest.raises(CrswinError, match="holds no masks"):
        evaluate(tmp_path / "project", tmp_path / "cases")
    write_empty_masks(cases, tmp_path / "project/masks")
    assert evaluate(tmp_path / "project", tmp_path / "cases").mean("dice") == 0


@pytest.mark.parametrize("predicted_count", [5, 2])
def test_masks_next_to_labelled_cases_are_the_predictions(cases, tmp_path, predicted_count):
    shutil.copytree(tmp_path / "cases", tmp_path / "references")
    write_empty_masks(cases[:predicted_count], tmp_path / "cases")
    evaluation = evaluate(tmp_path / "cases", tmp_path / "references")
    assert (evaluation.mean("dice"), len(evaluation.problems)) == (0, 5 - predicted_count)


def test_archive_holds_the_masks_next_to_labelled_cases(cases, tmp_path):
    shutil.copytree(tmp_path / "cases", tmp_path / "inputs")
    write_empty_masks(cases, tmp_path / "cases")
    pack(tmp_path / "cases", tmp_path / "inputs", "2021", tmp_path / "upload.zip")
    with zipfile.ZipFile(tmp_path / "upload.zip") as archive:
        archive.extractall(tmp_path / "upload")
    assert [read_labels(path).array.any() for path in (tmp_path / "upload").iterdir()] == [False] * 5


def test_one_file_on_both_sides_is_rejected(cases, tmp_path):
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / f"{cases[0].name}.nii.gz").symlink_to(cases[0] / f"{cases[0].name}_seg.nii.gz")
    for predictions in ("cases", "links"):
        with pytest.raises(CrswinError, match="both a prediction and a reference"):
            evaluate(tmp_path / predictions, tmp_path / "cases")
