from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from crswin_nnunet.brats.cases import find_cases
from crswin_nnunet.brats.editions import SEQUENCES
from crswin_nnunet.brats.grids import Grid
from crswin_nnunet.brats.volumes import read_scans
from crswin_nnunet.inference import predict
from crswin_nnunet.inference.plausibility import TrainingData, peculiarities
from crswin_nnunet.inference.scans import Scans

BRATS = TrainingData(box_litres=3.3, reoriented=True)
GRID = Grid((60, 60, 60), (4.0, 4.0, 4.0), (0.0, 0.0, 0.0), (1, 0, 0, 0, 1, 0, 0, 0, 1))
CENTRE = np.ones(GRID.shape)
CENTRE[30, 30, 30] = 0
MM = ndimage.distance_transform_edt(CENTRE, sampling=4)
BRAIN = MM < 66  # 1.2 L


def doubts(brightness, training=BRATS, grid=GRID, **others):
    random = np.random.default_rng(0)
    arrays = {sequence: brightness * random.uniform(90, 110, GRID.shape) for sequence in SEQUENCES} | others
    return " ".join(peculiarities(Scans.of_arrays(arrays, grid), training))


@pytest.mark.parametrize(
    ("head", "sign"),
    [
        (MM < 85, "fill 2.6 L"),
        (BRAIN + 0.01, "fill 13.8 L"),
        (BRAIN + (abs(MM - 74) < 3), "gap"),
        ((MM < 77) * np.where(BRAIN, 1, np.where(MM < 71, 0.2, 1.6)), "bright rim"),
    ],
)
def test_a_skull_is_noticed_unless_the_model_was_trained_with_it(head, sign):
    assert "skull" in doubts(head)
    assert sign in doubts(head)
    assert doubts(head, TrainingData(box_litres=6, reoriented=True)) == ""


def test_odd_sequences_sizes_and_orientations_are_noticed():
    assert doubts(BRAIN) == ""
    assert "t2 scan is empty in over half" in doubts(BRAIN, t2=MM * (MM < 30))
    assert "t2 scan has only a few grey values" in doubts(BRAIN, t2=BRAIN * 1 + (MM < 30))
    assert "t1 and t1ce scans are the same" in doubts(BRAIN, t1=BRAIN / (MM + 9), t1ce=BRAIN / (MM + 9))
    assert "voxel size" in doubts(BRAIN, grid=replace(GRID, spacing=(1.0, 1.0, 1.0)))
    sagittal = replace(GRID, direction=(0, 0, 1, 1, 0, 0, 0, 1, 0))
    assert doubts(BRAIN, grid=sagittal) == ""
    assert "stored as PSL" in doubts(BRAIN, replace(BRATS, reoriented=False), sagittal)


def test_no_real_case_is_doubted(real_data):
    for case in find_cases(real_data / "brats_2mm").cases + find_cases(real_data / "brats_1mm").cases:
        assert list(peculiarities(Scans.of_images(read_scans(case, SEQUENCES), SEQUENCES), BRATS)) == [], case.name


def test_a_doubt_stays_with_its_mask(make_model, make_cases, tmp_path):
    model, (case,) = make_model(), make_cases()
    (case / f"{case.name}_t2.nii.gz").write_bytes((case / f"{case.name}_t1.nii.gz").read_bytes())
    for _ in range(2):
        (warning,) = predict(case, model, tmp_path / "out").warnings
        assert (warning.case, "same image" in warning.message) == (case.name, True)
    assert warning.message in (tmp_path / "out" / "volumes.csv").read_text()
