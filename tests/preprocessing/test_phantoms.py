import nibabel as nib
import numpy as np
import pytest

from crswin_nnunet.brats.editions import CONVENTIONS
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.preprocessing.phantoms import write_phantoms


def volumes(case):
    return [np.asarray(nib.load(path).dataobj) for path in sorted(case.iterdir())]


def test_a_case_depends_on_its_seed_and_number_only(tmp_path):
    first, second = write_phantoms(tmp_path / "a", 2, (16, 18, 20))
    (again,) = write_phantoms(tmp_path / "b", 1, (16, 18, 20), first=1)
    (other,) = write_phantoms(tmp_path / "c", 1, (16, 18, 20), seed=1)
    assert np.shape(volumes(first)) == (5, 20, 18, 16)
    assert np.array_equal(volumes(second), volumes(again))
    assert not np.array_equal(volumes(first), volumes(second))
    assert not np.array_equal(volumes(first), volumes(other))


@pytest.mark.parametrize("convention", CONVENTIONS.values(), ids=CONVENTIONS)
def test_every_label_lies_in_a_brain_on_a_zero_background(tmp_path, convention):
    (case,) = write_phantoms(tmp_path, 1, labels=convention.name)
    (mask,) = [volume for volume in volumes(case) if volume.dtype == np.uint8]
    scans = [volume for volume in volumes(case) if volume.dtype != np.uint8]
    assert len(scans) == len(convention.sequences)
    assert set(np.unique(mask)) == {0, *convention.values}
    assert all((scan[mask > 0] > 0).all() and not scan[0].any() for scan in scans)


def test_too_small_a_shape_is_refused(tmp_path):
    with pytest.raises(CrswinError, match="at least 16"):
        write_phantoms(tmp_path, 1, (8, 40, 40))
