import gzip
import struct
import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

from crswin_nnunet.brats.cases import Case
from crswin_nnunet.brats.grids import Grid
from crswin_nnunet.brats.volumes import read_labels, read_scan, read_scans, write_mask
from crswin_nnunet.errors import CrswinError

DATA = np.random.default_rng(0).integers(0, 5, (50, 60, 70))
AFFINE = np.array([[-0.9, 0, 0, 10], [0, 1.1, 0, -20], [0, 0, 2.5, 30], [0, 0, 0, 1]])
OBLIQUE = nib.affines.from_matvec(nib.eulerangles.euler2mat(0.3, 0.1, -0.2)) @ AFFINE


def save(path, data=DATA, affine=AFFINE, dtype=None):
    nib.save(nib.Nifti1Image(data, affine, dtype=dtype or data.dtype), path)
    return path


def patched(path, offset, layout, *values):
    content = bytearray(path.read_bytes())
    struct.pack_into(layout, content, offset, *values)
    path.write_bytes(content)
    return path


@pytest.mark.parametrize("dtype", ["u1", "i1", "<i2", ">i2", "u2", "i4", "i8", "<f4", ">f4", "f8"])
@pytest.mark.parametrize("ending", [".nii", ".nii.gz"])
def test_labels_of_any_stored_type(tmp_path, dtype, ending):
    header = nib.Nifti1Header(endianness=">" if ">" in dtype else "<")
    header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"moves the voxels"))
    nib.save(nib.Nifti1Image(DATA.astype(dtype), AFFINE, header, dtype=dtype), tmp_path / f"a{ending}")
    labels = read_labels(tmp_path / f"a{ending}").array
    assert labels.dtype == np.uint8
    np.testing.assert_array_equal(labels, DATA.T)


def test_scaled_integers(tmp_path):
    path = save(tmp_path / "a.nii", DATA.astype(float), dtype="i2")
    assert nib.load(path).dataobj.slope != 1
    np.testing.assert_allclose(read_scan(path).array, nib.load(path).get_fdata().T, atol=1e-6)
    np.testing.assert_array_equal(read_labels(path).array, DATA.T)


@pytest.mark.parametrize(("qform", "sform"), [(1, 1), (1, 0), (0, 2), (2, 1), (1, 2), (0, 0)])
@pytest.mark.parametrize("shape", [(5, 6, 7), (5, 6, 7, 1)])
def test_geometry_is_what_nnunets_reader_sees(tmp_path, qform, sform, shape):
    image = nib.Nifti1Image(np.ones(shape, "u1"), None)
    image.set_qform(AFFINE, qform)
    image.set_sform(OBLIQUE, sform)
    nib.save(image, tmp_path / "a.nii.gz")
    assert read_scan(tmp_path / "a.nii.gz").grid == Grid.of(sitk.ReadImage(tmp_path / "a.nii.gz"))


def test_a_negative_spacing_is_read_as_nnunets_reader_does(tmp_path):
    path = patched(save(tmp_path / "a.nii"), 80, "<f", -0.9)
    for sform_code in (2, 0):
        patched(path, 254, "<h", sform_code)
        assert read_scan(path).grid == Grid.of(sitk.ReadImage(path))


@pytest.mark.parametrize("ending", [".nii", ".nii.gz"])
@pytest.mark.parametrize("kept", [0, 100, 20_000, -1])
def test_truncation(tmp_path, ending, kept):
    path = save(tmp_path / f"a{ending}")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(CrswinError, match=rf"a{ending} is truncated"):
        read_scan(path)


def test_a_flipped_bit_is_found_by_the_checksum(tmp_path):
    content = bytearray(gzip.compress(save(tmp_path / "a.nii").read_bytes(), compresslevel=0))
    content[5000] ^= 1
    (tmp_path / "b.nii.gz").write_bytes(content)
    with pytest.raises(CrswinError, match="damaged"):
        read_scan(tmp_path / "b.nii.gz")


def test_voxels_come_from_the_named_file_not_from_its_unpacked_neighbour(tmp_path):
    save(tmp_path / "a.nii", DATA * 0)
    np.testing.assert_array_equal(read_labels(save(tmp_path / "a.nii.gz")).array, DATA.T)


@pytest.mark.parametrize(
    ("value", "cause"),
    [(np.nan, "NaN"), (np.inf, "NaN or infinite"), (1e300, "infinite"), (0.5, "0.5"), (-1, "-1"), (257, "257")],
)
def test_values_that_are_no_labels(tmp_path, value, cause):
    data = DATA.astype(float)
    data[-1, -1, -1] = value
    with pytest.raises(CrswinError, match=cause):
        read_labels(save(tmp_path / "a.nii", data))


@pytest.mark.parametrize(
    ("patch", "cause"),
    [
        ((42, "<3h", 30000, 30000, 30000), "over the limit"),
        ((40, "<h", 2), "not a 3-D"),
        ((40, "<5h", 4, 50, 60, 35, 2), "holds 2 volumes"),
        ((70, "<h", 128), "not plain numbers"),
        ((108, "<f", 1e12), "damaged header"),
        ((344, "4s", b"html"), "not a NIfTI-1"),
        ((280, "<4f", 1, 1, 1, 0), "SimpleITK refuses"),
    ],
)
def test_bad_headers(tmp_path, patch, cause):
    with pytest.raises(CrswinError, match=cause):
        read_scan(patched(save(tmp_path / "a.nii"), *patch))


def test_a_gzip_bomb_is_not_unpacked(tmp_path):
    path = save(tmp_path / "a.nii.gz")
    path.write_bytes(path.read_bytes() + gzip.compress(bytes(1 << 23)) * 1000)
    with pytest.raises(CrswinError, match="far more data"):
        read_scan(path)


def test_scans_in_other_orientations_and_with_rounding_end_on_one_grid(tmp_path):
    first = save(tmp_path / "t1.nii")
    nib.save(nib.load(first).as_reoriented([[2, -1], [0, 1], [1, -1]]), tmp_path / "t2.nii")
    rounded = save(tmp_path / "flair.nii", affine=AFFINE * [1.00003, 1, 1, 1])
    case = Case("a", {"t1": first, "t2": tmp_path / "t2.nii", "flair": rounded})
    for image in read_scans(case, ["t1", "t2", "flair"]):
        assert Grid.of(image) == Grid.of(sitk.ReadImage(first))
        np.testing.assert_array_equal(sitk.GetArrayFromImage(image), DATA.T)


@pytest.mark.parametrize(
    ("data", "scale", "cause"),
    [
        (DATA[1:], [1, 1, 1, 1], "size"),
        (DATA, [1.01, 1, 1, 1], "spacing"),
        (DATA, [-1, 1, 1, 1], "direction"),
        (DATA, [[1, 1, 1, 1.02], [1] * 4, [1] * 4, [1] * 4], "origin"),
    ],
)
def test_scans_on_different_grids(tmp_path, data, scale, cause):
    case = Case("a", {"t1": save(tmp_path / "t1.nii"), "t2": save(tmp_path / "t2.nii", data, AFFINE * scale)})
    with pytest.raises(CrswinError, match=rf"t2\.nii is on another grid than t1\.nii: {cause}"):
        read_scans(case, ["t1", "t2"])


@pytest.mark.parametrize("affine", [AFFINE, OBLIQUE])
def test_a_mask_is_written_on_the_grid_of_its_scan(tmp_path, affine):
    (scan,) = read_scans(Case("a", {"t1": save(tmp_path / "t1.nii", affine=affine)}), ["t1"])
    write_mask(DATA.T, Grid.of(scan), tmp_path / "mask.nii.gz")
    written = nib.load(tmp_path / "mask.nii.gz")
    assert written.get_data_dtype() == np.uint8
    np.testing.assert_allclose(written.affine, affine, atol=1e-5)
    np.testing.assert_array_equal(written.dataobj, DATA)
    with pytest.raises(ValueError, match="does not fit"):
        write_mask(DATA, Grid.of(scan), tmp_path / "transposed.nii.gz")


def test_a_failed_write_leaves_no_mask_and_torch_is_not_needed(tmp_path):
    script = """
import pathlib, resource, sys
from crswin_nnunet.brats.volumes import read_labels, write_mask
assert "torch" not in sys.modules
mask = read_labels(pathlib.Path("a.nii"))
resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
write_mask(mask.array, mask.grid, pathlib.Path("b.nii.gz"))
"""
    save(tmp_path / "a.nii")
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert "could not be written" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["a.nii"]


@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("codes", [(0, 2), (1, 0), (2, 4)])
def test_a_mask_takes_both_forms_of_its_scans_header_but_not_its_scaling_or_text(tmp_path, byte_order, codes):
    scan = nib.Nifti1Image(DATA / 7, None, nib.Nifti1Header(endianness=byte_order), dtype=np.int16)
    scan.set_qform(AFFINE, codes[0])
    scan.set_sform(OBLIQUE, codes[1])
    scan.header["descrip"] = "A patient's name"
    scan.to_filename(tmp_path / "t1.nii")
    write_mask(DATA.T, tmp_path / "t1.nii", tmp_path / "mask.nii.gz")
    scan, mask = nib.load(tmp_path / "t1.nii"), nib.load(tmp_path / "mask.nii.gz")
    np.testing.assert_equal(mask.get_qform(coded=True), scan.get_qform(coded=True))
    np.testing.assert_equal(mask.get_sform(coded=True), scan.get_sform(coded=True))
    np.testing.assert_array_equal(mask.dataobj, DATA)
    assert (mask.get_data_dtype(), mask.header["descrip"]) == (np.uint8, b"")
    assert read_labels(tmp_path / "mask.nii.gz").grid == read_scan(tmp_path / "t1.nii").grid
