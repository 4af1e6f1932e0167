import json

import numpy as np
import pytest
from pydantic import ValidationError
from scipy import ndimage

from crswin_nnunet.brats.datasets import describe_dataset
from crswin_nnunet.brats.editions import CONVENTIONS
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.inference.outputs import Outputs
from crswin_nnunet.inference.postprocessing import Postprocessing
from crswin_nnunet.inference.postprocessing_files import POSTPROCESSING_JSON, read_postprocessing, write_postprocessing

LABELS = CONVENTIONS["2023"]
REGIONS = Outputs.of(describe_dataset(LABELS, LABELS.sequences, 1))


def filtered_by_scipy(mask, steps, voxel_mm3):
    """``steps`` are a region's values, its smallest volume and its new label, from the outermost region inwards."""
    mask = mask.copy()
    for step, (values, smallest, new) in enumerate(steps):
        components, count = ndimage.label(np.isin(mask, values), np.ones((3, 3, 3)))
        volumes = {one: (components == one).sum() * voxel_mm3 for one in range(1, count + 1)}
        for one, volume in volumes.items():
            if volume < smallest and (step or volume < max(volumes.values())):
                mask[components == one] = new
    return mask


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("labels", "steps"),
    [
        ("2021", {"WT": ((1, 2, 4), 0), "TC": ((1, 4), 2), "ET": ((4,), 1)}),
        ("nnunet", {"WT": ((1, 2, 3), 0), "TC": ((2, 3), 1), "ET": ((3,), 2)}),
        ("2024-GLI", {"WT": ((1, 2, 3), 0), "TC": ((1, 3), 2), "ET": ((3,), 1), "RC": ((4,), 0)}),
        ("2024-PED", {"WT": ((1, 2, 3, 4), 0), "TC": ((1, 2, 3), 4), "CC": ((3,), 2), "ET": ((1,), 2)}),
    ],
)
def test_size_filters_agree_with_scipy(labels, steps, seed):
    random, convention = np.random.default_rng(seed), CONVENTIONS[labels]
    mask = (random.choice(convention.values, (14, 15, 16)) * (random.random((14, 15, 16)) < 0.12)).astype(np.uint8)
    sizes = {region: float(random.choice([3, 5, 9, 20])) for region in steps}
    expected = filtered_by_scipy(mask, [(values, sizes[name], new) for name, (values, new) in steps.items()], 1.5)
    assert (expected != mask).any()
    np.testing.assert_array_equal(Postprocessing(smallest_mm3=sizes).filtered(mask, convention, (1, 3, 0.5)), expected)


def test_no_filter_erases_a_patients_only_tumour():
    mask = np.zeros((9, 9, 9), np.uint8)
    mask[1:3, 1:3, 1:3], mask[7, 7, 7] = 2, 2
    filtered = Postprocessing(smallest_mm3={"WT": 5000}).filtered(mask, LABELS, (1, 1, 1))
    assert (filtered.sum(), filtered[7, 7, 7]) == (16, 0)
    assert not Postprocessing(smallest_mm3={"WT": 5}).filtered(mask * 0, LABELS, (1, 1, 1)).any()


def test_little_enhancing_tumour_becomes_necrosis():
    mask = np.full((4, 4, 4), 2, np.uint8)
    mask[0, 0, :], mask[3, 3, :2] = 3, 3
    counts = [
        np.bincount(Postprocessing(least_enhancing_mm3=least).filtered(mask, LABELS, (2, 2, 2)).ravel(), minlength=4)
        for least in (48, 49)
    ]
    assert [count.tolist() for count in counts] == [[0, 0, 58, 6], [0, 6, 58, 0]]


def test_thresholds_apply_by_region_and_not_to_a_softmax():
    probabilities = np.array([[0.45, 0.9, 0.9, 0.5], [0.1, 0.55, 0.9, 0.1], [0.1, 0.1, 0.65, 0.1]]).reshape(3, 1, 1, 4)
    settings = Postprocessing(thresholds={"WT": 0.4, "ET": 0.7})
    assert Postprocessing().mask(probabilities, REGIONS, (1, 1, 1)).ravel().tolist() == [0, 1, 3, 0]
    assert settings.mask(probabilities, REGIONS, (1, 1, 1)).ravel().tolist() == [2, 1, 1, 2]
    softmax = Outputs.of({"labels": {"background": 0, "necrosis": 1, "edema": 2, "enhancing": 3}})
    assert settings.mask(np.eye(4)[::-1].reshape(4, 1, 1, 4), softmax, (1, 1, 1)).ravel().tolist() == [3, 2, 1, 0]


@pytest.mark.parametrize(
    "bad", [{"thresholds": {"WT": 1}}, {"smallest_mm3": {"XX": 1}}, {"least_enhancing_mm3": -1}, {"version": 2}]
)
def test_bad_settings_are_refused(bad):
    with pytest.raises(ValidationError):
        Postprocessing(**bad)


def test_stored_settings_end_with_the_weights_that_they_were_tuned_on(tmp_path):
    def train(fold, content):
        (tmp_path / fold).mkdir(exist_ok=True)
        (tmp_path / fold / "checkpoint_final.pth").write_bytes(content)

    settings = Postprocessing(smallest_mm3={"ET": 10}, protocol="2021")
    train("fold_0", b"first")
    assert read_postprocessing(tmp_path) == (Postprocessing(), None)
    for fold in ("fold_0", "fold_1"):
        write_postprocessing(tmp_path, settings)
        assert read_postprocessing(tmp_path) == (settings, None)
        train(fold, b"later")
        assert read_postprocessing(tmp_path).settings == Postprocessing()
        assert "other weights" in read_postprocessing(tmp_path).warning

    (tmp_path / POSTPROCESSING_JSON).write_text(json.dumps({"settings": {"version": 2}, "weights": {}}))
    with pytest.raises(CrswinError, match="newer crswin"):
        read_postprocessing(tmp_path)
