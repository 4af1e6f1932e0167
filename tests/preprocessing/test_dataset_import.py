import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from nnunetv2.experiment_planning.verify_dataset_integrity import check_cases
from nnunetv2.imageio.reader_writer_registry import determine_reader_writer_from_dataset_json
from nnunetv2.utilities.label_handling.label_handling import LabelManager

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.preprocessing.dataset_import import import_dataset
from crswin_nnunet.preprocessing.phantoms import write_phantoms

SHAPE = (24, 26, 28)


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


@pytest.fixture
def target(tmp_path):
    return tmp_path / "raw" / "Dataset001_BraTS"


def download(folder, count=2, name="BraTS2021_{:05d}", labels="2021", **options):
    return write_phantoms(folder, count, SHAPE, name=name, labels=labels, **options)


def file_of(case, suffix):
    (path,) = case.glob(f"*[-_]{suffix}.nii.gz")
    return path


def voxels(path):
    return np.asarray(nib.load(path).dataobj)


def rewrite(path, change=lambda data: data, scale=1, to=None):
    image = nib.load(path)
    changed = nib.Nifti1Image(change(image.get_fdata(dtype=np.float32)), image.affine * [scale, 1, 1, 1])
    path.unlink()
    nib.save(changed, to or path)


def content(dataset):
    volumes = {path: nib.load(path) for path in dataset.glob("*/*")}
    return {path.name: path.read_text() for path in dataset.glob("*.json")} | {
        str(path.relative_to(dataset)): (image.get_fdata().tobytes(), image.affine.round(5).tolist())
        for path, image in volumes.items()
    }


def passes_nnunets_check(dataset):
    dataset_json = json.loads((dataset / "dataset.json").read_text())
    reader = determine_reader_writer_from_dataset_json(dataset_json)
    channels = len(dataset_json["channel_names"])
    labels = {path.name.removesuffix(".nii.gz"): str(path) for path in dataset.glob("labelsTr/*")}
    return len(labels) == dataset_json["numTraining"] and all(
        check_cases([f"{dataset}/imagesTr/{name}_{i:04d}.nii.gz" for i in range(channels)], label, channels, reader)
        for name, label in labels.items()
    )


@pytest.mark.parametrize(
    ("name", "labels", "option", "stored", "regions"),
    [
        ("Brats18_CBICA_A{}_1", "2021", None, [0, 1, 2, 0, 3], "WT TC ET"),
        ("BraTS-SSA-{:05d}-000", "2023", None, [0, 1, 2, 3], "WT TC ET"),
        ("BraTS-PED-{:05d}-000", "2023", "2023-PED", [0, 1, 2, 3], "WT TC ET"),
        ("BraTS-PED-{:05d}-000", "2024-PED", None, [0, 1, 2, 3, 4], "WT TC CC ET"),
        ("BraTS-GLI-{:05d}-100", "2024-GLI", None, [0, 1, 2, 3, 4], "WT TC ET RC"),
        ("BraTS-MET-{:05d}-000", "2024-GLI", None, [0, 1, 2, 3, 4], "WT TC ET RC"),
        ("BraTS-MEN-RT-{:04d}-1", "MEN-RT", None, [0, 1], "GTV"),
        ("own_{}", "2021", None, [0, 1, 2, 0, 3], "WT TC ET"),
        ("own_{}", "nnunet", "nnunet", [0, 2, 1, 3], "WT TC ET"),
    ],
)
def test_nnunet_paints_each_track_back_into_its_labels(source, target, name, labels, option, stored, regions):
    (case,) = download(source, 1, name, labels)
    import_dataset(source, target, option)
    mask = voxels(target / "labelsTr" / f"{case.name}.nii.gz")
    np.testing.assert_array_equal(mask, np.take(stored, voxels(file_of(case, "[sg][et][gv]"))))
    dataset_json = json.loads((target / "dataset.json").read_text())
    assert list(dataset_json["labels"]) == ["background", *regions.split()]
    manager = LabelManager(dataset_json["labels"], dataset_json.get("regions_class_order"))
    heads = manager.foreground_regions if manager.has_regions else manager.all_labels
    perfect = np.stack([np.isin(mask, values) for values in heads]).astype(np.float32)
    np.testing.assert_array_equal(manager.convert_probabilities_to_segmentation(perfect), mask)
    assert manager.all_labels == sorted(set(stored))
    assert passes_nnunets_check(target)


def test_scans_are_linked_by_name_or_copied(source, target, tmp_path):
    case, _ = download(source, name="BraTS-GLI-{:05d}-000", labels="2023")
    calls = []
    import_dataset(source, target, progress=lambda *counts: calls.append(counts))
    assert calls == [(1, 2), (2, 2)]
    links = sorted(target.glob(f"imagesTr/{case.name}*"))
    assert [link.readlink() for link in links] == [file_of(case, suffix) for suffix in ("t1n", "t1c", "t2w", "t2f")]
    import_dataset(source, tmp_path / "copy", copy=True)
    expected = content(target)
    shutil.rmtree(source)
    assert content(tmp_path / "copy") == expected


def test_a_subset_of_sequences_needs_only_those(source, target):
    (case,) = download(source, 1)
    file_of(case, "t1").unlink()
    import_dataset(source, target, sequences=["FLAIR", "t1c"])
    assert json.loads((target / "dataset.json").read_text())["channel_names"] == {"0": "T1ce", "1": "Flair"}
    assert (target / "imagesTr" / f"{case.name}_0001.nii.gz").samefile(file_of(case, "flair"))


def test_a_messy_folder_gives_the_same_dataset_as_a_clean_one(source, target, tmp_path):
    download(tmp_path / "clean", 5)
    import_dataset(tmp_path / "clean", tmp_path / "expected")
    plain, flat, upper, odd, turned = download(source / "données 1" / "HGG", 5)
    for path in list(plain.iterdir()):
        rewrite(path, to=path.with_suffix(""))
    for path in list(flat.iterdir()):
        path.rename(source / path.name)
    for path in list(upper.iterdir()):
        path.rename(upper / (upper.name + path.name.removeprefix(upper.name).upper().replace("GZ", "gz")))
    rewrite(file_of(odd, "seg"), to=odd / "W39_1998.09.19_Segm.nii")
    for stray in ("mask.nii.gz", f"._{odd.name}_t1.nii.gz", f"{odd.name}_flair_bet.nii.gz", "notes.txt"):
        (odd / stray).write_text("stray")
    for path in (file_of(turned, "t2"), file_of(turned, "seg")):
        nib.save(nib.as_closest_canonical(nib.load(path)), path)
    rewrite(file_of(turned, "flair"), scale=1.0001)
    summary = import_dataset(source, target)
    assert content(target) == content(tmp_path / "expected")
    assert passes_nnunets_check(target)
    assert summary.notes == (f"W39_1998.09.19_Segm.nii was taken as the label file of {odd.name}.",)


def test_one_message_lists_every_bad_case_and_nothing_is_left(source, target):
    good, missing, cut, shifted, nan, unknown, twice, unlabelled, cropped = download(source, 9)
    file_of(missing, "t2").unlink()
    file_of(cut, "flair").write_bytes(file_of(cut, "flair").read_bytes()[:-500])
    rewrite(file_of(shifted, "t1ce"), scale=1.5)
    rewrite(file_of(nan, "t1"), lambda data: np.where(data == data.max(), np.nan, data))
    rewrite(file_of(unknown, "seg"), lambda data: np.where(data == 1, 3, data))
    shutil.copytree(twice, source / "again" / twice.name)
    file_of(unlabelled, "seg").unlink()
    rewrite(file_of(cropped, "seg"), lambda data: data[1:])
    before = {path: path.read_bytes() for path in source.rglob("*.*")}
    with pytest.raises(CrswinError, match="8 bad case") as error:
        import_dataset(source, target)
    causes = ["no t2 scan", "truncated", "another grid", "NaN", "unknown label", "Duplicate", "no label", "size"]
    for number, (line, cause) in enumerate(zip(str(error.value).splitlines()[1:], causes, strict=True), start=1):
        assert line.startswith(f"  BraTS2021_{number:05d}: ")
        assert cause in line
    assert good.name not in str(error.value)
    assert not any(target.parent.iterdir())
    assert {path: path.read_bytes() for path in source.rglob("*.*")} == before


@pytest.mark.parametrize(
    ("name", "labels"), [("own_{}", "2023"), ("own_{}", "nnunet"), ("BraTS-PED-{:05d}-000", "2023")]
)
def test_labels_that_names_do_not_settle_are_refused(source, target, name, labels):
    download(source, 1, name, labels)
    with pytest.raises(CrswinError, match=r"mean different things.*--labels"):
        import_dataset(source, target)


def test_editions_mix_and_a_patient_stays_in_one_fold(source, target):
    download(source, 2)
    download(source, 1, "BraTS-GLI-{:05d}-000", "2023")
    download(source, 1, "BraTS-GLI-{:05d}-100", "2024-GLI", first=7)
    summary = import_dataset(source, target)
    assert (summary.cases, summary.patients, summary.convention.name) == (4, 3, "2024-GLI")
    assert summary.read_as == {"2021": 2, "2023": 1, "2024-GLI": 1}
    folds = [split["val"] for split in json.loads((target / "splits_final.json").read_text())]
    assert ["BraTS-GLI-00000-000", "BraTS2021_00000"] in folds


@pytest.mark.parametrize(("option", "cause"), [(None, "mixes tracks"), ("2024-PED", "would change their meaning")])
def test_adult_labels_are_never_read_as_paediatric_ones(source, target, option, cause):
    download(source, 1)
    download(source, 1, "BraTS-PED-{:05d}-000", "2024-PED")
    with pytest.raises(CrswinError, match=cause):
        import_dataset(source, target, option)


def test_the_option_overrules_the_names_of_relabelled_data(source, target):
    download(source, 1, "BraTS-GLI-{:05d}-000", "nnunet")
    summary = import_dataset(source, target, "nnunet")
    assert summary.read_as == {"nnunet": 1}
    assert "--labels overruled the names of 1 case" in summary.notes[0]


def test_a_validation_set_goes_to_images_ts_and_alone_is_refused(source, target):
    download(source / "training", 1)
    (unlabelled,) = download(source / "validation", 1, first=1)
    file_of(unlabelled, "seg").unlink()
    with pytest.raises(CrswinError, match="no label files"):
        import_dataset(source / "validation", target)
    assert import_dataset(source, target).unlabelled == 1
    assert (target / "imagesTs" / f"{unlabelled.name}_0003.nii.gz").samefile(file_of(unlabelled, "flair"))


def test_the_decathlon_gives_the_same_dataset_as_separate_files(source, target, tmp_path):
    (case,) = download(tmp_path / "clean", 1, "BRATS_{:03d}", "nnunet", spacing=(3, 2, 1))
    import_dataset(tmp_path / "clean", tmp_path / "expected")
    (source / "imagesTr").mkdir(parents=True)
    (source / "labelsTr").mkdir()
    scans = [voxels(file_of(case, suffix)) for suffix in ("flair", "t1", "t1ce", "t2")]
    stack = nib.Nifti1Image(np.stack(scans, -1, dtype=np.float32), nib.load(file_of(case, "t1")).affine)
    stack.header["pixdim"][4] = 0
    nib.save(stack, source / "imagesTr/BRATS_000.nii.gz")
    shutil.copy(file_of(case, "seg"), source / "labelsTr/BRATS_000.nii.gz")
    modality = {"0": "FLAIR", "1": "T1w", "2": "t1gd", "3": "T2w"}
    labels = {"0": "background", "1": "edema", "2": "non-enhancing tumor", "3": "enhancing tumour"}
    (source / "dataset.json").write_text(json.dumps({"modality": modality, "labels": labels}))
    import_dataset(source, target)
    assert content(target) == content(tmp_path / "expected")


def test_an_imported_dataset_imports_to_itself(source, target, tmp_path):
    download(source)
    import_dataset(source, target)
    import_dataset(target, tmp_path / "again")
    assert content(tmp_path / "again") == content(target)


def test_neither_a_dataset_nor_the_source_is_written_into(source, target):
    download(source, 1)
    import_dataset(source, target)
    with pytest.raises(CrswinError, match="not an empty folder"):
        import_dataset(source, target)
    with pytest.raises(CrswinError, match="inside the source"):
        import_dataset(source, source / "raw")


def test_an_interrupt_leaves_nothing(source, target):
    def interrupt(done, total):
        raise KeyboardInterrupt

    download(source, 8)
    with pytest.raises(KeyboardInterrupt):
        import_dataset(source, target, progress=interrupt)
    assert not any(target.parent.iterdir())


def test_the_command_works_without_torch_and_fails_without_a_traceback(source, target):
    download(source)
    command = [Path(sys.executable).with_name("crswin"), "import", source, "--dataset", "1", "--sequences", "t2,t1"]
    environment = {"PATH": os.environ["PATH"], "nnUNet_raw": str(target.parent), "PYTHONPROFILEIMPORTTIME": "1"}
    first, second = (subprocess.run(command, env=environment, capture_output=True, text=True) for _ in range(2))
    assert (first.returncode, second.returncode) == (0, 1)
    assert "Channels: t1, t2" in first.stdout
    assert " torch\n" not in first.stderr
    assert "taken by Dataset001_BraTS" in second.stderr
    assert "Traceback" not in second.stderr


def test_real_cases_of_four_editions(real_data, target):
    summary = import_dataset(real_data / "brats_1mm", target)
    assert (summary.cases, summary.patients) == (4, 3)
    official = voxels(real_data / "brats_1mm/2023/BraTS-GLI-00000-000/BraTS-GLI-00000-000-seg.nii.gz")
    assert np.array_equal(voxels(target / "labelsTr/BraTS2021_00000.nii.gz"), official)
