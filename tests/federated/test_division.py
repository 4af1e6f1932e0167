"""Where sites come from, and the one plan that they share."""

from pathlib import Path

import pytest

from crswin_nnunet.brats.editions import patient_of
from crswin_nnunet.errors import CrswinError
from crswin_nnunet.federated.division import by_listing, evenly, folder_names
from crswin_nnunet.federated.fingerprints import merge, summarise
from crswin_nnunet.federated.local_data import LocalData
from crswin_nnunet.federated.messages import Description
from crswin_nnunet.files import read_json


def test_a_listing_places_cases_under_any_of_their_names():
    listed = {"1": ["FeTS2022_00001", "brats2021_00002"], "2": ["BraTS2021_00003"]}
    names = [f"BraTS2021_0000{number}" for number in (1, 2, 3)]
    assert by_listing(listed, names, "sites.csv") == {"1": names[:2], "2": names[2:]}


def test_cases_in_no_site_and_not_on_disk_are_named():
    listed = {"1": ["BraTS-GLI-00001-000", "BraTS-GLI-00001-001"]}
    with pytest.raises(CrswinError, match=r"no site: BraTS-GLI-00002-000\n.*on disk: BraTS-GLI-00001-001$"):
        by_listing(listed, ["BraTS-GLI-00001-000", "BraTS-GLI-00002-000"], "sites.csv")


def test_an_even_split_keeps_patients_together():
    names = [f"BraTS-GLI-0000{patient}-00{scan}" for patient in range(7) for scan in range(2)]
    sites = evenly(names, 3)
    assert sorted(name for cases in sites.values() for name in cases) == names
    assert [len(set(map(patient_of, cases))) for cases in sites.values()] == [3, 2, 2]
    with pytest.raises(CrswinError, match="1 to 7"):
        evenly(names, 8)


def test_site_folders_are_safe_and_distinct():
    assert list(folder_names(["../a", "St. Mary's", "a b", "A/B"]).values()) == ["_a", "St_Mary_s", "a_b", "A_B_"]


def analysed(shape, spacing, values):
    return shape, spacing, [values], 0.5


def test_merged_fingerprints_weigh_sites_by_their_cases():
    large = summarise([analysed((139 + n, 170, 137), (1, 1, 1), [1.0, 3.0]) for n in range(3)])
    small = summarise([analysed((28, 340, 280), (5, 0.5, 0.5), [10.0])])
    assert large.shape == (140, 168, 136)
    merged = merge([large, small], [3, 1])
    assert sorted(merged["spacings"])[len(merged["spacings"]) // 2] == [1, 1, 1]
    # Those of the values 1, 3, 1, 3, 1, 3, 10, 10
    intensities = merged["foreground_intensity_properties_per_channel"]["0"]
    assert (intensities["mean"], intensities["std"]) == pytest.approx((4, 12.75**0.5))


def test_a_summary_stands_for_nnunets_fingerprint(stock_dataset, tmp_path):
    raw, preprocessed = (Path(folder, "Dataset007_Phantoms") for folder in stock_dataset.values())
    stock, ours = read_json(preprocessed / "dataset_fingerprint.json"), LocalData(raw, tmp_path).fingerprint()
    medians = [sorted(axis)[2] for axis in zip(*stock["shapes_after_crop"], strict=True)]
    assert ours.shape == pytest.approx(medians, abs=2) and list(ours.spacing) == stock["spacings"][0]
    mean = stock["foreground_intensity_properties_per_channel"]["0"]["mean"]
    assert ours.intensities[0].mean == pytest.approx(mean, rel=0.02)


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ({"channel_names": {"0": "t1n", "1": "t1c"}, "file_ending": ".nii"}, None),
        ({"channel_names": {"0": "T1ce", "1": "T1"}}, "channels"),
        ({"labels": {"background": 0, "edema": 1, "necrosis": 2, "enhancing": 3}}, "labels"),
        ({"overwrite_image_reader_writer": "NibabelIO"}, "image readers"),
    ],
)
def test_sites_must_mean_the_same(change, difference):
    content = {
        "channel_names": {"0": "T1", "1": "T1ce"},
        "labels": {"background": 0, "necrosis": 1, "edema": 2, "enhancing": 3},
        "file_ending": ".nii.gz",
        "overwrite_image_reader_writer": "SimpleITKIO",
    }
    assert Description(**content).difference(Description(**content | change)) == difference
