import json
from pathlib import Path

import pytest

from crswin_nnunet.brats.cases import case_of_files, find_cases, find_masks
from crswin_nnunet.brats.editions import SEQUENCES
from crswin_nnunet.errors import CrswinError

OLD = ("_t1", "_t1ce", "_t2", "_flair", "_seg")
NEW = ("-t1n", "-t1c", "-t2w", "-t2f", "-seg")


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def files(prefix, suffixes=OLD, ending=".nii.gz"):
    return [f"{prefix}{suffix}{ending}" for suffix in suffixes]


def names(found):
    return [case.name for case in found.cases]


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("Brats18_2013_2_1", files("HGG/Brats18_2013_2_1/Brats18_2013_2_1")),
        ("BraTS-GLI-00000-000", files("BraTS-GLI-00000-000", NEW, ".nii")),
        ("Zoë 1", files("Zoë 1/Zoë 1", [suffix.upper() for suffix in OLD], ".NII.gz")),
        ("p", files("p/p", ["_brain_t1", "_brain_t1ce", "_brain_t2", "_brain_flair", "_final_seg"])),
        ("p", files("p/", ["T1w", "t1gd", "t2", "T2_FLAIR", "seg"])),
        ("BraTS20_Training_355", [*files("x/BraTS20_Training_355", OLD[:4]), "x/W39_1998.09.19_Segm.nii"]),
        ("p", [*files("scans/p", OLD[:4]), "masks/p_seg.nii.gz"]),
    ],
)
def test_layouts(tmp_path, name, layout):
    touch(tmp_path, *layout)
    (case,) = find_cases(tmp_path).cases
    assert case.name == name
    assert [*case.paths_of(SEQUENCES), case.label] == [tmp_path / file for file in layout]


def test_strays_and_link_loops_change_nothing(tmp_path):
    touch(tmp_path, *files("a/a"), *files("b/b"))
    clean = find_cases(tmp_path)
    strays = ["mask", "a_flair_bet", "._a_t1", "old_seg", "atlas_t1", "a", "a_robust1"]
    touch(tmp_path, *files("a/", strays), "survival.csv", "__MACOSX/a/._a_t2.nii.gz", ".trash/a_t1.nii.gz")
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    assert find_cases(tmp_path) == clean == find_masks(tmp_path)


def test_a_brain_mask_or_another_cases_label_is_not_taken_as_the_label(tmp_path):
    touch(tmp_path, *files("BraTS2021_00001", OLD[:4]), "mask.nii.gz", "BraTS2021_00002_seg.nii.gz")
    scanned, labelled = find_cases(tmp_path).cases
    assert scanned.label is None
    with pytest.raises(CrswinError, match="BraTS2021_00002 has no t1 and no t2 scan"):
        labelled.paths_of(["t1", "t2"])


@pytest.mark.parametrize("second", ["LGG/a/a_t1.nii.gz", "HGG/a/a_t1.nii", "LGG/A-t1n.nii.gz"])
def test_a_duplicate_is_a_problem_and_other_cases_remain(tmp_path, second):
    touch(tmp_path, *files("HGG/a/a"), *files("HGG/b/b"), second)
    found = find_cases(tmp_path)
    assert names(found) == ["b"]
    assert [(problem.case, second in problem.message) for problem in found.problems] == [("a", True)]


def test_the_current_folder_can_be_a_case(tmp_path, monkeypatch):
    touch(tmp_path, *files("p7/", SEQUENCES))
    monkeypatch.chdir(tmp_path / "p7")
    assert names(find_cases(Path())) == ["p7"]


def test_nnunet_channels_and_labels_are_read_by_dataset_json_not_by_case_name(tmp_path):
    labels = {"background": 0, "edema": 1, "necrosis": 2, "enhancing": 3}
    (tmp_path / "dataset.json").write_text(json.dumps({"channel_names": {"0": "FLAIR", "1": "T1"}, "labels": labels}))
    touch(tmp_path, *files("imagesTr/BraTS2021_00000", ["_0000", "_0001"]), "labelsTr/BraTS2021_00000.nii.gz")
    touch(tmp_path, *files("imagesTs/new", ["_0000", "_0001"]), "imagesTs/odd_0002.nii.gz")
    found = find_cases(tmp_path / "imagesTs")
    assert found.cases[0].images["t1"].name == "new_0001.nii.gz"
    assert [problem.case for problem in found.problems] == ["odd"]
    for folder in (tmp_path, tmp_path / "labelsTr"):
        (case,) = find_masks(folder).cases
        assert (case.name, case.conventions[0].name) == ("BraTS2021_00000", "nnunet")


def test_numbered_channels_without_dataset_json_are_not_guessed(tmp_path):
    touch(tmp_path, *files("imagesTs/a", ["_0000", "_0001", "_0002", "_0003"]))
    with pytest.raises(CrswinError, match=r"holds no cases.*dataset\.json"):
        find_cases(tmp_path)


def test_a_folder_of_masks(tmp_path):
    touch(tmp_path, "a.nii.gz", "b-seg.nii.gz", "c.v2.nii", "._a.nii.gz", "plans.json", "d.nii", "d.nii.gz")
    found = find_masks(tmp_path)
    assert names(found) == ["a", "b", "c.v2"]
    assert [problem.case for problem in found.problems] == ["d"]


def test_a_lost_reference_is_a_problem_but_a_validation_set_is_not(tmp_path):
    touch(tmp_path, *files("train/a/a"), *files("train/b/b", OLD[:4]), *files("validation/c/c", OLD[:4]))
    found = find_masks(tmp_path)
    assert (names(found), [problem.case for problem in found.problems]) == (["a"], ["b"])


@pytest.mark.parametrize(("name", "cause"), [("absent", "does not exist"), ("data.zip", "unpack")])
def test_a_wrong_source(tmp_path, name, cause):
    touch(tmp_path, "data.zip")
    with pytest.raises(CrswinError, match=cause):
        find_cases(tmp_path / name)


def test_numbered_channels_without_a_dataset_json_are_those_of_the_model(tmp_path):
    touch(tmp_path, "a_0000.nii.gz", "a_0001.nii.gz", "b_0000.nii.gz", "b_0002.nii.gz")
    found = find_cases(tmp_path, ["flair", "t1"])
    assert found.cases[0].images == {"flair": tmp_path / "a_0000.nii.gz", "t1": tmp_path / "a_0001.nii.gz"}
    assert [problem.case for problem in found.problems] == ["b"]


@pytest.mark.parametrize(("file", "name"), [("x/a_T1.nii", "a"), ("x/t1.nii.gz", "x"), ("a_0000.nii", "a")])
def test_loose_files_name_their_case(file, name):
    assert case_of_files({"t1": Path(file)}).name == name
    with pytest.raises(CrswinError, match="--name"):
        case_of_files({"t1": Path(file)}, "../a")
