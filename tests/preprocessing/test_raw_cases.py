import shutil

import pytest
import SimpleITK as sitk

from crswin_nnunet.errors import CrswinError
from crswin_nnunet.files import read_json
from crswin_nnunet.preprocessing.raw_cases import check_dataset


@pytest.fixture
def raw(stock_dataset, tmp_path):
    return shutil.copytree(f"{stock_dataset['nnUNet_raw']}/Dataset007_Phantoms", tmp_path / "raw")


def rewrite(path, change):
    image = sitk.ReadImage(path)
    sitk.WriteImage(change(image) or image, path)


def test_one_error_names_every_bad_case(raw):
    check_dataset(raw, described := read_json(raw / "dataset.json"))
    scans, labels = sorted(raw.glob("imagesTr/*_0002.nii.gz")), sorted(raw.glob("labelsTr/*"))
    scans[0].write_bytes(scans[0].read_bytes()[:-200])  # SimpleITK would fill it up with zeros
    rewrite(labels[1], lambda image: image.SetOrigin((9, 9, 9)))  # nnU-Net would only warn
    rewrite(labels[2], lambda image: image * 2)
    scans[3].unlink()
    with pytest.raises(CrswinError, match="4 bad case") as refusal:
        check_dataset(raw, described)
    causes = [(scans[0], "truncated"), (labels[1], "another grid"), (labels[2], "4, 6"), (scans[3], "is missing")]
    for path, cause in causes:
        assert any(path.name in line and cause in line for line in str(refusal.value).splitlines())


def test_another_orientation_needs_a_reader_that_turns_it(raw):
    described = read_json(raw / "dataset.json")
    rewrite(next(raw.glob("labelsTr/*")), lambda image: sitk.DICOMOrient(image, "RAS"))
    check_dataset(raw, described)
    with pytest.raises(CrswinError, match="would not notice"):
        check_dataset(raw, described | {"overwrite_image_reader_writer": "SimpleITKIO"})


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"numTraining": 6}, "there are 5 cases"), ({"labels": {"background": 0, "tumour": 4}}, "without gaps")],
)
def test_a_description_that_does_not_fit(raw, change, cause):
    with pytest.raises(CrswinError, match=cause):
        check_dataset(raw, read_json(raw / "dataset.json") | change)
