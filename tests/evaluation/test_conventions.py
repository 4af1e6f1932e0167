"""Which protocol is chosen, and what the label values of each side are taken to mean."""

import json
import shutil

import pytest

from crswin_nnunet.brats.editions import CONVENTIONS
from crswin_nnunet.brats.records import write_label_record
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.evaluation import choose_protocol, evaluate
from crswin_nnunet.preprocessing.phantoms import write_phantoms

VALUES = {"2021": (1, 2, 4), "2023": (1, 2, 3), "nnunet": (2, 1, 3)}
OLD, NEW = "BraTS2021_00000", "BraTS-GLI-00001-000"


def describe(folder, core):
    labels = {"background": 0, "whole tumor": [1, 2, 3], "tumor core": [core, 3], "enhancing tumor": 3}
    content = {"channel_names": {"0": "Flair"}, "labels": labels, "regions_class_order": [3 - core, core, 3]}
    (folder / "dataset.json").write_text(json.dumps(content))


@pytest.fixture
def masks(tmp_path, save, tumour):
    def write(folder, convention, name=OLD):
        return save(tmp_path / folder / f"{name}.nii.gz", tumour(VALUES[convention])).parent

    return write


def is_perfect(result):
    return not result.problems and result.mean("dice") == 1


@pytest.mark.parametrize(
    ("names", "convention", "expected"),
    [
        (["Brats18_CBICA_ABM_1", "BraTS20_Training_001", "FeTS2022_00001"], None, "2021"),
        ([OLD], "2023", "2021"),
        (["BRATS_001"], None, "2021"),
        ([NEW], None, "2023-GLI"),
        ([OLD, NEW], None, "2021"),
        (["BraTS-GLI-00001-100"], None, "2024-GLI"),
        (["BraTS-MEN-00001-000"], None, "2023-MEN"),
        (["BraTS-MEN-RT-0001-1"], None, "2024-MEN-RT"),
        (["BraTS-GoAT-00001"], None, "2026-GoAT"),
        (["BraTS-PED-00001-000"], "2023", "2023-PED"),
        (["phantom"], "2023", "2021"),
        (["phantom"], "2024-PED", "2024-PED"),
        ([NEW, "BraTS-GLI-00001-100"], "2024-GLI", "2024-GLI"),
    ],
)
def test_names_choose_the_protocol(names, convention, expected):
    assert choose_protocol(names, CONVENTIONS.get(convention))[0].name == expected


@pytest.mark.parametrize(
    "names",
    [["BraTS-PED-00001-000"], ["BraTS-SSA-00001-000"], ["BraTS-MET-00001-000"], ["x"], [NEW, "BraTS-MEN-00001-000"]],
)
def test_doubtful_names_ask_for_the_option(names):
    with pytest.raises(CrswinError, match="--protocol"):
        choose_protocol(names)


def copy_directory(directory):
    return shutil.copytree(directory, directory.with_name(f"{directory.name} copy"), dirs_exist_ok=True)


def test_phantoms_need_no_option(tmp_path):
    write_phantoms(tmp_path / "phantoms", 1)
    assert is_perfect(evaluate(copy_directory(tmp_path / "phantoms"), tmp_path / "phantoms"))


@pytest.mark.parametrize("below", ["", "fold_0/validation"])
@pytest.mark.parametrize(("name", "download"), [(OLD, "2021"), (NEW, "2023")])
def test_the_swapped_labels_of_nnunets_converter_are_read_by_dataset_json(masks, tmp_path, below, name, download):
    predictions = masks(f"trainer/{below}", "nnunet", name)
    describe(tmp_path / "trainer", core=2)
    (tmp_path / "link").symlink_to(predictions)
    references = masks("download", download, f"{name}/{name}_seg")
    assert is_perfect(evaluate(predictions, references))
    assert is_perfect(evaluate(tmp_path / "link", references))


def test_a_finished_fold_is_scored_on_its_own_cases_with_overlays(masks, tmp_path, save, tumour):
    references, predictions = masks("raw/labelsTr", "2023"), masks("trainer/fold_0/validation", "2023")
    masks("raw/labelsTr", "2023", "BraTS2021_00002")
    save(tmp_path / f"raw/imagesTr/{OLD}_0000.nii.gz", tumour())
    for folder in "raw", "trainer":
        describe(tmp_path / folder, core=1)
    assert evaluate(predictions, references).mean("dice") == 0.5
    (predictions / "summary.json").write_text(json.dumps({"metric_per_case": [{"reference_file": f"/{OLD}.nii.gz"}]}))
    result = evaluate(predictions, references, tmp_path / "out")
    assert is_perfect(result)
    assert result.protocol.name == "2021"
    assert "data:image/png" in (tmp_path / "out/report.html").read_text()


def test_the_record_of_crswin_predict_outranks_dataset_json(masks):
    predictions = masks("predictions", "2023")
    describe(predictions, core=2)
    write_label_record(predictions, {OLD: CONVENTIONS["2023"]})
    assert is_perfect(evaluate(predictions, masks("references", "2021")))


def test_options_override_one_side_or_both(masks, crswin):
    folders = masks("predictions", "nnunet"), masks("references", "2023")
    assert "--labels" in evaluate(*folders).problems[0]
    assert is_perfect(evaluate(*folders, labels="2023", prediction_labels="nnunet"))
    assert is_perfect(evaluate(*folders, labels="nnunet", reference_labels="2023"))
    assert crswin("evaluate", *folders, "--prediction-labels", "nnunet", "--reference-labels", "2023")[0] == 0


def test_an_option_for_one_side_leaves_the_other_to_the_protocol(masks):
    plain, swapped = masks("plain", "2023", "case"), masks("swapped", "nnunet", "case")
    assert is_perfect(evaluate(plain, swapped, protocol="2023-GLI", reference_labels="nnunet"))
    assert is_perfect(evaluate(swapped, plain, protocol="2023-GLI", prediction_labels="nnunet"))


def test_an_option_that_contradicts_a_dataset_is_pointed_out(masks):
    folders = masks("predictions", "nnunet"), masks("references", "2023")
    describe(folders[0], core=2)
    assert any("dataset.json" in note and "nnunet" in note for note in evaluate(*folders, labels="2023").notes)


def test_mixed_editions_are_read_by_their_names(masks):
    folder = masks("mixed", "2021")
    masks("mixed", "2023", NEW)
    assert is_perfect(evaluate(copy_directory(folder), folder))
    assert is_perfect(evaluate(copy_directory(folder), folder, protocol="2023-GLI", labels="by-name"))


def test_bare_predictions_against_swapped_references_are_refused(masks, tmp_path):
    references = masks("raw/labelsTr", "nnunet", NEW)
    describe(tmp_path / "raw", core=2)
    (problem,) = evaluate(masks("copied", "nnunet", NEW), references).problems
    assert "--prediction-labels" in problem


def test_bare_references_against_swapped_predictions_are_refused(masks):
    predictions = masks("predictions", "nnunet", "case")
    describe(predictions, core=2)
    (problem,) = evaluate(predictions, masks("copied", "nnunet", "case"), protocol="2023-GLI").problems
    assert "--reference-labels" in problem


def test_the_enhancing_tumour_of_2021_is_not_taken_for_a_cavity(masks):
    folder = masks("old", "2021")
    assert "mean different things" in evaluate(copy_directory(folder), folder, protocol="2025-GLI").problems[0]


def test_a_tissue_that_the_protocol_lacks_is_named(masks):
    folder = masks("treated", "2021", "BraTS-GLI-00001-100")
    (problem,) = evaluate(copy_directory(folder), folder, protocol="2021", labels="2024-GLI").problems
    assert "RC" in problem
    assert str(folder) in problem


def test_a_foreign_dataset_is_refused(masks):
    folder = masks("liver", "2023")
    (folder / "dataset.json").write_text('{"channel_names": {"0": "CT"}, "labels": {"background": 0, "liver": 1}}')
    with pytest.raises(CrswinError, match=r"dataset\.json.*--labels"):
        evaluate(copy_directory(folder), folder)
    assert is_perfect(evaluate(copy_directory(folder), folder, labels="2023"))
