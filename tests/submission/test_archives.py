import gzip
import json
import shutil
import stat
import zipfile

import nibabel
import numpy as np
import pytest
from typer.testing import CliRunner

from crswin_nnunet.brats.datasets import describe_dataset
from crswin_nnunet.brats.editions import CONVENTIONS
from crswin_nnunet.brats.records import write_label_record
from crswin_nnunet.cli.app import app
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.preprocessing.phantoms import write_phantoms
from crswin_nnunet.submission.challenges import CHALLENGES
from crswin_nnunet.submission.checking import check
from crswin_nnunet.submission.packing import pack

NAMES = [f"BraTS-GLI-{number:05d}-000" for number in range(5)]
FIRST = f"{NAMES[0]}.nii.gz"
NAME_OF_TRACK = {
    "2020": "BraTS20_Validation_{:03d}",
    "2021": "BraTS2021_{:05d}",
    "2022": "BraTS2021_{:05d}",
    "FeTS2022": "FeTS2022_{:05d}",
    "GoAT": "BraTS-GoAT-{:05d}",
    "MEN-RT": "BraTS-MEN-RT-{:04d}-1",
}


def values(image):
    return np.asarray(image.dataobj)


def remapped(image, table):
    return nibabel.Nifti1Image(np.array(table, np.uint8)[values(image)], image.affine)


def gzipped(image):
    return gzip.compress(image.to_bytes(), 1)


def unzipped(path):
    with zipfile.ZipFile(path) as archive:
        return {
            name: nibabel.Nifti1Image.from_bytes(gzip.decompress(archive.read(name))) for name in archive.namelist()
        }


def zipped(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content if isinstance(content, bytes) else gzipped(content))
    return path


def saved(folder, masks):
    folder.mkdir(exist_ok=True)
    for name, image in masks.items():
        nibabel.save(image, folder / name)
    return folder


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("données")
    write_phantoms(folder, len(NAMES), (20, 24, 24), name="BraTS-GLI-{:05d}-000", labels="2023")
    return folder


@pytest.fixture
def masks(inputs):
    return {f"{name}.nii.gz": nibabel.load(inputs / name / f"{name}-seg.nii.gz") for name in NAMES}


@pytest.mark.parametrize("challenge", CHALLENGES)
def test_every_challenge_packs_its_own_references_unchanged(challenge, tmp_path):
    track = challenge.partition("-")[2] or challenge
    name = NAME_OF_TRACK.get(track, f"BraTS-{track}-{{:05d}}-{'100' if challenge == '2024-GLI' else '000'}")
    labels = CHALLENGES[challenge].convention.name
    (case,) = write_phantoms(tmp_path / "inputs", 1, (20, 24, 24), name=name, labels=labels)
    (reference,) = (path for path in case.iterdir() if "seg" in path.name or "gtv" in path.name)
    checked = pack(case, tmp_path / "inputs", challenge, tmp_path / "a.zip", labels=labels)
    assert not any("By their names" in warning for warning in checked.warnings)
    np.testing.assert_array_equal(
        values(unzipped(tmp_path / "a.zip")[f"{case.name}.nii.gz"]), values(nibabel.load(reference))
    )


@pytest.mark.parametrize("told_by", ["values", "option", "record", "dataset.json"])
def test_pack_converts_labels_orientation_and_names(told_by, inputs, masks, tmp_path):
    table = [0, 1, 2, 4] if told_by == "values" else [0, 2, 1, 3]
    turned = {name: remapped(mask, table).as_reoriented([[1, -1], [0, 1], [2, -1]]) for name, mask in masks.items()}
    folder = saved(tmp_path / "masks", {name.replace(".nii.gz", "-seg.nii"): mask for name, mask in turned.items()})
    if told_by == "record":
        write_label_record(folder, dict.fromkeys(NAMES, CONVENTIONS["nnunet"]))
    if told_by == "dataset.json":
        (folder / told_by).write_text(json.dumps(describe_dataset(CONVENTIONS["nnunet"], ["t1"], 1)))
    pack(folder, inputs, "2023-GLI", tmp_path / "a.zip", labels="nnunet" if told_by == "option" else None)
    packed = unzipped(tmp_path / "a.zip")
    assert list(packed) == list(masks)
    for name, mask in packed.items():
        assert mask.get_data_dtype() == np.uint8
        np.testing.assert_array_equal(values(mask), values(masks[name]))
        np.testing.assert_array_equal(mask.affine, masks[name].affine)


def test_pack_writes_nothing_that_would_lose_points(inputs, masks, tmp_path):
    lost = nibabel.Nifti1Image(values(masks[FIRST]), np.diag([2, 2, 2, 1]))
    faults = {
        f"has no {FIRST}": {name: mask for name, mask in masks.items() if name != FIRST},
        "another affine": masks | {FIRST: lost},
        "unknown label": masks | {FIRST: remapped(masks[FIRST], [0, 1, 2, 7])},
        "look swapped": {name: remapped(mask, [0, 2, 1, 3]) for name, mask in masks.items()},
    }
    for number, (message, faulty) in enumerate(faults.items()):
        with pytest.raises(CrswinError, match=message):
            pack(saved(tmp_path / str(number), faulty), inputs, "2023-GLI", tmp_path / "out/a.zip")
        assert not list(tmp_path.glob("out/*"))

    stated = pack(tmp_path / "3", inputs, "2023-GLI", tmp_path / "a.zip", labels="2023")
    assert any("look swapped" in warning for warning in stated.warnings)
    assert check(tmp_path / "a.zip", inputs, "2023-GLI").problems == []
    with pytest.raises(CrswinError, match="exists already"):
        pack(tmp_path / "3", inputs, "2023-GLI", tmp_path / "a.zip")
    with pytest.raises(CrswinError, match="not named as those of 2021"):
        pack(tmp_path / "3", inputs, "2021", tmp_path / "b.zip")


def test_paediatric_labels_are_never_guessed(tmp_path):
    (case,) = write_phantoms(tmp_path / "inputs", 1, (20, 24, 24), name="BraTS-PED-{:05d}-000", labels="2023")
    with pytest.raises(CrswinError, match="mean different things"):
        pack(case, case, "2024-PED", tmp_path / "a.zip")


def _link():
    member = zipfile.ZipInfo(FIRST)
    member.external_attr = (stat.S_IFLNK | 0o777) << 16
    return member


def _bzipped():
    member = zipfile.ZipInfo(FIRST)
    member.compress_type = zipfile.ZIP_BZIP2
    return member


def _shifted(mask, millimetres):
    return nibabel.Nifti1Image(values(mask), mask.affine + np.eye(4, k=3) * millimetres)


def _huge(mask):
    header = mask.header.copy()
    header.set_data_shape((600, 600, 600))
    return gzip.compress(header.binaryblock + bytes(1000))


# What stands in for the first case's mask, and a part of the problem that it must cause.
FAULTS = {
    "has no BraTS": lambda mask: {},
    "anything but .nii.gz": lambda mask: {FIRST: mask, "plans.json": b"{}"},
    "does not end in a case's id": lambda mask: {FIRST.replace(".nii", "-seg.nii"): mask},
    "No input has the id 00099-000": lambda mask: {FIRST: mask, "BraTS-GLI-00099-000.nii.gz": mask},
    "has the same id": lambda mask: {FIRST: mask, "old/00000-000.nii.gz": mask},
    "has the labels [1, 2, 4]": lambda mask: {FIRST: remapped(mask, [0, 1, 2, 4])},
    "whole numbers": lambda mask: {FIRST: nibabel.Nifti1Image(values(mask) / np.float32(3), mask.affine)},
    "origin": lambda mask: {FIRST: _shifted(mask, 5)},
    "direction": lambda mask: {FIRST: mask.as_reoriented([[0, -1], [1, 1], [2, 1]])},
    "size (600, 600, 600)": lambda mask: {FIRST: _huge(mask)},
    "not compressed": lambda mask: {FIRST: mask.to_bytes()},
    "truncated": lambda mask: {FIRST: gzipped(mask)[:-30]},
    "far more than a mask": lambda mask: {FIRST: bytes(1 << 24)},
    "may lead out": lambda mask: {f"../{FIRST}": mask},
    "\\x1b": lambda mask: {f"\x1b[2J{FIRST}": mask},
    "is a link": lambda mask: {_link(): b"elsewhere"},
    "unusual method": lambda mask: {_bzipped(): mask},
}


@pytest.mark.parametrize("message", FAULTS)
def test_check_names_each_fault_and_no_sound_case(message, inputs, masks, tmp_path):
    members = FAULTS[message](masks.pop(FIRST)) | masks
    problems = str(check(zipped(tmp_path / "a.zip", members), inputs, "2023-GLI").problems).replace("\\\\", "\\")
    assert message in problems
    assert not any(name in problems for name in NAMES[1:])


def test_check_takes_what_the_organisers_take(inputs, masks, tmp_path):
    masks[FIRST] = _shifted(masks[FIRST], 1e-4)
    members = {f"masks/team_{name[10:]}": mask for name, mask in masks.items()}
    archive = zipped(tmp_path / "a.zip", members | {"masks/": b"", f"__MACOSX/masks/._{FIRST}": b"junk"})
    assert check(archive, inputs, "2023-GLI").problems == []
    assert ["by rounding" in problem.message for problem in check(archive, inputs, "2026-GoAT").problems] == [True]


def test_check_doubts_legal_masks_that_are_probably_wrong(inputs, masks, tmp_path):
    old_labels = zipped(tmp_path / "a.zip", {name: remapped(mask, [0, 1, 2, 4]) for name, mask in masks.items()})
    assert "No mask has label 3" in check(old_labels, inputs, "2025-GLI").problems[0].message
    assert check(old_labels, inputs, "2025-GLI", trust_labels=True).problems == []

    astray = np.zeros(masks[FIRST].shape, np.uint8)
    astray[:2, :2, :2] = 2
    odd = [
        masks[FIRST],
        masks[FIRST],
        remapped(masks[FIRST], [0] * 4),
        nibabel.Nifti1Image(astray, masks[FIRST].affine),
    ]
    archive = zipped(tmp_path / "b.zip", masks | dict(zip(masks, odd, strict=False)))
    warnings = "\n".join(check(archive, inputs, "2023-SSA").warnings)
    for expected in (f"{NAMES[1]} as {NAMES[0]}", f"empty: {NAMES[2]}.", f"swapped: {NAMES[3]}.", "not of 2023-SSA"):
        assert expected in warnings


def test_the_command_fails_on_a_problem_and_names_a_file_that_is_no_zip(inputs, masks, tmp_path):
    command = ["submit", "check", str(tmp_path / "a.zip"), "--inputs", str(inputs), "--challenge", "2023-gli"]
    zipped(tmp_path / "a.zip", masks)
    assert CliRunner().invoke(app, command).exit_code == 0
    zipped(tmp_path / "a.zip", {FIRST: masks[FIRST]})
    result = CliRunner().invoke(app, command, catch_exceptions=False)
    assert result.exit_code == 1 and "4 problem(s)" in result.output
    (tmp_path / "a.zip").write_bytes((tmp_path / "a.zip").read_bytes()[:-40])
    assert "not a whole zip" in str(CliRunner().invoke(app, command).exception)


def test_a_real_mask_of_2021_becomes_the_organisers_own_of_2023(real_data, tmp_path):
    case = real_data / "brats_1mm/2023" / NAMES[0]
    shutil.copy(real_data / "brats_1mm/2021/BraTS2021_00000/BraTS2021_00000_seg.nii.gz", tmp_path / FIRST)
    assert pack(tmp_path, case.parent, "2023-GLI", tmp_path / "a.zip").warnings == []
    mask, scan = unzipped(tmp_path / "a.zip")[FIRST], nibabel.load(case / f"{NAMES[0]}-t1c.nii.gz")
    np.testing.assert_array_equal(values(mask), values(nibabel.load(case / f"{NAMES[0]}-seg.nii.gz")))
    np.testing.assert_equal(mask.get_qform(coded=True), scan.get_qform(coded=True))
    np.testing.assert_equal(mask.get_sform(coded=True), scan.get_sform(coded=True))
    swapped = zipped(tmp_path / "b.zip", {FIRST: remapped(mask, [0, 2, 1, 3])})
    assert "look swapped" in check(swapped, case.parent, "2023-GLI").problems[0].message


def test_a_dataset_above_the_masks_cannot_swap_their_labels_unnoticed(inputs, masks, tmp_path):
    (tmp_path / "dataset.json").write_text(json.dumps(describe_dataset(CONVENTIONS["nnunet"], ["t1"], 1)))
    with pytest.raises(CrswinError, match="Nothing was packed"):
        pack(saved(tmp_path / "masks", masks), inputs, "2023-GLI", tmp_path / "a.zip")
