import json

import pytest
from nnunetv2.utilities.utils import get_filenames_of_train_images_and_targets

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.preprocessing.raw_datasets import data_signature, free_dataset_folder, is_raw_dataset, link_dataset

SPLEEN = {"channel_names": {"0": "CT"}, "labels": {"background": 0, "spleen": 1}, "file_ending": ".nrrd"}


@pytest.fixture
def spleen(tmp_path):
    source = tmp_path / "Dataset009_Spleen"
    for name in ("imagesTr/a_0000.nrrd", "imagesTr/b_0000.nrrd", "labelsTr/a.nrrd", "labelsTr/b.nrrd"):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_text(name)
    (source / "dataset.json").write_text(json.dumps(SPLEEN))
    return source


def test_any_dataset_is_linked_unchanged_and_gets_folds(spleen, tmp_path):
    assert is_raw_dataset(spleen)
    assert not is_raw_dataset(tmp_path)
    link_dataset(spleen, tmp_path / "linked")
    assert json.loads((tmp_path / "linked/dataset.json").read_text()) == SPLEEN
    assert (tmp_path / "linked/labelsTr/b.nrrd").samefile(spleen / "labelsTr/b.nrrd")
    splits = json.loads((tmp_path / "linked/splits_final.json").read_text())
    assert sorted(split["val"] for split in splits) == [["a"], ["b"]]
    assert not (spleen / "splits_final.json").exists()


def test_own_splits_and_relative_paths_survive(spleen, tmp_path):
    listed = {"a": {"images": ["../elsewhere/a.nrrd"], "label": "labelsTr/a.nrrd"}}
    (spleen / "dataset.json").write_text(json.dumps(SPLEEN | {"dataset": listed}))
    (spleen / "splits_final.json").write_text('[{"train": ["a"], "val": []}]')
    target = tmp_path / "run" / "linked"
    link_dataset(spleen, target)
    assert json.loads((target / "splits_final.json").read_text()) == [{"train": ["a"], "val": []}]
    (image,) = get_filenames_of_train_images_and_targets(str(target))["a"]["images"]
    assert (target / image).resolve() == tmp_path / "elsewhere/a.nrrd"


@pytest.mark.parametrize("variable", ["nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"])
def test_an_id_is_taken_by_any_of_the_three_folders(spleen, tmp_path, monkeypatch, variable):
    for name in ("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"):
        monkeypatch.setenv(name, str(tmp_path if name == variable else tmp_path / name))
    assert free_dataset_folder(10).name == "Dataset010_BraTS"
    with pytest.raises(CrswinError, match="taken by Dataset009_Spleen"):
        free_dataset_folder(9)


def test_unusable_settings(tmp_path, monkeypatch):
    monkeypatch.delenv("nnUNet_raw", raising=False)
    with pytest.raises(CrswinError, match="nnUNet_raw is not set"):
        free_dataset_folder(1)
    monkeypatch.setenv("nnUNet_raw", str(tmp_path))
    with pytest.raises(CrswinError, match="three digits"):
        free_dataset_folder(1000)
    with pytest.raises(CrswinError, match="cannot be a dataset's name"):
        free_dataset_folder(1, "../up")


def test_a_scan_that_was_changed_at_the_same_size_is_other_data(spleen):
    (scan := spleen / "imagesTr/a_0000.nrrd").write_bytes(bytes(10**6))
    before = data_signature(spleen)
    scan.write_bytes(bytes(400_000) + b"x" * 100_000 + bytes(500_000))
    assert data_signature(spleen) != before
