"""Our fingerprint and preprocessor against nnU-Net's own."""

import numpy as np
import pytest
import SimpleITK as sitk
from nnunetv2.experiment_planning import plan_and_preprocess_api as api
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from skimage.io import imsave

from crswin_nnunet.files import read_json, write_json
from crswin_nnunet.preprocessing.preprocessor import CRSwinPreprocessor
from crswin_nnunet.preprocessing.raw_cases import check_dataset


def assert_same(ours, stock):
    np.testing.assert_array_equal(ours[0][:], stock[0][:], strict=True)
    np.testing.assert_array_equal(ours[1][:], stock[1][:], strict=True)
    np.testing.assert_equal(ours[-1], stock[-1])


def test_the_stock_commands_find_both_and_get_nnunets_arrays(preprocessed):
    stock = read_json(preprocessed / "dataset_fingerprint.json")
    api.extract_fingerprints([7], "CRSwinFingerprintExtractor", 2)
    ours = read_json(preprocessed / "dataset_fingerprint.json")
    intensities = [one.pop("foreground_intensity_properties_per_channel") for one in (ours, stock)]
    assert ours == stock
    for channel, expected in intensities[1].items():
        assert intensities[0][channel] == pytest.approx(expected, abs=0.3 * expected["std"])

    plans = api.plan_experiments([7], "CRSwin2VTPlanner")
    configuration = read_json(preprocessed / f"{plans}.json")["configurations"]["3d_fullres"]
    assert configuration["preprocessor_name"] == "CRSwinPreprocessor"
    api.preprocess_dataset(7, plans, ["3d_fullres"], [2])
    folders = configuration["data_identifier"], "nnUNetPlans_3d_fullres"
    datasets = [nnUNetDatasetBlosc2(str(preprocessed / folder)) for folder in folders]
    assert datasets[0].identifiers == datasets[1].identifiers and len(datasets[0].identifiers) == 5
    for name in datasets[0].identifiers:
        assert_same(*(dataset.load_case(name) for dataset in datasets))


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize(("axes", "spacing"), [([0, 1, 2], [1, 1, 1]), ([2, 0, 1], [1.5, 0.8, 1])])
def test_a_real_case_turned_and_resampled(real_data, preprocessed, axes, spacing, labelled, tmp_path):
    case = next((real_data / "brats_2mm" / "train").iterdir())
    images = [str(next(case.glob(f"*_{name}.nii.gz"))) for name in ("t1", "t1ce", "t2", "flair")]
    mask = sitk.ReadImage(next(case.glob("*_seg.nii.gz")))
    sitk.WriteImage(sitk.Minimum(mask, 3), label := str(tmp_path / "label.nii.gz"))
    plans = read_json(preprocessed / "nnUNetPlans.json") | {"transpose_forward": axes}
    plans["configurations"]["3d_fullres"] |= {"spacing": [2 * mm for mm in spacing], "use_mask_for_norm": [True] * 4}
    manager = PlansManager(plans)
    arguments = manager, manager.get_configuration("3d_fullres"), read_json(preprocessed / "dataset.json")
    kinds = CRSwinPreprocessor, DefaultPreprocessor
    assert_same(*(kind(False).run_case(images, label if labelled else None, *arguments) for kind in kinds))


@pytest.mark.parametrize("ending", [".png", ".tif", ".nii.gz"], ids=["RGB pictures", "TIFF stacks", "2D NIfTI"])
def test_other_kinds_of_dataset(ending, tmp_path, monkeypatch):
    raw, random = tmp_path / "raw/Dataset003_Other", np.random.default_rng(0)
    shape = (12, 24, 20) if ending == ".tif" else (24, 20)
    channels = dict(enumerate("RGB" if ending == ".png" else "T"))
    for part in ("imagesTr", "labelsTr"):
        (raw / part).mkdir(parents=True)
    for name in "ab":
        image = random.integers(1, 255, (*shape, 3) if ending == ".png" else shape, np.uint8)
        for file, array in (
            (f"imagesTr/{name}_0000", image),
            (f"labelsTr/{name}", random.integers(0, 2, shape, np.uint8)),
        ):
            if ending == ".nii.gz":
                sitk.WriteImage(sitk.GetImageFromArray(array), raw / f"{file}{ending}")
            else:
                imsave(raw / f"{file}{ending}", array, check_contrast=False)
    described = {
        "channel_names": channels,
        "labels": {"background": 0, "a": 1},
        "numTraining": 2,
        "file_ending": ending,
    }
    write_json(raw / "dataset.json", described)
    monkeypatch.setenv("nnUNet_raw", str(raw.parent))
    monkeypatch.setenv("nnUNet_preprocessed", str(tmp_path / "preprocessed"))
    check_dataset(raw, described)
    api.extract_fingerprints([3], "CRSwinFingerprintExtractor", 1)
    api.preprocess_dataset(3, api.plan_experiments([3], "DoubleAttentionDenseUNetPlanner"), ["2d"], [1])
    data, *_ = nnUNetDatasetBlosc2(str(next(tmp_path.glob("preprocessed/*/crswin_2d_*")))).load_case("a")
    assert data.shape[0] == len(channels) and sorted(data.shape[1:]) == sorted((1, *shape)[-3:])
